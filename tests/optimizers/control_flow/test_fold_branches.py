import importlib
import re

import numpy as np
import pytest
from support import ROOT, assert_same, check, lines, tf_run

import optihost

X = {"x": np.float32([1, -2, 3])}
BOTH = [X | {"p": True}, X | {"p": False}]


def folded(text, feeds=X, outputs=("y",), **options):
    return check(text, feeds, outputs, passes=["fold_branches", "remove_identities", "prune"], **options)


@pytest.mark.parametrize(
    ("choice", "taken"),
    [
        ("If(bool[]{true}, x, then_branch=&f, else_branch=&g)", "f"),
        ("StatelessIf(bool[]{false}, x, then_branch=&f, else_branch=&g)", "g"),
        ("If(int32[]{-3}, x, then_branch=&f, else_branch=&g)", "f"),
        ("If(float32[]{0.0}, x, then_branch=&f, else_branch=&g)", "g"),
        ("If(bool[1]{false}, x, then_branch=&f, else_branch=&g)", "fg"),
        ("Case(0, x, branches=[&f, &g])", "f"),
        ("Case(-1, x, branches=[&f, &g])", "g"),
        ("StatelessCase(7, x, branches=[&f, &g])", "g"),
    ],
)
def test_a_functional_branch_with_a_constant_selector_becomes_a_call(choice, taken):
    graph = folded(f"""
        x = Placeholder(dtype=float32)
        y = {choice}
        def f(a: float32):
            r = Tanh(a)
            return r
        def g(a: float32):
            r = Exp(a)
            return r
    """)
    assert "".join(graph.functions) == taken


def test_a_branch_stays_if_a_call_would_skip_its_write():
    graph = folded("""
        x = Placeholder(dtype=float32)
        v = VarHandleOp(dtype=float32, shape=<3>, shared_name="v")
        choice = If(bool[]{true}, v, x, then_branch=&f, else_branch=&f)
        y = ReadVariableOp(v, ^choice, dtype=float32)
        def f(handle: resource, a: float32):
            write = AssignVariableOp(handle, a)
            return a
    """)
    assert graph["choice"].op == "If"


COND = """
    x = Placeholder(dtype=float32)
    p = %s
    gate = Switch(x, p)
    pivots = Switch(p, p)
    if_false = Identity(pivots)
    if_true = Identity(pivots:1)
    two = Const(float32[]{2.0}, ^if_false)
    three = Const(float32[]{3.0}, ^if_true)
    f = Mul(gate, two)
    t = Add(gate:1, three)
    merge = Merge(f, t)
    y = Neg(merge)
    index = Neg(merge:1)
"""


@pytest.mark.parametrize(("value", "op"), [("true", "Add"), ("false", "Mul")])
def test_the_dead_branch_goes_and_the_index_is_kept(value, op):
    graph = folded(COND % f"Const(bool[]{{{value}}})", outputs=["y", "index"])
    assert graph.op_counts().keys() - {"Const", "Identity", "Neg", "Placeholder"} == {op}


def test_a_fetched_merge_keeps_both_outputs():
    assert folded(COND % "Const(bool[]{true})", outputs=["merge:0", "merge:1"])["merge"].op == "IdentityN"


@pytest.mark.parametrize("predicate", ["Const(bool[]{true})", "PlaceholderWithDefault(bool[]{true}, shape=<>)"])
def test_a_predicate_that_can_be_fed_is_unknown(predicate):
    assert "Merge" in folded(COND % predicate, BOTH).op_counts()


def test_a_pinned_input_takes_all_that_hangs_on_it():
    data = optihost.Graph.parse(COND % "Placeholder(dtype=bool)").to_bytes()
    result = optihost.optimize(data, outputs=["y"], input_values={"p": "false"})
    assert result.graph.op_counts().keys() - {"Neg"} == {"Const", "Mul", "Placeholder"}
    assert_same(tf_run(data, BOTH[1], ["y"]), tf_run(result, X, ["y"]))


