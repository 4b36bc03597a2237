"""A converted file has the checks and the order of its model, and is verified unless that is turned off."""

import os

import numpy as np
import pytest
from click.testing import CliRunner
from support.saved_models import spec, tf, v1
from tensorflow.python.ops import control_flow_util

import optihost
from optihost import Graph, InputError, OptihostWarning, VerificationError, runtimes
from optihost.cli import cli
from optihost.runtimes.conversion import worker

pytest.importorskip("tf2onnx")
pytest.importorskip("onnxruntime")

both = pytest.mark.parametrize("target", ["onnx", "tflite"])
TANH = "x = Placeholder(dtype=float32, shape=<?, 3>)\ny = Tanh(x)"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(path, **values):
    program = runtimes.load_converted(path)
    return program.run(next(iter(program.signatures), None), values)


def save(function, *specs):
    tf.saved_model.save(tf.Module(), "model", tf.function(function, input_signature=specs, autograph=False))
    return "model"


def with_checks(x):
    """Each element of x is checked in its own way, and must not be negative."""

    def checked(value):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=value >= 0, data=[value])]):
            return tf.identity(value)

    tf.debugging.assert_non_negative(x[0])
    branch = tf.cond(x[1] > 5, lambda: x[1], lambda: checked(x[1]))
    _, total = tf.while_loop(lambda i, _: i < 4, lambda i, total: (i + 1, total + checked(x[i])), (2, 0.0))
    root = tf.debugging.check_numerics(tf.sqrt(x[4]), "root")
    kept = tf.ensure_shape(tf.boolean_mask(x[5:], x[5:] >= 0), [1])
    return {
        "y": branch + total + root + kept,
        "flag": x[0] > 1,
        "text": tf.gather(["no", "yes"], tf.cast(x[:1] > 1, "int32")),
    }


@both
def test_every_check_fails_in_the_runtime_too(target):
    optihost.optimize(save(with_checks, spec(6)), target=target, convert=True).save(path := f"out.{target}")
    results = run(path, x=np.full(6, 4, np.float32))
    assert [results[key].tolist() for key in ("y", "flag", "text")] == [[18], True, [b"yes"]]
    for bad in range(6):
        with pytest.raises(runtimes.Refusal):
            run(path, x=np.float32(np.where(np.arange(6) == bad, -1, 4)))


@both
def test_a_lookup_that_only_a_control_edge_reaches_still_fails(target):
    graph = optihost.Graph.parse("x: int32<2>; check = GatherV2([1.0, 2.0], x, 0); y = Neg(x, ^check)")
    optihost.optimize(graph, outputs="y").save(path := f"out.{target}")
    assert run(path, x=np.int32([0, 1]))["y"].tolist() == [0, -1]
    with pytest.raises(runtimes.Refusal):
        run(path, x=np.int32([0, 2]))


@both
def test_a_state_of_a_loop_takes_the_old_value_of_another(target):
    def delayed(x):
        def step(i, a, b, c, d, e, f):
            return i + 1, tf.sigmoid(x + a), a, d, c, ~e, e

        return tf.while_loop(lambda i, *_: i < 3, step, (0, x, x, x[0], x[1], x > 1, x > 0))[1:]

    optihost.optimize(save(delayed, spec(2)), target=target, convert=True, verify=False).save(path := f"out.{target}")
    got = run(path, x=(x := np.float32([1, 2])))
    for index, wanted in enumerate(delayed(tf.constant(x))):
        np.testing.assert_allclose(got[f"output_{index}"], wanted, rtol=1e-5)


def assert_same_answers(target, function, specs, *requests):
    source = save(function, *specs)
    optihost.optimize(source, target=target, convert=True, verify=False).save(path := f"out.{target}")
    for request in requests:
        got = run(path, **request)
        for index, wanted in enumerate(function(**{key: tf.constant(each) for key, each in request.items()})):
            np.testing.assert_array_equal(got[f"output_{index}"], wanted.numpy(), strict=True)


