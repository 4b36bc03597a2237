"""The readable text form of a graph: one node to a line. parse.py reads it back."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.attrs import FunctionRef, ShapeAttr
from optihost.io.formats.dtypes import FLOATS, HANDLES, DType
from optihost.io.formats.tensors import Tensor, single_value
from optihost.ir.graph.handles import Node, Value
from optihost.ops.facts import known_sizes

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_PLAIN_NAME = re.compile(r"(?!(true|false|inf|nan|def|return)$)[A-Za-z_][A-Za-z0-9_.\-/]*")
_SHOWN_ELEMENTS = 16


def lines(graph: "Graph", *, as_file: bool = False, shapes: bool = False, most: int = _SHOWN_ELEMENTS) -> Iterator[str]:
    """`as_file` adds the version and the functions' attributes. A constant with more than `most` elements is left out."""

    def line(node: Node) -> str:
        return node_line(node, most) + (_inferred(node) if shapes else "")

    if as_file:
        yield f"producer {graph.producer}"
    yield from map(line, graph.nodes(top_level=True))
    for function in graph.functions.values():
        parts = [f"{_name(value.node.name)}: {value.dtype}" for value in function.arguments]
        if as_file:
            parts += [f"{_name(name)}={attr_text(value)}" for name, value in sorted(function.attrs.items())]
            if function.signature.attr_types:
                parts.append("...")  # what each call gives it has no spelling, and the reader refuses this
        yield ""
        yield f"def {_name(function.name)}({', '.join(parts)}):"
        yield from ("    " + line(node) for node in function.nodes())
        ends = [*map(_input, function.results), *("^" + _name(node.name) for node in function.control_results)]
        yield f"    return {', '.join(ends)}".rstrip()


def _inferred(node: Node) -> str:
    """A comment with the type and the shape of each output."""
    shapes = (ShapeAttr(known_sizes(value.shape)) for value in node.outputs)
    described = (f"{value.dtype}{attr_text(shape)}" for value, shape in zip(node.outputs, shapes, strict=True))
    return f"  # {', '.join(described)}" if node.outputs and node.tensor is None else ""


def node_line(node: Node, most: int = _SHOWN_ELEMENTS) -> str:
    """`name = Op(input, other:1, ^control, attr=value) @ "device"`, leaving out defaults and what the inputs imply."""
    parts = [*map(_input, node.inputs), *("^" + _name(other.name) for other in node.control_inputs)]
    signature = node.graph.signature(node.op)
    implied, defaults = set(), {}
    if signature is not None:
        defaults = dict(signature.defaults)
        if all(value.dtype for value in node.inputs):
            implied = {name for a in signature.inputs for name in (a.type_attr, a.number_attr, a.type_list_attr)}
    if node.tensor is not None:
        parts.append(attr_text(node.tensor, most))
        implied.add("dtype")
    for name, value in sorted(node.attrs.items()):
        if name not in implied and not (name in defaults and defaults[name] == value):
            parts.append(f"{_name(name)}={attr_text(value, most)}")
    if node.colocation:
        parts.append(f"_class={attr_text(tuple('loc:@' + other.name for other in node.colocation))}")
    device = f" @ {json.dumps(node.device)}" if node.device else ""
    return f"{_name(node.name)} = {_name(node.op)}({', '.join(parts)}){device}"


def _name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)


def _input(value: Value) -> str:
    port = value.name[len(value.node.name) + 1 :]
    return _name(value.node.name) + ("" if port == "0" else f":{port if port.isdecimal() else json.dumps(port)}")


def attr_text(value: Any, most: int = _SHOWN_ELEMENTS) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(attr_text, value))}]"
    if isinstance(value, Tensor):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]{{{_elements(value, most)}}}"
    if isinstance(value, ShapeAttr):
        return "<*>" if value.dims is None else f"<{', '.join('?' if d is None else str(d) for d in value.dims)}>"
    if isinstance(value, FunctionRef):
        attrs = ", ".join(f"{_name(name)}={attr_text(inner)}" for name, inner in value.attrs.items())
        return f"&{_name(value.name)}" + (f"({attrs})" if attrs else "")
    if isinstance(value, bytes):
        return json.dumps(value.decode(errors="surrogateescape"))
    if isinstance(value, str | bool):
        return json.dumps(value)
    if isinstance(value, float):
        return str(DType.float32.numpy.type(value))
    if hasattr(value, "placeholder"):
        return f"${_name(value.placeholder)}"
    return str(value)


def _elements(tensor: Tensor, most: int) -> str:
    """All elements of a small tensor, the one value of a uniform tensor, and "..." for any other."""
    try:
        array = None if tensor.dtype in HANDLES else tensor.numpy()
    except InputError:
        array = None
    if array is not None and array.size > 1 and (single := single_value(array)) is not None:
        array = single
    if array is None or array.size > most:
        return "..."
    if tensor.dtype in (DType.string, DType.bool):
        return ", ".join(map(attr_text, array.ravel().tolist()))
    numbers = array.ravel()
    texts = [str(element).strip("()") for element in numbers]
    if any("nan" in text for text in texts):
        # A NaN has bits of its own, which a Bitcast can read.
        if tensor.dtype in FLOATS:
            signs = np.signbit(numbers)
            texts = ["-nan" if text == "nan" and sign else text for text, sign in zip(texts, signs, strict=True)]
        read = float if tensor.dtype in FLOATS else complex
        if np.array(list(map(read, texts)), numbers.dtype).tobytes() != numbers.tobytes():
            return "..."
    return ", ".join(texts)
