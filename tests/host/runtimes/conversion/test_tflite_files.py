"""A TFLite file is as small as was asked, and has the signatures, the state and the ends that were asked for."""

import os
import shlex
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from support.saved_models import spec, tf, v1

import optihost
from optihost import InputError, OptihostWarning, VerificationError, runtimes
from optihost.cli import cli
from optihost.models.freezing.reach import Reach
from optihost.ops.targets.profiles import PROFILES
from optihost.runtimes.conversion import obstacles, worker

pytestmark = pytest.mark.filterwarnings("error::optihost.OptihostWarning")
mark = tf.quantization.fake_quant_with_min_max_vars


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape, scale=1.0):
    return np.random.default_rng(sum(shape)).normal(0, scale, shape).astype(np.float32)


def save(function, *shape, dtype=tf.float32):
    traced = tf.function(lambda x: {"y": function(x)}, input_signature=[spec(*shape, dtype=dtype)], autograph=False)
    tf.saved_model.save(tf.Module(), "model", traced)


def convert(source="model", **options):
    result = optihost.optimize(source, target="tflite", convert=True, **options)
    result.save("out.tflite")
    return result


def run(x, signature="serving_default"):
    [y] = runtimes.load_converted("out.tflite").run(signature, {"x": x}).values()
    return y


def error(got, want):
    return np.abs(got - want).max() / np.abs(want).max()


def interpreter():
    return runtimes.load_converted("out.tflite")._interpreter


def weight_types():
    """Of the layers, in order."""
    loaded = interpreter()
    types = {each["index"]: np.dtype(each["dtype"]).name for each in loaded.get_tensor_details()}
    layers = (each for each in loaded._get_ops_details() if each["op_name"] in ("CONV_2D", "FULLY_CONNECTED"))
    return [types[each["inputs"][1]] for each in layers]


@pytest.mark.parametrize(
    ("name", "share"), [("int8_weights", 0.33), ("quantize_weights", 0.3), ("float16_weights", 0.55)]
)
def test_small_weights_stay_small_and_the_arithmetic_stays_in_float(name, share):
    table, kernel, dense = normal(300, 64), normal(3, 3, 64, 32), normal(32, 256)
    save(lambda x: tf.nn.conv2d(tf.gather(table, x), kernel, 1, "SAME") @ dense, None, 4, 4, dtype=tf.int32)
    result = convert(enable=name)
    assert os.path.getsize("out.tflite") < share * (table.nbytes + kernel.nbytes + dense.nbytes)
    assert [(each.status, each.tolerance) for each in result.verification.outputs] == [("passed", 1e-4)]


def test_a_weight_that_is_excluded_keeps_its_digits():
    first, second = normal(64, 64), normal(64, 65)
    save(lambda x: tf.matmul(tf.tanh(x @ first), second, name="head"), 1, 64)
    convert(enable="int8_weights", settings={"int8_weights.exclude": "head"})
    assert second.T.tobytes() in open("out.tflite", "rb").read()  # noqa: SIM115
    assert os.path.getsize("out.tflite") < second.nbytes + first.nbytes * 0.6


def trained_with_ranges(bits=8, narrow_range=True):
    kernel, dense = normal(3, 3, 3, 32, scale=0.3), normal(32, 256, scale=0.2)
    reach = np.abs(kernel).max((0, 1, 2))

    def network(x):
        rounded = tf.quantization.fake_quant_with_min_max_vars_per_channel(kernel, -reach, reach, bits, True)
        x = mark(tf.nn.relu6(tf.nn.conv2d(mark(x, -4.0, 4.0, bits), rounded, 1, "SAME")), 0.0, 6.0, bits)
        x = mark(tf.reduce_mean(x, [1, 2]), 0.0, 3.0, bits)
        return mark(x @ mark(dense, -0.8, 0.8 if narrow_range else 0.6, bits, narrow_range), -4.0, 4.0, bits)

    save(network, None, 8, 8, 3)
    return network


@pytest.mark.parametrize("enable", [(), "calibrate_ranges"])
def test_a_quantization_aware_model_uses_its_own_ranges(enable):
    network, x = trained_with_ranges(), normal(4, 8, 8, 3)
    result = convert(verify=True, enable=enable, verify_inputs={"x": x} if enable else None)
    assert weight_types() == ["int8", "int8"] and error(run(x), network(x)) < 0.03
    assert enable or 0.005 < result.verification.outputs[0].tolerance < 0.15