@both
def test_a_condition_reads_a_state_that_takes_the_old_value_of_another(target):
    def delayed(n):
        def step(i, last, before, goes_on, will_go_on):
            return i + 1, i, last, will_go_on, i < 3

        def condition(i, last, before, goes_on, will_go_on):
            return goes_on & (before < n)

        return tf.while_loop(condition, step, (0, 0, 0, n > 0, n > 1), maximum_iterations=n + 1)

    assert_same_answers(target, delayed, [spec(dtype=tf.int32)], *({"n": np.int32(n)} for n in (0, 1, 3, 9)))


@both
def test_a_state_of_a_loop_grows_from_nothing(target):
    def collected(n):
        shapes, start = (tf.TensorShape([]), tf.TensorShape([None])), (0, tf.zeros([0], tf.int32))
        return tf.while_loop(lambda i, _: i < n, lambda i, seen: (i + 1, tf.concat([seen, [i]], 0)), start, shapes)

    assert_same_answers(target, collected, [spec(dtype=tf.int32)], *({"n": np.int32(n)} for n in (0, 1, 3)))


@pytest.mark.parametrize(
    "branch", [lambda x: [x * 3] * 2, lambda x: [tf.shape(x) * 2, x + 1]], ids=["twice", "from sizes"]
)
def test_a_branch_writes_each_of_its_results(branch):
    def chosen(x):
        return tf.cond(x[0] > 0, lambda: branch(x), lambda: [x - 5, x * 7])

    assert_same_answers("tflite", chosen, [spec(None, dtype=tf.int32)], {"x": np.int32([4])}, {"x": np.int32([-4])})


@pytest.mark.parametrize(("dtype", "large"), [("int32", 2**26), ("int64", 2**55), ("float64", 2**40)])
def test_large_neighbours_keep_their_order(dtype, large):
    def ordered(x):
        return x < x[::-1], x > large, *tf.math.top_k(x, 2), tf.argsort(x)

    assert_same_answers("onnx", ordered, [spec(None, dtype=dtype)], {"x": np.array([1, 0, 2], dtype) + large})


def test_texts_are_not_compared_as_numbers():
    def compared(x):
        return x == "7", x != "", x[:, None] == x

    requests = [{"x": np.array(each, object)} for each in ([b"07", b"7", b"-1", b"", b"word", b"7"], [])]
    assert_same_answers("onnx", compared, [spec(None, dtype=tf.string)], *requests)


def graph_mode_check(monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default() as graph:
        ids = v1.placeholder("int32", [None], "x")
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(ids >= 0), [ids, tf.ones(2)])]):
            tf.add(ids, 1, name="y")
    return graph.as_graph_def()


@both
def test_a_check_made_of_switch_and_merge_is_kept_unless_it_is_stripped(target, monkeypatch):
    graph, path = graph_mode_check(monkeypatch), f"out.{target}"
    optihost.optimize(graph, outputs="y").save(path)
    assert run(path, x=np.int32([0, 4]))["y"].tolist() == [1, 5]
    with pytest.raises(runtimes.Refusal):
        run(path, x=np.int32([0, -1]))
    optihost.optimize(graph, outputs="y", enable="strip_debug").save(path)
    assert run(path, x=np.int32([-1]))["y"].tolist() == [0]


def widths(path):
    if path.endswith("onnx"):
        session = runtimes.load_converted(path)._session
        return [[each.shape[-1] for each in side] for side in (session.get_inputs(), session.get_outputs())]
    model = runtimes.load_converted(path)._interpreter
    return [[each["shape"][-1] for each in side] for side in (model.get_input_details(), model.get_output_details())]


@both
def test_tensors_come_in_the_order_of_the_function(target):
    def function(state, image, mask):
        return [tf.concat([state, image, mask] * 2, 0)[:count] for count in range(1, 13)]

    optihost.optimize(
        save(function, spec(1), spec(2), spec(3)), rename={"image": "z"}, target=target, convert=True
    ).save(path := f"out.{target}")
    assert widths(path) == [[1, 2, 3], list(range(1, 13))]


