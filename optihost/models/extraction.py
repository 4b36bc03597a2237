"""One signature of a meta graph as a plain GraphDef, whose inputs and outputs are named by the signature's keys."""

import re
from collections.abc import Sequence

from optihost.errors import InputError
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import Interface, find_node, find_value, split_name
from optihost.models import collections, key_order
from optihost.models.base import Plain
from optihost.models.freezing import VARIABLE_OPS, dropped_tables, freeze
from optihost.models.freezing.reach import Reach
from optihost.models.freezing.saver import Saver
from optihost.models.meta_graph import MetaGraph
from optihost.models.signatures import DEFAULT_KEY, Signature
from optihost.models.surgery.cutting import inner_names
from optihost.models.wording import listed
from optihost.pipeline.task import Task

RESTORE, INITIALIZE = "init_all_variables", "init_all_tables"


def choose_signature(meta: MetaGraph, asked: Sequence[str], may_be_several: bool) -> None:
    """Leave one signature or those that the format may hold, or none if the user has named tensors instead."""
    keys = list(meta.signatures)
    if meta.named.outputs and not asked and not inner_names(meta):
        keys = []
    elif DEFAULT_KEY in keys and not asked:
        keys = [DEFAULT_KEY]
    elif not keys:
        raise InputError("this model has no signature, so name the GraphDef's outputs with --outputs")
    if len(keys) > 1 and (not may_be_several or meta.named.inputs or meta.named.outputs):
        reason = "a cut is for one signature" if may_be_several else "a GraphDef holds one signature"
        raise InputError(f"{reason}. Choose with --signature from: {', '.join(keys)}")
    meta.proto.ClearField("object_graph_def")
    meta.keep_signatures(keys)


def refuse_variables(meta: MetaGraph) -> None:
    ends = [*meta.signature_outputs(), *meta.named.outputs]
    if Reach(meta.graph, [find_node(meta.graph, name, "output").name for name in ends]).nodes(*VARIABLE_OPS):
        raise InputError("a GraphDef has no checkpoint for this model's variables. Add --freeze.")


def extract(meta: MetaGraph, checkpoint: Checkpoint | None, task: Task, order: Sequence[str]) -> Plain:
    """`order` is that of the inputs' keys, as far as it is known."""
    graph, named = meta.graph, meta.named
    signature = next(iter(meta.signatures.values()), Signature({}, {}))
    leftovers = freeze(meta, checkpoint, task, dropped_tables.all_tables)
    initializers = [find_node(graph, name, "initializer").name for name in meta.initializers()]
    steps = {RESTORE: _restore(meta, checkpoint) if leftovers.keys else [], INITIALIZE: initializers}
    steps = {name: nodes for name, nodes in steps.items() if _does_something(graph, nodes)}
    assets = {
        find_value(graph, each.tensor_info.name, "asset"): each.filename for each in collections.assets(meta.proto)
    }
    feeds = {key: find_value(graph, spec.name, "input") for key, spec in signature.inputs.items()}
    fetches = {key: find_value(graph, spec.name, "output") for key, spec in signature.outputs.items()}
    control_inputs = {name: [graph[split_name(node)[0]] for node in nodes] for name, nodes in steps.items()}
    kept = {key: graph[split_name(key)[0]] for key in (*named.inputs, *named.outputs, *named.preserve)}
    namer = Namer(graph, meta.notes, [node for key, node in kept.items() if key not in named.inputs or not feeds])
    placed = {
        value: namer.input(key, value, signature.inputs[key].dtype)
        for value, key in {v: k for k, v in reversed(feeds.items())}.items()
    }
    outputs = [
        namer.output(key, placed.get(value, value), signature.outputs[key].dtype) for key, value in fetches.items()
    ]
    setup = [
        namer.claim(name, graph.builder().node("NoOp", after=nodes)).name for name, nodes in control_inputs.items()
    ]
    needed = Reach(graph, [*(node.name for node in outputs), *named.outputs, *named.preserve, *setup]).mask
    paths = {value.name: name for value, name in assets.items() if needed[value.node.row]}
    if not task.output.converter:  # a converted file sets itself up
        if setup:
            meta.notes.append(f"Before first use, run {' and then '.join(setup)}.")
        if paths:
            meta.notes.append(f"Feed the assets' paths: {listed([f'{t} with {n}' for t, n in paths.items()], 40)}")
    inputs = [
        name for name in named.inputs if kept[name].name == split_name(name)[0] and kept[name].output not in placed
    ]
    fed = [placed[feeds[key]].node.name for key in key_order.arranged(feeds, order)]
    interface = Interface(
        inputs=tuple(dict.fromkeys([*fed, *inputs, *paths])),
        outputs=(*(node.name for node in outputs), *named.outputs),
        preserve=(*named.preserve, *setup),
    )
    part = Plain(graph, interface, meta.notes)
    part.signature = next(iter(task.selection.signatures), None)
    part.assets = {tensor.removesuffix(":0"): name for tensor, name in paths.items()}
    part.keys = {node.name: [key] for key, node in zip(fetches, outputs, strict=True)}
    for key, value in feeds.items():
        part.keys.setdefault(placed[value].node.name, []).append(key)
    part.warnings, part.is_altered = meta.warnings, meta.is_altered
    return part


def _restore(meta: MetaGraph, checkpoint: Checkpoint | None) -> list[str]:
    saver = Saver(meta)
    if checkpoint is None or not saver.names():
        raise InputError("this model has state that only a checkpoint can restore, so it cannot be a GraphDef")
    return [saver.embed(checkpoint)]


def _does_something(graph: Graph, names: list[str]) -> bool:
    return bool(names and Reach(graph, names).effects())


def as_node_name(key: str) -> str:
    """A signature's key may have characters that a node's name may not."""
    return re.sub(r"^(?![A-Za-z0-9.])", "x", re.sub(r"[^A-Za-z0-9_.\-/]", "_", key))


class Namer:
    """Gives nodes the names that a signature's keys ask for, and moves whatever had those names out of the way."""

    def __init__(self, graph: Graph, notes: list[str], fixed: list[Node]) -> None:
        self._graph, self._notes, self._fixed = graph, notes, set(fixed)

    def claim(self, key: str, node: Node) -> Node:
        graph = self._graph
        name = base = as_node_name(key)
        count = 0
        while name in graph and graph[name] in self._fixed and graph[name] != node:
            count += 1
            name = f"{base}_{count}"
        if name in graph and graph[name] != node:
            spare = f"{name}/inner"
            while spare in graph:
                spare += "_"
            graph.update(graph[name], name=spare, same_values=True)
        graph.update(node, name=name, same_values=True)
        if name != key:
            self._notes.append(f"{key!r} is named {name!r} in the graph, where its own name is taken or not allowed.")
        self._fixed.add(node)
        return node

    def input(self, key: str, value: Value, declared: DType) -> Value:
        if not value.node.op.startswith("Placeholder") or value.node in self._fixed:
            shape = ShapeAttr(value.declared_shape)
            fresh = self._graph.builder().Placeholder(dtype=value.dtype or declared, shape=shape)
            self._graph.reroute(value, fresh, same_values=True)
            value = fresh
        return self.claim(key, value.node).output

    def output(self, key: str, value: Value, declared: DType) -> Node:
        return self.claim(key, self._graph.builder().Identity(value, T=value.dtype or declared).node)