def test_the_steps_excuse_no_other_model():
    network = trained_with_ranges()
    convert()
    save(lambda x: network(x) * 1.2, None, 8, 8, 3)
    with pytest.raises(VerificationError):
        optihost.verify("model", "out.tflite")


@pytest.mark.parametrize("other", [{"bits": 4}, {"bits": 12}, {"narrow_range": False}])
def test_ranges_that_do_not_suit_its_kernels_are_still_right(other):
    network, x = trained_with_ranges(**other), normal(4, 8, 8, 3)
    convert()
    assert error(run(x), network(x)) < 8 / 2 ** other.get("bits", 8)


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_integer_ends(kind):
    network, x = trained_with_ranges(), normal(4, 8, 8, 3)
    assert convert(integer_ends=kind).verification.checked
    ends = [*interpreter().get_input_details(), *interpreter().get_output_details()]
    assert [np.dtype(each["dtype"]).name for each in ends] == [kind, kind] and error(run(x), network(x)) < 0.03


def test_integer_ends_are_refused_where_the_model_is_in_float():
    network = trained_with_ranges()
    save(lambda x: tf.sin(network(x)), None, 8, 8, 3)
    with pytest.raises(InputError):
        convert(integer_ends="int8")
    save(tf.tanh, 3)
    with pytest.raises(InputError, match="is for a model in 8 bits"):
        convert(integer_ends="int8")
    with pytest.raises(InputError, match="needs a model in 8 bits"), pytest.warns(OptihostWarning):
        convert(integer_ends="int8", enable="int8_arithmetic", verify_inputs={"x": normal(8, 3)})


def candidates(request, path, samples):
    """For each quantizer, with one layer, the others and all: how many are in 8 bits, and whether the error is small."""
    from optihost.runtimes.conversion.tflite import files, quantizers

    found = {}
    for quantizer in quantizers.quantizers(request, path, samples):
        names, want = list(quantizer.layers), runtimes.load_converted(path).run(*samples[0])["y"]
        for chosen in (names[:1], names[1:], names):
            quantizer.write(chosen, other := path.with_stem("other"))
            file = files.LiteFile(other.read_bytes())
            layers = list(quantizers._layers(file, files.INT8, ["GATHER"]))
            got = runtimes.load_converted(other).run(*samples[0])["y"]
            found.setdefault(quantizer.name, []).append((len(layers), 0 < error(got, want) < 0.05))
    return found


@pytest.mark.parametrize("kind", ["calibrated ranges", "rows scaled in each request"])
def test_a_quantizer_takes_only_the_chosen_layers(kind, monkeypatch):
    from optihost.runtimes.quantizers import Sample

    if kind == "calibrated ranges":
        kernels, inputs = (
            [normal(3, 3, 8, 8, scale=scale) for scale in (0.1, 0.2, 0.3)],
            [normal(2, 6, 6, 8), normal(1, 5, 5, 8)],
        )
        layer = lambda x, at: tf.nn.relu(tf.nn.conv2d(x, kernels[at], 1, "SAME"))  # noqa: E731
        save(lambda x: layer(layer(layer(x, 0) + x, 1), 2), None, None, None, 8)
    else:
        inputs = [np.int32([[1, 7, 30]])]
        network = lambda x: tf.tanh(tf.gather(normal(40, 64), x) @ normal(64, 48, scale=0.1)) @ normal(48, 32)  # noqa: E731
        save(network, None, None, dtype=tf.int32)
    found = {}

    def try_them(request, path, *others):
        found.update(candidates(request, path, [Sample("serving_default", {"x": x}) for x in inputs]))

    monkeypatch.setattr("optihost.verification.conversion.quantize", try_them)
    convert(enable="int8_arithmetic", verify_inputs={"x": inputs[0]})
    assert found == {kind: [(1, True), (2, True), (3, True)]}


