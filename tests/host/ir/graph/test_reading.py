"""The one reader each of Identities, of an equation, of a layer's tail and of a v1 loop."""

import numpy as np
import pytest
from support import tf_run

from optihost import Equation, Frame, Graph, origin, readers
from optihost.composites import Tail


def parse(text, **constants):
    return Graph.parse("x = Placeholder(dtype=float32, shape=<2, 3>)\n" + text.replace("; ", "\n"), **constants)


def test_identities_are_looked_through_up_to_an_opaque_one():
    graph = parse("a = Identity(x); b = StopGradient(a); c = Neg(b); d = Abs(a)")
    assert origin(graph["b"].output) == graph["x"].output
    assert {node.name for node in readers(graph["x"].output)} == {"c", "d"}
    graph = parse('a = Identity(x, _gradient_op_type="Relu"); b = Identity(a); c = Neg(b)')
    assert origin(graph["b"].output) == graph["a"].output
    assert readers(graph["x"].output) == [graph["a"]]


@pytest.mark.parametrize("equation", ["ab,bc->ac", "01,12->20", "a , c->ca", "...b,bc->c...", "a...,...->a..."])
def test_an_equation_is_read_as_tensorflow_reads_it(equation):
    w = np.ones(3 if equation.startswith("a...") else (3, 4), np.float32)
    graph = parse(f'y = Einsum(x, w, equation="{equation}")', w=w)
    assert str(Equation.of(graph["y"].attrs)) == equation
    [result] = tf_run(graph, {"x": np.ones((2, 3), np.float32)}, ["y:0"])
    assert graph["y"].output.shape == result.shape


@pytest.mark.parametrize("equation", ["ab,bc", "a.b,bc->ac", "a,b,c->abc", "...a...->a", "a->b->c"])
def test_a_malformed_equation_is_empty(equation):
    assert Equation.of({"equation": equation}) == ()


def test_the_axes_of_an_ellipsis_line_up_from_the_right():
    left, right, result = Equation.of({"adj_x": False, "adj_y": True}).expanded([4, 3])
    assert (left[1:], right[1:], result) == (right[0] + "mk", "nk", left[:2] + "mn")
    assert Equation.of({"adj_x": False, "adj_y": True}).expanded([None, 3]) == ()


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("a = BiasAdd(p, b); y = Relu(a)", ["a", "y"]),
        ("a = AddV2(b, p); y = Relu(a); z = Neg(a)", ["a", None]),
        ('a = BiasAdd(p, b); y = Relu(a) @ "/gpu:0"', ["a", None]),
        ("y = Relu(p)", [None, "y"]),
        ("a = AddV2(p, x); y = Relu(a)", [None, None]),
        ("a = AddV2(p, float32[2, 1]{1, 2}); y = Relu(a)", [None, None]),
        ('a = BiasAdd(p, b, data_format="NCHW"); y = Relu(a)', [None, None]),
    ],
)
def test_a_tail(tail, expected):
    graph = parse(f"p = MatMul(x, w); {tail}", w=np.ones((3, 3), np.float32), b=np.ones(3, np.float32))
    addition, _, activation = Tail.after(graph["p"].output)
    assert [node and node.name for node in (addition, activation)] == expected


def test_a_frame_has_a_variable_that_only_its_condition_reads():
    loop = """e = Enter(x, frame_name="f"); m = Merge(e, n); s = Switch(m, go); step = Neg(s:1); n = NextIteration(step)
        flag = Enter(true, frame_name="f"); held = Merge(flag, again); go = LoopCond(held)
        body = Identity(s:1); no = Const(bool[]{false}, ^body); again = NextIteration(no); y = Exit(s)"""
    graph = parse("\n".join(line.strip() for line in loop.splitlines()))
    frame = Frame.of(graph["go"])
    assert [[node.name for node in (*each, *each.exits)] for each in frame.variables] == [["e", "m", "s", "n", "y"]]
    assert frame.cycles[graph["held"]] == (graph["flag"], graph["again"])
    assert {node.name for node in graph} - {node.name for node in frame.nodes} >= {"x", "y"}
