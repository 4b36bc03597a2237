"""The call decoder, the call graph, effects, and the safe edits on calls."""

import contextlib

import numpy as np
import pytest
from support import check, lines

import optihost
from optihost import DType, EditError, Effect, Graph, ShapeAttr

X = "x = Placeholder(dtype=float32, shape=<2>)\n"
FEED = {"x": np.float32([1, -2])}
LIBRARY = """
def first(a: float32, b: float32):
    r = Tanh(a)
    s = Sin(b)
    return r, s
def second(a: float32, b: float32):
    r = Exp(a)
    return r, b
def small(a: float32, b: float32):
    total = Sum(a, 0)
    r = Less(total, 9.0)
    return r
"""
BRANCH = X + "p = Placeholder(dtype=bool, shape=<>)\nif = If(p, x, x, then_branch=&first, else_branch=&second)\n"
LOOP = X + "loop = While(x, x, cond=&small, body=&second)\n"


def edited(text, edit, feeds=FEED, **options):
    """The lines after a plugin's one edit, which must keep the numbers."""

    def plugin(graph):
        if "edited" not in graph:
            edit(graph)
            graph.builder().node("NoOp", name="edited")

    result = check("\n".join(text.splitlines()), feeds, passes=[], plugins=[plugin], **options)
    return [line for line in lines(result) if not line.startswith("edited")]


def test_each_kind_of_call_is_decoded():
    graph = Graph.parse(
        BRANCH
        + "loop = While(x, x, cond=&small, body=&second)\ncall = PartitionedCall(x, x, f=&first)\nnamed = first(x, x)\n"
        + "case = Case(0, x, x, branches=[&second, &first])\n"
        + LIBRARY
    )
    calls = {node.name: node.call for node in graph.call_graph.nodes}
    assert {name: (call.kind, [each.name for each in call.functions]) for name, call in calls.items()} == {
        "if": ("if", ["first", "second"]),
        "loop": ("while", ["second", "small"]),
        "call": ("call", ["first"]),
        "named": ("call", ["first"]),
        "case": ("case", ["second", "first"]),
    }
    assert all(call.arguments == [graph["x"].output] * 2 for call in calls.values())
    assert (calls["if"].selector, calls["loop"].selector, graph["x"].call) == (graph["p"].output, None, None)
    graph.update(graph["call"], attrs={"Tout": [DType.float32]})
    assert graph["call"].call is None
    assert not graph.call_graph.family(graph.functions["small"]).is_known


def test_the_call_graph_and_effects_look_through_calls():
    graph = Graph.parse("""
        x = Placeholder(dtype=float32)
        y = PartitionedCall(x, f=&outer, _XlaMustCompile=true)
        def outer(a: float32):
            r = StatefulPartitionedCall(a, f=&checks)
            return r
        def checks(a: float32):
            r = CheckNumerics(a, message="")
            return r
        def draws(a: int32):
            r = RandomUniform(a, dtype=float32)
            return r
        def seeded(a: int32):
            r = RandomUniform(a, dtype=float32, seed=1)
            return r
        def computes(a: float32):
            r = Exp(a)
            return r
        def endless(a: float32):
            r = PartitionedCall(a, f=&endless, Tout=[float32])
            return r
    """)
    calls, effects = graph.call_graph, graph.effects
    assert list(calls.reachable([""])) == ["", "outer", "checks"]
    assert calls.order.index("outer") < calls.order.index("checks")
    assert (calls.recursive, set(calls.compiled), calls.callers("outer")) == (
        {"endless"},
        {"outer", "checks"},
        [graph["y"]],
    )
    assert {name: effects.of(function).name for name, function in graph.functions.items()} == {
        **dict.fromkeys(("outer", "checks", "seeded", "endless"), "ACTS"),
        "draws": "READS",
        "computes": "NONE",
    }
    assert (effects.of(graph["x"]), effects.of(graph["y"])) == (Effect.NONE, Effect.ACTS)


def test_closures_follow_data_and_control_edges():
    graph = Graph.parse(X + "a = Exp(x)\nb = Neg(x)\ny = Sin(b, ^a)")
    assert [node.name for node in graph.upstream([graph["y"]])] == ["y", "b", "a", "x"]
    assert [node.name for node in graph.downstream([graph["x"]], lambda node: node.op != "Neg")] == ["x", "a", "y"]


def test_functions_are_equal_if_their_callees_are():
    text = "def {0}(a: float32):\n    {0}_r = {1}\n    return {0}_r\n"
    bodies = {"f": "Exp(a)", "g": "Exp(a)", "h": "Sin(a)", "cf": "f(a)", "cg": "g(a)", "ch": "h(a)"}
    library = Graph.parse("".join(text.format(*each) for each in bodies.items())).functions
    firsts = library.equal(library)
    assert (firsts["f"], firsts["cf"]) == (firsts["g"], firsts["cg"])
    assert len(set(firsts.values())) == 4
    assert len(set(library.equal(["cf", "cg"]).values())) == 2


