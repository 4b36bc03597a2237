"""To ONNX and TFLite with the real converters, and checked in the real runtimes."""

import json
import os
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from support import assert_same, tf_run
from support.saved_models import spec, tf, v1, weights
from tensorflow.python.ops import control_flow_util

import optihost
from optihost import Graph, InputError, OptihostWarning, VerificationError, runtimes
from optihost.cli import cli
from optihost.runtimes.conversion import worker
from optihost.runtimes.fetching import fetch_model

pytest.importorskip("tf2onnx")
pytest.importorskip("onnxruntime")

both = pytest.mark.parametrize("target", ["onnx", "tflite"])
X = weights(2, 3)
SMALL = "x = Placeholder(dtype=float32, shape=<?, 3>)\ncopy = Identity(x)\ny = Tanh(copy)"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    return CliRunner().invoke(cli, line.split())


def caller(path):
    program = runtimes.load_converted(path)
    return lambda **values: program.run(next(iter(program.signatures), None), values)


def save(function, *specs, **held):
    module = tf.Module()
    module.held = held
    tf.saved_model.save(module, "model", tf.function(function, input_signature=specs, autograph=False))
    return "model"


@both
def test_a_saved_model_keeps_its_keys_and_its_unused_input(target):
    w = tf.Variable(weights(3, 2))
    save(lambda x, unused: {"the scores": tf.nn.gelu(x @ w), "copy": x}, spec(None, 3), spec(None), w=w)
    done = command(f"optimize model -o out.{target} --verify --report report.json")
    assert (done.exit_code, done.stderr) == (0, "")
    results = caller(f"out.{target}")(x=X, unused=X[0])
    assert results.keys() == {"the scores", "copy"}
    np.testing.assert_allclose(results["the scores"], tf.nn.gelu(X @ w), atol=1e-5)
    with open("report.json") as file:
        report = json.load(file)
    assert report["verification"] and report["after"]["bytes"] == os.path.getsize(f"out.{target}")


@both
def test_a_graph_converts_to_the_same_bytes_each_time_and_verify_reads_the_file(target):
    result = optihost.optimize(Graph.parse(SMALL), target=target, convert=True)
    optihost.optimize(Graph.parse(SMALL)).save(f"out.{target}")
    with open(f"out.{target}", "rb") as file:
        assert file.read() == result.to_bytes()
    np.testing.assert_allclose(caller(f"out.{target}")(x=X)["y"], np.tanh(X), atol=1e-5)
    assert optihost.verify(Graph.parse(SMALL), f"out.{target}").checked
    with pytest.raises(VerificationError):
        optihost.verify(Graph.parse(SMALL.replace("Tanh", "Sin")), f"out.{target}")


@both
def test_a_graph_is_cut_at_its_inputs_and_a_default_stays_a_default(target):
    text = SMALL + "\nscale = PlaceholderWithDefault(2.0, shape=<>)\nz = Mul(y, scale)"
    optihost.optimize(Graph.parse(text), inputs="y", outputs="z", target=target, convert=True).save(f"out.{target}")
    np.testing.assert_array_equal(caller(f"out.{target}")(y=X)["z"], X * 2)


@both
def test_an_op_that_the_converter_lacks_is_named_and_nothing_is_written(target):
    Graph.parse(SMALL.replace("Tanh", "Cholesky")).save("in.pb")
    done = command(f"optimize in.pb -o out.{target}")
    assert done.exit_code == 2 and "Cholesky" in done.stderr and "--outputs" in done.stderr
    assert os.listdir() == ["in.pb"]


def test_a_result_that_the_runtime_cannot_load_is_not_written():
    with pytest.raises(InputError, match=r"ONNX Runtime does not load.*Tan"):
        optihost.optimize(Graph.parse(SMALL.replace("Tanh", "Tan").replace("32", "64"))).save("out.onnx")
    assert not os.listdir()


@both
def test_a_lookup_table_comes_with_its_file(target, tmp_path):
    (tmp_path / "words.txt").write_text("fold\nprune\nfuse\n")
    table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), -1)
    save(lambda word: {"id": table.lookup(word)}, spec(None, dtype=tf.string), table=table)
    assert command(f"optimize model -o out.{target}").exit_code == 0
    os.rename("model", "gone")
    assert caller(f"out.{target}")(word=np.array([b"fuse", b"what", b"fold"], object))["id"].tolist() == [2, -1, 0]


def test_state_is_kept_or_refused():
    total = tf.Variable([1.0])
    save(lambda x: {"total": total.assign(total + x)}, spec(1), total=total)
    done = command("optimize model -o out.onnx")
    assert done.exit_code == 2 and "keeps state" in done.stderr
    assert command("optimize model -o out.tflite --verify").exit_code == 0
    call = caller("out.tflite")
    assert [call(x=np.float32([2]))["total"].item() for _ in range(2)] == [3, 5]


