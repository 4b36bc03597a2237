"""Transactions: all of their changes or none, and the guards that every kind of safe edit passes."""

import numpy as np
import pytest
from support import check, tf_run

import optihost
from optihost import Optimizer, Region, Tensor, Value
from optihost.kernels import CONTROL, PORT, SOURCE

XZ = "x: float32<2>; z: float32<2>; "
FEEDS = {"x": np.float32([1, -2]), "z": np.float32([3, 4])}


def once(edit, **description):
    class Plugin:
        def optihost_describe(self):
            return Optimizer(name="mine", phase=optihost.Phase.FINISH, **description)

        def optihost_optimize(self, graph):
            edit(graph)

    return Plugin()


def run(text, edit, outputs=("y",), **options):
    return optihost.optimize(
        optihost.Graph.parse(text), outputs=list(outputs), passes=[], plugins=[once(edit)], **options
    )


def in_edit(step):
    def make(graph, node, value):
        with graph.edit("step", at=node) as edit:
            step(edit, node, value)

    return make


def in_region(graph, node, value):
    region = Region([node])
    build = region.builder()
    region.replace(build.Identity(value))
    build.discard()


BYPASSES = {
    "replace": lambda graph, node, value: graph.replace(node, value),
    "become": lambda graph, node, value: graph.become(node, "Identity", [value]),
    "replace_all": lambda graph, node, value: graph.replace_all(np.array([node.row]), np.array([value.node.row])),
    "region": in_region,
    "Edit.replace": in_edit(lambda edit, node, value: edit.replace(node, value)),
    "Edit.become": in_edit(lambda edit, node, value: edit.become(node, "Identity", [value])),
    "Edit.forward": in_edit(lambda edit, node, value: edit.forward(node, value)),
    "Edit.reroute": in_edit(lambda edit, node, value: edit.reroute(node.output, value)),
}


@pytest.mark.parametrize("kind", BYPASSES)
@pytest.mark.parametrize(("op", "is_refused"), [("StopGradient", True), ("Snapshot", False)])
def test_every_safe_edit_keeps_gradients(kind, op, is_refused):
    def bypass(graph):
        graph._counter.keeps_gradients = True
        BYPASSES[kind](graph, graph["s"], graph["x"].output)

    graph = run(XZ + f"s = {op}(x); y = Exp(s)", bypass).graph
    assert (graph["y"].inputs[0].node.op == op) == is_refused


@pytest.mark.parametrize(("source", "is_refused"), [("x", True), ("[1.0, 2.0]", False)])
def test_a_constant_does_not_replace_what_has_a_gradient(source, is_refused):
    def fold(graph):
        graph._counter.keeps_gradients = True
        graph.replace_by_constants(np.array([graph["y"].row]), [Tensor(np.zeros(2, np.float32))])

    graph = run(XZ + f"a = Neg({source}); y = Sub(a, a)", fold).graph
    assert (graph["y"].op == "Sub") == is_refused


@pytest.mark.parametrize("kind", BYPASSES)
@pytest.mark.parametrize(("last", "is_refused"), [("y = Exp(s)", True), ("e = Exp(s); y = AddV2(e, z)", False)])
def test_no_output_comes_to_need_another_input(kind, last, is_refused):
    text = XZ + f"both = Pack(x, z); u = Unpack(both, num=2); s = Snapshot(x); {last}; other = Neg(u:1)"
    graph = run(text, lambda graph: BYPASSES[kind](graph, graph["s"], graph["u"].output), ["y", "other"]).graph
    assert (graph["z"] not in graph.upstream([graph.nodes("Exp")[0]])) == is_refused


def test_what_one_edit_makes_a_node_need_is_known_to_the_next():
    text = XZ + "both = Pack(x, z); u = Unpack(both, num=2); a = Snapshot(x); b = Snapshot(a); other = AddV2(b, z); "

    def edit(graph):
        assert graph.become(graph["a"], "Identity", [graph["u"].output])
        assert not graph.replace(graph["s"], graph["b"].output)

    run(text + "s = Snapshot(x); y = Exp(s)", edit, ["y", "other"])


def test_one_refused_step_discards_the_whole_edit():
    def edit(graph):
        with graph.edit("both", at=graph["a"]) as edit:
            edit.forward(graph["a"], edit.build.Abs(graph["x"].output))
            edit.replace(graph["b"], graph["x"].output)
        assert not edit.done

    text = XZ + "a = Neg(x); b = Neg(a); y = Exp(b)"
    result = run(text, edit, preserve=["b"])
    assert result.graph.to_text() == optihost.Graph.parse(text).to_text()
    assert result.report.passes[0].status == "unchanged"


