"""Verification passes what is the same, fails what is not, and never passes what it could not check."""

import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from support import cli, own_messages

import optihost
from optihost import Graph, InputError, api
from optihost.cli import cli as commands
from optihost.runtimes.tensorflow import runtime
from optihost.verification import VerificationError, verify

tf = runtime.tensorflow()
v1 = tf.compat.v1

X = "x = Placeholder(dtype=float32, shape=<?, 3>)\n"
WRONG = """
from optihost.patterns import op, rule, rules, var

@rule(op.Relu(var.x))
def drop_relu(x):
    return x

optihost_optimize = rules(drop_relu)
"""


def compare(a, b, **options):
    return verify(Graph.parse(a), Graph.parse(b), **options)


def statuses(verification):
    return {(output.name, output.where): output.status for output in verification.outputs}


def failure(a, b, **options):
    with pytest.raises(VerificationError) as caught:
        verify(*(Graph.parse(each) if isinstance(each, str) else each for each in (a, b)), **options)
    return caught.value


def test_it_reports_each_outputs_error_and_the_latency():
    result = compare(X + "y = Mul(x, 2.0)\nz = Neg(x)", X + "y = Mul(x, 2.00001)\nz = Neg(x)")
    y, z = result.outputs
    assert (y.status, z.error) == ("passed", 0) and y.error == pytest.approx(5e-6, rel=0.1)
    assert result.latencies[0].before > 0 and "latency" in result.lines()[-1]
    failure(X + "y = Mul(x, 2.0)", X + "y = Mul(x, 2.00001)", tolerance=1e-7)


@pytest.mark.parametrize(
    ("original", "other", "message"),
    [
        ("y = Relu(x)", "y = Identity(x)", r"error .* element \["),
        ("y = Neg(x)", "n = Neg(x)\ny = Cast(n, DstT=float64)", r"float64\[2, 3\], not float32"),
        ("y = Neg(x)", "n = Neg(x)\ny = ExpandDims(n, 0)", r"\[1, 2, 3\], not"),
        ("y = Neg(x)", "n = Neg(x)\ny = Reshape(n, int32[2]{2, 3})", "raises InvalidArgumentError"),
        ("y = Mul(x, nan)", "y = Mul(x, 0.0)", "not nan"),
        ("y = AddV2(x, inf)", "y = Sub(x, inf)", "is -inf, not inf"),
        ("y = ArgMax(x, 1)", "y = ArgMin(x, 1)", "elements differ"),
        ("y = AsString(x)", "y = AsString(x, precision=2)", "elements differ"),
        ("y = Neg(x)\nz = Abs(x)", "y = Neg(x)", "z: the second model does not have it"),
        ("y = Neg(x)", "y = Unheard(x)", "loads the original, but not this one"),
    ],
)
def test_a_difference_fails(original, other, message):
    error = failure(X + original, X + other)
    assert error.exit_status == 1
    assert re.search(message, str(error)), str(error)


def test_a_random_output_is_unchecked_even_if_it_is_only_a_coin():
    text = X + "r = RandomUniform(int32[0]{}, dtype=float32)\ncoin = Less(r, 0.5)\ny = Neg(x)"
    assert statuses(compare(text, text)) == {("coin", ""): "unchecked", ("y", ""): "passed"}
    result = failure(text, text, outputs="coin").verification
    assert not result.checked and result.lines()[0] == "nothing was verified: 1 unchecked"


def test_an_output_that_only_the_second_model_makes_random_fails():
    failure(X + "y = Neg(x)", X + "r = RandomUniform(int32[1]{3}, dtype=float32)\ny = Sub(r, x)")


@pytest.mark.parametrize(
    "text",
    [
        "i = Placeholder(dtype=int64, shape=<?, ?>)\ny = GatherV2(float32[2]{1.0, 2.0}, i, 0)",
        "x = Placeholder(dtype=float32)\ny = MatMul(x, float32[7, 2]{0.5})",
        "x = Placeholder(dtype=float32)\ny = Reshape(x, int32[0]{})",
        "x = Placeholder(dtype=float32, shape=<?, ?>)\ny = Reshape(x, int32[3]{-1, 7, 11})",
        "s = Placeholder(dtype=string, shape=<?>)\ny = StringToNumber(s)",
        "m = Placeholder(dtype=bool, shape=<?, 4>)\ny = Where(m)",
        "x = Placeholder(dtype=bfloat16, shape=<2>)\ny = Neg(x)",
        "x = Placeholder(dtype=complex64, shape=<2>)\ny = Neg(x)",
    ],
)
def test_it_finds_inputs_that_the_original_accepts(text):
    assert list(statuses(compare(text, text)).values()) == ["passed"]


def test_inputs_that_give_nan_are_not_settled_for():
    below_zero = "m = Min(x, int32[2]{0, 1})\nr = Sqrt(m)\n"
    failure(X + below_zero + "y = Mul(r, 2.0)", X + below_zero + "y = Mul(r, 3.0)")


