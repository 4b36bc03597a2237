"""Leaves out of a TF2 meta graph, before it is indexed, the functions that a GraphDef of one signature cannot need.

Those that save and train the model are often most of it, and counting a node costs far less than indexing it.
On tf-keras's ResNet101 this saves a third of the time of `optimize`. Models of Keras 3 have few such functions.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from optihost.io.formats import protos
from optihost.io.formats.outputs import Holds
from optihost.io.formats.protos import Message
from optihost.io.formats.wire import Piece
from optihost.ir.analysis.closure import closure
from optihost.models import signatures
from optihost.pipeline.task import Task

_MAX_BYTES = 32 << 20  # a larger graph is mostly constants, and copying those would cost more than this saves


@dataclass(frozen=True)
class Skipped:
    """What a model has, but its graph does not."""

    ops: Counter[str] = field(default_factory=Counter)
    functions: int = 0


def skim(meta: Message, data: Piece, task: Task) -> tuple[Piece, Skipped]:
    """The binary GraphDef to index. If anything is left out, so is the object graph of `meta`, which refers to it."""
    names_nodes = task.selection.inputs or task.selection.outputs or task.selection.preserve
    if task.output.holds is not Holds.GRAPH or names_nodes or not meta.object_graph_def.nodes or len(data) > _MAX_BYTES:
        return data, Skipped()
    try:
        graph = protos.GraphDef.FromString(bytes(data))
    except DecodeError:
        return data, Skipped()
    if any(node.op == "AssignVariableOp" for node in graph.node):
        return data, Skipped()  # these may be Keras 3's copies of its weights, whose repair needs the whole saver
    idle = _idle_calls(meta, graph, task.selection.signatures)
    needed = _needed_functions(graph, idle)
    ops, functions = Counter[str](), graph.library.function
    count = len(functions)
    for index in reversed(range(len(graph.node))):
        if graph.node[index].name in idle:
            ops[graph.node.pop(index).op] += 1
    for index in reversed(range(count)):
        if functions[index].signature.name not in needed:
            ops.update(node.op for node in functions[index].node_def)
            del functions[index]
    meta.ClearField("object_graph_def")
    return graph.SerializeToString(deterministic=True), Skipped(ops, count - len(functions))


def _idle_calls(meta: Message, graph: Message, asked: Sequence[str]) -> set[str]:
    """The top-level calls that only save the model, or only serve another signature."""
    known = signatures.read(meta)
    chosen = asked or ([signatures.DEFAULT_KEY] if signatures.DEFAULT_KEY in known else list(known))
    spare, used = [meta.saver_def.save_tensor_name], [meta.saver_def.restore_op_name]
    for key, definition in meta.signature_def.items():
        outputs = [spec.name for spec in signatures.flatten(definition.outputs).values()]
        (spare if key in known and key not in chosen else used).extend(outputs)
        used += [spec.name for spec in signatures.flatten(definition.inputs).values()]
    used += [name for collection in meta.collection_def.values() for name in collection.node_list.value]
    used += [name.removeprefix("^") for node in graph.node for name in node.input]
    idle = {name.partition(":")[0] for name in spare} - {name.partition(":")[0] for name in used}
    return {node.name for node in graph.node if node.name in idle and node.op.endswith("PartitionedCall")}


def _needed_functions(graph: Message, idle: set[str]) -> set[str]:
    functions = {each.signature.name: each for each in graph.library.function}
    # Reading attributes is slow, and a node that names a function has at least the start of that name in its bytes.
    may_call = re.compile(b"|".join(sorted({re.escape(name.encode()[:6]) for name in functions}))).search

    def named(nodes: Iterable[Message]) -> set[str]:
        return {
            name for node in nodes if may_call(node.SerializeToString()) for name in (node.op, *_in_attrs(node.attr))
        }

    roots = list(named(node for node in graph.node if node.name not in idle))
    roots += [name for entry in graph.library.gradient for name in (entry.function_name, entry.gradient_func)]
    roots += [entry.gradient_func for entry in graph.library.registered_gradients]
    interfaces: dict[bytes, list[str]] = {}
    for name, function in functions.items():
        if "api_implements" in function.attr:
            interfaces.setdefault(function.attr["api_implements"].s, []).append(name)

    def leads_to(name: str) -> Iterator[str]:
        if name in functions:
            attrs = functions[name].attr
            yield from named(functions[name].node_def)
            yield from (*_in_attrs(attrs), *(attrs[key].s.decode(errors="replace") for key in attrs))
            yield from interfaces[attrs["api_implements"].s] if "api_implements" in attrs else ()

    return set(closure(roots, leads_to))


def _in_attrs(attrs: Message) -> Iterator[str]:
    for key in attrs:
        value = attrs[key]
        kind = value.WhichOneof("value")
        for function in [value.func] if kind == "func" else value.list.func if kind == "list" else ():
            yield function.name
            yield from _in_attrs(function.attr)
