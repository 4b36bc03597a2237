"""Plugins that read and write the values of variables, in models that stay trainable."""

import numpy as np
import pytest
import tensorflow as tf
from support.saved_models import called, served, spec, v1, weights

import optihost
from optihost.patterns import op, rule, var, variable

X, W, B = weights(2, 3), weights(3, 3), weights(3)
CALL = [("serving_default", {"x": X})]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    m = tf.Module()
    m.w, m.b, m.rows = tf.Variable(W, name="w"), tf.Variable(B, name="b"), tf.Variable(W + 1, name="rows")
    m.calls = tf.Variable(0, name="calls")

    def f(x):
        m.calls.assign_add(1)
        return tf.cond(x[0, 0] < 9, lambda: x @ m.w, lambda: x) + m.b + tf.gather(m.rows, 0) * 0

    m.f = tf.function(f, input_signature=[spec(None, 3)], autograph=False)
    m.unserved = tf.function(lambda: m.w + 0, input_signature=[], autograph=False)
    tf.saved_model.save(m, path := tmp_path_factory.mktemp("variables") / "in", m.f)
    return path


def once(function):
    """A plugin that calls the function on the graph, in a phase that does not repeat."""

    class Plugin:
        def optihost_describe(self):
            return optihost.Optimizer(name="once", phase=optihost.Phase.FINISH)

        def optihost_optimize(self, graph):
            function(graph)

    return Plugin()


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_values_are_read_inside_functions_and_matched_in_patterns(model):
    seen = {}

    def look(graph):
        seen["names"] = sorted(graph.variables)
        seen["matched"] = [match["w"] for match in op.MatMul(var._, variable.w).find(graph)]
        seen["not variables"] = op.MatMul(variable.x, var._).find(graph)
        seen["gathered"] = graph.nodes("ResourceGather")[0].inputs[0].variable.name
        seen["users"] = {name: sorted(node.op for node in each.users) for name, each in graph.variables.items()}
        seen["value"] = seen["matched"][0].tensor

    result = optihost.optimize(model, plugins=[once(look)])
    assert seen["names"] == ["b", "calls", "rows", "w"]
    assert [each.name for each in seen["matched"]] == ["w"]
    assert not seen["not variables"]
    assert seen["gathered"] == "rows"
    assert seen["users"]["w"] == ["ReadVariableOp"] * 2
    assert seen["users"]["calls"] == ["AssignAddVariableOp"]
    assert seen["value"] == optihost.Tensor(W)
    assert result.report.passes[-1].status == "unchanged"


@pytest.mark.parametrize("options", [{}, {"serialize_each": True}, {"keep_going": True}])
def test_a_new_value_reaches_both_loaders_and_the_model_still_trains(model, tmp_path, options):
    @rule(op.MatMul(var._, variable.w))
    def clip(w):
        w.assign(np.clip(w, -0.05, 0.05))

    before = files(model)
    result = optihost.optimize(model, plugins=[clip], **options)
    result.save(tmp_path / "out")
    assert files(model) == before
    assert sum(record.rewrites.get("assign_variable", 0) for record in result.report.passes) == 1
    for loader in (served, called):
        np.testing.assert_allclose(
            loader(tmp_path / "out", CALL)[0]["output_0"], X @ W.clip(-0.05, 0.05) + B, atol=1e-6
        )
    loaded = tf.saved_model.load(tmp_path / "out")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(loaded.f(X))
    np.testing.assert_allclose(tape.gradient(loss, loaded.w), X.T @ np.ones((2, 3)), atol=1e-6)
    with pytest.raises(optihost.InputError, match="new values"):
        result.save(tmp_path / "out.meta")


def test_a_value_is_rolled_back_with_a_trial_or_a_failed_plugin(model, tmp_path):
    def fail(graph):
        with graph.trial():
            graph.variables["b"].assign(B + 1)
        assert graph.variables["b"].tensor == optihost.Tensor(B)
        graph.variables["w"].assign(W * 2)
        raise RuntimeError("on purpose")

    with pytest.warns(optihost.OptihostWarning, match="on purpose"):
        optihost.optimize(model, plugins=[once(fail)], keep_going=True).save(tmp_path)
    np.testing.assert_allclose(served(tmp_path, CALL)[0]["output_0"], X @ W + B, atol=1e-6)


@pytest.mark.parametrize(("name", "value", "message"), [("w", B, r"shape \[3, 3\]"), ("calls", 0.5, "holds int32")])
def test_a_new_value_must_fit(model, name, value, message):
    with pytest.raises(optihost.OptimizerError, match=message):
        optihost.optimize(model, plugins=[once(lambda graph: graph.variables[name].assign(value))])


def test_state_is_assigned_beside_frozen_weights(tmp_path):
    m = tf.Module()
    m.w, m.total = tf.Variable(weights(64, 64)), tf.Variable(1.0, name="total")
    m.f = tf.function(lambda x: x @ m.w + m.total.assign_add(1.0), input_signature=[spec(1, 64)], autograph=False)
    tf.saved_model.save(m, tmp_path / "in", m.f)
    plugin = once(lambda graph: [each.assign(10) for each in graph.variables.values()])
    optihost.optimize(tmp_path / "in", target="serving", plugins=[plugin]).save(tmp_path / "out")
    for loader in (served, called):
        assert (
            loader(tmp_path / "out", [("serving_default", {"x": np.zeros((1, 64), "f")})])[0]["output_0"] == 11
        ).all()


@pytest.mark.parametrize("resource", [False, True])
def test_one_part_of_a_v1_variable(tmp_path, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.get_variable("w", [3, 3], partitioner=v1.fixed_size_partitioner(3), use_resource=resource)
        tf.matmul(v1.placeholder(tf.float32, [None, 3], "x"), parts, name="y")
        session.run([part.assign(row[None]) for part, row in zip(parts, W, strict=True)])
        prefix = v1.train.Saver().save(session, str(tmp_path / "ck"))

    def negate(graph):
        middle = graph.nodes("ConcatV2")[0].inputs[1].variable
        middle.assign(-middle.numpy())

    options = {"outputs": ["y"], "checkpoint": prefix, "plugins": [once(negate)]}
    optihost.optimize(f"{prefix}.meta", as_saved_model=True, **options).save(tmp_path / "out")
    for loader in (served, called):
        np.testing.assert_allclose(loader(tmp_path / "out", CALL)[0]["y"], X @ (W * [[1], [-1], [1]]), atol=1e-6)
    with pytest.raises(optihost.OptimizerError, match="no checkpoint of its own"):
        optihost.optimize(f"{prefix}.meta", **options)
