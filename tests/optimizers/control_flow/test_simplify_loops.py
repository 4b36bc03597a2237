import functools

import numpy as np
import pytest
from support import check, tf_run

import optihost
from optihost.kernels import branches, jit

X = {"x": np.float32(1.5)}
CLEANUP = ["remove_identities", "prune"]
WEIGHTS = np.linspace(0.1, 0.2, 100, dtype=np.float32)


def simplified(graph, feeds=X, outputs=("y",), **options):
    return check(graph, feeds, outputs, passes=["simplify_loops", *CLEANUP] * 2, **options)


def while_loop(extra="", handed_on="w", step="Sin(unused)"):
    text = f"""
        x = Placeholder(dtype=float32)
        loop = While(x, weights, x, cond=&small, body=&step, output_shapes=[<>, <100>, <>], _num_original_outputs=3)
        y = Neg(loop)
        {extra}
        def small(a: float32, w: float32, unused: float32):
            r = Less(a, 100.0)
            return r
        def step(a: float32, w: float32, unused: float32):
            total = Sum(w, 0)
            r = Add(a, total)
            s = {step}
            doubled = Add(w, w)
            return r, {handed_on}, s
    """
    return optihost.Graph.parse(text, weights=WEIGHTS)


def test_a_constant_moves_in_and_unused_variables_go():
    graph = simplified(while_loop())
    attrs = graph["loop"].attrs
    assert (len(attrs["T"]), len(attrs["output_shapes"]), attrs["_num_original_outputs"]) == (1, 1, 1)
    assert "weights" not in graph
    assert "Sin" not in graph.op_counts()


def test_weights_with_another_user_are_not_stored_twice():
    graph = simplified(while_loop("z = Neg(weights)"), outputs=["y", "z"])
    assert graph["loop"].inputs[1].node.name == "weights"
    assert len(graph.to_bytes()) < len(while_loop("z = Neg(weights)").to_bytes())


def test_a_variable_that_changes_is_no_constant():
    assert len(simplified(while_loop(handed_on="doubled"))["loop"].inputs) == 2


def test_a_variable_that_an_effect_reads_stays():
    assert len(simplified(while_loop(step='CheckNumerics(unused, message="m")'))["loop"].inputs) == 2


def test_loops_that_share_a_body_keep_their_different_constants():
    second = "other = While(x, float32[100]{0.5}, x, cond=&small, body=&step)\n        z = Neg(other)"
    graph = simplified(while_loop(second), outputs=["y", "z"])
    assert [len(node.inputs) for node in graph.nodes("While")] == [2, 2]


def v1_loop(second_start="0.0", step="Add(current_j, one)", wait=""):
    def variable(name, start, following):
        return f"""
        enter_{name} = Enter({start}, frame_name="loop")
        merge_{name} = Merge(enter_{name}, next_{name}, T=float32)
        switch_{name} = Switch(merge_{name}, test)
        current_{name} = Identity(switch_{name}:1)
        next_{name} = NextIteration({following})
        exit_{name} = Exit(switch_{name})"""

    return f"""
        x = Placeholder(dtype=float32)
        zero = Const(float32[]{{0.0}})
        limit = Enter(float32[]{{4.0}}, frame_name="loop", is_constant=true)
        less = Less(merge_i, limit)
        test = LoopCond(less)
        one = Const(float32[]{{1.0}}, ^current_i)
        step_i = Add(current_i, one)
        step_j = {step}
        term = Mul(current_j, current_k)
        check = CheckNumerics(current_k, message="bad k")
        step_s = Add(current_s, term, ^current_i{wait})
        {variable("i", "zero", "step_i")}
        {variable("j", second_start.replace("0.0", "zero"), "step_j")}
        {variable("k", "x", "current_k")}
        {variable("s", "x", "step_s")}
        z = Add(exit_j, exit_k)
        y = Add(exit_s, z, ^exit_i)
    """


def test_a_v1_loop_loses_equal_and_invariant_variables_and_entering_constants():
    graph = simplified(v1_loop())
    counts = graph.op_counts()
    assert (counts["Merge"], counts["Enter"], graph["limit"].op) == (2, 3, "Const")
    assert not graph["y"].control_inputs
    assert not graph["step_s"].control_inputs


@pytest.mark.parametrize("change", [{"second_start": "x"}, {"step": "Sub(current_j, one)"}])
def test_v1_variables_that_start_or_step_differently_stay(change):
    assert simplified(v1_loop(**change)).op_counts()["Merge"] == 3


def test_the_compiled_analysis_gives_the_same_bytes(monkeypatch):
    data = optihost.Graph.parse(v1_loop(wait=", ^check")).to_bytes()
    interpreted = optihost.optimize(data, outputs=["y"], passes=["simplify_loops"]).to_bytes()

    def compiled(kernel, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(jit, "is_compiled", lambda size: True)
            return kernel(*arguments)

    for name in ("find_contexts", "spread_downstream", "find_idle"):
        monkeypatch.setattr(branches, name, functools.partial(compiled, getattr(branches, name)))
    assert optihost.optimize(data, outputs=["y"], passes=["simplify_loops"]).to_bytes() == interpreted


def test_a_wait_for_a_check_in_a_v1_loop_stays():
    graph = simplified(v1_loop(wait=", ^check"))
    with pytest.raises(Exception, match="bad k"):
        tf_run(graph, {"x": np.nan}, ["y"])


@pytest.mark.parametrize(("fetched", "stays"), [("AddV2(looked, out)", False), ("Neg(out)", True)])
def test_a_loop_waits_for_a_lookup_only_if_nothing_else_makes_it_run(fetched, stays):
    text = f"""
        x = Placeholder(dtype=float32, shape=<>)
        i = Placeholder(dtype=int32, shape=<>)
        looked = GatherV2([1.0, 2.0], i, 0)
        enter = Enter(x, ^looked, frame_name="loop")
        head = Merge(enter, next)
        limit = Const(9.0, ^head)
        below = Less(head, limit)
        go = LoopCond(below)
        turn = Switch(head, go)
        body = Exp(turn:1)
        next = NextIteration(body)
        out = Exit(turn)
        y = {fetched}
    """
    graph = check(text, X | {"i": np.int32(1)}, passes=["simplify_loops"])
    assert bool(graph["enter"].control_inputs) == stays
