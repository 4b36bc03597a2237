"""A server checks no shapes. Given a request that breaks one, the result gives the original's answer or an error."""

import numpy as np
import pytest
from support.saved_models import ops, tf, v1, weights
from tensorflow.core.protobuf import config_pb2

import optihost
from optihost.io.formats import warmup_requests


def unchecked(path, *requests):
    """Each request's answers, or None for an error. As in a server, Grappler is on and nothing checks a feed."""
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
        feed = [signature.inputs[key].name for key in requests[0]]
        call = session._make_callable_from_options(
            config_pb2.CallableOptions(feed=feed, fetch=[each.name for each in signature.outputs.values()])
        )
        found = []
        for request in requests:
            try:
                found.append(dict(zip(signature.outputs, call(*request.values()), strict=True)))
            except tf.errors.InvalidArgumentError:
                found.append(None)
        del call
    return found


def answered(folder, *requests, target="serving"):
    """Which requests the result answers. Each answer must be the original's."""
    optihost.optimize(folder / "in", target=target).save(folder / "out")
    expected, actual = (unchecked(folder / name, *requests) for name in ("in", "out"))
    for want, got in zip(expected, actual, strict=True):
        for key in got or ():
            assert got[key].shape == want[key].shape
            np.testing.assert_allclose(got[key], want[key], atol=1e-5)
    return [each is not None for each in actual]


def save(folder, function, **specs):
    module = tf.Module()
    module.serve = tf.function(function, autograph=False)
    signature = module.serve.get_concrete_function(**{key: tf.TensorSpec(*each, key) for key, each in specs.items()})
    tf.saved_model.save(module, str(folder / "in"), signatures=signature)


def save_graph(folder, function, shape, producer=None):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", shape, "x")
        v1.saved_model.simple_save(session, str(folder / "in"), {"x": x}, {"y": function(x)})
    if producer:
        from tensorflow.core.protobuf import saved_model_pb2

        model = saved_model_pb2.SavedModel.FromString((file := folder / "in/saved_model.pb").read_bytes())
        model.meta_graphs[0].graph_def.versions.producer = producer
        file.write_bytes(model.SerializeToString())


def test_a_loop_of_a_fixed_length_refuses_another_length(tmp_path):
    save(tmp_path, lambda x: tf.scan(lambda h, row: tf.tanh(h + row), x)[-1], x=([4, 3], "float32"))
    assert answered(tmp_path, *({"x": weights(length, 3)} for length in (4, 6, 2))) == [True, False, False]


@pytest.mark.parametrize("producer", [None, 24])
def test_an_output_that_is_worked_out_from_a_shape_is_guarded_too(tmp_path, producer):
    save_graph(tmp_path, lambda x: tf.raw_ops.Shape(input=x)[1] * 2, [None, 3], producer)
    requests = [{"x": weights(*shape)} for shape in ((2, 3), (0, 3), (2, 4), (2, 2), (2, 3, 1))]
    assert answered(tmp_path, *requests, target="portable") == [True, True, False, False, False]
    assert ("EnsureShape" in ops(tmp_path / "out")) == (producer is None)
    optihost.optimize(tmp_path / "out").save(tmp_path / "again")
    assert ops(tmp_path / "again") == ops(tmp_path / "out")


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize("measures", [False, True])
def test_features_may_be_sent_without_their_last_axis(tmp_path, count, measures):
    def function(**features):
        rows = [tf.gather(weights(9 + i, 2), x % (9 + i)) for i, x in enumerate(features.values())]
        return tf.concat([tf.reshape(each, [tf.shape(each)[0] if measures else -1, 2]) for each in rows], 1)

    keys = [f"x{i}" for i in range(count)]
    save(tmp_path, function, **dict.fromkeys(keys, ([None, 1], "int64")))
    shapes = ((4, 1), (4,), (1,), (0, 1), (2, 2))
    requests = [
        {key: np.arange(i, i + np.prod(shape)).reshape(shape) for i, key in enumerate(keys)} for shape in shapes
    ]
    assert answered(tmp_path, *requests) == [True, True, True, True, not measures]
    optihost.optimize(tmp_path / "out", target="serving").save(tmp_path / "again")
    assert ops(tmp_path / "again") == ops(tmp_path / "out")
    assert unchecked(tmp_path / "again", requests[1])[0] is not None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2,
        lambda x: tf.reshape(x + weights(2, 1), [-1, 1]),
        lambda x: tf.reshape(tf.nn.softmax(x), [-1, 1]),
    ],
)
def test_a_flat_feature_is_refused_where_its_layout_matters(tmp_path, function):
    save(tmp_path, lambda x: function(x), x=([None, 1], "float32"))
    assert answered(tmp_path, {"x": weights(2, 1)}, {"x": weights(2)}) == [True, False]


