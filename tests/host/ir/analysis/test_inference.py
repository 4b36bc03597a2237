"""Inference over whole graphs."""

import numpy as np
import pytest
from ops.graphs import GRAPHS
from ops.oracle import Run
from support import tf_run

import optihost
from optihost import Graph
from optihost.io.formats.dtypes import HANDLES, DType


def value(graph, name):
    node, _, port = name.partition(":")
    return graph[node].outputs[int(port or 0)]


def spelled(shape):
    return None if shape is None else ", ".join(map(repr, shape))


def inside_optimizer(text, look, **options):
    """What `look(graph, item)` returns when a plugin calls it."""
    seen = []

    class Probe:
        @optihost.hookimpl
        def optihost_optimize(self, graph, item):
            seen.append(look(graph, item))

    optihost.optimize(Graph.parse(text).to_bytes(), passes=[], plugins=[Probe()], **options)
    return seen[0]


@pytest.mark.parametrize("name", GRAPHS)
def test_shapes_are_as_expected_and_hold_in_tensorflow(name):
    text, shapes = GRAPHS[name]
    graph = Graph.parse(text)
    assert {tensor: spelled(value(graph, tensor).shape) for tensor in shapes} == shapes
    fetched = [value(graph, tensor) for tensor in ("x", *shapes)]
    if not name.startswith(("v1", "variables", "reshaped")):
        fetched += [output for node in graph.nodes(top_level=True) for output in node.outputs]
    elif name == "variables":
        fetched += [node.outputs[0] for node in graph.nodes() if node.name == node.op.lower()]
    fetched = [output for output in fetched if output.dtype not in HANDLES]
    for batch in (0, 1, 4):
        x = np.arange(-2, 3 * batch - 2, dtype=np.float32).reshape(batch, 3)
        run, arrays = Run(), tf_run(graph, {"x": x}, [output.name for output in fetched])
        for output, array in zip(fetched, arrays, strict=True):
            run.check(output.fact, np.asarray(array, output.dtype.numpy), output.name)


def test_a_body_is_inferred_for_what_its_calls_have_in_common():
    graph = Graph.parse("""
        a = Placeholder(dtype=float32, shape=<2, 3>)
        b = Placeholder(dtype=float32, shape=<5, 3>)
        y = PartitionedCall(a, f=&f)
        z = PartitionedCall(b, f=&f)
        def f(p: float32):
            r = Neg(p)
            return r
    """)
    rows, columns = graph.functions["f"]["r"].output.shape
    assert not isinstance(rows, int) and columns == 3
    assert (graph["y"].output.shape, graph["z"].output.shape) == ((2, 3), (5, 3))


def test_a_loop_counter_is_not_taken_for_its_first_value():
    graph = Graph.parse(GRAPHS["while"][0])
    assert graph.functions["step"]["j"].output.fact.elements is None
    assert Graph.parse(GRAPHS["v1 loop"][0])["count"].output.fact.elements is None


def test_input_shapes_reach_loop_bodies():
    def body(graph, item):
        return graph.functions["step"]["c"].output.shape

    assert inside_optimizer(GRAPHS["while"][0], body, outputs=["loop:1"], input_shapes={"x": [7, 3]}) == (7, 3)

    def frame(graph, item):
        return graph["a2"].output.shape

    assert inside_optimizer(GRAPHS["v1 loop"][0], frame, outputs=["steady"], input_shapes={"x": [7, 3]}) == (7, 3)


def test_nothing_is_concluded_from_the_value_of_a_fed_node():
    text = """
        dims = Identity(int32[2]{2, 3})
        y = Fill(dims, 1.0)
    """

    def look(graph, item):
        return graph["y"].output.fact.static_shape

    assert inside_optimizer(text, look, outputs=["y"]) == (2, 3)
    assert inside_optimizer(text, look, inputs=["dims"], outputs=["y"]) is None


def test_recorded_output_shapes_are_not_trusted():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32, shape=<?, 3>)
        y = Neg(x, _output_shapes=[<8, 3>])
    """)
    assert spelled(graph["y"].output.shape) == "x[0], 3"


def test_facts_follow_edits():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32, shape=<?, 3>)
        n = Neg(x)
        y = Abs(n)
    """)
    before = graph["y"].output.shape
    flipped = graph.builder(graph["n"]).Transpose(graph["x"].output, np.int32([1, 0]))
    assert flipped.shape == before[::-1]
    graph.update(graph["y"], inputs=[flipped])
    assert graph["y"].output.shape == before[::-1]


def test_the_item_has_graph_properties():
    text = """
        x = Placeholder(dtype=float32, shape=<?, 4>)
        parts = Split(1, x, num_split=2)
        y = Shape(parts:1)
    """

    def look(graph, item):
        return item.input_properties("parts"), item.output_properties("parts"), item.output_properties("y")

    (axis, x), parts, (shape,) = inside_optimizer(text, look, outputs=["y"])
    assert axis.ints == (1,)
    assert [(part.dtype, part.shape) for part in parts] == [(DType.float32, (x.shape[0], 2))] * 2
    assert shape.elements == (x.shape[0], 2)


def test_an_op_without_a_rule_or_with_bad_inputs_has_only_a_type():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32, shape=<2, 3>)
        unknown = MatrixSquareRoot(x)
        bad = AddV2(x, float32[2]{1.0, 2.0})
    """)
    assert [(graph[name].output.dtype, graph[name].output.shape) for name in ("unknown", "bad")] == [
        (DType.float32, None)
    ] * 2
