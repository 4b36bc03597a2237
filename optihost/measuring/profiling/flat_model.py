"""A model as one flat list of nodes with their static costs, under names that TensorFlow's trace can be matched to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import Interface, find_value, pin_inputs, split_name
from optihost.measuring.profiling.matching import note_origins
from optihost.measuring.profiling.results import Profile, Share
from optihost.models import model as models
from optihost.models.meta_model import MetaModel
from optihost.pipeline.task import Task
from optihost.runtimes.tensorflow.server import NodeTime

# What TensorFlow, or an optimizer, puts into a name when it inlines a call or lowers a loop or a branch.
_CALL_SCOPE = re.compile(r"(?:^|(?<=/))(?:Stateful)?PartitionedCall(?:_\d+)?/")
_BODY_SCOPE = re.compile(r"/(?:body|cond|then|else|branch\d+)/_\d+/")
_BOOKKEEPING = ("_Arg", "_Retval", "_SOURCE", "_SINK", "NoOp", "unknown")


@dataclass
class EntryPoint:
    """The signature, or the tensors, by which a profiled model is called."""

    graph: Graph
    signature: str | None
    inputs: dict[str, str]
    """Tensor names by key."""
    outputs: list[str]


def entry_point(source: Any, task: Task) -> EntryPoint:
    selection = task.selection
    model = models.read(source, task.plan.custom_ops())
    if isinstance(model, MetaModel):
        model.select(selection)
        part = next((each for each in model.parts if list(each.tags) == ["serve"]), model.parts[0])
        graph, signatures = part.graph, {} if selection.outputs else part.signatures
    else:
        graph, signatures = model.graph, {}
    if not signatures:
        named = Interface(inputs=tuple(selection.inputs), outputs=tuple(selection.outputs)).with_default_outputs(graph)
        feeds = [*named.inputs, *(node.name for node in graph.nodes("Placeholder", top_level=True))]
        return EntryPoint(graph, None, {name.removesuffix(":0"): name for name in feeds}, list(named.outputs))
    keys = [key for key in selection.signatures or ["serving_default"] if key in signatures] or list(signatures)
    if len(keys) > 1:
        raise InputError(f"a profile is of one signature. Name one with --signature: {', '.join(keys)}")
    ends = signatures[keys[0]]
    inputs = {key: spec.name for key, spec in ends.inputs.items()}
    return EntryPoint(graph, keys[0], inputs, [spec.name for spec in ends.outputs.values()])


class FlatModel:
    def __init__(
        self, entry: EntryPoint, shapes: Mapping[str, Sequence[int | None]], values: Mapping[str, Any]
    ) -> None:
        """`shapes` and `values` are those of inputs, by key or by name. This uses up the graph."""
        self._entry, graph = entry, entry.graph
        ends = Interface(inputs=tuple(entry.inputs.values()), outputs=tuple(entry.outputs))
        pins = ({entry.inputs.get(name, name): each for name, each in given.items()} for given in (shapes, values))
        pin_inputs(graph, ends, *pins).bind(graph)
        roots = np.array([graph[split_name(name)[0]].row for name in entry.outputs])
        needed = graph.reachable(roots, past_feeds=False)
        self._keys = {graph[split_name(name)[0]]: key for key, name in entry.inputs.items()}
        fed = {node for node in self._keys if any(needed[user.row] for user in node.users)}
        top = [node for node in graph.nodes(top_level=True) if needed[node.row] or node in fed]
        self._cost = graph.cost(entry.outputs)
        self.nodes: list[Share] = []
        self._by_name: dict[str, int] = {}
        self._by_inner_name: dict[str, int] = {}
        self._places: dict[Node, int] = {}
        self._stand_ins: dict[Value, Value] = {}
        self._entered: set[str] = set()
        self._list(top, "")

    def _list(self, nodes: list[Node], scope: str) -> None:
        for node in nodes:
            name, call = _within(scope, _CALL_SCOPE.sub("", self._keys.get(node, node.name))), node.call
            sources = node.inputs
            if call:
                is_plain = call.kind == "call" and not call.is_unit
                for function in call.functions:
                    if function.name not in self._entered:  # a second call is counted in the first one's nodes
                        self._entered.add(function.name)
                        self._stand_ins |= dict(zip(function.arguments, call.arguments, strict=False))
                        is_nameless = is_plain and _CALL_SCOPE.search(f"{node.name.rpartition('/')[2]}/")
                        self._list(function.nodes(), name.rpartition("/")[0] if is_nameless else name)
                sources = [*sources[: call.skipped], *(value for each in call.callees for value in each.results)]
                if is_plain:
                    self._stand_ins |= dict(zip(node.outputs, sources, strict=False))
                    continue
            self._places[node] = place = len(self.nodes)
            self._by_name.setdefault(name, place)
            if node.function:
                self._by_inner_name.setdefault(node.name, place)
            flops, moved = float(self._cost.row_flops[node.row]), float(self._cost.row_bytes[node.row])
            inputs = [each for each in dict.fromkeys(map(self._place, sources)) if each is not None]
            self.nodes.append(Share(name, node.op, flops=flops, bytes=moved, _inputs=inputs))

    def _place(self, value: Value) -> int | None:
        for _ in range(len(self._stand_ins)):  # a recursive function stands for itself
            if value not in self._stand_ins:
                break
            value = self._stand_ins[value]
        return self._places.get(value.node)

    def add_times(self, trace: Mapping[str, NodeTime]) -> None:
        """Give each node its time. One that ran in no trace has been folded, fused into its user, or not taken."""
        count, fused = len(self.nodes), dict[int, int]()  # each node that ran in a fused one, and that one
        for traced, time in trace.items():
            name = ""
            for part in _BODY_SCOPE.split(_CALL_SCOPE.sub("", traced)):
                name = _within(name, part)
            place = self._find(name)
            if place is None and time.op not in _BOOKKEEPING:
                place = self._by_name[name] = len(self.nodes)
                self.nodes.append(Share(name, time.op))
            if place is not None:
                node = self.nodes[place]
                node.seconds = (node.seconds or 0.0) + time.seconds
                if node.op != time.op and time.op.startswith(("_Fused", "_Mkl")):
                    node._stored_op, node.op, fused[place] = node.op, time.op, place
        for place in reversed(range(count)):
            for source in self.nodes[place]._inputs if place in fused else ():
                absorbed = self.nodes[source]
                if absorbed.seconds is None and absorbed.flops and source not in fused:
                    absorbed._stored_op, absorbed.op, fused[source] = absorbed.op, self.nodes[place].op, fused[place]
        parts: dict[int, list[Share]] = {}
        for place in sorted(fused):
            parts.setdefault(fused[place], []).append(self.nodes[place])
        for place, nodes in parts.items():
            note_origins(self.nodes[place], nodes)

    def _find(self, name: str) -> int | None:
        if name in self._by_name:
            return self._by_name[name]
        while name and name not in self._by_inner_name:
            name = name.partition("/")[2]
        return self._by_inner_name.get(name)

    def profile(self, label: str, **measured: Any) -> Profile:
        graph, cost = self._entry.graph, self._cost
        fed = {key: find_value(graph, name, "input") for key, name in self._entry.inputs.items()}
        shapes = {key: value.shape for key, value in fed.items() if value.node in self._places}
        profile = Profile(
            model=label,
            signature=self._entry.signature,
            input_shapes={
                key: None if dims is None else [dim if isinstance(dim, int) else None for dim in dims]
                for key, dims in shapes.items()
            },
            nodes=self.nodes,
            flops=sum(node.flops for node in self.nodes),
            bytes=sum(node.bytes for node in self.nodes),
            live_bytes=cost.peak_bytes,
            weight_bytes=cost.weight_bytes,
            **measured,
        )
        if not cost.is_exact:
            profile.notes.append("Some sizes or loop counts are unknown, so the static costs are estimates")
        return profile


def _within(scope: str, name: str) -> str:
    """A body's nodes often repeat the name of the node that calls it."""
    return name if not scope or name.startswith(f"{scope}/") else f"{scope}/{name}"