def test_a_model_with_a_loop_is_not_given_to_the_calibrator_which_would_crash():
    kernel, dense = normal(3, 16, 64, scale=0.1), normal(64, 64, scale=0.1)
    save(
        lambda x: tf.scan(lambda h, row: tf.tanh(h[None] @ dense + row)[0], tf.nn.conv1d(x, kernel, 1, "SAME")[0]),
        1,
        200,
        16,
    )
    with warnings.catch_warnings(action="ignore", category=OptihostWarning):  # it may be no faster on this processor
        result = convert(enable="int8_arithmetic", verify_inputs={"x": normal(4, 200, 16)}, verify=True)
    assert result.report.figures["8-bit arithmetic"]["candidates"] >= 1


def test_signatures_share_their_weights_and_their_state():
    module, x = tf.Module(), normal(1, 64)
    module.w, module.total = tf.Variable(normal(64, 64)), tf.Variable(tf.zeros([1, 64]))
    functions = {
        "add": lambda x: {"y": module.total.assign(module.total + x @ module.w)},
        "peek": lambda x: {"y": module.total + x @ module.w},
        "other": lambda x: {"y": -x},
    }
    traced = {
        key: tf.function(each, input_signature=[spec(None, 64)], autograph=False) for key, each in functions.items()
    }
    tf.saved_model.save(module, "model", traced)
    options = {"signatures": "add,peek", "input_shapes": {"x": [1, 64]}, "verify": True}
    assert len(convert(**options).verification.outputs) == 2
    program = runtimes.load_converted("out.tflite")
    answers = [program.run(key, {"x": x})["y"] for key in ("peek", "add", "peek")]
    assert sorted(program.signatures) == ["add", "peek"] and os.path.getsize("out.tflite") < 1.8 * 4 * 64 * 64 + 4000
    np.testing.assert_allclose(answers, [times * x @ module.w.numpy() for times in (1, 1, 2)], atol=1e-4)
    convert(**options, rename={"x": "rows"})
    assert list(runtimes.load_converted("out.tflite").inputs("peek")) == ["rows"]
    with pytest.raises(InputError, match="a cut is for one signature"):
        convert(signatures="add,peek", outputs="y")


def test_signatures_may_share_a_placeholder():
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None])
        describe = v1.saved_model.predict_signature_def
        signatures = {"sine": describe({"x": x}, {"y": tf.sin(x)}), "both": describe({"x": x}, {"y": tf.sin(x) + x})}
        builder = v1.saved_model.Builder("model")
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    convert()
    x = normal(3)
    np.testing.assert_allclose([run(x, "sine"), run(x, "both")], [np.sin(x), np.sin(x) + x], atol=1e-5)


def test_a_stateful_keras_file_carries_its_state():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((1, 4), batch_size=2, name="x"), keras.layers.LSTM(5, stateful=True)])
    model.save("model.keras")
    convert("model.keras", verify=True)
    program, steps = runtimes.load_converted("out.tflite"), normal(3, 2, 1, 4)
    answers = [program.run("serving_default", {"x": x})["output_0"] for x in steps]
    np.testing.assert_allclose(answers, [model(x) for x in steps], atol=1e-5)


def test_the_lstms_of_keras_3_are_fused_if_that_is_asked_for():
    layers = pytest.importorskip("keras").layers
    stack = [layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.LSTM(5), layers.Dense(2)]
    model, x = pytest.importorskip("keras").Sequential([layers.Input((6, 3), name="x"), *stack]), normal(2, 6, 3)
    model.export("model", verbose=False)
    assert convert(fused_lstm=True, input_shapes={"x": x.shape}, verify=True).verification.checked
    ops = [each["op_name"] for each in interpreter()._get_ops_details()]
    assert ops.count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 3 and "WHILE" not in ops
    np.testing.assert_allclose(run(x), model(x), atol=1e-5)
    save(tf.tanh, 3)
    with pytest.raises(InputError, match="found no LSTM"):
        convert(fused_lstm=True)


