"""The plugins in examples/ that change a whole model, on real Keras exports."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT
from support.saved_models import answer, assert_alike, ops, saved_shapes, spec, weights

import optihost
from optihost.measuring.tuning import choices

JPEG, LORA, PRUNE, FACTOR = EXAMPLES = [
    ROOT / "examples" / f"{name}.py" for name in ("jpeg_to_labels", "merge_lora", "prune_channels", "factor_dense")
]
TARGETS = pytest.mark.parametrize("target", ["portable", "serving"])
L = keras.layers


def built(shape, *layers):
    model = keras.Sequential([keras.Input(shape, name="x"), *layers])
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.2, each.shape) for each in model.get_weights()])
    return model


def optimized(model, folder, plugin, target, **options):
    model.export(folder / "in", verbose=False)
    result = optihost.optimize(folder / "in", plugins=[plugin], target=target, **options)
    result.save(folder / "out")
    return folder / "out"


def distinct_shapes(path):
    """Those of the float tensors in the checkpoint, each once. Keras before 3.16 saves every weight twice."""
    reader = tf.train.load_checkpoint(str(path / "variables/variables"))
    floats = [reader.get_tensor(key) for key, dtype in reader.get_variable_to_dtype_map().items() if dtype.is_floating]
    return sorted(shape for shape, _ in {(each.shape, each.tobytes()) for each in floats})


def assert_trains(path, x):
    """Each trainable variable gets a gradient, the loss falls, and the trained model can be saved and served."""
    loaded = tf.saved_model.load(path)
    losses = []
    for _ in range(3):
        with tf.GradientTape() as tape:
            losses.append(tf.reduce_mean(loaded.serve(x) ** 2))
        variables = loaded.trainable_variables
        for each, gradient in zip(variables, tape.gradient(losses[-1], variables), strict=True):
            each.assign_sub(0.01 * gradient)
    assert losses[2] < losses[1] < losses[0]
    tf.saved_model.save(loaded, trained := path.with_name("trained"), loaded.signatures)
    np.testing.assert_allclose(answer(trained, x=x)["output_0"], loaded.serve(x), atol=1e-5)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short(example):
    assert len(example.read_text().splitlines()) <= 40


@TARGETS
def test_a_classifier_takes_jpeg_bytes_and_gives_labels(tmp_path, target):
    model = built((8, 8, 3), L.Conv2D(4, 3, activation="relu"), L.Flatten(), L.Dense(9, "softmax"))
    (labels := tmp_path / "labels.txt").write_text("\n".join(names := list("abcdefghi")) + "\n\n", "utf-8-sig")
    settings = {"jpeg_to_labels.labels": str(labels), "jpeg_to_labels.top": 3, "jpeg_to_labels.scale": 1 / 255}
    out = optimized(model, tmp_path, JPEG, target, settings=settings, verify=True, warmup_requests=True)

    jpeg = tf.io.encode_jpeg(np.random.default_rng(0).integers(0, 256, (20, 12, 3), "uint8"))
    scores = model(tf.image.resize(tf.io.decode_jpeg(jpeg)[None], (8, 8)) / 255).numpy()[0]
    best = np.argsort(-scores)[:3]
    got = answer(out, jpeg=np.array(jpeg.numpy(), object))
    assert got["labels"].tolist() == [[names[each].encode() for each in best]]
    np.testing.assert_allclose(got["scores"][0], scores[best], atol=1e-5)


@TARGETS
def test_lora_adapters_are_merged_and_their_variables_go(tmp_path, target):
    model = built((300,), L.Dense(400, "relu"), L.Dense(8))
    for layer, alpha in zip(model.layers, (4, 2), strict=True):
        layer.enable_lora(2, lora_alpha=alpha)
        layer.lora_kernel_b.assign(weights(*layer.lora_kernel_b.shape) / 10)
    out, x = optimized(model, tmp_path, LORA, target, verify=True), weights(3, 300) / 10

    np.testing.assert_allclose(answer(out, x=x)["output_0"], model(x), atol=1e-4)
    assert [shape for shape in saved_shapes(out) if len(shape) == 2] == [(300, 400), (400, 8)]
    assert ops(out).get("MatMul", 0) + ops(out).get("_FusedMatMul", 0) == 2
    if target == "portable":
        assert_trains(out, x)


@TARGETS
def test_dead_channels_go_and_the_rest_is_fine_tuned(tmp_path, target):
    convolutions = L.Conv2D(24, 3, activation="relu"), L.Conv2D(8, 3)
    model = built((8, 8, 3), *convolutions, L.Flatten(), L.Dense(40, "relu"), L.Dense(48, "relu"), L.Dense(32))
    w = model.get_weights()
    w[0][..., :4], w[1][:4] = 0, -1  # these never fire
    w[4][:, :3], w[5][:2], w[5][2] = 0, 0, 1  # the third still does, by its bias
    w[8][-8:] = 0  # nothing listens to these
    model.set_weights(w)
    out, x = optimized(model, tmp_path, PRUNE, target, verify=True), weights(2, 8, 8, 3)

    np.testing.assert_allclose(answer(out, x=x)["output_0"], model(x), atol=1e-4)
    assert {(3, 3, 20, 8), (128, 38), (38, 40), (40, 32)} <= set(saved_shapes(out))
    if target == "portable":
        assert_trains(out, x)


def test_so_are_those_of_a_convolution_and_an_einsum(tmp_path):
    model = built((3, 3, 4), L.Conv2D(8, 2), L.Reshape((4, 8)), L.EinsumDense("abc,cde->abde", (4, 2, 5)))
    for layer in model.layers[::2]:
        layer.enable_lora(2, lora_alpha=3)
        layer.lora_kernel_b.assign(weights(*layer.lora_kernel_b.shape))
    out, x = optimized(model, tmp_path, LORA, "portable"), weights(2, 3, 3, 4) * 8
    np.testing.assert_allclose(answer(out, x=x)["output_0"], model(x), atol=1e-5)
    assert distinct_shapes(out) == [(2, 2, 4, 8), (8,), (8, 2, 5)]


def saved(path, body, values, shape):
    """A module with these variables, and a function that saves it, with any further signatures."""
    m = tf.Module()
    m.v = [tf.Variable(each) for each in values]
    m.f = tf.function(lambda x: body(x, *m.v), input_signature=[spec(None, *shape)], autograph=False)
    return m, lambda **others: tf.saved_model.save(m, path, {"serving_default": m.f, **others})


@pytest.mark.parametrize(
    ("plugin", "body", "values"),
    [
        (LORA, lambda x, w, a, b: x @ (w + a @ b), [weights(16, 5), weights(16, 2), weights(2, 5)]),
        (FACTOR, lambda x, w: x @ w, [weights(16, 1) @ weights(1, 16)]),
    ],
)
def test_weights_that_the_model_changes_are_not_copied(tmp_path, plugin, body, values):
    m, save = saved(tmp_path / "in", body, values, [16])
    save(put=tf.function(lambda x: m.v[-1].assign(x), input_signature=[spec(*values[-1].shape)], autograph=False))
    optihost.optimize(tmp_path / "in", plugins=[plugin], enable=[plugin.stem]).save(tmp_path / "out")
    calls = ("put", {"x": values[-1] + 1}), ("serving_default", {"x": weights(2, 16)})
    assert_alike(tmp_path / "in", tmp_path / "out", *calls)


def test_two_adapters_of_one_convolution_are_merged(tmp_path):
    def both(x, w, a, b, c):
        return tf.nn.conv2d(x, w + a @ b, 1, "SAME") * tf.nn.conv2d(x, w + 2 * (a @ c), 1, "SAME")

    saved(tmp_path / "in", both, [weights(2, 2, 3, 5), weights(2, 2, 3, 2), weights(2, 5), -weights(2, 5)], [4, 4, 3])[
        1
    ]()
    optihost.optimize(tmp_path / "in", plugins=[LORA]).save(tmp_path / "out")
    assert_alike(tmp_path / "in", tmp_path / "out", ("serving_default", {"x": weights(2, 4, 4, 3) * 8}))
    assert saved_shapes(tmp_path / "out") == [(2, 2, 3, 5)] * 2


def test_a_convolution_in_groups_keeps_its_channels(tmp_path):
    def layers(x, first, bias, second):
        return tf.nn.conv2d(tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, first, 1, "SAME"), bias)), second, 1, "SAME")

    first, bias = weights(1, 1, 2, 8), np.ones(8, "float32")
    first[..., :2] = bias[:2] = 0
    saved(tmp_path / "in", layers, [first, bias, weights(1, 1, 8, 3)], [2, 2, 4])[1]()
    optihost.optimize(tmp_path / "in", plugins=[PRUNE]).save(tmp_path / "out")
    assert saved_shapes(tmp_path / "out") == saved_shapes(tmp_path / "in")


@pytest.mark.parametrize(("shape", "message"), [((4, 4, 3), "has 10 labels"), ((3, 8, 8), "channels last")])
def test_labels_or_images_that_do_not_fit_are_refused(tmp_path, shape, message):
    (labels := tmp_path / "labels.txt").write_text("\n".join(["background", *"abcdefghi"]))
    model, settings = built(shape, L.Flatten(), L.Dense(9)), {"jpeg_to_labels.labels": str(labels)}
    with pytest.raises(optihost.OptimizerError, match=message):
        optimized(model, tmp_path, JPEG, "portable", settings=settings)


def nearly_of_low_rank():
    model = built((256,), L.Dense(256, "relu"), L.Dense(8))
    random = np.random.default_rng(1)
    low = random.normal(0, 0.2, (256, 8)) @ random.normal(0, 0.2, (8, 256))
    model.layers[0].kernel.assign(low + random.normal(0, 1e-4, low.shape))
    return model


@TARGETS
def test_only_a_layer_that_the_budget_allows_is_factored(tmp_path, target):
    model, x = nearly_of_low_rank(), weights(3, 256) / 10
    out = optimized(model, tmp_path, FACTOR, target, enable=["factor_dense"], verify=True)

    assert [shape for shape in distinct_shapes(out) if len(shape) == 2] == [(8, 256), (256, 8), (256, 8)]
    got, expected = answer(out, x=x)["output_0"], model(x).numpy()
    assert np.linalg.norm(got - expected) < 0.01 * np.linalg.norm(expected)
    if target == "portable":
        assert_trains(out, x)


def test_tune_measures_the_factored_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        choices, "offered", lambda *given, real=choices.offered, **named: real(*given, **named)[:1]
    )  # the built-in ones follow
    nearly_of_low_rank().export(tmp_path / "in", verbose=False)
    attempts = optihost.tune(tmp_path / "in", plugins=[FACTOR], tolerance=0.05, budget=600).tuning.attempts
    [attempt] = [each for each in attempts if each.name == "factored dense layers"]
    assert attempt.gain is not None, attempt