def test_a_block_that_raises_changes_nothing():
    graph = optihost.Graph.parse(XZ + "y = Neg(x)")
    before = graph.to_bytes()
    with pytest.raises(ZeroDivisionError), graph.edit("broken", at=graph["y"]) as edit:
        edit.forward(graph["y"], edit.build.Abs(graph["x"].output))
        1 / 0  # noqa: B018
    assert graph.to_bytes() == before


@pytest.mark.parametrize(("limit", "total"), [(None, 1), (0, 0)])
def test_an_edit_is_one_rewrite(limit, total):
    graph = optihost.Graph.parse(XZ + "a = Neg(x); b = Neg(a); y = Exp(b)")
    graph._counter.limit = limit
    with graph.edit("double_negation", at=graph["b"]) as edit:
        edit.reroute(graph["b"].output, graph["x"].output)
        edit.remove([graph["a"], graph["b"]])
        assert graph["y"].inputs == [graph["b"].output]
    assert (graph._counter.total, edit.done, "a" not in graph) == (total, bool(total), bool(total))


@pytest.mark.parametrize("kind", ["Edit.forward", "Edit.reroute"])
@pytest.mark.parametrize("guard", ["c = Assert(ok, x)", "c = GatherV2(x, i, 0)"])
def test_a_check_behind_a_lost_input_still_raises(kind, guard):
    import tensorflow as tf

    text = f"x: float32<2>; ok: bool<>; i: int32<>; {guard}; a = Neg(x, ^c); n = Snapshot(a); b = Neg(n); y = Exp(b)"
    feeds = {"x": FEEDS["x"], "ok": True, "i": 0}
    bypass = once(lambda graph: BYPASSES[kind](graph, graph["b"], graph["x"].output))
    graph = check(optihost.Graph.parse(text), feeds, passes=[], plugins=[bypass])
    assert graph["a"] not in graph.upstream([graph["y"]])
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_run(graph, feeds | {"ok": False, "i": 5}, ["y"])


def test_a_forwarded_value_stays_in_its_branch():
    graph = optihost.Graph.parse(XZ + "p: bool<>; s = Switch(x, p); a = Neg(s:1); y = Neg(a)")
    with graph.edit("hoist", at=graph["y"]) as edit:
        edit.forward(graph["y"], graph["x"].output)
    assert [node.inputs for node in graph["y"].control_inputs] == [[Value(graph["s"], 1)]]


def test_control_users_move_to_the_replacement():
    graph = optihost.Graph.parse(XZ + "i: int32<>; old = Gather(x, i); y = Neg(z, ^old)")
    with graph.edit("newer_op", at=graph["old"]) as edit:
        new = edit.build.GatherV2(*graph["old"].inputs, 0).node
        edit.move_control_users({graph["old"]: new})
        edit.remove([graph["old"]])
    assert graph["y"].control_inputs == [new] and "old" not in graph


@pytest.mark.parametrize("padding", ["SAME", "same"])
def test_a_built_in_cannot_commit_an_attribute_that_the_op_refuses(padding):
    def pad(graph):
        with graph.edit("pad", at=graph["y"]) as edit:
            edit.change(graph["y"], attrs={"padding": padding})

    graph = optihost.Graph.parse(
        'x: float32<1, 2, 2, 1>; y = MaxPool(x, ksize=[1, 1, 1, 1], strides=[1, 1, 1, 1], padding="VALID")'
    )
    result = optihost.optimize(graph, passes=[], plugins=[once(pad, within_profile=True)])
    assert result.graph["y"].attrs["padding"] == ("SAME" if padding == "SAME" else "VALID")


def drop_all_controls(graph):
    edges = graph.tables.edges
    graph.drop_controls(np.flatnonzero((edges[:, PORT] == CONTROL) & (edges[:, SOURCE] >= 0)), guarded=True)


def test_a_guarded_sweep_strands_no_side_effect():
    text = XZ + "ok = Const(bool[]{false}); check = Assert(ok, x); idle = Neg(z); y = Exp(x, ^check, ^idle)"
    assert [node.name for node in run(text, drop_all_controls).graph["y"].control_inputs] == ["check"]


def test_a_guarded_sweep_leaves_a_constant_in_its_loop():
    text = XZ + 'e = Enter(x, frame_name="f"); c = Const(float32[]{2}, ^e); m = Mul(e, c, ^e); y = Exit(m)'
    graph = run(text, drop_all_controls).graph
    assert (len(graph["c"].control_inputs), len(graph["m"].control_inputs)) == (1, 0)