def test_ops_of_tensorflow_are_kept_if_that_is_asked_for():
    save(lambda x: tf.map_fn(tf.math.erf, x), None, None)
    with pytest.raises(InputError, match=r"Erf.*--tensorflow-ops"):
        convert()
    with pytest.warns(OptihostWarning, match=r"not verified: it needs the Flex delegate for .*Erf"):
        assert b"FlexErf" in convert(tensorflow_ops=True).to_bytes()
    save(tf.tanh, 3)
    assert convert(tensorflow_ops=True).verification.checked


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_a_refusal_comes_before_the_converter_and_its_cuts_convert(target, monkeypatch):
    def network(x):
        hidden = tf.nn.relu(x @ normal(3, 3) + 1.0)
        return tf.tanh(tf.math.digamma(hidden + 1) * hidden + tf.math.digamma(normal(3) ** 2))

    save(network, None, 3)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "call", lambda *arguments, **keywords: pytest.fail("the converter started"))
        said = " ".join(CliRunner().invoke(cli, ["optimize", "model", "-o", f"out.{target}"]).stderr.split())
    assert "cannot convert Digamma (node 'Digamma')." in said
    words = shlex.split(said[said.index(" --") :].partition("Or ")[0])
    for flag in ("--outputs", "--inputs"):
        done = CliRunner().invoke(cli, ["optimize", "model", "-o", f"out.{target}", flag, words[words.index(flag) + 1]])
        assert (done.exit_code, done.stderr) == (0, "")


@pytest.mark.parametrize("target", ["onnx", "tflite"])
def test_an_op_that_the_converter_may_get_rid_of_is_not_refused_ahead(target):
    def obstacles_in(function):
        with tf.Graph().as_default() as traced:
            tf.identity(function(v1.placeholder(tf.float32, [2, 2])), "y")
        tf.io.write_graph(traced, ".", "model.pb", as_text=False)
        return [node.op for node in obstacles.lacking(Reach(optihost.Graph.load("model.pb"), ["y"]), PROFILES[target])]

    digamma = tf.math.digamma
    called = tf.function(lambda x: digamma(x), autograph=False)
    assert obstacles_in(called) == obstacles_in(lambda x: tf.map_fn(digamma, x)) == ["Digamma"]
    assert not obstacles_in(lambda x: x + tf.raw_ops.ZerosLike(x=digamma(x)))
    assert not obstacles_in(lambda x: x + called(tf.ones(2)))
    assert not obstacles_in(lambda x: tf.cond(tf.constant(True), lambda: x, lambda: digamma(x)))


def test_a_gradient_converts():
    save(lambda x: tf.gradients(tf.sqrt(tf.sigmoid(x)), x)[0], 3)
    convert()
    np.testing.assert_allclose(run(np.zeros(3, np.float32)), 0.125 / 0.5**0.5, rtol=1e-5)


@pytest.mark.parametrize("shape", [(None, None), (None,)])
@pytest.mark.parametrize("ending", [tf.identity, lambda frames: tf.reduce_sum(frames, -2)], ids=["frames", "sum"])
def test_a_drawn_signal_is_longer_than_a_window(shape, ending):
    save(lambda x: ending(tf.signal.frame(x, 400, 160)), *shape)
    assert convert().verification.checked
    save(lambda x: ending(tf.signal.frame(x, 400, 160) * 2), *shape)
    with pytest.raises(VerificationError):
        optihost.verify("model", "out.tflite")


def test_empty_answers_verify_nothing():
    save(lambda x: tf.signal.frame(x, 400, 160), None, None)
    with pytest.warns(OptihostWarning, match="not verified: it is empty"):
        convert(verify_inputs={"x": normal(1, 100)})


@pytest.mark.parametrize("bits", [2, 4])
def test_coarse_steps_excuse_no_other_model(bits):
    weights = normal(64, 64, scale=0.2)
    network = lambda x: mark(mark(x, -1.0, 1.0, bits) @ mark(weights, -0.6, 0.6, bits), -3.0, 3.0, bits)  # noqa: E731
    save(network, None, 64)
    assert convert(verify=True).verification.checked
    save(lambda x: network(x) * 1.05, None, 64)
    with pytest.raises(VerificationError):
        optihost.verify("model", "out.tflite")


def test_inputs_within_one_step_verify_nothing():
    weights = normal(64, 64, scale=0.2)
    save(lambda x: mark(mark(x, 0.0, 255.0) @ mark(weights, -0.6, 0.6, 8, True), -600.0, 600.0), None, 64)
    with pytest.warns(OptihostWarning, match="not verified: its quantizers' steps"):
        convert()
    assert convert(verify_inputs={"x": np.abs(normal(4, 64, scale=80))}).verification.checked


