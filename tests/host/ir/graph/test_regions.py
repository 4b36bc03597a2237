"""Regions and partitions: what they hold, and that replacing them changes nothing else."""

import itertools
import random
import types

import numpy as np
import pytest
from support import assert_same, check, lines, tf_run

import optihost
from optihost import EditError, Graph, Region, Trait

X = "x = Placeholder(dtype=float32, shape=<2>)\n"
FEED = {"x": np.float32([1, -2])}
SUPPORTED = ["Tanh", "Exp", "AddV2", "Mul", "Identity", "Reshape"]


def parsed(text):
    return Graph.parse(X + text)


def region(graph, names):
    return Region(graph[name] for name in names.split())


def members(partition):
    return sorted(" ".join(sorted(node.name for node in each.nodes)) for each in partition)


def edited(text, edit, feeds=FEED, outputs=("y",), **options):
    def optihost_describe():
        return optihost.Optimizer(name="edit", phase=optihost.Phase.FINISH)

    plugin = types.SimpleNamespace(optihost_describe=optihost_describe, optihost_optimize=edit)
    return check(parsed(text), feeds, outputs, passes=[], plugins=[plugin], **options)


def test_a_region_gives_its_ends_and_itself_as_a_graph():
    graph = parsed("k = Const(3.0); n = Neg(x); a = Mul(n, k); b = Tanh(a, ^x); y = Sub(a, b)")
    found = region(graph, "k a b")
    assert (found.inputs, found.outputs) == ([graph["n"].output], [graph["a"].output, graph["b"].output])
    assert (found.control_inputs, found.constants) == ([graph["x"]], {graph["k"].output: optihost.Tensor(3.0)})
    alone = found.to_graph()
    assert alone["output_1"].output.shape == (2,)
    assert_same(tf_run(graph, FEED, ["a", "b"]), tf_run(alone, {"input_0": -FEED["x"]}, ["output_0", "output_1"]))


def test_a_replacement_takes_over_control_edges_and_fetched_names():
    def edit(graph):
        found = region(graph, "a b")
        assert found.replace(found.builder().Square(found.inputs[0]))

    text = 'c = CheckNumerics(x, message=""); a = Neg(x, ^c); b = Mul(a, a); y = Exp(x, ^a)'
    result = edited(text, edit, outputs=["y", "b"])
    [square] = result.nodes("Square")
    assert (square.control_inputs, result["y"].control_inputs) == ([result["c"]], [square])
    assert result["b"].inputs == [square.output] and "a" not in result


def test_a_replacement_still_waits_for_the_input_that_it_drops():
    def edit(graph):
        found = region(graph, "a b")
        assert found.replace(graph["x"].output)

    result = edited('c = CheckNumerics(x, message=""); a = Maximum(x, c); b = Minimum(a, c); y = Exp(b)', edit)
    assert result["c"] in result.upstream([result["y"]])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a = Exp(x); m = Neg(a); y = AddV2(a, m)", "a y"),
        ("p = Placeholder(dtype=bool); s = Switch(x, p); a = Exp(s); b = Exp(s:1); y = Merge(a, b)", "a b"),
        ("p = Placeholder(dtype=bool); s = Switch(x, p); y = Exp(s)", "s y"),
        ("a = RandomUniform([2], dtype=float32, seed=1); y = Exp(a)", "a y"),
    ],
    ids=["cycle", "two branches", "control flow", "seeded"],
)
def test_an_unsafe_region_is_declined(text, names):
    graph = parsed(text)
    before = graph.to_bytes()
    assert region(graph, names).outline() is None
    assert graph.to_bytes() == before


def test_a_pure_replacement_cannot_stand_for_an_effect_or_use_the_region():
    graph = parsed('a = CheckNumerics(x, message=""); b = Neg(a); y = Exp(b)')
    found = region(graph, "a b")
    assert not found.replace(found.builder().Neg(graph["x"].output))
    with pytest.raises(EditError, match="not its other nodes"):
        found.replace(found.builder().Neg(graph["a"].output))


