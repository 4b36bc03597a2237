"""`optihost.tf.activate`, in a live TensorFlow."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import warnings

import numpy as np
import pytest
from support.manual import blocks

import optihost
from optihost.patterns import op, rule, var

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux wheels export the entry point")
activate = optihost.tf.activate
v1 = tf.compat.v1
ZERO = tf.constant(0.0)


def add_one(graph):
    """Not idempotent, so that a second run would show."""
    for node in graph.nodes("Sin"):
        build = graph.builder(node)
        graph.reroute(node.output, build.AddV2(node.output, np.float32(1)))


def sin_to_cos(graph_buf):
    proto = optihost.GraphDef.FromString(graph_buf)
    for node in proto.node:
        node.op = node.op.replace("Sin", "Cos")
    return proto.SerializeToString()


@rule(op.Sin(var.x))
def doubled_cos(build, x):
    return build.Mul(build.Cos(x), np.float32(2))


def sine():
    return tf.function(lambda x: tf.sin(x))


def python(script, tmp_path, **env):
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600, env=os.environ | env)


@pytest.mark.parametrize(("plugin", "expected"), [(add_one, 1), (sin_to_cos, 1), (doubled_cos, 2)])
def test_a_tiny_function_changes_once_and_only_within_each_block(plugin, expected):
    function = sine()
    for _ in range(2):
        assert function(ZERO) == 0
        with activate(plugins=[plugin]) as records:
            assert [function(ZERO), function(ZERO), tf.sin(ZERO)] == [expected, expected, 0]
        assert [(record.name, record.status) for record in records] == [(plugin.__name__, "changed")]
    assert function(ZERO) == 0


def test_a_function_first_called_inside_and_an_exception_leave_no_trace():
    inner, config = sine(), tf.config.optimizer.get_experimental_options()
    outer = tf.function(lambda x: inner(x) * 3)
    with pytest.raises(KeyError), activate(plugins=[add_one]):
        assert outer(ZERO) == 3
        assert tf.config.optimizer.get_experimental_options() == config
        raise KeyError
    assert outer(ZERO) == 0
    assert b"optihost" not in outer.get_concrete_function(ZERO).graph.as_graph_def().SerializeToString()


def test_nested_blocks_run_outermost_first():
    function = sine()
    with activate(plugins=[add_one]):
        assert function(ZERO) == 1
        with activate(plugins=[doubled_cos]):
            assert function(ZERO) == 3
        assert function(ZERO) == 1


def test_a_seeded_random_stream_goes_on_across_a_block():
    def draws(interrupt):
        tf.random.set_seed(1)
        first = tf.random.uniform([])
        if interrupt:
            with activate(plugins=[add_one]):
                sine()(ZERO)
        return [float(first), float(tf.random.uniform([]))]

    assert draws(True) == draws(False)
    tf.random.set_seed(None)


def test_a_functions_seeded_random_stream_goes_on_in_every_block():
    def draws(block):
        inner = tf.function(lambda: tf.raw_ops.RandomUniform(shape=tf.shape(0), dtype=tf.float32, seed=1, seed2=2))
        function, found = tf.function(lambda x: tf.sin(x) + inner() * 2), []
        for _ in range(2):
            with block():
                found.append(float(function(ZERO)))
            found.append(float(function(ZERO)))
        return found

    assert draws(activate) == draws(contextlib.nullcontext)


@pytest.mark.parametrize("device", [None, "/cpu:0"])
def test_called_functions_and_loops_change_once(device):
    @tf.function(experimental_attributes={"_noinline": True})
    def apart(x):
        with tf.device(device):
            return tf.sin(x) * 2

    @tf.function
    def function(x, count):
        for _ in tf.range(count):
            x = tf.sin(x * 0) + x
        return x + 10 * apart(x * 0)

    assert function(ZERO, tf.constant(3)) == 0
    with activate(plugins=[add_one]):
        assert function(ZERO, tf.constant(3)) == 23
    assert function(ZERO, tf.constant(3)) == 0


def test_a_call_by_op_name_has_its_functions_outputs():
    from optihost.pipeline.plan import Plan
    from optihost.tf import live

    text = "x = Placeholder(dtype=float32)\nc = f(x)\ny = Sin(c)\ndef f(a: float32):\n    r = Neg(a)\n    return r"
    plan = Plan(optihost.Options(plugins=[sin_to_cos], passes=()))
    result = live.optimize(optihost.Graph.parse(text).to_bytes(), ["x", "y"], ["y"], [(plan, [])])
    assert optihost.Graph(result).op_counts() == {"Cos": 1, "Neg": 1, "Placeholder": 1, "f": 1}


def test_the_item_has_tensorflows_lists():
    seen, counter = [], tf.Variable(0.0)

    def look(graph, item):
        seen.append([{graph[name].op for name in names} for names in (item.feed, item.fetch, item.nodes_to_preserve)])
        seen.append(item)

    @tf.function
    def function(x):
        counter.assign_add(x)
        return tf.sin(x)

    with activate(plugins=[look]):
        function(ZERO)
    assert seen[0] == [{"_Arg"}, {"_Retval"}, {"_Arg", "_Retval", "AssignAddVariableOp"}]
    with activate(plugins=[look]), tf.Graph().as_default(), v1.Session() as session:
        session.run(tf.sin(v1.placeholder(tf.float32, name="x"), name="y"), {"x:0": 0})
    assert (seen[-1].feed, seen[-1].fetch, set(seen[-1].nodes_to_preserve)) == (("x",), ("y",), {"x", "y"})


def test_a_session_keeps_only_the_graphs_that_it_has_optimized():
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32)
        y, z = tf.sin(x) * 2, tf.sin(x) * 3
        with v1.Session() as session:
            with activate(plugins=[add_one]):
                assert session.run(y, {x: 0}) == 2
            assert [session.run(y, {x: 0}), session.run(z, {x: 0})] == [2, 0]


def test_the_built_ins_respect_whatever_a_session_feeds():
    with activate() as records, tf.Graph().as_default(), v1.Session() as session:
        constant = tf.constant(2.0)
        middle = tf.identity(constant * 3)
        y = tf.sqrt(middle + 3)
        assert session.run(y, {constant: 11}) == 6
        assert session.run([y, middle], {middle: 13}) == [4, 13]
        assert session.run([y, constant], {constant: 11}) == [6, 11]
    assert "prune" in {record.name for record in records}


def edited(change):
    def broken(graph_buf):
        proto = optihost.GraphDef.FromString(graph_buf)
        change(proto, next(node for node in proto.node if node.op == "Sin"))
        return proto.SerializeToString()

    return broken


def raising(error):
    def broken():
        raise error

    return broken


def garbage():
    def broken(graph_buf):
        return b"\xff garbage"

    return broken


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (raising(ValueError("no good")), "ValueError: no good"),
        (raising(SystemExit(3)), "SystemExit"),
        (garbage(), "not a valid graph"),
        (edited(lambda proto, node: proto.node.pop()), "lost the preserved node"),
        (edited(lambda proto, node: setattr(node, "op", "Sine")), "TensorFlow has no op 'Sine'"),
        (edited(lambda proto, node: node.attr.pop("T")), "needs the attribute 'T'"),
        (edited(lambda proto, node: setattr(proto.library.function.add().signature, "name", "f")), "added a function"),
    ],
)
def test_a_failing_plugin_is_rolled_back_and_the_next_one_runs(plugin, reason):
    with pytest.warns(optihost.OptihostWarning, match=f"'broken' failed: .*{reason}"):  # noqa: SIM117
        with activate(plugins=[plugin, add_one]):
            assert sine()(ZERO) == 1


def test_a_failure_is_harmless_when_warnings_are_errors(caplog):
    with warnings.catch_warnings(action="error", category=optihost.OptihostWarning):  # noqa: SIM117
        with activate(plugins=[garbage()]):
            assert sine()(ZERO) == 0
    assert "'broken' failed" in caplog.text


def test_a_plugin_may_itself_use_tensorflow():
    answers = []

    def curious():
        answers.append(float(sine()(ZERO)))

    with activate(plugins=[curious, add_one]):
        assert sine()(ZERO) == 1
    assert answers == [0]


def test_threads_share_a_block_and_none_keeps_its_effect():
    functions, stop, seen = [sine() for _ in range(3)], threading.Event(), set()

    def call(function):
        while not stop.is_set():
            seen.add(float(function(ZERO)))

    threads = [threading.Thread(target=call, args=(function,)) for function in functions]
    for thread in threads:
        thread.start()
    try:
        for _ in range(5):
            with activate(plugins=[add_one]):
                results = []
                other = threading.Thread(target=lambda into: into.append(functions[0](ZERO)), args=(results,))
                other.start()
                other.join()
                assert results == [1]
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert seen <= {0, 1}
    assert [function(ZERO) for function in functions] == [0, 0, 0]


def test_keras_trains_and_predicts_the_same_under_the_built_ins():
    keras = pytest.importorskip("keras")
    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)

    def train():
        keras.utils.set_random_seed(0)
        layers = keras.layers
        model = keras.Sequential(
            [
                keras.Input([3]),
                layers.Dense(4, "relu"),
                layers.BatchNormalization(),
                layers.Dropout(0.2),
                layers.Dense(1),
            ]
        )
        model.compile("adam", "mse", jit_compile=False)
        losses = model.fit(x, x.sum(1), batch_size=8, epochs=2, verbose=0, shuffle=False).history["loss"]
        return np.concatenate([losses, model.predict(x, verbose=0).ravel()])

    expected = train()
    with warnings.catch_warnings(record=True, action="always") as caught, activate() as records:
        np.testing.assert_allclose(train(), expected, rtol=1e-4, atol=1e-6)
    assert not [each.message for each in caught if each.category is optihost.OptihostWarning]
    assert any(record.status == "changed" for record in records)
    tf.random.set_seed(None)


def test_mistakes_in_the_options_are_errors_before_the_block():
    for options, message in [
        ({"plugin": []}, "Did you mean 'plugins'"),
        ({"outputs": ["y"]}, "no option 'outputs'"),
        ({"passes": ["prun"]}, "Did you mean 'prune'"),
    ]:
        with pytest.raises(optihost.InputError, match=message), activate(**options):
            pytest.fail("the block ran")


def test_a_build_without_the_entry_point_says_so(monkeypatch):
    monkeypatch.setattr("optihost.tf.registration._INIT", "absent")
    with pytest.raises(optihost.InputError, match="lacks Grappler's plugin entry point"), activate(device_type="NEW"):
        pytest.fail("the block ran")


def test_a_taken_device_type_is_an_error_and_no_abort():
    from optihost.tf.registration import Registration

    Registration("TAKEN", lambda *_: None)
    with pytest.raises(optihost.InputError, match="registered for TAKEN"), activate(device_type="TAKEN"):
        pytest.fail("the block ran")


def test_the_manuals_example_logs_nothing_afterwards_and_exits_with_a_block_open(tmp_path):
    (_, plugin), (_, example) = blocks("tensorflow.md", "python")[:2]
    (tmp_path / "sin_to_cos.py").write_text(plugin)
    ending = """
        import sys, threading, time
        print("AFTER", file=sys.stderr, flush=True)
        tf.function(lambda x: tf.tanh(x + 1) * 2)(tf.constant(1.0))
        print("END", file=sys.stderr, flush=True)
        entered = threading.Event()
        def slow():
            entered.set()
            time.sleep(0.5)
            print("finished")
        block = optihost.tf.activate(plugins=[slow])
        block.__enter__()
        def work():
            tf.function(lambda x: tf.sin(x))(tf.constant(1.0))
        threading.Thread(target=work, daemon=True).start()
        entered.wait()
    """
    done = python(example + textwrap.dedent(ending), tmp_path, TF_CPP_MIN_LOG_LEVEL="0")
    assert (done.returncode, done.stdout.split()) == (0, ["0.0", "1.0", "0.0", "finished"]), done.stderr
    assert "AFTER\nEND\n" in done.stderr


class Look:
    def __init__(self, **description):
        self.seen, self.description = set(), description

    def optihost_describe(self):
        return optihost.Optimizer(**self.description)

    def optihost_optimize(self, graph):
        self.seen.update(graph.op_counts())


@rule(op.Relu(var.x), same_values=False)
def cap(build, x):
    return build.Relu6(x)


def ops_that_run(function, *arguments):
    from tensorflow.python.eager import context

    with context.collect_graphs(optimized=True) as graphs:
        result = function(*arguments)
    return result, {node.op for graph in graphs for node in graph.node}


def is_fused(ops):
    return any("FusedMatMul" in each for each in ops)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_plugin_sees_a_layer_and_grappler_fuses_it_afterwards(in_a_loop):
    w, b, x = tf.Variable(tf.eye(4) * 9), tf.Variable(tf.zeros(4)), tf.ones((2, 4))

    def layer(x):
        return tf.nn.relu(tf.nn.bias_add(x @ w, b))

    def loop(x):
        return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, layer(x)), (0, x))[1]

    function = tf.function(loop if in_a_loop else layer)
    with activate(plugins=[cap]):
        result, ops = ops_that_run(function, x)
    assert (result.numpy() == 6).all() and is_fused(ops)
    for look, sees_it, ends_fused in [
        (Look(), True, True),
        (Look(phase=optihost.Phase.FINISH), False, True),
        (Look(disables=["fuse_activations"]), True, False),
    ]:
        with activate(plugins=[look]):
            result, ops = ops_that_run(function, x)
        assert ("Relu" in look.seen, is_fused(ops)) == (sees_it, ends_fused)
        np.testing.assert_array_equal(result, function(x))


def test_a_new_session_is_not_fused_if_a_plugin_disables_that():
    look = Look(disables=["fuse_activations"])
    with activate(plugins=[look]), tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", (2, 2))
        session.run(-tf.nn.relu(tf.nn.bias_add(x @ x, [1.0, 2.0])), {x: np.eye(2)})
    assert "Relu" in look.seen
