"""Places a graph for Grappler, and afterwards undoes the changes that only TensorFlow's import and export made."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from optihost.io.formats.protos import Message

_JOB = "/job:optihost_placement"
"""It marks our placement, even on a new node that has copied it."""
_TYPE = re.compile(r"/(?:device:(\w+)|(cpu|gpu)\b)", re.IGNORECASE)


def device(kind: str) -> str:
    return f"{_JOB}/replica:0/task:0/device:{kind}:0"


def _bodies(graph: Message) -> Iterator[tuple[str, Any]]:
    yield "", graph.node
    for function in graph.library.function:
        yield function.signature.name, function.node_def


def _defaults(signature: Message | None) -> list[tuple[str, Message]]:
    declared = signature.attr if signature else ()
    return [(attr.name, attr.default_value) for attr in declared if attr.HasField("default_value")]


def place(graph: Message, default: str, op_def: Callable[[str], Message | None]) -> set[str]:
    """Give each node its default attributes, and the default device if it names no kind. Returns the kinds in use."""
    kinds = set()
    for _, nodes in _bodies(graph):
        for node in nodes:
            for name, value in _defaults(op_def(node.op)):
                if name not in node.attr:
                    node.attr[name].CopyFrom(value)
            if not _TYPE.search(f"/{node.device}"):
                node.device = device(default)
            match = _TYPE.search(f"/{node.device}")
            kinds.add((match[1] or match[2]).upper() if match else default)
    return kinds


def restore(result: Message, original: Message, op_def: Callable[[str], Message | None]) -> bool:
    """Undo the placement, and what TensorFlow's importer adds and drops. Returns whether any other change remains."""
    _restore_library(result.library, original.library)
    before = {scope: {node.name: node for node in nodes} for scope, nodes in _bodies(original)}
    changed = _headers(result) != _headers(original)
    for scope, nodes in _bodies(result):
        old_nodes = before.get(scope, {})
        names = {node.name for node in nodes}
        changed |= len(nodes) != len(old_nodes)
        for node in nodes:
            old = old_nodes.get(node.name)
            if _JOB in node.device:
                node.device = "" if old is None else old.device
            if old is not None and old.op == node.op:
                _restore_attrs(node, old, names, op_def(node.op))
            changed = changed or old is None or _comparable(node) != _comparable(old)
    return changed


def _restore_library(library: Message, original: Message) -> None:
    """Grappler drops the functions that no node calls, though a SavedModel may, and returns the rest in any order."""
    functions = {each.signature.name: each for each in (*original.function, *library.function)}
    known = [each.signature.name for each in original.function]
    merged = type(library)(
        function=[functions[name] for name in (*known, *sorted(functions.keys() - set(known)))],
        gradient=original.gradient,
        registered_gradients=original.registered_gradients,
    )
    if merged != library:
        library.CopyFrom(merged)


def _restore_attrs(node: Message, old: Message, names: set[str], signature: Message | None) -> None:
    for name, value in _defaults(signature):
        if name not in old.attr and node.attr.get(name) == value:
            del node.attr[name]
    if "_class" in old.attr and "_class" not in node.attr:
        groups = [each for each in old.attr["_class"].list.s if each.decode().removeprefix("loc:@") in names]
        if groups:
            node.attr["_class"].list.s.extend(groups)


def _comparable(node: Message) -> tuple[Any, ...]:
    attrs = {name: value for name, value in node.attr.items() if name != "_output_shapes"}
    return node.op, node.device, sorted(node.input, key=lambda name: name if name.startswith("^") else ""), attrs


def _headers(graph: Message) -> dict[str, Any]:
    return {each.signature.name: (dict(each.ret), dict(each.control_ret)) for each in graph.library.function}