def test_outlining_keeps_the_order_of_state():
    def edit(graph):
        assert region(graph, "before write").outline("step").op == "StatefulPartitionedCall"

    text = """v = VarHandleOp(dtype=float32, shape=<2>, shared_name="v"); start = AssignVariableOp(v, x, dtype=float32)
before = ReadVariableOp(v, ^start, dtype=float32); write = AssignAddVariableOp(v, before, dtype=float32)
after = ReadVariableOp(v, ^write, dtype=float32); y = Mul(before, after)"""
    result = edited(text, edit)
    [finished] = result["after"].control_inputs
    assert sorted(node.op for node in finished.control_inputs) == ["Identity", "StatefulPartitionedCall"]
    assert [node.name for node in result.functions["step"].control_results] == ["before", "write"]


def test_a_copy_reads_other_inputs_under_names_of_its_own():
    def edit(graph):
        [twice] = region(graph, "k a b").copy([graph["b"].output])
        assert graph.replace(graph["y"], graph.builder().Neg(twice))

    result = edited("k = Const(3.0); a = Mul(x, k); b = Tanh(a); c = Mul(b, k); d = Tanh(c); y = Neg(d)", edit)
    assert {"a_1 = Mul(b, k_1)", "b_1 = Tanh(a_1)", "y = Neg(b_1)"} <= set(lines(result))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a = Exp(x); m = Neg(a); b = Tanh(a); y = AddV2(b, m)", ["a b", "y"]),
        ("early = Exp(x); a = Tanh(x); m = Neg(a); y = AddV2(m, early)", ["a", "early y"]),
        ("i = Identity(x); a = Exp(i); j = Identity(a); b = Exp(j); y = Reshape(b, [2, 1])", ["a b j"]),
        ('a = Exp(x) @ "/cpu:0"; y = Exp(a) @ "/cpu:1"', ["a", "y"]),
        ("z = Placeholder(dtype=float32); a = Exp(x); y = Tanh(a); w = Mul(a, z)", ["a", "w", "y"]),
        ("a = Exp(x); y = Tanh(a); w = Mul(a, x)", ["a w y"]),
        ("p = Placeholder(dtype=bool); s = Switch(x, p); a = Exp(x); b = Mul(s, a); y = Merge(b, s:1)", ["a", "b"]),
    ],
    ids=["no cycle", "across stages", "idle rims", "devices", "other inputs", "same inputs", "branches"],
)
def test_regions_are_as_large_as_is_safe(text, expected):
    assert members(parsed(text).partition(SUPPORTED)) == expected


def test_each_node_outside_has_its_reason():
    graph = parsed("i = Identity(x); a = Exp(i); b = Tanh(a); m = Neg(b); c = Exp(m); y = Sin(c)")
    found = graph.partition(lambda node: "no sines" if node.op == "Sin" else node.op != "Neg", min_size=2)
    assert {node.name: found.why_outside(node) for node in graph} == {
        **dict.fromkeys("xab"),
        "i": "idle at the rim of a region",
        "m": "not supported",
        "c": "in a region of fewer than 2 nodes",
        "y": "no sines",
    }
    assert members(graph.partition(Trait.UNARY)) == ["a b c m y"]


def test_a_large_constant_is_stored_once():
    text = X + "a = Mul(x, shared)\nb = Mul(a, own)\nm = Neg(b)\ny = Mul(m, shared)"
    graph = Graph.parse(text, shared=np.float32(range(2000)).reshape(-1, 2), own=np.float32(range(2000)).reshape(-1, 2))
    size = len(graph.to_bytes())
    for each in graph.partition(["Mul"]):
        assert each.inputs[-1].shape == (1000, 2) and each.inputs[0].shape
        each.outline()
    assert "shared" in graph and "own" not in graph and len(graph.to_bytes()) < size + 1000
    assert not graph.partition(["Mul"], min_size=3)


@pytest.mark.parametrize("seed", range(40))
def test_no_two_neighbouring_regions_could_be_joined(seed):
    draw, names, text = random.Random(seed), ["x"], ""
    for index in range(40):
        text += f"n{index} = {draw.choice(['Mul', 'Mul', 'Sub'])}({draw.choice(names[-6:])}, {draw.choice(names)})\n"
        names.append(f"n{index}")
    graph = parsed(text)
    found = graph.partition(["Mul"])
    assert sum(map(len, found)) == graph.op_counts()["Mul"]
    calls = [each.outline() for each in found]
    graph.to_bytes()  # a cycle would raise

    def readers(node):
        return {last for user in node.users for last in (readers(user) if user.op == "Identity" else [user])}

    for one, other in itertools.permutations(calls, 2):
        if other in readers(one):
            assert other in graph.downstream(readers(one) - {other})
