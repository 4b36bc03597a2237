"""Each edit beside the old engine: the same interface and values, except where that engine is wrong."""

import numpy as np
import pytest
import tensorflow as tf
from support import as_bytes, check, lines, tf_run
from support.old_tools import (
    CONV,
    IMAGE,
    INVALID,
    both,
    convolution,
    new,
    normal,
    old,
    right,
    right_where_old_is_invalid,
    right_where_old_is_wrong,
    same_ops,
)

from optihost import Graph, InputError, OptihostWarning

pytestmark = pytest.mark.filterwarnings("error::optihost.OptihostWarning")

X = {"x": np.float32([[1, -2, 3]])}


def v1_control_flow():
    """A branch that returns a constant, and a loop that uses one."""
    v1 = tf.compat.v1
    was_v2 = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [], "x")
            with tf.control_dependencies([v1.Assert(x < 100, [x])]):
                chosen = tf.cond(x > 0, lambda: tf.constant(1.0), lambda: tf.constant(2.0))
            _, total = tf.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, t + chosen * 2), (0, x))
            with tf.control_dependencies([total]):
                tf.add(total, tf.constant(1.0), name="y")
        return graph.as_graph_def()
    finally:
        if was_v2:
            v1.enable_control_flow_v2()


CUT = """
    raw = Placeholder(dtype=float32)
    x = Sqrt(raw)
    n = Cast(raw, DstT=int32)
    unused = Exp(x)
    y = Tanh(x)
    z = Neg(n)
"""


class TestStripUnusedNodes:
    def test_default_type_and_shape(self):
        ours = same_ops(CUT, X, 'strip_unused_nodes(type=float, shape="1,3")')
        assert lines(ours) == ["x = Placeholder(dtype=float32, shape=<1, 3>)", "y = Tanh(x)"]

    def test_types_and_shapes_by_name(self):
        arguments = 'name=x, type_for_name=float, shape_for_name="1,3", name=n, type_for_name=int32, shape_for_name="2"'
        ours, theirs = both(CUT, X | {"n": [1, 2]}, f"strip_unused_nodes({arguments})", ("y", "z"))
        assert sorted(lines(ours)) == sorted(lines(theirs))

    def test_a_placeholder_keeps_its_shape(self):
        graph = "x = Placeholder(dtype=float32, shape=<?, 3>)\ny = Tanh(x)"
        assert lines(same_ops(graph, X, 'strip_unused_nodes(shape="1,299,299,3")')) == lines(graph)

    @pytest.mark.parametrize("source", ["Const(float32[1, 3]{1, 2, 3})", "PlaceholderWithDefault(1.0, shape=<*>)"])
    def test_a_default_is_cut_off(self, source):
        graph = f"x = {source}\ny = Tanh(x)"
        assert same_ops(graph, X, "strip_unused_nodes").op_counts() == {"Placeholder": 1, "Tanh": 1}

    def test_an_input_keeps_its_type(self):
        right_where_old_is_invalid(CUT, {"n": [1, 2]}, "strip_unused_nodes", ["z"])
        with pytest.raises(InputError, match="'n' cannot be float32: it is int32"):
            new(CUT, ["n"], ["z"], "strip_unused_nodes(type=float)")

    def test_several_outputs_of_one_input(self):
        graph = "raw = Placeholder(dtype=float32)\ns = Split(0, raw, num_split=2)\ny = Sub(s, s:1)\nz = Neg(s)"
        with pytest.warns(OptihostWarning, match="cannot be one Placeholder"):
            assert "raw" not in right_where_old_is_invalid(graph, {"s:0": [1.0], "s:1": [3.0]}, "strip_unused_nodes")
        assert len(same_ops(graph, {"s": [1.0]}, "strip_unused_nodes", outputs=["z"])) == 2

    def test_colocation_with_a_removed_node(self):
        graph = Graph.parse(CUT)
        graph.update(graph["y"], colocation=[graph["unused"]])
        assert len(right_where_old_is_invalid(graph, X, "strip_unused_nodes")) == 2

    def test_the_producer_version_stays(self):
        assert Graph(old(CUT, X, ["y"], "strip_unused_nodes")).producer == 0
        assert new(CUT, X, ["y"], "strip_unused_nodes").producer == Graph.parse(CUT).producer > 0


