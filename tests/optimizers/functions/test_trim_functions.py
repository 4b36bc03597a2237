import numpy as np
import pytest
from support import check

import optihost

X = {"x": np.float32([1, -2, 3])}


def trimmed(text, feeds=X, outputs=("y",), **options):
    return check(text, feeds, outputs, passes=["trim_functions", "prune"], **options)


def ends(graph):
    return {name: (len(function.arguments), len(function.results)) for name, function in graph.functions.items()}


CALL = """
    x = Placeholder(dtype=float32)
    e = Exp(x)
    call = %s
    y = Neg(call:1)
    def f(b: float32, a: float32):
        s = Cast(b, DstT=int32)
        r = Tanh(a)
        return s, r
"""


@pytest.mark.parametrize("call", ["PartitionedCall(e, x, f=&f)", "f(e, x)"])
def test_an_unused_result_goes_with_the_argument_that_only_it_needs(call):
    graph = trimmed(CALL % call)
    assert ends(graph) == {"f": (1, 1)}
    assert not {"Exp", "Cast"} & graph.op_counts().keys()


def test_a_fetched_output_keeps_its_number():
    assert ends(trimmed(CALL % "PartitionedCall(e, x, f=&f)", outputs=["call:1"])) == {"f": (2, 2)}


@pytest.mark.parametrize(
    ("choice", "dtype", "values"),
    [
        ("If(p, x, x, x, then_branch=&f, else_branch=&g)", "bool", [True, False]),
        ("Case(p, x, x, x, branches=[&f, &g], output_shapes=[<3>, <3>])", "int32", [0, 1]),
    ],
)
def test_branches_keep_what_any_of_them_needs(choice, dtype, values):
    text = f"""
        x = Placeholder(dtype=float32)
        p = Placeholder(dtype={dtype})
        choice = {choice}
        y = Neg(choice:1)
        def f(a: float32, b: float32, c: float32):
            r = Tanh(a)
            return b, r
        def g(a: float32, b: float32, c: float32):
            return b, c
    """
    assert ends(trimmed(text, [X | {"p": p} for p in values])) == {"f": (2, 1), "g": (2, 1)}


def test_effects_behind_a_dropped_argument_or_result_still_run():
    graph = trimmed("""
        x = Placeholder(dtype=float32)
        outside = CheckNumerics(x, message="outside")
        call = StatefulPartitionedCall(outside, x, f=&f)
        y = Neg(call)
        def f(unused: float32, a: float32):
            inside = CheckNumerics(a, message="inside")
            s = Sin(inside)
            r = Tanh(a)
            return r, s
    """)
    assert ends(graph) == {"f": (1, 2)}
    assert graph["call"].control_inputs == [graph["outside"]]


def test_control_results_give_way_to_the_effects_and_used_reads_behind_them():
    graph = trimmed("""
        x = Placeholder(dtype=float32)
        v = VarHandleOp(dtype=float32, shape=<3>, shared_name="v")
        y = StatefulPartitionedCall(v, x, f=&f)
        def f(handle: resource, a: float32):
            write = AssignVariableOp(handle, a)
            idle = ReadVariableOp(handle, ^write, dtype=float32)
            used = ReadVariableOp(handle, ^write, dtype=float32)
            done = NoOp(^idle)
            return used, ^done, ^idle, ^used
    """)
    assert [node.name for node in graph.functions["f"].nodes()] == ["write", "used"]
    assert [node.name for node in graph.functions["f"].control_results] == ["used", "write"]


@pytest.mark.parametrize(
    ("node", "unused_goes", "merges"),
    [
        ("Neg(a)", True, True),
        ("RandomUniform(int32[1]{3}, dtype=float32)", True, False),
        ("RandomUniform(int32[1]{3}, dtype=float32, seed=1)", False, False),
        ('CheckNumerics(a, message="a")', False, False),
    ],
)
def test_only_calls_without_effects_are_dropped_or_merged(node, unused_goes, merges):
    graph = optihost.Graph.parse(f"""
        x = Placeholder(dtype=float32)
        y = StatefulPartitionedCall(x, f=&outer)
        def outer(a: float32):
            e = Exp(a)
            unused = StatefulPartitionedCall(e, f=&f)
            one = StatefulPartitionedCall(a, f=&f)
            two = StatefulPartitionedCall(a, f=&f)
            r = Sub(one, two)
            return r
        def f(a: float32):
            r = {node}
            return r
    """)
    for passes, calls in ((["prune"], 4 - unused_goes), (["trim_functions", "prune"], 4 - unused_goes - merges)):
        result = optihost.optimize(graph.to_bytes(), passes=passes).graph
        assert result.op_counts()["StatefulPartitionedCall"] == calls


TWINS = """
    x = Placeholder(dtype=float32)
    first = StatefulPartitionedCall(x, f=&f)
    y = g(first)
    def f(a: float32):
        r = StatefulPartitionedCall(a, f=&inner_f)
        return r
    def g(b: float32):
        s = StatefulPartitionedCall(b, f=&inner_g)
        return s
    def inner_f(a: float32):
        n = %s
        r = Sub(a, n)
        return r
    def inner_g(b: float32):
        m = %s
        s = Sub(b, m)
        return s
"""


def test_equal_functions_merge_and_then_so_do_their_callers():
    assert len(check(TWINS % ("Tanh(a)", "Tanh(b)"), X, passes=["merge_functions"]).functions) == 2


@pytest.mark.parametrize(
    "nodes",
    [
        ("Const(float32[]{0.0})", "Const(float32[]{-0.0})"),
        ("LeakyRelu(a, alpha=0.1)", "LeakyRelu(b, alpha=0.3)"),
        ("Sub(a, 1.0)", "Sub(1.0, b)"),
        ("RandomUniform(int32[1]{3}, dtype=float32, seed=1)",) * 2,
    ],
)
def test_lookalikes_stay_apart(nodes):
    assert len(check(TWINS % nodes, X, passes=["merge_functions"]).functions) == 4


def test_a_function_with_a_gradient_is_neither_merged_nor_trimmed():
    proto = optihost.Graph.parse(
        TWINS % ("Tanh(a)", "Tanh(b)") + "    def back(a: float32, d: float32):\n        return d"
    )
    proto = proto.to_proto()
    proto.library.gradient.add(function_name="inner_f", gradient_func="back")
    graph = optihost.optimize(proto, passes=["trim_functions", "merge_functions"]).graph
    assert len(graph.functions) == 5
    assert ends(graph)["back"] == (2, 1)
