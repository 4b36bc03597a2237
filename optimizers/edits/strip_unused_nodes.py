"""Turn each input into a Placeholder, and remove what no output then needs.

An input that is a Placeholder already stays as it is.

Flags: --inputs x --set strip_unused_nodes.shape=1,3
Before:
    raw = Placeholder(dtype=float32)
    x = Sqrt(raw)
    y = Tanh(x)
After:
    x = Placeholder(dtype=float32, shape=<1, 3>)
    y = Tanh(x)
"""

import re
from dataclasses import dataclass

import numpy as np

from optihost import Array, DType, Graph, InputError, Item, Node, ShapeAttr, Value
from optihost.kernels import SCOPE

_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}


def _dtype(text: str) -> DType:
    name = text.lower().removeprefix("dt_")
    if not (dtype := DType.__members__.get(_TYPE_ALIASES.get(name, name))):
        raise ValueError(f"{text!r} is not a type, such as float, int32 or quint8")
    return dtype


def _dims(text: str) -> tuple[int | None, ...]:
    sizes = [size for size in re.split(r"[,x\s]+", text) if size]
    if not all(re.fullmatch(r"[0-9]{1,18}|-1|\?", size) for size in sizes):
        raise ValueError(f'{text!r} is not a shape, such as "1,224,224,3", with -1 for an open size')
    return tuple(int(size) if size.isdecimal() else None for size in sizes)


@dataclass(frozen=True)
class Options:
    type: str | None = None
    """The type of new placeholders. It must be that of the tensor they stand for, which is the default."""
    shape: str | None = None
    """The shape of new placeholders, such as 1,224,224,3. By default any shape may be fed."""
    name: tuple[str, ...] = ()
    """Inputs that have a type or a shape of their own."""
    type_for_name: tuple[str, ...] = ()
    """A type for each name."""
    shape_for_name: tuple[str, ...] = ()
    """A shape for each name. In a comma-separated list, write each like 1x224x224x3."""

    def __post_init__(self) -> None:
        for what, default, listed, parse in (
            ("type_for_name", self.type, self.type_for_name, _dtype),
            ("shape_for_name", self.shape, self.shape_for_name, _dims),
        ):
            if listed and len(listed) != len(self.name):
                raise ValueError(f"give one {what} for each name")
            for text in listed if default is None else (default, *listed):
                parse(text)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    names = [name.removesuffix(":0") for name in options.name]
    for name in names:
        if name.partition(":")[0] not in item.feed:
            item.warn(f"strip_unused_nodes has a type or a shape for {name!r}, which is not one of the inputs")
    types, shapes = (dict(zip(names, each, strict=False)) for each in (options.type_for_name, options.shape_for_name))
    kept = [graph[name] for name in item.nodes_to_preserve]
    roots = np.array([node.row for node in kept if node.name not in item.feed], np.int32)
    needed = graph.reachable(roots, past_feeds=False)
    cuts = {}
    for node in (graph[name] for name in item.feed):
        if node.op == "Placeholder" or not node.output.is_fed:
            continue
        if _can_cut(node, needed):
            dtype = _placeholder_type(node.output, types.get(node.name, options.type))
            shape = shapes.get(node.name, options.shape)
            dims = node.output.declared_shape if shape is None else _dims(shape)
            cuts[node] = dict.fromkeys([*node.stored_attrs, "value"]) | {"dtype": dtype, "shape": ShapeAttr(dims)}
        else:
            item.warn(f"the input {node.name!r} cannot be one Placeholder: more than its first output is in use")
    if not kept:
        return
    # The cut nodes' other outputs may have users that never run, so the cuts and the deletions are one rewrite.
    with graph.rewrite("strip", kept[0]) as allowed:
        if allowed:
            for node in cuts:
                graph.update(node, inputs=[], control_inputs=[], colocation=[], same_values=True)
            rows = graph.rows()
            live = graph.reachable(np.array([node.row for node in kept]))
            graph.delete(rows[~live[rows] & (graph.tables.nodes[rows, SCOPE] == 0)])
            for node, attrs in cuts.items():
                graph.update(node, op="Placeholder", attrs=attrs)


def _can_cut(node: Node, needed: Array) -> bool:
    for value in node.outputs[1:]:
        if value.is_fed or value.is_fetched or any(needed[user.row] for user in value.users):
            return False
    signatures = (node.graph.signature(user.op) for user in node.users if needed[user.row] and node.gives_reference)
    return not any(argument.is_ref for signature in signatures if signature for argument in signature.inputs)


def _placeholder_type(value: Value, given: str | None) -> DType:
    dtype = _dtype(given) if given else value.dtype or DType.float32
    if value.dtype and dtype is not value.dtype:
        raise InputError(
            f"the input {value.node.name!r} cannot be {dtype}: it is {value.dtype} (DataType {int(value.dtype)}), "
            "and so are the nodes that use it"
        )
    return dtype
