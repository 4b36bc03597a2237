"""The editor's safety rules, shown with a rule that knows none of them."""

import textwrap

import numpy as np
import pytest
import support
import tensorflow as tf
from support import check, lines

import optihost
from optihost import EditError, Graph, OptimizerError
from optihost.kernels import ALL_PORTS
from optihost.patterns import attr, const, op, rest, rule, var

X = "x = Placeholder(dtype=float32, shape=<2>)\n"
FEED = {"x": np.float32([1, -2])}
BRANCHES = [FEED | {"p": True}, FEED | {"p": False}]


@rule(op.Neg(op.Neg(var.x)))
def double_negation(x):
    return x


@rule(op.Square(var.x))
def square_as_product(build, x):
    return build.Mul(build.Mul(x, 1.0), x)


@rule(op.Size(var.x))
def size_is_two(x):
    return np.int32(2)


def run(text, chosen, feeds=FEED, outputs=("y",), **options):
    return lines(check(X + "\n".join(lines(text)), feeds, outputs, passes=[], plugins=[chosen], **options))[1:]


def test_a_fetched_node_keeps_its_name():
    assert run("a = Neg(x)\ny = Neg(a)", double_negation) == ["y = Identity(x)"]


def test_an_inner_value_with_other_users_or_a_feed_stops_a_match():
    text = "a = Neg(x)\nb = Neg(a)\ny = AddV2(a, b)"
    assert run(text, double_negation) == lines(text)
    text = "a = Neg(x)\nb = Neg(a)\ny = Exp(b)"
    assert run(text, double_negation, FEED | {"a": np.float32([5, 6])}) == lines(text)
    assert run(text, double_negation, preserve=["b"]) == lines(text)


def test_control_inputs_of_what_goes_are_handed_on():
    text = 'k = CheckNumerics(x, message="")\na = Neg(x, ^k)\nb = Neg(a)\ny = Exp(b)'
    assert run(text, double_negation) == ['k = CheckNumerics(x, message="")', "y = Exp(x, ^k)"]


def test_a_check_behind_a_dropped_input_still_raises():
    result = optihost.optimize(
        Graph.parse(X + 'k = CheckNumerics(x, message="")\ne = Exp(k)\ny = Size(e)'), passes=[], plugins=[size_is_two]
    )
    assert lines(result.graph)[-1] == "y = Const(^k, int32[]{2})"
    with pytest.raises(tf.errors.InvalidArgumentError):
        support.tf_run(result, {"x": [np.nan, 0]}, ["y"])


def test_a_replacement_in_a_branch_stays_in_that_branch():
    text = """
        p = Placeholder(dtype=bool)
        s = Switch(x, p)
        size = Size(s:1)
        rank = Rank(s)
        y = Merge(size, rank)
    """
    assert "size = Const(^s/branch_1, int32[]{2})" in run(text, size_is_two, BRANCHES)


def test_a_merge_gets_no_control_inputs():
    text = """
        p = Placeholder(dtype=bool)
        s = Switch(x, p)
        pivot = Identity(s:1)
        a = Neg(x, ^pivot)
        b = Neg(a)
        other = Exp(s)
        y = Merge(b, other)
    """
    assert "b = Identity(x, ^pivot)" in run(text, double_negation, BRANCHES)


LOOP = """
    enter = Enter(x, frame_name="loop")
    merge = Merge(enter, next)
    limit = Const(50.0, ^merge)
    axis = Const(0, ^merge)
    most = Max(merge, axis)
    less = Less(most, limit)
    go = LoopCond(less)
    switch = Switch(merge, go)
    body = Square(switch:1)
    next = NextIteration(body)
    y = Exit(switch)
"""


def test_new_constants_join_the_loop_that_uses_them():
    assert "body/Const = Const(^switch/branch_1, float32[]{1.0})" in run(
        LOOP, square_as_product, {"x": np.float32([2, 3])}
    )


def test_what_replaces_an_exit_never_waits_for_a_node_inside_the_loop():
    def wrap(graph):
        if (node := graph["y"]).op == "Exit":
            build = graph.builder(node)
            graph.replace(node, build.Identity(build.copy(node, node.inputs).output))
            build.discard()

    assert not check(X + textwrap.dedent(LOOP), {"x": np.float32([2, 3])}, passes=[], plugins=[wrap])[
        "y"
    ].control_inputs


def test_new_nodes_get_the_device_the_colocation_and_free_names():
    text = '"y/Mul" = Exp(x)\ny = Square("y/Mul", _class=["loc:@x"]) @ "/cpu:0"'
    assert run(text, square_as_product)[1:] == [
        'y/Const = Const(float32[]{1.0}, _class=["loc:@x"]) @ "/cpu:0"',
        'y/Mul_1 = Mul(y/Mul, y/Const, _class=["loc:@x"]) @ "/cpu:0"',
        'y = Mul(y/Mul_1, y/Mul, _class=["loc:@x"]) @ "/cpu:0"',
    ]


def test_nodes_colocated_with_one_that_goes_stay_together():
    text = 'a = Neg(x)\nb = Neg(a)\nc = Exp(b, _class=["loc:@b"])\ny = Tanh(c, _class=["loc:@b"])'
    assert run(text, double_negation) == ['c = Exp(x, _class=["loc:@y"])', "y = Tanh(c)"]


def test_a_transfer_to_another_device_stays():
    assert run('a = Neg(x)\nb = Neg(a) @ "/cpu:0"\ny = Exp(b)', double_negation)[0] == 'b = Identity(x) @ "/cpu:0"'