def test_a_fetched_node_in_the_dead_branch_stays_dead():
    data = optihost.Graph.parse(COND % "Const(bool[]{true})").to_bytes()
    graph = optihost.optimize(data, outputs=["y", "f"]).graph
    assert "Merge" not in graph.op_counts()
    assert_same(tf_run(data, X, ["y"]), tf_run(graph, X, ["y"]))
    with pytest.raises(Exception, match="does not have value"):
        tf_run(graph, X, ["f"])


def test_a_fed_node_in_the_dead_branch_is_live():
    assert (
        "Merge"
        in optihost.optimize(
            optihost.Graph.parse(COND % "Const(bool[]{true})").to_bytes(), inputs=["x", "f"], outputs=["y"]
        ).graph.op_counts()
    )


def test_a_check_that_only_the_dead_branch_reads_still_runs():
    graph = folded("""
        x = Placeholder(dtype=float32)
        checked = CheckNumerics(x, message="bad x")
        p = Const(bool[]{true})
        unused = Switch(checked, p)
        gate = Switch(x, p)
        f = Exp(unused)
        merge = Merge(f, gate:1)
        y = Neg(merge)
    """)
    assert not {"Switch", "Merge", "Exp"} & graph.op_counts().keys()
    with pytest.raises(Exception, match="bad x"):
        tf_run(graph, {"x": np.nan}, ["y"])


def test_a_check_that_is_awaited_through_an_identity_still_runs():
    graph = optihost.Graph.parse("""
        x = Placeholder(dtype=float32, shape=<3>)
        i = Placeholder(dtype=int32, shape=<>)
        p = Placeholder(dtype=bool, shape=<>)
        checked = GatherV2(x, i, 0)
        relay = Identity(checked)
        gate = Switch(x, p)
        merge = Merge(gate, gate:1)
        y = Neg(merge, ^relay)
    """)
    result = optihost.optimize(graph.to_bytes(), outputs=["y"], passes=["fold_branches", "prune"]).graph
    with pytest.raises(Exception, match="is not in"):
        tf_run(result, X | {"i": 7, "p": True}, ["y"])


NESTED = """
    x = Placeholder(dtype=float32)
    p = Placeholder(dtype=bool)
    outer = Switch(x, p)
    passed = Switch(%s, p)
    inner = Switch(outer:1, passed:1)
    f = Exp(inner)
    t = Tanh(inner:1)
    either = Merge(f, t)
    y = Merge(outer, either)
"""


@pytest.mark.parametrize("predicate", ["p", "bool[]{true}"])
def test_an_inner_branch_folds_and_the_outer_one_stays(predicate):
    graph = folded(NESTED % predicate, BOTH, ["y:0"])
    assert graph.op_counts()["Merge"] == 1
    assert "Exp" not in graph.op_counts()


def test_another_predicate_decides_nothing():
    text = (NESTED % "q") + "    q = Placeholder(dtype=bool)"
    assert folded(text, [case | {"q": False} for case in BOTH], ["y:0"]).op_counts()["Merge"] == 2


def test_a_loop_keeps_its_own_switch():
    graph = folded(
        """
        x = Placeholder(dtype=float32)
        enter = Enter(x, frame_name="loop")
        merge = Merge(enter, next, T=float32)
        never = Const(bool[]{false}, ^merge)
        test = LoopCond(never)
        switch = Switch(merge, test)
        next = NextIteration(switch:1)
        y = Exit(switch)
        """
    )
    assert graph.op_counts()["Switch"] == 1


def test_a_constant_loses_its_switch_only_where_another_input_keeps_the_branch():
    graph = folded(
        """
        x = Placeholder(dtype=float32)
        p = Placeholder(dtype=bool)
        two = Const(float32[]{2.0})
        gate = Switch(x, p)
        needless = Switch(two, p)
        needed = Switch(two, p)
        t = Mul(gate:1, needless:1)
        f = Neg(needed)
        y = Merge(f, t)
        """,
        BOTH,
        ["y:0"],
    )
    assert {"t = Mul(gate:1, two)", "f = Neg(needed)"} <= set(lines(graph))


