"""Cuts the nodes around a rewrite out of a graph, and records the values that really reach them."""

import itertools
from collections.abc import Iterator, Sequence

from optihost.cli.tools.bisect import Bisection
from optihost.io.formats import protos
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.models.signatures import set_shape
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


class Cut:
    """The seeds, `down` steps of their users and `up` steps of all their inputs, with the constants that those read."""

    def __init__(self, seeds: Sequence[Node], up: int, down: int) -> None:
        self._graph = seeds[0].graph
        region = set(seeds)
        for _ in range(down):
            region |= {user for node in region for user in node.users if user.is_pure}
        for _ in range(up):
            region |= {
                value.node for node in region for value in node.inputs if value.node.is_pure and not value.is_fed
            }
        region |= {value.node for node in region for value in node.inputs if value.tensor is not None}
        self.nodes = [node for node in self._graph.nodes() if node in region]
        self.inputs = list(dict.fromkeys(v for node in self.nodes for v in node.inputs if v.node not in region))
        self.outputs = [
            value
            for node in self.nodes
            for value in node.outputs
            if node.tensor is None and (value.is_fetched or any(user not in region for user in value.users))
        ]
        taken = {node.name for node in self.nodes}
        self.input_names = dict(zip(self.inputs, _unused("input", taken), strict=False))
        self.output_names = dict(zip(self.outputs, _unused("output", taken), strict=False))

    @property
    def is_closed(self) -> bool:
        """Whether arrays can stand for all that goes in and comes out."""
        return bool(self.outputs) and all(value.dtype not in HANDLES for value in (*self.inputs, *self.outputs))

    def to_bytes(self) -> bytes:
        proto = protos.GraphDef()
        proto.versions.producer = self._graph.producer
        for value, name in self.input_names.items():
            placeholder = proto.node.add(name=name, op="Placeholder")
            placeholder.attr["dtype"].type = int(value.dtype)
            set_shape(placeholder.attr["shape"].shape, value.shape)
        names = {node.name for node in self.nodes}
        for node in self.nodes:
            copy = proto.node.add()
            copy.CopyFrom(node.to_proto())
            controls = [f"^{other.name}" for other in node.control_inputs if other.name in names]
            copy.input[:] = [*(self.input_names.get(v, v.name.removesuffix(":0")) for v in node.inputs), *controls]
            for attr in ("_class", "_output_shapes"):
                copy.attr.pop(attr, None)
        # A fetched node is protected from some rewrites, so the cut's own nodes are not the ones that are fetched.
        for value, name in self.output_names.items():
            identity = proto.node.add(name=name, op="Identity", input=[value.name.removesuffix(":0")])
            identity.attr["T"].type = int(DType.of(value.dtype))
        for name in self._graph.call_graph.reachable(name for node in self.nodes for name in node.called_functions):
            proto.library.function.append(self._graph.functions[name].to_proto())
        data: bytes = proto.SerializeToString(deterministic=True)
        return data


def _unused(stem: str, taken: set[str]) -> Iterator[str]:
    return (name for number in itertools.count() if (name := f"{stem}_{number}") not in taken)