def test_an_input_of_unknown_rank_is_not_taken_for_a_scalar():
    graph = Graph.parse("x = Placeholder(dtype=float32)\ny = Mul(x, 2.0)\nsize = Size(y)")
    optihost.optimize(graph, outputs="y,size").save("out.onnx")
    results = caller("out.onnx")(x=X)
    assert (results["y"].tolist(), results["size"]) == ((X * 2).tolist(), 6)


def test_large_weights_come_through_as_initializers():
    w = weights(3, 2**13)
    optihost.optimize(Graph.parse(SMALL + "\nz = MatMul(y, w)", w=w)).save("out.onnx")
    assert list(runtimes.load_converted("out.onnx").inputs(None)) == ["x"]
    np.testing.assert_allclose(caller("out.onnx")(x=X)["z"], np.tanh(X) @ w, atol=1e-5)


def test_variables_without_values_are_refused():
    with tf.Graph().as_default() as graph:
        tf.multiply(v1.placeholder("float32", [1], "x"), v1.get_variable("w", []), "y")
    with pytest.raises(InputError, match="have no values"):
        optihost.optimize(graph.as_graph_def(), outputs="y", target="tflite", convert=True)


def test_a_pinned_shape_reaches_a_loop():
    save(lambda x: {"y": tf.map_fn(tf.tanh, x)}, spec(None, None))
    done = command("optimize model -o out.tflite")
    assert done.exit_code == 2 and "pin every size of x" in done.stderr
    assert command("optimize model -o out.tflite --input-shape x=2,3").exit_code == 0
    np.testing.assert_allclose(caller("out.tflite")(x=X)["y"], np.tanh(X), atol=1e-5)


def test_the_exported_form_is_tried_if_the_optimized_one_fails(monkeypatch):
    def refuse_graphs(function, request, *arguments, real=worker.call, **keywords):
        if request.path.endswith(".pb"):
            raise InputError("it fails")
        return real(function, request, *arguments, **keywords)

    monkeypatch.setattr(worker, "call", refuse_graphs)
    save(lambda x: {"y": tf.tanh(x)}, spec(None, 3))
    with pytest.warns(OptihostWarning, match="as it was exported"):
        optihost.optimize("model", target="onnx", convert=True).save("out.onnx")
    np.testing.assert_allclose(caller("out.onnx")(x=X)["y"], np.tanh(X), atol=1e-5)
    with pytest.raises(InputError, match="it fails"):  # the original has none of what was asked for
        optihost.optimize("model", target="onnx", convert=True, enable="float16_weights")


def test_a_wrong_target_or_a_missing_converter_is_refused_before_any_work(monkeypatch):
    assert "needs the target onnx" in command("optimize missing.pb -o out.onnx --target tflite").stderr
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install 'optihost[onnx]'" in command("optimize missing.pb -o out.onnx").stderr


def test_the_layers_of_a_tf_keras_file_are_fused_if_that_adds_no_state_or_is_asked_for():
    import onnx

    keras = pytest.importorskip("tf_keras")
    layers = [
        keras.layers.LSTM(3, return_sequences=True),
        keras.layers.LSTM(3, return_sequences=True),
        keras.layers.GRU(2),
    ]
    model, x = keras.Sequential([keras.Input((4, 3), name="x"), *layers]), weights(2, 4, 3)
    with warnings.catch_warnings(action="ignore"):
        model.save("model.h5")
    with fetch_model("model.h5") as exported, warnings.catch_warnings():
        warnings.simplefilter("error", OptihostWarning)
        for target in ("onnx", "tflite"):
            optihost.optimize(exported, target=target, convert=True, input_shapes={"x": x.shape}).save(f"out.{target}")
            call = caller(f"out.{target}")
            for _ in range(2):
                np.testing.assert_allclose(call(x=x)["output_0"], model(x), atol=1e-5)
        options = {"target": "tflite", "convert": True, "input_shapes": {"x": x.shape}}
        optihost.optimize(exported, enable="prepare_fused_lstms", **options).save("fused.tflite")
        with pytest.raises(optihost.VerificationError):
            optihost.verify(exported, "fused.tflite")
    never_reset = runtimes.load_converted("out.tflite")._interpreter.get_signature_runner()
    for _ in range(2):
        np.testing.assert_allclose(never_reset(x=x)["output_0"], model(x), atol=1e-5)
    assert [node.op_type for node in onnx.load("out.onnx").graph.node if node.op_type in ("LSTM", "GRU", "Loop")] == [
        "LSTM",
        "LSTM",
        "GRU",
    ]
    ops = [each["op_name"] for each in runtimes.load_converted("fused.tflite")._interpreter._get_ops_details()]
    assert ops.count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 2


