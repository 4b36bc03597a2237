"""Dropout, batch statistics and frozen updates, in the spellings of TF1, tf-keras and Keras 3."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, tf_run
from support.rewrite_cases import expression

import optihost

v1 = tf.compat.v1
X = np.random.default_rng(0).uniform(1, 2, (4, 2, 2, 3)).astype(np.float32)


def traced(function):
    with tf.Graph().as_default() as graph:
        tf.identity(function(v1.placeholder(tf.float32, [None, 2, 2, 3], "x")), "y")
    return graph.as_graph_def()


def quietly(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optihost.OptihostWarning)
        return optihost.optimize(model, **options)


def draws(result):
    return [op for op in result.graph.op_counts() if "RandomUniform" in op]


DROPOUTS = {
    "current": lambda x, rate: tf.nn.dropout(x, rate),
    "tensor": lambda x, rate: tf.nn.dropout(x, tf.identity(rate)),
    "spatial": lambda x, rate: tf.nn.dropout(x, tf.identity(rate), noise_shape=[1, 1, 1, 3]),
    "stateless": lambda x, rate: (
        tf.nn.experimental.stateless_dropout(x, tf.identity(rate), [1, 2])
        if not rate
        else tf.nn.experimental.stateless_dropout(x, rate, tf.shape(x)[:2])
    ),
    "old": lambda x, rate: x / (1 - rate) * tf.floor((1 - rate) + tf.random.uniform(tf.shape(x))),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_draws_a_warning_and_is_removed_when_asked(name):
    graph = traced(lambda x: DROPOUTS[name](x, 0.4))
    with pytest.warns(optihost.OptihostWarning, match="dropout .* --enable remove_training"):
        assert draws(optihost.optimize(graph, outputs="y", fast_math=True))
    result = quietly(graph, outputs="y", enable="remove_training")
    assert not draws(result)
    assert_same([X], tf_run(result, {"x": X}, ["y"]))


@pytest.mark.parametrize("name", ["tensor", "old"])
def test_a_rate_of_zero_goes_only_with_fast_math(name):
    graph = traced(lambda x: DROPOUTS[name](x, 0.0))
    assert draws(quietly(graph, outputs="y"))
    result = quietly(graph, outputs="y", fast_math=True)
    assert not draws(result)
    assert_same([X], tf_run(result, {"x": X}, ["y"]))


def test_a_rate_that_is_fed_draws_no_warning_and_can_be_removed():
    graph = traced(lambda x: tf.nn.dropout(x, 1 - v1.placeholder(tf.float32, [], "keep")))
    quietly(graph, outputs="y")
    result = quietly(graph, inputs=["x", "keep"], outputs="y", enable="remove_training")
    assert_same([X], tf_run(result, {"x": X, "keep": 0.5}, ["y"]), 1e-6)


def test_a_mask_that_is_fetched_too_stays_random():
    def both(x):
        mask = tf.greater_equal(tf.random.uniform(tf.shape(x)), 0.5, name="z")
        return tf.where(mask, x * 2, 0.0)

    assert draws(optihost.optimize(traced(both), outputs="y,z", enable="remove_training"))


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_an_alpha_dropout_is_removed_whole(package):
    keras = pytest.importorskip(package)
    layer = keras.layers.AlphaDropout(0.3)
    function = tf.function(lambda x: tf.identity(layer(x, training=True), "y"), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec(X.shape, name="x")).graph.as_graph_def()
    with pytest.warns(optihost.OptihostWarning, match="dropout .* --enable remove_training"):
        optihost.optimize(graph, outputs="y")
    result = quietly(graph, outputs="y", enable="remove_training")
    assert expression(result.graph["y"].output) in ("x", "Identity(x)")


@pytest.mark.parametrize("other", [lambda u, mask: 1 - mask, lambda u, mask: tf.cast(u < 0.5, tf.float32)])
def test_a_mask_with_another_use_stays_with_a_warning(other):
    def masked(x):
        draw = tf.random.stateless_uniform(tf.shape(x), tf.shape(x)[:2])
        mask = tf.cast(draw >= 0.5, tf.float32)
        return x * mask + 7 * other(draw, mask)

    graph = traced(masked)
    with pytest.warns(optihost.OptihostWarning, match="training mode.* other uses"):
        result = optihost.optimize(graph, outputs="y", enable="remove_training")
    assert_same(tf_run(graph, {"x": X}, ["y"]), tf_run(result, {"x": X}, ["y"]))


@pytest.mark.parametrize("score", [lambda mean, variance: mean * 2, lambda mean, variance: mean + tf.sqrt(variance)])
def test_statistics_that_are_only_monitored_stay(score):
    with tf.Graph().as_default() as graph:
        moments = tf.nn.moments(v1.placeholder(tf.float32, X.shape, "x"), [0, 1, 2])
        averages = [v1.Variable(tf.zeros(3)) for _ in moments]
        with tf.control_dependencies([a.assign(a * 0.9 + m * 0.1) for a, m in zip(averages, moments, strict=True)]):
            tf.identity(score(*moments), "y")
        v1.variables_initializer(averages, "init")
    result = quietly(graph.as_graph_def(), outputs="y,init", enable="remove_training")
    assert_same(*(tf_run(each, {"x": X}, ["y"], ["init"]) for each in (graph.as_graph_def(), result)))


@pytest.mark.parametrize(("package", "fused"), [("keras", None), ("tf_keras", True), ("tf_keras", False)])
def test_a_batch_norm_gets_its_moving_statistics(package, fused, tmp_path):
    keras = pytest.importorskip(package)
    norm = keras.layers.BatchNormalization(**{} if fused is None else {"fused": fused})
    model = keras.Sequential([keras.Input((2, 2, 3)), norm, keras.layers.Dropout(0.5)])
    norm.set_weights([np.float32([1, 2, 3]) * scale for scale in (0.5, 0.1, 0.3, 0.7)])
    module = tf.Module()
    module.held = [getattr(each, "value", each) if package == "keras" else each for each in model.variables]
    serve = tf.function(
        lambda x: {"y": model(x, training=True)}, input_signature=[tf.TensorSpec(X.shape, name="x")], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path / "in"), signatures=serve)
    result = quietly(tmp_path / "in", freeze=True, enable="remove_training")
    result.save(tmp_path / "out")
    answer = tf.saved_model.load(str(tmp_path / "out")).signatures["serving_default"](x=X)["y"]
    assert_same([np.asarray(model(X, training=False))], [answer.numpy()], 1e-5)
    assert not draws(result)


def test_a_batch_norm_that_has_lost_its_statistics_stays_with_a_warning():
    graph = traced(lambda x: v1.nn.fused_batch_norm(x, [1.0] * 3, [0.0] * 3)[0])
    with pytest.warns(optihost.OptihostWarning, match="batch norm .* training mode") as caught:
        result = optihost.optimize(graph, outputs="y", enable="remove_training")
    assert "if the model has lost them" in str(caught[0].message)
    assert_same(tf_run(graph, {"x": X}, ["y"]), tf_run(result, {"x": X}, ["y"]))


def test_a_batch_norm_of_plain_ops_draws_the_warning():
    graph = traced(lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), None, None, 1e-3))
    with pytest.warns(optihost.OptihostWarning, match="batch norm .* remove_training"):
        optihost.optimize(graph, outputs="y")


def test_a_layer_norm_is_no_batch_norm():
    quietly(traced(pytest.importorskip("tf_keras").layers.LayerNormalization(center=False, scale=False)), outputs="y")


def test_what_the_freezer_broke_can_be_imported():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, flag = v1.placeholder(tf.float32, [], "x"), v1.placeholder(tf.bool, [], "flag")
        mean = v1.Variable(3.0, use_resource=False)
        idle, taken = tf.raw_ops.RefSwitch(data=mean, pred=flag)
        updated = tf.raw_ops.AssignSub(ref=taken, value=x)
        tf.identity(tf.raw_ops.Merge(inputs=[tf.identity(idle), tf.identity(updated)])[0], "y")
        session.run(mean.initializer)
        broken = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    with pytest.raises(ValueError, match="incompatible"), tf.Graph().as_default():
        tf.import_graph_def(broken)
    result = optihost.optimize(broken, outputs="y")
    assert [tf_run(result, {"x": 1.0, "flag": flag}, ["y"])[0] for flag in (False, True)] == [3, 2]


def test_gaussian_noise_is_not_left_in_silence():
    graph = traced(lambda x: tf.nn.dropout(x, 0.5) + tf.random.normal(tf.shape(x)))
    with pytest.warns(optihost.OptihostWarning, match="Gaussian noise .* still random"):
        assert not draws(optihost.optimize(graph, outputs="y", enable="remove_training"))


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_batch_norm_with_a_mask_gets_its_moving_statistics(package, tmp_path):
    norm = pytest.importorskip(package).layers.BatchNormalization()
    x = tf.constant(X[:, 0])
    norm(x, training=True)
    m = tf.Module()
    m.weights = [each if isinstance(each, tf.Variable) else each.value for each in norm.weights]
    m.f = tf.function(lambda x: norm(x, training=True, mask=x[..., 0] > 1.2), autograph=False)
    tf.saved_model.save(m, tmp_path, m.f.get_concrete_function(tf.TensorSpec([None, 2, 3], name="x")))
    with pytest.warns(optihost.OptihostWarning, match="batch norm .* in training mode"):
        optihost.optimize(tmp_path, target="serving")
    result = quietly(tmp_path, enable=["remove_training"], as_graph=True, freeze=True)
    [got] = tf_run(result.graph, {"x": x.numpy()}, ["output_0"])
    np.testing.assert_allclose(got, norm(x, training=False), 1e-5)