def test_a_graph_that_is_made_from_a_guarded_model_has_no_guards(tmp_path):
    save(tmp_path, lambda x: tf.tanh(x), x=([None, 3], "float32"))
    result = optihost.optimize(tmp_path / "in")
    result.save(tmp_path / "out.pb")
    assert "EnsureShape" in result.graph.op_counts() and "EnsureShape" not in ops(tmp_path / "out.pb")


@pytest.mark.parametrize(("function", "ranks"), [(tf.tanh, [2]), (lambda x: tf.reshape(tf.tanh(x), [-1, 1]), [2, 1])])
def test_a_warm_up_request_that_a_guard_would_refuse_is_left_out(tmp_path, function, ranks):
    save(tmp_path, lambda x: function(x), x=([None, 1], "float32"))
    logs = [warmup_requests.PredictionLog() for _ in range(2)]
    for log, shape in zip(logs, [(2, 1), (2,)], strict=True):
        log.predict_log.request.inputs["x"].ParseFromString(tf.make_tensor_proto(weights(*shape)).SerializeToString())
    (file := tmp_path / "in" / warmup_requests.FILE).parent.mkdir()
    file.write_bytes(b"".join(warmup_requests.encode(logs)))
    optihost.optimize(tmp_path / "in").save(tmp_path / "out")
    kept = warmup_requests.decode((tmp_path / "out" / warmup_requests.FILE).read_bytes(), "the file")
    assert [len(log.predict_log.request.inputs["x"].tensor_shape.dim) for log in kept] == ranks


def test_a_graph_that_becomes_a_saved_model_guards_an_output_that_is_folded_from_a_shape(tmp_path):
    graph = optihost.Graph.parse("x = Placeholder(dtype=float32, shape=<2, 3>)\ns = Size(x)\ny = Mul(s, 2)")
    optihost.optimize(graph, inputs="x", outputs="y", as_saved_model=True).save(tmp_path / "out")
    assert "Size" not in ops(tmp_path / "out")
    assert unchecked(tmp_path / "out", {"x": weights(2, 3)}, {"x": weights(2, 4)}) == [{"y": 12}, None]


def test_one_guard_does_for_features_that_a_shared_function_packs(tmp_path):
    module, keys = tf.Module(), [f"x{i}" for i in range(8)]
    module.table = tf.Variable(weights(9, 2))
    specs = {key: tf.TensorSpec([None, 1], "int64", key) for key in keys}

    def function(**features):
        return tf.concat([tf.reshape(tf.gather(module.table, x % 9), [-1, 2]) for x in features.values()], 1)

    module.serve = tf.function(function, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(
        module, str(tmp_path / "in"), signatures=dict.fromkeys(["serving_default", "serve"], module.serve)
    )
    requests = [
        {key: np.arange(i, i + 4).reshape(shape) for i, key in enumerate(keys)} for shape in ((4, 1), (4,), (2, 2))
    ]
    assert answered(tmp_path, *requests) == [True, True, True]
    again = optihost.optimize(tmp_path / "out", target="serving")
    [guard] = [node for node in again.graph if "/takes_" in node.name and node.op != "Const"]
    assert guard.function and guard.name.endswith("any_layout")


@pytest.mark.parametrize("flattens", [False, True])
def test_a_fully_convolutional_model_takes_other_sizes(tmp_path, flattens):
    def function(x):
        # At the declared size, this padding is that of SAME. At an odd one it is not.
        x = tf.nn.conv2d(tf.pad(x, [[0, 0], [0, 1], [0, 1], [0, 0]]), weights(3, 3, 2, 4), 2, "VALID")
        x = tf.nn.relu(x * weights(4) + weights(4))
        return tf.reshape(x, [-1, 64]) if flattens else x

    save(tmp_path, function, x=([None, 8, 8, 2], "float32"))
    requests = [{"x": weights(1, size, size, 2)} for size in (8, 16, 9)]
    assert answered(tmp_path, *requests, target="portable") == [True, not flattens, not flattens]
    assert b"optihost" not in (tmp_path / "out/saved_model.pb").read_bytes().replace(str(tmp_path).encode(), b"")
    optihost.optimize(tmp_path / "out").save(tmp_path / "again")
    assert ops(tmp_path / "again") == ops(tmp_path / "out")
    # Once a run has relied on the sizes, a later one cannot open them.
    optihost.optimize(tmp_path / "out", target="serving").save(tmp_path / "served")
    optihost.optimize(tmp_path / "served").save(tmp_path / "last")
    assert unchecked(tmp_path / "last", requests[2]) == [None]
