"""Remove the nodes that have certain ops. Their users read their first inputs instead.

A node stays if the graph would be invalid without it, and whatever had to run before it still runs.

Flags: --set remove_nodes.op=Relu
Before:
    x = Placeholder(dtype=float32)
    r = Relu(x)
    y = Tanh(r)
After:
    x = Placeholder(dtype=float32)
    y = Tanh(x)
"""

from dataclasses import dataclass

import numpy as np

from optihost import DType, Graph, InputError, Item, Node, Trait
from optihost.kernels import FIRST_INPUT, INPUTS, PORT, SOURCE


@dataclass(frozen=True)
class Options:
    op: tuple[str, ...] = ()
    """The ops to remove."""
    max_inputs: int = 1
    """Leave nodes that have more data inputs than this."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if not options.op:
        raise InputError("it needs the argument op, as in remove_nodes(op=Identity)")
    if "Identity" in options.op and options.max_inputs >= 1:
        rows, tables = graph.rows("Identity"), graph.tables
        rows = rows[tables.nodes[rows, INPUTS] == 1]
        edges = tables.edges[tables.nodes[rows, FIRST_INPUT]]
        graph.replace_all(rows, edges[:, SOURCE], edges[:, PORT], rule="Identity")

    def chosen() -> list[Node]:
        return [n for n in graph.nodes(*options.op) if not n.is_preserved and 0 < len(n.inputs) <= options.max_inputs]

    for node in chosen():
        if node.is_alive and not node.has(Trait.ROUTES):
            _remove(graph, node)
    if left := chosen():
        item.warn(
            f"remove_nodes left {len(left):,} node{'s' * (len(left) != 1)}, such as {left[0].name!r}: each changes a "
            "type, has several outputs in use, reads a variable, or carries control flow"
        )


def _remove(graph: Graph, node: Node) -> None:
    source, op, device = node.inputs[0], node.op, node.device
    used = [value for value in node.outputs if value.users]
    if used not in ([], node.outputs[:1]) or (used and used[0].dtype not in (source.dtype, DType.unknown)):
        return
    if node.is_opaque or not source.dtype:
        return
    with graph.rewrite(op, node) as allowed:
        if not allowed:
            return
        # A copy on another device is something that the editor would keep, but the user has asked to lose it.
        graph.update(node, device="", same_values=True)
        if used:
            graph.replace(node, source, same_values=op in ("Identity", "CheckNumerics"))
        elif not node.is_pure:
            graph.update(node, op="Identity", inputs=[source], attrs={"T": source.dtype}, keep_attrs=False)
        if node.is_alive:
            graph.dissolve(np.array([node.row]))
        if node.is_alive:
            graph.update(node, device=device, same_values=True)
