"""The transforms that stand for ordinary optimizers, beside the old engine: the same values, except where it is wrong."""

import numpy as np
import pytest
from support.old_tools import (
    CONV,
    IMAGE,
    both,
    convolution,
    new,
    normal,
    old,
    old_exit_status,
    right,
    right_where_old_is_wrong,
    same_ops,
)

from optihost import Graph

pytestmark = pytest.mark.filterwarnings("error::optihost.OptihostWarning")

X = {"x": np.float32([[1, -2, 3]])}


class TestFolding:
    SUMS = """
        x = Placeholder(dtype=float32, shape=<1, 3>)
        root = Sqrt(float32[3]{1, 4, 9})
        twice = AddV2(root, root)
        size = Size(x)
        count = Cast(size, DstT=float32)
        unused = Exp(x)
        scaled = Mul(x, twice)
        y = Mul(scaled, count)
    """

    def test_constants(self):
        assert same_ops(self.SUMS, X, "fold_constants").op_counts() == {"Const": 2, "Mul": 2, "Placeholder": 1}

    @pytest.mark.parametrize("argument", ["exclude_op=Sqrt", "exclude_node=root"])
    def test_excluded(self, argument):
        assert both(self.SUMS, X, f"fold_constants({argument})")[0]["root"].op == "Sqrt"

    def test_growth_is_allowed_by_argument(self):
        graph = "x = Placeholder(dtype=int32)\nr = Range(0, 1000, 1)\ny = Mul(x, r)"
        assert both(graph, {"x": 2}, "fold_constants")[0]["r"].op == "Range"
        assert both(graph, {"x": 2}, "fold_constants(max_constant_size_in_bytes=8000)")[0]["r"].op == "Const"

    @pytest.mark.parametrize(("argument", "kept"), [("", False), ("clear_output_shapes=false", True)])
    def test_output_shapes(self, argument, kept):
        proto = Graph.parse(self.SUMS).to_proto()
        proto.node[-1].attr["_output_shapes"].list.shape.add(unknown_rank=True)
        ours, _ = both(proto, X, f"fold_constants({argument})")
        assert ("_output_shapes" in ours["y"].to_proto().attr) == kept

    def test_batch_norms(self):
        graph = convolution(f"c = Conv2D(x, w, {CONV})\ny = Mul(c, g)")
        assert "Mul" not in both(graph, IMAGE, "fold_batch_norms", tolerance=1e-5)[0].op_counts()

    @pytest.mark.parametrize("op", ["FusedBatchNorm", "FusedBatchNormV3"])
    def test_old_batch_norms(self, op):
        graph = convolution(f"c = Conv2D(x, w, {CONV})\nn = {op}(c, g, b, m, v, is_training=false)\ny = Relu(n)")
        ours, _ = both(graph, IMAGE, "fold_old_batch_norms", tolerance=1e-5)
        assert ours.op_counts().keys() == {"Placeholder", "Const", "Conv2D", "BiasAdd", "Relu"}

    def test_a_batch_norm_in_training_mode_stays(self):
        graph = convolution(
            f"c = Conv2D(x, w, {CONV})\nn = FusedBatchNorm(c, g, b, m, v, is_training=true)\ny = Relu(n)"
        )
        right_where_old_is_wrong(graph, IMAGE, "fold_old_batch_norms")

    def test_the_old_engine_aborts_on_a_missing_default(self):
        graph = convolution(
            f"c = Conv2D(x, w, {CONV})\nn = FusedBatchNorm(c, g, b, m, v, is_training=false)\ny = Relu(n)"
        )
        graph.update(graph["n"], attrs={"epsilon": None})
        assert old_exit_status(graph, IMAGE, ["y"], "fold_old_batch_norms") < 0
        assert "FusedBatchNorm" not in right(graph, IMAGE, "fold_old_batch_norms").op_counts()

    def test_transposed_weights(self):
        text = "x = Placeholder(dtype=float32, shape=<1, 3>)\np = MatMul(x, w, transpose_b=true)\ny = Mul(p, g)"
        right_where_old_is_wrong(Graph.parse(text, w=normal(3, 3), g=normal(3)), X, "fold_batch_norms")

    def test_atrous(self):
        graph = convolution("""
            s = SpaceToBatchND(x, int32[2]{2, 2}, int32[2, 2]{2, 2, 2, 2})
            c = Conv2D(s, w, strides=[1, 1, 1, 1], padding="VALID")
            y = BatchToSpaceND(c, int32[2]{2, 2}, int32[2, 2]{0, 0, 0, 0})
        """)
        assert "SpaceToBatchND" not in both(graph, IMAGE, "flatten_atrous_conv", tolerance=1e-5)[0].op_counts()

    def test_duplicates(self):
        graph = "x = Placeholder(dtype=float32)\na = Mul(x, 2.0)\nb = Mul(x, 2.0)\ny = AddV2(a, b)"
        assert len(same_ops(graph, X, "merge_duplicate_nodes")) == 4

    def test_unlisted_placeholders_are_no_duplicates(self):
        graph = "a = Placeholder(dtype=float32)\nb = Placeholder(dtype=float32)\ny = Sub(a, b)"
        assert len(Graph(old(graph, [], ["y"], "merge_duplicate_nodes"))) == 2
        assert len(new(graph, [], ["y"], "merge_duplicate_nodes")) == 3
