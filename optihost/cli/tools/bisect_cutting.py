"""Cuts the nodes around a rewrite out of a graph, and records the values that really reach them."""

from collections.abc import Sequence

from optihost.cli.tools.bisect import Bisection
from optihost.io.formats.dtypes import HANDLES
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.pipeline.reporting.changes import namesake
from optihost.runtimes.tensorflow.probes import Probes


def changed_nodes(before: Graph, after: Graph) -> list[Node]:
    """The nodes of `before` that are gone or different, in topological order."""
    return [n for n in before.nodes() if (other := namesake(n, after)) is None or other.to_proto() != n.to_proto()]


def record(bisection: Bisection, graph: Graph, values: Sequence[Value]) -> list[dict[Value, Array]]:
    """For each of verification's calls, those of these values that it computes. `values` may be another graph's."""
    own = {
        Value(node, value.port): value
        for value in values
        if value.dtype not in HANDLES and (node := namesake(value.node, graph)) and value.port < len(node.outputs)
    }
    probes = Probes(graph, list(own))
    bisection.use(probes.graph)
    with bisection.reference.written(bisection.model) as written:
        return [{own[value]: array for value, array in seen} for seen in bisection.reference.replay(written, probes)]


def around(seeds: Sequence[Node], up: int, down: int) -> frozenset[Node]:
    """The seeds, `down` steps of their users and `up` steps of all their inputs, with the constants that those read."""
    region = set(seeds)
    for _ in range(down):
        region |= {user for node in region for user in node.users if user.is_pure}
    for _ in range(up):
        region |= {value.node for node in region for value in node.inputs if value.node.is_pure and not value.is_fed}
    region |= {value.node for node in region for value in node.inputs if value.tensor is not None}
    return frozenset(region)