def test_tensors_come_in_the_order_of_a_tf_keras_model_and_of_the_options():
    keras = pytest.importorskip("tf_keras")
    inputs = [keras.Input((n + 1,), name=name) for n, name in enumerate("cab")]
    outputs = [keras.layers.ReLU(name=name)(x) for x, name in zip(inputs, "zxy", strict=True)]
    keras.Model(inputs, outputs).save("model")
    optihost.optimize("model").save("out.tflite")
    assert widths("out.tflite") == [[1, 2, 3], [1, 2, 3]]
    graph = Graph.parse(
        "a = Placeholder(dtype=float32, shape=<2>)\nb = Placeholder(dtype=float32, shape=<1>)\nc = Neg(a)\nd = Neg(b)"
    )
    optihost.optimize(graph, inputs="b,a", outputs="d,c").save("out.tflite")
    assert widths("out.tflite") == [[1, 2], [1, 2]]


@pytest.fixture
def faulty_converter(monkeypatch):
    """It writes a Sin where it was given a Tanh."""
    import onnx

    def call(function, request, path, *arguments, real=worker.call, **keywords):
        result = real(function, request, path, *arguments, **keywords)
        if function.endswith("to_onnx:convert"):
            model = onnx.load(path)
            next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sin"
            onnx.save(model, path)
        return result

    monkeypatch.setattr(worker, "call", call)


def test_a_wrong_file_is_not_written_unless_the_check_is_skipped(faulty_converter, tmp_path):
    Graph.parse(TANH).save("in.pb")
    done = CliRunner().invoke(cli, "optimize in.pb -o out.onnx")
    assert done.exit_code == 1 and "--no-verify" in done.stderr
    with pytest.raises(VerificationError):
        optihost.optimize("in.pb").save("out.onnx")
    assert os.listdir() == ["in.pb"]
    (tmp_path / "settings.toml").write_text("verify = false")
    for flags, status in (("--no-verify", 0), ("--config settings.toml", 0), ("--verify --no-verify", 2)):
        assert CliRunner().invoke(cli, f"optimize in.pb -o out.onnx {flags}").exit_code == status
    optihost.optimize("in.pb", verify=False).save("other.onnx")


def test_the_check_does_not_blame_a_plugin():
    def negate(graph):
        for node in graph.nodes("Tanh"):
            graph.update(node, op="Neg")

    result = optihost.optimize(Graph.parse(TANH), plugins=[negate], target="onnx", convert=True)
    assert result.verification.status == result.report.verification["status"] == "passed"


def test_a_file_that_cannot_be_compared_is_written_with_a_warning():
    graph = Graph.parse(
        "x = Placeholder(dtype=float32, shape=<3>)\nr = RandomUniform([3], dtype=float32)\ny = Mul(x, r)"
    )
    with pytest.warns(OptihostWarning, match="was not verified: it is random"):
        optihost.optimize(graph).save("out.onnx")
    assert os.listdir() == ["out.onnx"]


def test_a_node_that_the_converter_would_get_wrong_is_refused():
    graph = Graph.parse("x = Placeholder(dtype=int32, shape=<2>)\ny = FloorDiv(x, 2)")
    with pytest.raises(InputError, match="gets FloorDiv wrong for negative"):
        optihost.optimize(graph, target="onnx", convert=True, disable="lower_for_onnx", verify=False)


@both
def test_a_conv3d_that_tensorflow_starts_late_is_refused(target):
    def converted(size):
        with tf.Graph().as_default() as graph:
            x = v1.placeholder("float32", [None, 1, size, 1, 1], "x")
            tf.nn.conv3d(x, tf.ones([1] * 5), [1, 1, 3, 1, 1], "SAME", name="y")
        return optihost.optimize(graph.as_graph_def(), outputs="y", target=target, convert=True, verify=size < 6)

    assert converted(5).report.verification["status"] == "passed"
    with pytest.raises(InputError, match="gets Conv3D wrong"):
        converted(6)
