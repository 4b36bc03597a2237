"""What TFLite's converter or LiteRT would get wrong, or refuse, gives TensorFlow's answer."""

import numpy as np
import pytest
from support.saved_models import spec, tf

import optihost
from optihost import runtimes

pytestmark = pytest.mark.filterwarnings("error::optihost.OptihostWarning")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def assert_same_answers(function, shape, *requests, tolerance=1e-5):
    """Returns the file's interpreter."""
    traced = tf.function(function, input_signature=[spec(*shape)], autograph=False)
    tf.saved_model.save(tf.Module(), "model", traced)
    optihost.optimize("model", target="tflite", convert=True).save("out.tflite")
    program = runtimes.load_converted("out.tflite")
    for x in requests:
        answers = program.run("serving_default", {"x": x})
        for key, expected in traced(x).items():
            assert answers[key].shape == expected.shape
            np.testing.assert_allclose(answers[key], expected.numpy(), atol=tolerance, rtol=1e-5)
    return program._interpreter


@pytest.mark.parametrize("shape", [(None, None), (2, 3), ()])
def test_the_sine_of_a_large_number(shape):
    x = np.float32([[0.3, -4e6, 7e8], [1.7e12, -3e20, 3e38]])
    requests = {(None, None): [x, x[:0], x[1:]], (2, 3): [x], (): [np.array(x[1, 0])]}[shape]

    def waves(x):
        return {"sine": tf.sin(x), "cosine": tf.cond(tf.reduce_sum(x) > 0, lambda: tf.cos(x), lambda: -tf.cos(x))}

    assert_same_answers(waves, shape, *requests)


def test_the_sine_of_a_layer_that_hands_on_a_large_number():
    weights = np.eye(16, 4, dtype=np.float32) * 2
    assert_same_answers(lambda x: {"y": tf.sin(x @ weights)}, (None, 16), normal(2, 16) * np.float32(1e12))


def test_keys_that_differ_from_a_name_only_in_case():
    def summary(x):
        return {"mean": tf.reduce_mean(x, 1), "fill": tf.fill(tf.shape(x), x[0, 0]), "X": -x, "y": x + 1, "Y": x * 2}

    assert_same_answers(summary, (None, 3), normal(2, 3))


@pytest.mark.parametrize(("rows", "step"), [(1, -1), (None, -1), (None, 1)])
def test_a_state_goes_between_no_row_and_one(rows, step):
    def repeated(x):
        def body(i, state):
            return i + 1, state[1:] * 2 if step < 0 else tf.concat([state, tf.ones([1, 3])], 0)

        shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
        count, state = tf.while_loop(lambda i, _: i < 3, body, (0, x), shapes)
        return {"y": tf.concat([state, x], 0), "count": count}

    assert_same_answers(repeated, (rows, 3), *(normal(each, 3) for each in ([rows] if rows else [1, 0, 5, 1])))


@pytest.mark.parametrize("other", [lambda x: tf.nn.gelu(x, True), lambda x: tf.exp(-x), lambda x: tf.tanh(x / 2)])
def test_a_gelu_whose_steps_something_else_takes_too(other):
    assert_same_answers(lambda x: {"y": tf.nn.gelu(x) + other(x)}, (None, 3), normal(4, 3))


def test_new_axes_among_open_sizes():
    def slices(x):
        n = tf.shape(x)[0]
        found = [x[None], x[None, None, :, :], x[..., None], x[1, None, ..., None, ::-1], x[:, None, n - 1 :, 0, None]]
        return {f"y{at}": each for at, each in enumerate(found)}

    assert_same_answers(slices, (None, None, 3), normal(2, 4, 3), normal(3, 5, 3))


@pytest.mark.parametrize("rows", [None, 3])
def test_a_slice_that_ends_at_zero(rows):
    def slices(x):
        found = [x[:0], x[:, :0], x[..., -1:0], x[:, 1:0, None], x[:, -1, :0], tf.reduce_sum(x[:, :0], 1) + x[:, 0]]
        return {f"y{at}": each + 1 for at, each in enumerate(found)}

    assert_same_answers(slices, (None, rows, 4), normal(2, 3, 4), normal(1, 3, 4))


