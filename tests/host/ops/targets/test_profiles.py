"""What a target's profile lets a rewrite bring in."""

import numpy as np
from support import check

import optihost


def test_the_default_target_brings_in_no_op_newer_than_the_model():
    text = "x: float32<2, 2, 2, 3>; v = Const(float32[3]{1, 2, 3}); "
    text += (
        "n = FusedBatchNorm(x, v, [2.0, 3.0, 4.0], [0.5, 3.0, 1.0], [4.0, 2.0, 1.0], is_training=false); y = Tanh(n)"
    )
    graph, feeds = optihost.Graph.parse(text).to_proto(), {"x": np.ones((2, 2, 2, 3), np.float32)}
    assert "AddV2" in check(graph, feeds, tolerance=1e-6).op_counts()
    graph.ClearField("versions")
    assert check(graph, feeds, tolerance=1e-6).op_counts().keys() == {"Placeholder", "Const", "Mul", "Add", "Tanh"}


def test_a_plugin_is_held_to_the_profile_only_if_it_asks():
    class Plugin:
        def __init__(self, held):
            self.optihost_describe = lambda: optihost.Optimizer(within_profile=held)

        def optihost_optimize(self, graph):
            [product] = graph.nodes("MatMul")
            build = graph.builder(product)
            graph.replace(product, build.Einsum(product.inputs, equation="ab,bc->ac"))
            build.discard()

    for held in (True, False):
        result = optihost.optimize(optihost.Graph.parse("x: float32<2, 2>; y = MatMul(x, x)"), plugins=[Plugin(held)])
        assert result.graph["y"].op == ("MatMul" if held else "Einsum")
