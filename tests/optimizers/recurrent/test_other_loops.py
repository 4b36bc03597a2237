"""Loops written in plain TensorFlow."""

import numpy as np
import pytest
from support import assert_same, check, tf_run

import optihost

WEIGHTS = np.linspace(-1, 1, 9, dtype="float32").reshape(3, 3)
FEEDS = [{"x": np.linspace(-1, 2, 6 * length, dtype="float32").reshape(2, length, 3)} for length in (4, 1, 0)]


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def traced(tf, function):
    named = tf.function(lambda x: tf.identity(function(x), name="y"), autograph=False)
    return (
        named.get_concrete_function(tf.TensorSpec([None, None, 3], name="x")).graph.as_graph_def().SerializeToString()
    )


def body_ops(graph):
    """Those of the innermost loop."""
    bodies = [[node.op for node in loop.call.callees[0].nodes()] for loop in graph.nodes("While", "StatelessWhile")]
    [ops] = [ops for ops in bodies if not any("While" in op for op in ops)]
    return ops


def test_a_loop_that_slices_its_input_keeps_only_the_work_on_its_state(tf):
    def function(x):
        def step(t, h):
            return t + 1, tf.tanh(tf.exp(x[:, t] @ WEIGHTS) + h)

        return tf.while_loop(lambda t, h: t < tf.shape(x)[1], step, (0, tf.reduce_sum(x, 1)))[1]

    ops = body_ops(check(traced(tf, function), FEEDS, tolerance=1e-6, target="tensorflow"))
    assert "Tanh" in ops
    assert not {"MatMul", "Exp", "StridedSlice"} & set(ops)


def test_a_loop_that_stops_when_it_is_done_computes_its_context_once(tf):
    def function(x):
        context = tf.reduce_sum(x, 1)

        def step(total):
            return [total + tf.sigmoid(context @ WEIGHTS) + 0.5]

        return tf.while_loop(lambda total: tf.reduce_max(total) < 3, step, [context])[0]

    ops = body_ops(check(traced(tf, function), FEEDS, tolerance=1e-6, target="tensorflow"))
    assert not {"MatMul", "Sigmoid"} & set(ops)


def test_a_loop_with_a_check_in_it_keeps_its_form(tf):
    def function(x):
        def step(t, h):
            return t + 1, tf.debugging.check_numerics(tf.exp(x[:, t]), "too large") + h

        return tf.while_loop(lambda t, h: t < tf.shape(x)[1], step, (0, tf.reduce_sum(x, 1)))[1]

    graph = optihost.optimize(traced(tf, function), outputs=["y"], target="tensorflow").graph
    assert {"CheckNumerics", "Exp"} <= set(body_ops(graph))


@pytest.fixture(params=[False, True], ids=["while", "v1"])
def built(request, tf):
    """Traces a function of x, with either kind of loop. Its results are y0, y1 and so on."""

    def build(function, shape=(None, 3)):
        with tf.Graph().as_default() as graph:
            results = tf.nest.flatten(function(tf.compat.v1.placeholder("float32", shape, "x")))
            return graph, [tf.identity(each, f"y{index}").op.name for index, each in enumerate(results)]

    if request.param:
        tf.compat.v1.disable_control_flow_v2()
    yield lambda *given: next((graph.as_graph_def(), names) for graph, names in [build(*given)])
    tf.compat.v1.enable_control_flow_v2()


ROWS = np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3)


def over_rows(tf, x, step, *starts):
    return tf.while_loop(lambda t, *_: t < tf.shape(x)[0], lambda t, *s: (t + 1, *step(t, *s)), (0, *starts))[1:]


def rewritten(graph, outputs, feeds=({"x": ROWS},)):
    """Checks the values, and that the loop has been rewritten."""
    options = {"outputs": outputs, "target": "tensorflow"}
    result = check(graph, list(feeds), tolerance=1e-6, **options)
    plain = optihost.optimize(graph, inputs=list(feeds[0]), disable=["streamline_loops"], **options)
    assert result.to_bytes() != plain.to_bytes()


