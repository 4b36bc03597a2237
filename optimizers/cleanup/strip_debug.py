"""Remove assertions, numeric checks and printing. The model then no longer raises where they would have.

Before:
    x = Placeholder(dtype=float32)
    checked = CheckNumerics(x, message="x")
    y = Tanh(checked)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

from optihost import Graph

from ..schedule import scheduled

_PASS_THROUGH = (
    *("CheckNumerics", "CheckNumericsV2", "Print"),
    *("DebugIdentity", "DebugIdentityV2", "DebugIdentityV3", "DebugGradientIdentity"),
)
_WITHOUT_OUTPUT = ("Assert", "PrintV2")


optihost_describe = scheduled(__name__, default=False)


def optihost_optimize(graph: Graph) -> None:
    for node in graph.nodes(*_PASS_THROUGH, *_WITHOUT_OUTPUT):
        if (
            node.op in _PASS_THROUGH
            and node.is_opaque
            and not node.is_preserved
            and node.inputs[0].node.gives_reference
        ):
            attrs = dict.fromkeys(node.stored_attrs) | {"T": node.output.dtype}
            graph.update(node, op="Identity", inputs=node.inputs[:1], attrs=attrs, rule="debug_op", same_values=True)
        else:
            graph.replace(node, node.inputs[:1] if node.op in _PASS_THROUGH else [], rule="debug_op")
