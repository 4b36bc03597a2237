"""Calibration: a plugin sees inner tensors on the user's samples, and `calibrate_ranges` turns them into an int8 model."""

import numpy as np
import pytest
from click.testing import CliRunner
from support import tf_run

import optihost
from optihost import Graph
from optihost.cli import cli
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()
RNG = np.random.default_rng(0)
LAYER = "x = Placeholder(dtype=float32, shape=<?, 1>)\np = MatMul(x, float32[1, 1]{2.0})\ny = Neg(p)"


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def seen(model, pick, samples, batch_size=2, **options):
    found = []

    def watch(graph, item):
        found.extend((value.node.op, array.tolist()) for value, array in item.samples(pick(graph), batch_size))

    optihost.optimize(model, plugins=[watch], passes=[], verify_inputs=samples, **options)
    return found


def test_a_plugin_gets_inner_and_fetched_values_batch_by_batch():
    found = seen(Graph.parse(LAYER), lambda graph: [graph["p"].output, graph["y"].output], {"x": [[1], [2], [3]]})
    assert found == [("Neg", [[-2], [-4]]), ("MatMul", [[2], [4]]), ("Neg", [[-6]]), ("MatMul", [[6]])]


def test_values_in_the_loops_and_branches_of_a_saved_model(tmp_path):
    module = tf.Module()
    module.step = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([], name="x"), tf.TensorSpec([], tf.bool, name="training")])
    def serve(x, training):
        x = tf.while_loop(lambda x: x < 8, lambda x: [x * module.step], [x])[0]
        return tf.cond(training, lambda: tf.sin(x), lambda: tf.negative(x))

    tf.saved_model.save(module, str(tmp_path), serve)
    found = seen(tmp_path, lambda graph: [node.output for node in graph.nodes("Mul", "Sin", "Neg")], {"x": [1, 5]})
    assert sorted(found) == [("Mul", 2), ("Mul", 4), ("Mul", 8), ("Mul", 10), ("Neg", -10), ("Neg", -8)]


def test_values_in_a_v1_loop():
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            tf.identity(
                tf.while_loop(lambda x: x < 8, lambda x: x * 3, [tf.compat.v1.placeholder("float32", [], "x")]), "y"
            )
    finally:
        tf.compat.v1.enable_control_flow_v2()
    found = seen(graph.as_graph_def(), lambda graph: [graph.nodes("Mul")[0].output], {"x": 1}, outputs="y")
    assert found == [("Mul", 3), ("Mul", 9)]


@pytest.mark.parametrize(
    ("samples", "message"),
    [(None, "needs sample inputs.*--verify-inputs"), ({"z": [1]}, "not an input"), ({"x": [[1, 2]]}, "has the shape")],
)
def test_missing_or_bad_samples(samples, message):
    with pytest.raises(optihost.InputError, match=message):
        optihost.optimize(Graph.parse(LAYER), enable="calibrate_ranges", verify_inputs=samples)


def ranges(samples, **settings):
    options = {"enable": "calibrate_ranges", "settings": {"calibrate_ranges": settings}}
    result = optihost.optimize(Graph.parse(LAYER), verify_inputs={"x": samples.reshape(-1, 1)}, **options)
    marks = result.graph.nodes("FakeQuantWithMinMaxVars")
    return [tuple(float(value.constant) for value in node.inputs[1:]) for node in marks]


def test_a_percentile_leaves_out_the_outliers_that_minmax_keeps():
    samples = np.concatenate([np.linspace(-1, 3, 2000), [1e6, -1e5]])
    assert ranges(samples, batch_size=500) == [(-1e5, 1e6), (-2e5, 2e6)]
    clipped = ranges(samples, method="percentile", percentile=99, batch_size=500)
    np.testing.assert_allclose(clipped[0], np.percentile(samples, [1, 99]), rtol=0.02)
    assert ranges(np.array([1, np.inf])) == [] and ranges(np.array([np.nan, 1]), batch_size=1) == []


def convolutional():
    """A model, and samples for it."""
    text = """
        x = Placeholder(dtype=float32, shape=<1, 8, 8, 4>)
        c = Conv2D(x, f, strides=[1, 1, 1, 1], padding="SAME")
        biased = BiasAdd(c, b)
        active = Relu(biased)
        summed = AddV2(active, x)
        flat = Reshape(summed, [1, 256])
        y = MatMul(flat, w)
    """
    return Graph.parse(text, f=normal(3, 3, 4, 4), b=normal(4), w=normal(256, 5)), normal(20, 8, 8, 4)


@pytest.mark.filterwarnings("ignore::UserWarning:tensorflow")
def test_the_tflite_converter_makes_int8_kernels_of_the_marks():
    graph, samples = convolutional()
    options = {"outputs": "y", "target": "tflite", "enable": "calibrate_ranges", "verify_inputs": {"x": samples}}
    marked = optihost.optimize(graph, verify=True, **options).to_proto(tf.compat.v1.GraphDef)
    function = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(marked, name=""), []).prune("x:0", "y:0")
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    assert_computes_in_int8(converter.convert(), graph, samples)


@pytest.mark.filterwarnings("ignore::UserWarning:tensorflow")
def test_a_calibrated_tflite_file_computes_in_int8(tmp_path, monkeypatch):
    graph, samples = convolutional()
    graph.save(tmp_path / "model.pb")
    np.savez(tmp_path / "samples.npz", x=samples)
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(
        cli, "optimize model.pb -o model.tflite --enable calibrate_ranges --verify-inputs samples.npz"
    )
    assert done.exit_code == 0, done.output
    assert_computes_in_int8((tmp_path / "model.tflite").read_bytes(), graph, samples)


def assert_computes_in_int8(content, graph, samples):
    interpreter = tf.lite.Interpreter(model_content=content)
    types = {each["index"]: each["dtype"] for each in interpreter.get_tensor_details()}
    kernels = {each["op_name"]: types[each["outputs"][0]] for each in interpreter._get_ops_details()}
    assert [kernels[name] for name in ("CONV_2D", "ADD", "FULLY_CONNECTED")] == [np.int8] * 3
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], samples[:1])
    interpreter.invoke()
    [expected] = tf_run(graph, {"x": samples[:1]}, ["y"])
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()