class TestRemoveNodes:
    def test_repeated_ops_on_any_device(self):
        graph = """
            x = Placeholder(dtype=float32)
            a = Identity(x) @ "/cpu:0"
            b = CheckNumerics(a, message="b")
            c = Relu(b)
            idle = CheckNumerics(c, message="idle")
            y = Identity(c)
        """
        ours = same_ops(graph, X, "remove_nodes(op=Identity, op=CheckNumerics, op=Relu)")
        assert lines(ours) == ["x = Placeholder(dtype=float32)", "y = Identity(x)"]

    def test_max_inputs(self):
        graph = "x = Placeholder(dtype=float32)\nm = Mul(x, x)\ny = Neg(m)"
        assert "m" in same_ops(graph, X, "remove_nodes(op=Mul)")
        assert "m" not in same_ops(graph, X, "remove_nodes(op=Mul, max_inputs=2)")

    def test_a_default_replaces_its_placeholder(self):
        graph = "x = Placeholder(dtype=float32)\nk = PlaceholderWithDefault(2.0, shape=<>)\ny = Mul(x, k)"
        assert "k" not in same_ops(graph, X, "remove_nodes(op=PlaceholderWithDefault)")

    def test_in_a_function(self):
        graph = """
            x = Placeholder(dtype=float32)
            y = PartitionedCall(x, f=&f)
            def f(a: float32):
                checked = CheckNumerics(a, message="a")
                r = Neg(checked)
                return r
        """
        assert "CheckNumerics" not in both(graph, X, "remove_nodes(op=CheckNumerics)")[0].op_counts()

    def test_a_node_that_changes_the_type_stays(self):
        with pytest.warns(OptihostWarning, match="left 1 node, such as 'n'"):
            right_where_old_is_invalid(CUT, {"raw": [4.0]}, "remove_nodes(op=Cast)", ["z"])

    def test_branches_and_loops_keep_their_pivots(self):
        graph = """
            x = Placeholder(dtype=bool)
            s = Switch(x, x)
            yes = Identity(s:1)
            no = Identity(s)
            one = Const(1.0, ^yes)
            two = Const(2.0, ^no)
            y = Merge(one, two)
        """
        theirs = old(graph, ["x"], ["y"], "remove_nodes(op=Identity)")
        assert tf_run(theirs, {"x": True}, ["y"]) == tf_run(theirs, {"x": False}, ["y"])
        with pytest.warns(OptihostWarning, match="control flow"):
            for flag in (True, False):
                right(graph, {"x": flag}, "remove_nodes(op=Identity)")
            right(v1_control_flow(), {"x": -1.0}, "remove_nodes(op=Identity)")

    def test_a_check_that_a_removed_node_waited_for_still_runs(self):
        graph = """
            x = Placeholder(dtype=float32)
            checked = CheckNumerics(x, message="bad x")
            copy = Identity(x, ^checked)
            y = Neg(copy)
        """
        tf_run(old(graph, ["x"], ["y"], "remove_nodes(op=Identity)"), {"x": np.nan}, ["y"])
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad x"):
            tf_run(new(graph, ["x"], ["y"], "remove_nodes(op=Identity)"), {"x": np.nan}, ["y"])


class TestRemoveControlDependencies:
    def test_all_go(self):
        graph = 'x = Placeholder(dtype=float32)\nc = CheckNumerics(x, message="x")\nn = NoOp(^c)\ny = Neg(x, ^n, ^c)'
        ours, _ = both(graph, {"x": np.nan}, "remove_control_dependencies")
        assert not any(node.control_inputs for node in ours)

    def test_losing_the_order_of_updates_is_a_warning(self):
        graph = """
            v = VarHandleOp(dtype=float32, shape=<>)
            write = AssignVariableOp(v, 1.0)
            done = NoOp(^write)
            y = ReadVariableOp(v, ^done, dtype=float32)
        """
        with pytest.warns(OptihostWarning, match="'write' .* may change the results"):
            assert not new(graph, [], ["y"], "remove_control_dependencies")["y"].control_inputs

    def test_branches_and_loops_keep_theirs(self):
        graph = v1_control_flow()
        ours = right_where_old_is_invalid(graph, {"x": -1.0}, "remove_control_dependencies")
        assert tf_run(ours, {"x": 200.0}, ["y"]) == [207]  # the assertion is gone
        assert not ours["y"].control_inputs and not ours["y"].inputs[1].node.control_inputs