@pytest.mark.parametrize("shape", ["dependent_ifs", "dependent_switches"])
def test_branches_that_each_decide_the_next_all_fold(shape, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    graph, _ = importlib.import_module("growth_calls").SHAPES[shape](30)
    result = check(graph, {"x": np.float32([1, -2, 3, 4])}, tolerance=1e-6)
    assert result.op_counts() == {"Sin": 15, "Tanh": 15, "Neg": 1, "Placeholder": 1}


def test_a_predicate_that_only_one_of_two_calls_decides_stays():
    text = """
        x = Placeholder(dtype=float32, shape=<>)
        known = f(float32[]{1.0}, x)
        y = f(x, known)
        def f(a: float32, b: float32):
            p = Greater(a, 0.0)
            r = StatelessIf(p, b, then_branch=&g, else_branch=&h)
            return r
        def g(a: float32):
            r = Tanh(a)
            return r
        def h(a: float32):
            r = Exp(a)
            return r
    """
    assert "StatelessIf" in folded(text, [{"x": np.float32(1)}, {"x": np.float32(-1)}]).op_counts()


UPDATING = """
    x = Placeholder(dtype=float32, shape=<3>)
    p = Placeholder(dtype=bool, shape=<>)
    mean = VariableV2(dtype=float32, shape=<3>)
    init = Assign(mean, float32[3]{1.0, 2.0, 3.0})
    gate = RefSwitch(mean, p)
    given = Switch(x, p)
    update = AssignSub(gate:1, given:1)
    if_true = Identity(update)
    if_false = Mul(gate, given)
    either = Merge(if_false, if_true)
    y = Neg(either)
"""


@pytest.mark.parametrize("training", [False, True])
def test_a_variable_passes_a_known_ref_switch(training):
    result = optihost.optimize(
        optihost.Graph.parse(UPDATING), outputs=["y"], preserve=["init"], input_values={"p": training}
    )
    ops = result.graph.op_counts()
    assert not {"RefSwitch", "Switch", "Merge"} & set(ops) and ("AssignSub" in ops) == training
    assert_same(tf_run(UPDATING, X | {"p": training}, ["y"], ["init"]), tf_run(result, X, ["y"], ["init"]))


def test_constants_in_the_place_of_variables_are_repaired():
    broken = re.sub(r"mean = .*\n.*", "mean = Const(float32[3]{1.0, 2.0, 3.0})", UPDATING)
    result = optihost.optimize(optihost.Graph.parse(broken), outputs=["y"])
    for feed in BOTH:
        assert_same(tf_run(UPDATING, feed, ["y"], ["init"]), tf_run(result, feed, ["y"]))


def chain_of_shapes(count, shape):
    """Each conditional doubles a short vector, and halves a long one."""
    text, value = [f"x = Placeholder(dtype=float32, shape=<{shape}>)"], "x"
    for i in range(count):
        text += [f"size{i} = Size({value})", f"p{i} = Greater(size{i}, 4)", f"s{i} = Switch({value}, p{i})"]
        text += [f"long{i} = Tile(s{i}, [2])", f"short{i} = StridedSlice(s{i}:1, [0], [0], [2], end_mask=1)"]
        text += [f"merged{i} = Merge(long{i}, short{i})", f"out{i} = Sin(merged{i})"]
        value = f"out{i}"
    return "\n".join([*text, f"y = Neg({value})"])


def test_a_chain_of_conditionals_that_shapes_decide_is_folded_in_one_round():
    graph = check(chain_of_shapes(30, 3), X, ["y"], passes=["fold_branches"], max_rounds=2)
    assert not {"Switch", "Merge"} & graph.op_counts().keys()
    assert (graph.op_counts()["Tile"], graph.op_counts()["StridedSlice"]) == (15, 15)


def test_a_merge_has_the_shape_of_its_live_input_only_if_the_other_is_sure_to_be_dead():
    assert optihost.Graph.parse(chain_of_shapes(3, 3))["y"].output.shape == (6,)
    assert optihost.Graph.parse(chain_of_shapes(3, "?"))["y"].output.fact.static_shape is None
    for fed in ("p1", "long1"):
        result = optihost.optimize(optihost.Graph.parse(chain_of_shapes(3, 3)), inputs=["x", fed], passes=[])
        assert result.graph["y"].output.fact.static_shape is None