def test_a_node_becomes_another_op_and_still_waits_for_what_it_loses():
    def edit(graph):
        assert graph.become(graph["y"], "Mul", [graph["x"].output, 1.0])

    result = edited(X + 'c = CheckNumerics(x, message="")\ny = Maximum(x, c)', edit)
    assert result[-1].startswith("y = Mul(x, ") and result[-1].endswith("^c)")


def test_become_refuses_a_preserved_node_and_another_type():
    def edit(graph):
        assert not graph.become(graph["a"], "Identity", [graph["x"].output])
        with pytest.raises(EditError, match="in use"):
            graph.become(graph["y"], "Shape", [graph["x"].output])

    assert edited(X + "a = Neg(x)\ny = Neg(a)", edit, preserve=["a"])[1:] == ["a = Neg(x)", "y = Neg(a)"]


def test_branches_lose_an_argument_and_a_result_together():
    def edit(graph):
        first = graph.functions["first"]
        assert not graph.change_signature(first, drop_results=[1])
        assert not graph.change_signature(first, drop_arguments=[0])
        assert graph.change_signature(first, drop_arguments=[0], drop_results=[0])

    result = edited(BRANCH + "y = Neg(if:1)" + LIBRARY, edit, [FEED | {"p": True}, FEED | {"p": False}])
    assert {"y = Neg(if)", "def first(b: float32):", "def second(b: float32):"} <= set(result)
    assert "r = Tanh(a)" not in result


def test_a_hint_of_the_wrong_type_does_not_stop_a_change():
    graph = Graph.parse(BRANCH.replace("&second", "&second, _read_only_resource_inputs=1.5") + LIBRARY)
    assert graph.change_signature(graph.functions["first"], drop_arguments=[0], drop_results=[0])
    assert len(graph["if"].inputs) == 2


def test_a_loop_passes_a_new_argument_through():
    def edit(graph):
        body = graph.functions["second"]
        with pytest.raises(EditError, match="same arguments and results"):
            graph.change_signature(body, drop_arguments=[1])
        new = ("Dense/kernel", DType.int32, lambda call: graph.builder(call.node).constant(3))
        assert graph.change_signature(body, new_arguments=[new])

    result = edited(LOOP + "y = Neg(loop)" + LIBRARY, edit)
    assert {"def small(a: float32, b: float32, dense_kernel: int32):", "return r, b, dense_kernel"} <= set(result)


def test_an_argument_changes_its_type_in_every_call():
    def edit(graph):
        wide = graph.builder().Cast(graph["x"].output, DstT=DType.float64)
        family = graph.call_graph.family(graph.functions["second"])
        graph.update(graph["call"], inputs=[graph["x"].output, wide])
        types = {1: (DType.float64, ShapeAttr((2,)))}
        assert graph.change_signature(family, argument_types=types, result_types=types)

    result = edited(X + "call = PartitionedCall(x, x, f=&second)\ny = Neg(call)" + LIBRARY, edit)
    assert "def second(a: float32, b: float64):" in result


@pytest.mark.parametrize("ending", ["kept", "dropped", "raised"])
def test_a_trial_is_kept_or_rolled_back(ending):
    text = BRANCH + "y = Neg(if:1)\nnamed = first(x, x)" + LIBRARY
    before = Graph.parse(text).to_bytes()

    def plugin(graph):
        if graph["y"].op == "Neg":
            with contextlib.suppress(KeyError), graph.trial() as trial:
                graph.change_signature(graph.functions["first"], drop_arguments=[0], drop_results=[0])
                graph.become(graph["y"], "Mul", [graph["if"].output, -1.0])
                graph.update(graph["named"], name="renamed")
                assert graph["y"].output.shape == (2,)
                if ending != "dropped":
                    trial.keep()
                if ending == "raised":
                    raise KeyError
            assert ("named" in graph, "renamed" in graph) == (ending != "kept", ending == "kept")

    result = optihost.optimize(before, outputs=["y"], passes=[], plugins=[plugin])
    assert (result.to_bytes() == before) == (ending != "kept")
    assert result.report.passes[0].status == ("changed" if ending == "kept" else "unchanged")


@pytest.mark.parametrize("how", ["become", "replace"])
def test_the_nodes_that_an_edit_makes_unused_do_not_stay_as_checks(how):
    def edit(graph):
        y, operands = graph["y"], [graph["c"].output, graph["c"].output]
        assert (
            graph.become(y, "Mul", operands) if how == "become" else graph.replace(y, graph.builder(y).Mul(*operands))
        )

    text = X + 'c = CheckNumerics(x, message="")\nsquare = Square(c)\nsame = GatherV2(square, [0, 1], 0)\ny = Abs(same)'
    assert "y = Mul(c, c)" in edited(text, edit)