def test_bytes_are_compared():
    def compared(x):
        a, b = tf.unstack(tf.cast(x, tf.uint8))
        return {each.__name__: tf.cast(each(a, b), tf.float32) for each in (tf.equal, tf.not_equal, tf.less)}

    assert_same_answers(compared, (2, 3), np.float32([[0, 255, 7], [200, 255, 6]]))


def test_a_single_text_as_input():
    traced = tf.function(lambda x: {"y": tf.fill([2], x)}, input_signature=[tf.TensorSpec((), tf.string, "x")])
    tf.saved_model.save(tf.Module(), "model", traced)
    optihost.optimize("model", target="tflite", convert=True).save("out.tflite")
    program = runtimes.load_converted("out.tflite")
    for text in (b"word", b"", b"\xff\x00"):
        assert program.run("serving_default", {"x": np.array(text, object)})["y"].tolist() == [text, text]


def test_suppression_takes_the_first_of_equal_scores():
    def selected(x):
        common = {"boxes": x[:, :4], "scores": x[:, 4], "max_output_size": 9, "iou_threshold": 0.3}
        first, _ = tf.raw_ops.NonMaxSuppressionV4(**common, score_threshold=-1.0)
        second, scores, _ = tf.raw_ops.NonMaxSuppressionV5(**common, score_threshold=-1.0, soft_nms_sigma=0.0)
        third = tf.image.non_max_suppression(**common)
        return {"first": first, "second": second, "scores": scores, "third": third}

    requests = [np.concatenate([normal(rows, 4), normal(rows, 1).round()], 1) for rows in (40, 6, 1, 0)]
    assert_same_answers(selected, (None, 5), *requests)


@pytest.mark.parametrize("threshold", [0.5, 0.0, 1.0, None])
def test_suppression_keeps_a_box_whose_overlap_is_the_threshold(threshold):
    def selected(x):
        overlap = tf.clip_by_value(x[-1, 4], 0, 1) if threshold is None else threshold
        common = {"boxes": x[:, :4], "scores": x[:, 4], "max_output_size": 9, "iou_threshold": overlap}
        scored = tf.raw_ops.NonMaxSuppressionV5(**common, score_threshold=-1.0, soft_nms_sigma=0.0)
        return {"plain": tf.image.non_max_suppression(**common), "scored": scored[0]}

    boxes = [[0, 0, 4, 4, 9], [0, 0, 4, 2, 8], [0, 0, 4, 4, 7], [0, 0, 3, 4, 6], [7, 7, 7, 7, 5], [5, 5, 6, 6, 4]]
    requests = [np.float32([*boxes, [8, 8, 9, 9, last]]) for last in (0, 0.25, 0.5, 0.75, 1)]
    assert_same_answers(selected, (None, 5), *requests)


def test_causal_attention_of_any_batch_and_length():
    keras = pytest.importorskip("keras")
    x = keras.Input((None, 8), name="x")
    model = keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    model.save("model.keras")
    optihost.optimize("model.keras", target="tflite", convert=True).save("out.tflite")
    program = runtimes.load_converted("out.tflite")
    for x in (normal(2, 5, 8), normal(1, 1, 8), normal(3, 2, 8)):
        np.testing.assert_allclose(program.run("serving_default", {"x": x})["output_0"], model(x), atol=1e-5)


def test_a_sum_of_no_terms():
    assert_same_answers(lambda x: {"y": tf.reduce_sum(x, 1)}, (1, None, 4), normal(1, 3, 4), normal(1, 0, 4))


def test_a_convolution_whose_weights_have_a_lopsided_range():
    mark, kernel = tf.quantization.fake_quant_with_min_max_vars, normal(3, 3, 8, 16) / 5

    def network(x):
        return {"y": mark(tf.nn.conv2d(mark(x, -3.0, 3.0), mark(kernel, -0.8, 0.6), 1, "SAME"), -8.0, 8.0)}

    assert_same_answers(network, (None, 5, 5, 8), normal(2, 5, 5, 8), tolerance=0.13)