def test_quantize_and_dequantize_gives_ranges_or_is_refused():
    weights, x = normal(64, 64, scale=0.2), normal(3, 64)

    def network(x, bits=8):
        def rounded(x, most):
            return tf.quantization.quantize_and_dequantize_v2(x, -most, most, True, bits, True, narrow_range=True)

        return rounded(rounded(x, 3.0) @ rounded(weights, 0.6), 6.0) + tf.sin(x) @ normal(64, 64, scale=0.1)

    save(network, None, 64)
    convert()
    assert sorted(weight_types()) == ["float32", "int8"] and error(run(x), network(x)) < 0.03
    save(lambda x: network(x, 3), None, 64)
    with pytest.raises(InputError, match="with other than 8 bits"):
        convert()


def test_a_constant_beside_small_weights_is_not_rounded():
    weights, floors = normal(64, 64), np.float32([1e-7, 1] * 32)
    save(lambda x: (tf.square(x @ weights) + 1) * floors, None, 64)
    convert(enable="int8_weights")
    np.testing.assert_array_equal(run(np.zeros((1, 64), np.float32)), [floors])


def test_a_fused_lstm_does_not_clip_its_cell():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((60, 1), name="x"), keras.layers.LSTM(4)])
    model.set_weights([np.repeat([[0.0, 0, 1, 0]], 4, 1), np.zeros((4, 16)), np.repeat([9.0, 9, 0, 9], 4)])
    model.export("model", verbose=False)
    x = np.float32([[[3]] * 35 + [[-3]] * 25])
    convert(fused_lstm=True, input_shapes={"x": x.shape}, verify=False)
    np.testing.assert_allclose(run(x), model(x), atol=1e-4)


def test_a_fused_lstm_shares_its_state_with_no_other_zeros():
    keras = pytest.importorskip("keras")
    layers, x = keras.layers, normal(1, 6, 3)
    model = keras.Sequential([keras.Input((6, 3), name="x"), layers.LSTM(4, return_sequences=True), layers.GRU(4)])
    model.export("model", verbose=False)
    convert(fused_lstm=True, input_shapes={"x": x.shape}, verify=False)
    np.testing.assert_allclose(run(x), model(x), atol=1e-5)


def test_a_signature_without_samples_is_not_quantized_blindly():
    weights = normal(64, 64)
    first = tf.function(lambda x: {"y": x @ weights}, input_signature=[spec(None, 64)], autograph=False)
    second = tf.function(lambda u: {"y": u @ weights.T}, input_signature=[tf.TensorSpec([None, 64])], autograph=False)
    tf.saved_model.save(tf.Module(), "model", {"first": first, "second": second})
    with pytest.raises(InputError, match="no samples for the signature 'second'"):
        convert(enable="int8_arithmetic", verify_inputs={"x": normal(8, 64)})


def test_a_drawn_signal_is_as_long_as_the_layers_after_its_frames_need():
    save(lambda x: tf.nn.conv1d(tf.signal.frame(x, 400, 160), normal(3, 400, 2), 1, "VALID"), None, None)
    assert convert().verification.checked


@pytest.mark.parametrize("ending", [tf.nn.softmax, lambda x: tf.reduce_mean(x, 1)], ids=["softmax", "mean"])
def test_what_only_integer_kernels_round_is_allowed_for(ending):
    weights = np.abs(normal(64, 64, scale=0.2))
    network = lambda x: ending(mark(mark(x, -1.0, 1.0) @ mark(weights, -0.6, 0.6, 8, True), -6.0, 6.0))  # noqa: E731
    save(network, None, 64)
    assert convert(verify=True).verification.checked
    save(lambda x: network(-x), None, 64)
    with pytest.raises(VerificationError):
        optihost.verify("model", "out.tflite")


def test_an_integer_end_that_an_op_reads_as_floats_is_refused():
    network = trained_with_ranges()

    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 9.0)]):
            return network(x)

    save(checked, None, 8, 8, 3)
    with pytest.raises(InputError, match="LESS reads an input or an output as floats"):
        convert(integer_ends="int8", verify=False)