@pytest.mark.parametrize("length", [None, 4])
def test_a_loop_may_read_a_row_and_the_whole_tensor(tf, built, length):
    def function(x):
        return over_rows(tf, x, lambda t, total: [total + tf.reduce_sum(tf.abs(x * total - x[t]), 0)], tf.ones(3))

    rewritten(*built(function, (length, 3)))


@pytest.mark.parametrize("length", [None, 4])
def test_equal_states_merge_though_a_third_takes_the_old_value_of_one(tf, built, length):
    def function(x):
        def step(t, output, state, _):
            new = tf.tanh(output + state + tf.sin(x[t]))
            return new, new, state

        return tf.stack(over_rows(tf, x, step, *[tf.zeros(3)] * 2, tf.ones(3)))

    rewritten(*built(function, (length, 3)))


def test_an_int64_limit_is_compared_whole(tf, built):
    def function(x):
        limit, starts = tf.compat.v1.placeholder("int64", [], "n"), (tf.constant(0, "int64"), tf.zeros(3))

        def step(t, h):
            return t + 1, h * 0.5 + tf.sin(tf.gather(x, t))

        return tf.while_loop(lambda t, _: t < limit, step, starts, maximum_iterations=tf.shape(x)[0])[1]

    rewritten(*built(function), [{"x": ROWS, "n": np.int64(n)} for n in (2**63 - 1, 2**32 + 1, 2, 2 - 2**32)])


@pytest.mark.parametrize("dtype", ["bool", "string"])
@pytest.mark.parametrize("size", [1, 6])
def test_a_list_may_hold_any_type(tf, dtype, size):
    def function(x):
        x = x[0]
        items = x > 0 if dtype == "bool" else tf.strings.as_string(x)
        start = tf.TensorArray(dtype, size, element_shape=[3])
        return over_rows(tf, x, lambda t, held: [held.write(0 if size == 1 else t, items[t])], start)[0].stack()

    rewritten(traced(tf, function), ["y"], FEEDS)


@pytest.mark.parametrize("target", ["tensorflow", "onnx"])
def test_an_array_that_is_longer_than_its_rows_has_zeros_in_its_other_places(tf, target):
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            rows = tf.TensorArray("float32", 6, element_shape=[3])
            rows = rows.unstack(tf.compat.v1.placeholder("float32", [None, 3], "x"))
            total = over_rows(tf, tf.zeros(6), lambda t, h: [h * 0.5 + tf.exp(rows.read(t))], tf.zeros(3))
            tf.identity(total[0], "y")
    finally:
        tf.compat.v1.enable_control_flow_v2()
    result = check(graph.as_graph_def(), {"x": ROWS}, tolerance=1e-6, target=target)
    assert ("TensorArrayV3" in result.op_counts()) == (target == "tensorflow")


@pytest.mark.parametrize("other_feed", [{}, {"other": ROWS[:1]}], ids=["missing", "too short"])
def test_one_variable_needs_no_input_that_only_another_reads(tf, built, other_feed):
    def function(x):
        other = tf.compat.v1.placeholder("float32", [None, 3], "other")
        return over_rows(tf, x, lambda t, a, b: [a * 0.5 + tf.sin(x[t]), b + other[t]], tf.zeros(3), tf.zeros(3))

    graph, outputs = built(function)
    result, feeds = optihost.optimize(graph, outputs=outputs, target="tensorflow"), {"x": ROWS} | other_feed
    assert_same(tf_run(graph, feeds, ["y0"]), tf_run(result, feeds, ["y0"]), 1e-6)


@pytest.mark.parametrize("awaited", ["after the loop", "in the body"])
def test_an_awaited_lookup_still_raises(tf, built, awaited):
    def function(x):
        def step(t, total, _):
            picked = tf.gather([1.0, 2.0], tf.cast(x[t, 0] * 3, "int32"))
            with tf.control_dependencies([tf.identity(picked)] if awaited == "in the body" else []):
                return total + tf.sin(x[t]), picked

        total, last = over_rows(tf, x, step, tf.zeros(3), 0.0)
        with tf.control_dependencies([last] if awaited == "after the loop" else []):
            return tf.identity(total)

    graph, outputs = built(function)
    for each in graph, optihost.optimize(graph, outputs=outputs, target="tensorflow"):
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf_run(each, {"x": ROWS}, outputs)


