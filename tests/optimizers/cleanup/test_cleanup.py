"""prune, remove_identities, remove_controls, merge_duplicates, strip_debug and clear_devices."""

import numpy as np
import pytest
import support
import tensorflow as tf
from support import check, lines

import optihost
from optihost import Graph

X = "x = Placeholder(dtype=float32, shape=<2>)\n"
FEED = {"x": np.float32([1, -2])}
BRANCHES = [FEED | {"p": True}, FEED | {"p": False}]
CLEANUP = ["prune", "remove_controls", "remove_identities", "merge_duplicates"]


def run(text, feeds=FEED, outputs=("y",), passes=CLEANUP, **options):
    return lines(check(X + "\n".join(lines(text)), feeds, outputs, passes=passes, **options))[1:]


def stays(text, feeds=FEED, outputs=("y",), **options):
    return sorted(run(text, feeds, outputs, **options)) == sorted(lines(Graph.parse(X + "\n".join(lines(text))))[1:])


def test_dead_nodes_and_functions_go_but_nested_references_stay():
    result = run("""
        dead = unused(x)
        y = PartitionedCall(x, f=&outer)
        def unused(a: float32):
            return a
        def outer(a: float32):
            junk = Exp(a)
            r = StatelessIf(true, a, then_branch=&inner, else_branch=&inner)
            return r
        def inner(a: float32):
            r = Neg(a)
            return r
    """)
    assert sorted(line for line in result if line.startswith("def")) == [
        "def inner(a: float32):",
        "def outer(a: float32):",
    ]
    assert not any("junk" in line or "dead" in line for line in result)


def test_a_functions_side_effects_stay():
    assert stays("""
        y = f(x)
        def f(a: float32):
            k = CheckNumerics(a, message="")
            return a
    """)


def test_the_graph_is_cut_at_a_fed_tensor():
    graph = check(X + "a = Sqrt(x)\nb = Exp(a)\ny = Tanh(b)", {"b": np.float32([1, 2])}, passes=["prune"])
    assert lines(graph) == ["b = Placeholder(dtype=float32)", "y = Tanh(b)"]


def test_a_node_fed_at_two_ports_keeps_both():
    feeds = {"s:0": np.float32([1]), "s:1": np.float32([5])}
    graph = check(X + "s = Split(0, x, num_split=2)\ny = Sub(s, s:1)", feeds)
    assert graph.op_counts() == {"Placeholder": 2, "IdentityN": 1, "Sub": 1}


def test_a_node_fed_at_one_port_still_computes_the_other():
    assert stays("s = Split(0, x, num_split=2)\ny = Sub(s, s:1)", FEED | {"s:0": np.float32([7])})


def test_fed_constants_and_defaults_are_unknown():
    text = "k = Const(float32[2]{1})\nj = Const(float32[2]{1})\nd = PlaceholderWithDefault(j, shape=<2>)\ny = AddN(x, k, d)"
    check(X + text, [FEED | {"k": np.float32([3, 4]), "d": np.float32([5, 6])}, FEED])


def test_identities_go_in_bodies_too_and_keep_ports():
    result = run("""
        s = Split(0, x, num_split=2)
        a = Identity(s:1)
        b = StopGradient(a)
        y = f(b)
        def f(v: float32):
            c = Identity(v)
            r = Neg(c)
            d = Identity(r)
            return d
    """)
    assert result[2:] == ["y = f(s:1)", "def f(v: float32):", "r = Neg(v)", "return r"]


def test_a_pivot_stays():
    assert stays(
        """
        p = Placeholder(dtype=bool)
        s = Switch(p, p)
        t = Identity(s:1)
        f = Identity(s)
        five = Const(5.0, ^t)
        also_five = Const(5.0, ^f)
        negative = Neg(also_five)
        y = Merge(five, negative)
        """,
        BRANCHES,
    )


def test_a_snapshot_of_a_v1_variable_stays():
    text = """
        v = VariableV2(dtype=float32, shape=<2>)
        init = Assign(v, float32[2]{1, 2})
        first = Neg(v)
        write = AssignAdd(v, x, ^first)
        second = Neg(v, ^write)
        read = Identity(v, ^second)
        y = Pack(first, second, read)
    """
    assert stays(text, targets=["init"])


def test_relays_and_implied_control_edges_go():
    assert run("""
        k = CheckNumerics(x, message="")
        c = Const(1.0)
        e = Exp(k)
        relay = NoOp(^k, ^c, ^x)
        y = Tanh(e, ^relay, ^k, ^e)
    """) == ['k = CheckNumerics(x, message="")', "e = Exp(k)", "y = Tanh(e)"]


def test_a_control_edge_from_a_call_is_not_implied_by_its_result():
    assert stays("""
        call = StatefulPartitionedCall(x, f=&f)
        y = Exp(call, ^call)
        def f(a: float32):
            k = CheckNumerics(a, message="")
            return a, ^k
    """)


def test_a_control_edge_is_not_implied_through_a_merge():
    text = """
        p = Placeholder(dtype=bool)
        s = Switch(x, p)
        t = Exp(s:1)
        m = Merge(t, s)
        only_if_true = Neg(m, ^t)
        y = Merge(only_if_true, s)
    """
    assert stays(text, BRANCHES)