PAD = 'MirrorPad({}, int32[4, 2]{{0, 0, 1, 2, 2, 1, 0, 0}}, mode="SYMMETRIC")'
RESIZE = "ResizeBilinear(x, int32[2]{11, 13}, align_corners=true)"
FUSIONS = {
    "fuse_pad_and_conv": f"p = {PAD.format('x')}\ny = Conv2D(p, w, {CONV})",
    "fuse_resize_and_conv": f"p = {RESIZE}\ny = Conv2D(p, w, {CONV})",
    "fuse_resize_pad_and_conv": f"r = {RESIZE}\np = {PAD.format('r')}\ny = Conv2D(p, w, {CONV})",
}


@pytest.mark.parametrize("name", FUSIONS)
class TestFusions:
    def test_fused(self, name):
        graph = convolution(FUSIONS[name])
        assert same_ops(graph, IMAGE, name)["y"].op.startswith("Fused")
        check(graph, IMAGE, passes=[name], tolerance=1e-5)

    def test_the_fused_kernel_is_wrong_for_a_batch(self, name):
        right_where_old_is_wrong(convolution(FUSIONS[name], batch="?"), {"x": normal(2, 8, 8, 2)}, name)

    @pytest.mark.parametrize("change", ["dilations=[1, 2, 2, 1], strides=[1, 1, 1, 1]", "strides=[1, 20, 20, 1]"])
    def test_dilations_and_long_strides(self, name, change):
        right_where_old_is_wrong(convolution(FUSIONS[name].replace("strides=[1, 1, 1, 1]", change)), IMAGE, name)

    def test_groups(self, name):
        right_where_old_is_invalid(convolution(FUSIONS[name], w=normal(3, 3, 1, 4)), IMAGE, name)


def test_half_pixel_centers_are_not_fused():
    graph = convolution(FUSIONS["fuse_resize_and_conv"].replace("align_corners", "half_pixel_centers"))
    right_where_old_is_wrong(graph, IMAGE, "fuse_resize_and_conv")


SMALL = """
    x = Placeholder(dtype=float32)
    first/product = MatMul(x, x, transpose_b=true, _note="n") @ "/device:CPU:0"
    second/sum = AddV2(first/product, first/product, _note="n")
    joined = ConcatV2(second/sum, x, -1)
    y = LeakyRelu(joined, alpha=0.5)
"""


def node_defs(graph):
    return {node.name: (node.op, node.device, [v.name for v in node.inputs], dict(node.stored_attrs)) for node in graph}


@pytest.mark.parametrize(
    "transforms",
    [
        "add_default_attributes",
        "remove_attribute(attribute_name=_note)",
        "remove_attribute(attribute_name=_note, op_name=AddV2)",
        "rename_attribute(old_attribute_name=_note, new_attribute_name=_remark)",
        "rename_attribute(old_attribute_name=_note, new_attribute_name=_remark, op_name=MatMul)",
        "rename_op(old_op_name=AddV2, new_op_name=Mul)",
        "rename_attribute(old_attribute_name=T, new_attribute_name=U) "
        "rename_attribute(old_attribute_name=U, new_attribute_name=T) backport_concatv2",
        "remove_device",
        'set_device(device="/cpu:0")',
        'set_device(device="/cpu:0", if_default=true)',
        "backport_concatv2",
        'insert_logging(op=AddV2, op=MatMul, prefix=sec, show_op=true, show_name=true, message="m:", first_n=0)',
        "insert_logging(summarize=2, first_n=0, prefix=sec, prefix=joined)",
    ],
)
def test_the_very_same_nodes(transforms):
    ours, theirs = both(SMALL, X, transforms)
    assert ours.to_bytes() != as_bytes(SMALL)
    assert node_defs(ours) == node_defs(theirs)