def test_both_sides_of_a_flag_are_compared():
    flag = X + "on = Placeholder(dtype=bool, shape=<>)\n"
    error = failure(flag + "y = SelectV2(on, 1.0, x)", flag + "y = SelectV2(on, 2.0, x)")
    assert statuses(error.verification) == {("y", ""): "passed", ("y", "on true"): "failed"}


def test_an_original_that_cannot_run_is_bad_input_until_inputs_are_supplied(tmp_path):
    text = "x = Placeholder(dtype=float32, shape=<?>)\ny = Reshape(x, int32[2]{7, 11})"
    with pytest.raises(InputError, match=r"(?s)does not run the original.*reshape.*--verify-inputs"):
        compare(text, text)
    np.savez(tmp_path / "in.npz", x=np.ones(77))
    assert compare(text, text, verify_inputs=tmp_path / "in.npz").checked
    assert compare(text, text, input_shapes={"x:0": [77]}).checked


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}], object)}, "pickles are never read"),
        ({"z": np.ones((1, 3))}, "'z', which is not an input. The inputs are: x"),
        ({"x": np.ones((1, 4))}, r"has the shape \[None, 3\], not \[1, 4\]"),
        ({"x": np.array([["a"] * 3])}, "takes float32 values"),
        (None, "not an .npz"),
    ],
)
def test_bad_supplied_inputs(tmp_path, arrays, message):
    path = tmp_path / "in.npz"
    np.savez(path, **arrays) if arrays else path.write_text("x")
    with pytest.raises(InputError, match=message):
        compare(X + "y = Neg(x)", X + "y = Neg(x)", verify_inputs=path)


@pytest.mark.parametrize("entry", [b"no array", b"\x93NUMPY\1\0\4\0{'(\n", b"\x93NUMPY\1\0\2\0(\n"])
def test_a_damaged_entry_of_supplied_inputs(tmp_path, entry):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        archive.writestr("x.npy", entry)
    with pytest.raises(InputError, match=r"cannot read .*in\.npz"):
        compare(X + "y = Neg(x)", X + "y = Neg(x)", verify_inputs=tmp_path / "in.npz")


def test_state_is_initialized_and_carried_from_call_to_call():
    text = """
        v = VariableV2(dtype=float32, shape=<>)
        assign = Assign(v, 1.0)
        init = NoOp(^assign)
        y = AssignAdd(v, 1.0)
    """
    assert compare(text, text, outputs="y", preserve="init").checked
    failure(text, text.replace("AssignAdd", "AddV2"), outputs="y", preserve="init")
    with pytest.raises(InputError, match="name their initializer with --preserve"):
        compare(text, text, outputs="y")


def test_grappler_is_off_inside_calls_too(monkeypatch):
    """Grappler makes log(1 + x) a Log1p, which is not 0 for a tiny x."""
    called = """
        x = Placeholder(dtype=float32, shape=<>)
        y = PartitionedCall(x, f=&f)
        def f(a: float32):
            m = Reshape(a, int32[0]{})
            s = AddV2(m, 1.0)
            r = Log(s)
            return r
    """
    zero, tiny = "x = Placeholder(dtype=float32, shape=<>)\ny = ZerosLike(x)", {"x": np.float32(1e-10)}
    assert compare(called, zero, verify_inputs=tiny, tolerance=0.01).outputs[0].error == 0
    monkeypatch.setattr(runtime, "plain_calls", lambda graph_def: graph_def)
    failure(called, zero, verify_inputs=tiny, tolerance=0.01)


def test_what_writes_files_is_not_run(tmp_path):
    text = X + f'p = Const(string[]{{"{tmp_path}/file"}})\nw = WriteFile(p, p)\nsaved = Identity(x, ^w)\ny = Neg(x)'
    assert statuses(compare(text, text)) == {("y", ""): "passed", ("saved", ""): "unchecked"}
    assert not list(tmp_path.iterdir())


def test_the_original_is_fed_a_pinned_value():
    graph = Graph.parse(X + "k = Placeholder(dtype=float32, shape=<>)\ny = Mul(x, k)")
    result = optihost.optimize(graph, input_values={"k": "7"}, input_shapes={"x": [5, 3]}, verify=True)
    assert "verified: 1 passed" in result.report.notes
    failure(graph, result, input_values={"k": 8})


def test_a_lossy_pass_widens_the_default_tolerance():
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    graph = Graph.parse("x = Placeholder(dtype=float32, shape=<?, 64>)\ny = MatMul(x, w)", w=weights)
    result = optihost.optimize(graph, enable="quantize_weights", verify=True)
    assert any("lossy" in note for note in result.report.notes)
    assert 1e-4 < failure(graph, result).verification.outputs[0].error < 0.1