@pytest.mark.parametrize("is_read", [False, True], ids=["overwritten", "read by its own update"])
def test_a_lookup_that_the_next_step_awaits_still_raises(tf, built, is_read):
    def function(x):
        def step(t, total, last):
            with tf.control_dependencies([last]):
                total = total + tf.sin(x[t])
            picked = tf.gather([1.0, 2.0], tf.cast(x[t, 0] * 3, "int32"))
            return total, picked + last if is_read else picked

        return over_rows(tf, x, step, tf.zeros(3), 0.0)[0]

    graph, outputs = built(function)
    results = [optihost.optimize(graph, outputs=outputs, target=target) for target in ("portable", "tensorflow")]
    for each in graph, *results:
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf_run(each, {"x": ROWS}, outputs)


def largest_product(tf, graph, feeds):
    """The most bytes that one run of a product gives."""
    from optihost.runtimes.tensorflow import runtime

    for node in graph.nodes("StatelessWhile"):  # TensorFlow traces only the loops that it lowers
        graph.update(node, attrs={"_lower_using_switch_merge": True})
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph.to_bytes()), name="")
    trace = tf.compat.v1.RunMetadata()
    with runtime.session(imported) as session:
        session.run("y0:0", feeds, tf.compat.v1.RunOptions(trace_level=3), trace)
    nodes = [node for device in trace.step_stats.dev_stats for node in device.node_stats]
    products = [node for node in nodes if "MatMul(" in node.timeline_label or "Einsum(" in node.timeline_label]
    return max(node.output[0].tensor_description.allocation_description.requested_bytes for node in products)


@pytest.mark.parametrize(("rows", "width"), [(None, 512), (8, 512), (8, 1 << 15)])
def test_the_products_of_all_steps_are_not_held_at_once(tf, built, rows, width):
    weights = np.linspace(-1, 1, 3 * width, dtype="float32").reshape(3, width)

    def function(x):
        return tf.foldl(lambda best, step: tf.maximum(best, tf.reduce_max(step @ weights, 0)), x, tf.zeros(width), 1)

    graph, outputs = built(function, (None, rows, 3))
    x = np.random.default_rng(0).normal(size=(150 if width == 512 else 3, 8, 3)).astype("float32")
    result = check(graph, [{"x": x}], tolerance=1e-5, outputs=outputs, target="tensorflow")
    assert largest_product(tf, result, {"x:0": x}) == max(1 << 19, 8 * width * 4)  # 32 narrow steps, or one wide one


@pytest.mark.parametrize("size", [1, 5, 7])
@pytest.mark.parametrize("has_state", [False, True])
def test_chunks_know_their_time_and_fill_one_list(tf, built, monkeypatch, size, has_state):
    monkeypatch.setattr("optihost_optimizers.recurrent._chunks.CHUNK_BYTES", 2 * 4 * 6)

    def function(x):
        def step(t, h, held):
            wide = tf.sin(tf.expand_dims(x[t], 0) @ np.tile(WEIGHTS, 2))
            if has_state:
                wide = h = tf.tanh(wide * h + tf.cast(t, "float32") / 9)
            return h, held.write(0 if size == 1 else t, wide @ np.ones((6, 2), "float32"))

        start = tf.TensorArray("float32", size, element_shape=[1, 2])
        return over_rows(tf, x, step, tf.ones([1, 6]), start)[1].stack()

    if size == 1 and not tf.compat.v1.control_flow_v2_enabled():
        pytest.skip("a TensorArray's place is written only once")
    rows = np.linspace(-1, 2, 15, dtype="float32").reshape(5, 3)
    rewritten(*built(function), [{"x": rows[:length]} for length in (5, 4, 1, 0)])