def test_sort_by_execution_order():
    proto = Graph.parse(SMALL).to_proto()
    proto.node.reverse()
    both(proto, X, "sort_by_execution_order")
    seen = set()
    for node in new(proto, X, ["y"], "sort_by_execution_order").to_proto().node:
        assert seen.issuperset(node.input)
        seen.add(node.name)


@pytest.mark.parametrize(
    ("transforms", "cause"),
    [
        ("remove_attribute(attribute_name=N)", "ConcatV2 needs the attribute 'N'"),
        ("remove_attribute(attribute_name=value)", "Const needs the attribute 'value'"),
        ("remove_attribute(attribute_name=N) remove_attribute(attribute_name=_note)", "needs the attribute 'N'"),
        ("rename_attribute(old_attribute_name=dtype, new_attribute_name=kind)", "needs the attribute 'dtype'"),
        ("rename_op(old_op_name=AddV2, new_op_name=Neg)", "has 2 inputs, and Neg takes 1"),
        ("rename_op(old_op_name=AddV2, new_op_name=BitwiseOr)", "cannot have T=float32"),
    ],
)
def test_an_invalid_result_is_refused(transforms, cause):
    with pytest.raises(INVALID):
        tf_run(old(SMALL, X, ["y"], transforms), X, ["y"])
    with pytest.raises(InputError, match=cause):
        new(SMALL, X, ["y"], transforms)


def test_risky_respellings_warn():
    with pytest.warns(OptihostWarning, match="may change the results"):
        both(SMALL, X, "remove_attribute(attribute_name=alpha)")
    with pytest.warns(OptihostWarning, match="no op 'Plus'"):
        assert new(SMALL, X, ["y"], "rename_op(old_op_name=AddV2, new_op_name=Plus)")["second/sum"].op == "Plus"


def test_colocations_can_be_removed():
    graph = Graph.parse(SMALL)
    graph.update(graph["y"], colocation=[graph["joined"]])
    assert not both(graph, X, "remove_attribute(attribute_name=_class)")[0]["y"].colocation


@pytest.mark.parametrize("axis", ["Const(int64[]{1})", "Placeholder(dtype=int64, shape=<>)"])
def test_concat_with_a_long_axis(axis):
    graph = f"x = Placeholder(dtype=float32)\naxis = {axis}\ny = ConcatV2(x, x, axis)"
    feeds = X if "Const" in axis else X | {"axis": 1}
    assert right_where_old_is_invalid(graph, feeds, "backport_concatv2")["y"].op == "Concat"


class TestObfuscateNames:
    def test_only_the_interface_keeps_its_names(self):
        ours = same_ops(SMALL, X, "obfuscate_names")
        assert sorted(node.name for node in ours) == ["a", "b", "c", "d", "x", "y"]
        assert new(ours, X, ["y"], "obfuscate_names").to_bytes() == ours.to_bytes()

    def test_short_names_that_are_taken_and_functions(self):
        graph = """
            b = Placeholder(dtype=float32)
            c = Neg(b)
            a = Exp(c)
            y = PartitionedCall(a, f=&f)
            def f(a: float32):
                secret = Tanh(a)
                return secret
        """
        ours = check(graph, {"b": 1.0}, passes=["obfuscate_names"])
        assert [node.name for node in ours] == ["b", "a", "c", "y", "b"]

    def test_colocations_follow(self):
        graph = Graph.parse(SMALL)
        graph.update(graph["y"], colocation=[graph["joined"]])
        right_where_old_is_invalid(graph, X, "obfuscate_names")


class TestInsertLogging:
    def test_it_prints(self, capfd):
        tf_run(new(SMALL, X, ["y"], 'insert_logging(op=AddV2, show_name=true, message="seen:")'), X, ["y"])
        assert ";second/sum__print__;seen:[[28]]" in capfd.readouterr().err

    def test_an_unused_output(self):
        graph = "x = Placeholder(dtype=float32)\ns = Split(1, x, num_split=3)\ny = Neg(s:1)"
        assert right_where_old_is_invalid(graph, X, "insert_logging(op=Split, first_n=0)").op_counts()["Print"] == 1

    def test_everything_in_branches_and_loops(self):
        right(v1_control_flow(), {"x": -1.0}, "insert_logging(first_n=0)")