class Counter(tf.Module):
    def __init__(self, step):
        self.total, self.weight, self.step = tf.Variable(0.0), tf.Variable(3.0), step

    def save(self, path):
        @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
        def scale(x):
            return {"scaled": x * self.weight}

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
        def add(examples):
            parsed = tf.io.parse_example(examples, {"n": tf.io.FixedLenFeature([2], tf.float32)})
            return {"total": self.total.assign_add(tf.reduce_sum(parsed["n"]) * self.step)}

        tf.saved_model.save(self, str(path), {"serving_default": scale, "add": add})
        return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Counter(1.0).save(tmp_path_factory.mktemp("saved") / "model")


def test_every_signature_is_compared_through_both_loaders(saved, tmp_path):
    other = Counter(2.0).save(tmp_path / "other")
    assert statuses(failure(saved, other / "saved_model.pb").verification) == {
        (name, f"{signature}, {loader}"): status
        for name, signature, status in (("total", "add", "failed"), ("scaled", "serving_default", "passed"))
        for loader in ("v1 loader", "tf.saved_model.load")
    }
    assert verify(saved, other, signatures="serving_default").checked
    with pytest.raises(InputError, match="It has: serve"):
        verify(saved, other, tags="train")


def test_functions_are_traced_the_same_after_a_verification(saved):
    def config():
        outer = tf.function(lambda x: tf.function(tf.tanh)(x)).get_concrete_function(tf.TensorSpec([]))
        return next(op for op in outer.graph.get_operations() if op.type == "PartitionedCall").get_attr("config_proto")

    assert verify(saved, saved).checked
    assert not v1.ConfigProto.FromString(config()).graph_options.HasField("rewrite_options")


def test_a_fault_that_only_one_loader_shows(saved, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    file = shutil.copytree(saved, tmp_path / "swapped") / "saved_model.pb"
    proto = SavedModel.FromString(file.read_bytes())
    for function in proto.meta_graphs[0].object_graph_def.concrete_functions.values():
        function.bound_inputs[:] = [{1: 2, 2: 1}[node] for node in function.bound_inputs]
    file.write_bytes(proto.SerializeToString())
    failures = failure(saved, file).verification.failures
    assert {check.where.partition(", ")[2] for check in failures} == {"tf.saved_model.load"}


def test_a_saved_model_against_a_frozen_graph(saved):
    frozen = "x = Placeholder(dtype=float32, shape=<?>)\nscaled = Mul(x, 3.0)"
    assert verify(saved, Graph.parse(frozen)).checked
    failure(saved, frozen.replace("3.0", "4.0"))


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"freeze": True, "as_graph": True}])
def test_optimizing_a_saved_model_verifies(saved, options):
    notes = optihost.optimize(saved, verify=True, **options).report.notes
    assert f"verified: {1 if options.get('as_graph') else 4} passed" in notes


def test_a_frozen_graph_that_keeps_state_is_initialized(saved):
    assert optihost.optimize(saved, freeze=True, as_graph=True, signatures="add", verify=True).verification.checked


def test_a_meta_graph_is_restored_from_its_checkpoint(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.multiply(v1.placeholder(tf.float32, [None], "x"), v1.Variable(tf.random.uniform([], 1, 2)), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    meta = tmp_path / "model.meta"
    notes = optihost.optimize(meta, outputs="y", verify=True).report.notes
    assert "verified: 1 passed" in notes
    failure(meta, "x = Placeholder(dtype=float32)\ny = Identity(x)", outputs="y")


def test_a_mismatch_is_exit_1_and_writes_nothing(tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG)
    (tmp_path / "out.pb").write_text("old")
    Graph.parse(X + "r = Relu(x)\ny = Tanh(r)").save(tmp_path / "in.pb")
    words = ["optimize", "in.pb", "-o", "out.pb", "--plugin", "wrong.py", "--verify", "--report", "report.json"]
    done = cli(*words, cwd=tmp_path)
    assert done.returncode == 1
    assert own_messages(done.stderr).startswith("error: verification failed: 1 failed\n  FAILED    y: error")
    assert (tmp_path / "out.pb").read_text() == "old" and not (tmp_path / "report.json").exists()


def test_the_verify_command(tmp_path):
    original, optimized = tmp_path / "a.pb", tmp_path / "b.pbtxt"
    original.write_bytes(api.demo_model())
    optihost.optimize(original).save(optimized)
    done = CliRunner().invoke(commands, ["verify", str(original), str(optimized)])
    assert done.exit_code == 0 and "passed    scores" in done.stdout
    optimized.write_bytes(api.demo_model()[:999])
    assert CliRunner().invoke(commands, ["verify", str(original), str(optimized)]).exit_code == 2


def test_without_tensorflow_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(InputError, match=r"pip install 'optihost\[tensorflow\]'"):
        compare(X, X)


def test_a_model_is_told_by_its_content_as_optimize_tells_it(tmp_path):
    result = optihost.optimize(optihost.Graph.parse("x = Placeholder(dtype=float32, shape=<2>)\ny = Neg(x)"))
    result.graph.save(tmp_path / "saved_model.pb")
    assert optihost.optimize(tmp_path / "saved_model.pb", verify=True).verification.status == "passed"