def test_an_op_that_can_raise_stays_behind_an_awaited_node_that_reads_it_twice():
    graph = optihost.Graph.parse("""
        x = Placeholder(dtype=int32, shape=<3>)
        picked = GatherV2(x, x, 0)
        total = AddV2(x, picked)
        awaited = Sub(total, picked)
        y = Neg(x, ^awaited)
    """)
    assert "picked" in optihost.optimize(graph, outputs="y").graph


def test_an_op_that_can_raise_stays_as_a_control_input():
    assert stays("i = ArgMax(x, -1)\ng = GatherV2(x, i, 0)\ny = Exp(x, ^g)")


def test_duplicates_merge_through_defaults_encodings_and_operand_order():
    graph = Graph.parse(
        X
        + """
c = Const(float32[2]{1, 1})
d = Const(float32[2]{1})
a = Mul(x, c)
b = Mul(d, x)
e = LeakyRelu(a, alpha=0.2)
f = LeakyRelu(b)
y = Sub(e, f)"""
    ).to_proto()
    graph.node[2].attr["value"].tensor.ClearField("tensor_content")
    graph.node[2].attr["value"].tensor.float_val.append(1)
    assert lines(check(graph, FEED, passes=CLEANUP))[2:] == ["a = Mul(x, c)", "e = LeakyRelu(a)", "y = Sub(e, e)"]


def test_large_constants_merge_only_if_every_element_agrees():
    weights = np.arange(5000, dtype=np.float32)
    other = np.where(weights == 2500, 0, weights)
    graph = check(Graph.parse("y = Pack(a, b, c)", a=weights, b=other, c=weights.copy()), {}, passes=CLEANUP)
    assert lines(graph)[-1] == "y = Pack(a, b, a)"


@pytest.mark.parametrize(
    "text",
    [
        "e = Exp(x)\na = Sub(x, e)\nb = Sub(e, x)",
        "a = Const(float32[2]{0.0})\nb = Const(float32[2]{-0.0})",
        "a = LeakyRelu(x, alpha=0.1)\nb = LeakyRelu(x)",
        'a = Exp(x) @ "/cpu:0"\nb = Exp(x)',
        'k = CheckNumerics(x, message="")\na = Exp(x, ^k)\nb = Exp(x)',
        'a = Exp(x, _tpu_replicate="cluster")\nb = Exp(x, _tpu_replicate="cluster")',
        "a = RandomShuffle(x, seed=1)\nb = RandomShuffle(x, seed=1)",
    ],
)
def test_lookalikes_stay_apart(text):
    result = optihost.optimize(Graph.parse(f"{X}{text}\ny = Pack(a, b)"), passes=CLEANUP)
    assert lines(result.graph)[-1] == "y = Pack(a, b)"


def test_debug_ops_go_only_when_named():
    text = """
        k = CheckNumerics(x, message="")
        ok = Less(x, 9.0)
        all = All(ok, 0)
        check = Assert(all, x)
        y = Exp(k, ^check)
    """
    assert stays(text)
    assert run(text, passes=["strip_debug", *CLEANUP]) == ["y = Exp(x)"]


def test_devices_go_only_when_named():
    text = 'y = Exp(x) @ "/cpu:0"'
    assert stays(text)
    assert run(text, passes=["clear_devices"]) == ["y = Exp(x)"]


def test_a_collective_over_two_devices_comes_through():
    text = X
    for index in range(2):
        text += f"""
copy{index} = Identity(x) @ "/cpu:{index}"
part{index} = Mul(copy{index}, {index + 2}.0) @ "/cpu:{index}"
sum{index} = CollectiveReduceV2(part{index}, 2, 1, 1, merge_op="Add", final_op="Id", Nordering_token=0) @ "/cpu:{index}"
y{index} = Neg(sum{index}, _class=["loc:@sum{index}"])
"""
    result = optihost.optimize(Graph.parse(text), inputs=["x"], outputs=["y0", "y1"]).graph
    assert [node.device for node in result.nodes("CollectiveReduceV2")] == ["/cpu:0", "/cpu:1"]
    assert result["y1"].colocation == [result["sum1"]]
    experimental = tf.compat.v1.ConfigProto.Experimental(collective_group_leader="/job:localhost/replica:0/task:0")
    config = {"device_count": {"CPU": 2}, "allow_soft_placement": False, "experimental": experimental}
    support.assert_same([FEED["x"] * -5] * 2, support.tf_run(result, FEED, ["y0", "y1"], **config))


def test_a_constant_stops_waiting_where_its_users_wait_anyway():
    text = """
        k = CheckNumerics(x, message="")
        covered = Const(2.0, ^k)
        a = Mul(k, covered)
        one = Const(3.0, ^k)
        other = Const(4.0, ^k)
        b = Pow(one, other)
        y = Sub(a, b)
    """
    result = run(text)
    assert "covered = Const(float32[]{2.0})" in result
    assert {"one = Const(^k, float32[]{3.0})", "other = Const(^k, float32[]{4.0})"} <= set(result)