def test_several_outputs_are_replaced_together():
    @rule(op.IdentityN(rest.values))
    def unwrap(values):
        return values

    text = "e = Exp(x)\nboth = IdentityN(x, e)\ny = Sub(both:1, both)"
    assert run(text, unwrap) == ["e = Exp(x)", "y = Sub(e, x)"]
    assert run(text, unwrap, outputs=["y", "both:1"]) == lines(text)


def test_an_op_with_another_output_name_is_renamed_in_a_function():
    result = run("y = f(x)\ndef f(a: float32):\n s = Square(a)\n t = Tanh(s)\n return t, s", square_as_product)
    assert "s = Mul(s/Mul, a)" in result


def test_a_change_of_type_is_the_optimizers_fault():
    @rule(op.Exp(var.x))
    def retype(build, x):
        return build.Cast(x, DstT="int32")

    with pytest.raises(OptimizerError, match="cannot replace float32 output 0 of node 'y' by a value of type int32"):
        optihost.optimize(Graph.parse(X + "y = Exp(x)"), plugins=[retype])


def test_an_update_voids_the_shape_hints_downstream_only():
    hint = "_output_shapes=[<2>]"
    graph = Graph.parse(X + f"a = Exp(x, {hint})\nb = Tile(a, [1], {hint})\ny = Neg(b, {hint})")
    graph.update(graph["b/1"], tensor=[3])
    assert [node.name for node in graph.to_proto().node if "_output_shapes" in node.attr] == ["a"]
    assert graph["y"].output.shape == (6,)


def test_batch_replacement_follows_chains_and_reports_refusals():
    graph = Graph.parse(
        X + "a = Identity(x)\nb = Identity(a)\nr = RandomShuffle(b)\nc = Exp(r)\nd = Exp(r)\ny = Sub(c, d)"
    )
    rows = [graph[name].row for name in ("a", "b", "r", "d")]
    by = [graph[name].row for name in ("x", "a", "x", "c")]
    assert graph.replace_all(rows, by, [0, 0, 0, ALL_PORTS]).tolist() == [True, True, False, True]
    assert lines(graph)[1:] == ["r = RandomShuffle(x)", "c = Exp(r)", "y = Sub(c, c)"]


def test_edits_that_would_break_the_graph_are_errors():
    graph = Graph.parse(X + "a = Exp(x)\ny = Neg(a)")
    with pytest.raises(EditError, match="'y' uses it"):
        graph.delete([graph["a"]])
    with pytest.raises(EditError, match="not all rows"):
        graph.replace_all([99], [0])
    with pytest.raises(EditError, match="already is a node named 'x'"):
        graph.update(graph["a"], name="x")
    with pytest.raises(EditError, match="Did you mean 'Transpose'"):
        graph.builder().Transpos(graph["a"].output)


def test_a_copy_is_independent():
    graph = Graph.parse(X + "y = Exp(x)")
    twin = graph.copy()
    twin.update(twin["y"], op="Tanh")
    assert (graph["y"].op, twin["y"].op) == ("Exp", "Tanh")


def test_patterns_commute_branch_capture_and_explain():
    @rule(
        op.LeakyRelu(
            op.Mul(var.x, const.c.where(np.isscalar)) | op.Mul(var.x, const.c) | op.Neg(var.x), alpha=attr.slope
        )
    )
    def seen(x, c, slope):
        captured.append((x.name, None if c is None else c.item(), slope))

    captured = []
    graph = Graph.parse(
        X
        + """
m = Mul(3.0, x)
a = LeakyRelu(m, alpha=0.5)
n = Neg(x)
b = LeakyRelu(n, alpha=0.25)
q = Mul(x, x)
c = LeakyRelu(q)"""
    )
    optihost.optimize(graph, passes=[], plugins=[seen])
    assert captured == [("x:0", 3.0, 0.5), ("x:0", None, 0.25)]
    assert seen.explain(graph["a"]) is None
    assert seen.explain(graph["c"]) == "'x' is a Placeholder, where a constant is needed"
    assert seen.explain(graph["m"]) == "'m' is a Mul, not a LeakyRelu"


def test_a_local_rule_is_asked_once_for_alike_nodes():
    @rule(op.Mul(var.x, const.c), local=True)
    def times_one(x, c):
        asked.append(c.item())
        return x if c == 1 else None

    asked = []
    chain = "".join(f"m{i + 1} = Mul(m{i}, {1.0 + i % 2})\n" for i in range(40))
    result = optihost.optimize(Graph.parse(X + "m0 = Exp(x)\n" + chain), passes=[], plugins=[times_one])
    assert sorted(asked) == [1, 2] and result.graph.op_counts()["Mul"] == 20


def test_control_users_run_after_the_side_effects_of_a_call_that_replaces_a_node():
    @tf.function(autograph=False)
    def step(handle, x):
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=x)
        return x + 1, x + 2

    with tf.Graph().as_default() as built:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2])
        results = step(handle, tf.compat.v1.placeholder(tf.float32, [2], "x"))
        with tf.control_dependencies([built.get_operation_by_name("StatefulPartitionedCall")]):
            after = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32, name="after")
        tf.add_n([*results, after], "y")
    graph = Graph.load(built.as_graph_def())
    old = graph["StatefulPartitionedCall"]
    new = graph.builder(old).copy(old, old.inputs)
    assert graph.replace(old, new)
    assert new in graph["after"].control_inputs