def collect(index=lambda i, n: i, size=lambda n: n, start=0, stop=lambda n: n, **options):
    def function(x):
        n = tf.shape(x)[0]
        rows = tf.TensorArray(tf.float32, size(n), element_shape=[3], **options)
        _, rows = tf.while_loop(
            lambda i, _: i < stop(n), lambda i, rows: (i + 1, rows.write(index(i, n), tf.tanh(x[i]))), (start, rows)
        )
        return rows.stack()

    return function


def graph_of_loop(function, is_v1=False):
    with pytest.MonkeyPatch.context() as patch, tf.Graph().as_default() as graph:
        patch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", not is_v1)
        tf.identity(function(v1.placeholder(tf.float32, [None, 3], "x")), "y")
    return graph.as_graph_def().SerializeToString()


LOOPS = {
    "backwards": collect(index=lambda i, n: n - 1 - i),
    "a reversed scan": lambda x: tf.scan(lambda total, row: total * 0.5 + row, x, tf.zeros([3]), reverse=True),
    "an early stop": collect(stop=lambda n: tf.minimum(n, 2)),
    "a late start": collect(start=1),
    "in order": collect(),
    "one place twice": collect(index=lambda i, n: i // 2),
    "growing from two": collect(size=lambda n: 2, dynamic_size=True),
    "growing in order": collect(size=lambda n: 0, dynamic_size=True),
}


@pytest.mark.filterwarnings("error::optihost.OptihostWarning")
@pytest.mark.parametrize(
    ("name", "is_v1"), [*((name, False) for name in LOOPS), ("backwards", True), ("in order", True)]
)
def test_onnx_has_each_row_of_a_list_where_the_loop_wrote_it(name, is_v1):
    graph = graph_of_loop(LOOPS[name], is_v1)
    result = optihost.optimize(graph, outputs="y", target="onnx", convert=True)
    assert any("append_to_list" in each.rewrites for each in result.report.passes) == ("in order" not in name)
    result.save("out.onnx")
    for x in (weights(5, 3), weights(0, 3)):
        expected = tf_run(graph, {"x": x}, ["y"])
        assert_same(expected, tf_run(result.graph, {"x": x}, ["y"]))
        assert_same(expected, [caller("out.onnx")(x=x)["y"]], 1e-5)


@pytest.mark.parametrize("is_v1", [False, True])
def test_a_list_that_cannot_be_put_in_order_draws_a_warning_and_is_not_converted(is_v1):
    graph = graph_of_loop(collect(index=lambda i, n: 2 * i, size=lambda n: 0, dynamic_size=True), is_v1)
    with pytest.warns(OptihostWarning, match="fills its list in order"):
        optihost.optimize(graph, outputs="y", target="onnx", disable="check_target")
        with pytest.raises(InputError, match="fills its list in order"):
            optihost.optimize(graph, outputs="y", target="onnx", convert=True, verify=False)


def test_a_constant_that_is_fed_is_an_input_in_onnx_and_is_refused_in_a_graph():
    graph = Graph.parse("x = Const(float32[1, 3]{1, 2, 3})\ny = Tanh(x)")
    with pytest.raises(InputError, match="may ignore what is fed to a constant"):
        optihost.optimize(graph, inputs="x", target="onnx")
    with warnings.catch_warnings(action="error", category=OptihostWarning):
        optihost.optimize(graph, inputs="x", input_shapes={"x": [1, 3]}, target="onnx")
        optihost.optimize(graph, inputs="x", target="onnx", convert=True).save("out.onnx")
    np.testing.assert_allclose(caller("out.onnx")(x=X[:1])["y"], np.tanh(X[:1]), atol=1e-5)


@pytest.mark.parametrize("given", ["file://{}/inputs.npz", "~/inputs.npz", "misnamed.npz"])
def test_the_check_gets_the_supplied_inputs_or_says_that_it_did_not(given, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez("inputs.npz", x=X)
    np.savez("misnamed.npz", z=X)
    model = Graph.parse(f"{SMALL}\nother: float32<3>\nsum = AddV2(y, other)")
    result = optihost.optimize(model, target="onnx", convert=True, verify_inputs=given.format(tmp_path))
    assert any("the file gives the answers" in note for note in result.report.notes)
    fits = given != "misnamed.npz"
    assert ("Not supplied, so drawn from a seed: other" in result.verification.notes) == fits
    assert any("supplied inputs do not fit" in note for note in result.report.notes) != fits
