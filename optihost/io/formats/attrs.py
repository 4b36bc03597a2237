"""Attribute values as plain Python objects, and back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optihost.io.formats import protos
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Tensor

_LIST_FIELDS = {
    "string": "s",
    "int": "i",
    "float": "f",
    "bool": "b",
    "type": "type",
    "shape": "shape",
    "tensor": "tensor",
    "func": "func",
}


@dataclass(frozen=True)
class FunctionRef:
    """The value of an attribute that names a function, and may give it attributes."""

    name: str
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ShapeAttr:
    """A shape as an attribute. In the tuple `dims`, None is an unknown size. For an unknown rank, `dims` is None."""

    dims: tuple[int | None, ...] | None


def decode(value: Message) -> Any:
    """An AttrValue as str, int, float, bool, DType, ShapeAttr, Tensor, FunctionRef, or a tuple of one of those.

    An empty attribute, or one that a generic function fills in later, stays a message.
    """
    kind = value.WhichOneof("value")
    if kind == "list":
        for name in _LIST_FIELDS.values():
            if items := getattr(value.list, name):
                return tuple([_decode_item(name, item) for item in items])
        return ()
    return value if kind in (None, "placeholder") else _decode_item(kind, getattr(value, kind))


def _decode_item(kind: str, item: Any) -> Any:
    if kind == "type":
        return DType.of(item)
    if kind == "s":
        return item.decode(errors="surrogateescape")
    if kind == "shape":
        return ShapeAttr(None if item.unknown_rank else tuple([d.size if d.size >= 0 else None for d in item.dim]))
    if kind == "tensor":
        return Tensor.from_proto(item)
    if kind == "func":
        return FunctionRef(item.name, {key: decode(item.attr[key]) for key in sorted(item.attr)})
    return item


def encode(value: Any, declared: str = "") -> Message:
    """The AttrValue for a Python object. `declared` is the type in the op's signature, such as "list(int)"."""
    if hasattr(value, "SerializeToString"):
        return protos.AttrValue.FromString(value.SerializeToString())
    out = protos.AttrValue()
    if declared.startswith("list(") or (not declared and isinstance(value, list | tuple)):
        out.list.SetInParent()
        for item in value:
            kind = _LIST_FIELDS[declared[5:-1]] if declared else _kind_of(item)
            if kind in ("shape", "tensor", "func"):
                _fill(getattr(out.list, kind).add(), kind, item)
            else:
                getattr(out.list, kind).append(_scalar(kind, item))
        return out
    kind = _LIST_FIELDS[declared] if declared else _kind_of(value)
    if kind in ("shape", "tensor", "func"):
        _fill(getattr(out, kind), kind, value)
    else:
        setattr(out, kind, _scalar(kind, value))
    return out


def _kind_of(value: Any) -> str:
    for kind, types in (
        ("type", (DType, np.dtype)),
        ("b", (bool, np.bool_)),
        ("i", (int, np.integer)),
        ("f", (float, np.floating)),
        ("s", (str, bytes)),
        ("shape", (ShapeAttr,)),
        ("func", (FunctionRef,)),
        ("tensor", (Tensor, np.ndarray)),
    ):
        if isinstance(value, types):
            return kind
    raise TypeError(f"an attribute cannot hold {value!r}")


def _scalar(kind: str, value: Any) -> Any:
    if kind == "s":
        return value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if kind == "type":
        return int(value if isinstance(value, int) else DType.of(value))
    return {"i": int, "f": float, "b": bool}[kind](value)


def _fill(message: Message, kind: str, value: Any) -> None:
    message.SetInParent()
    if kind == "tensor":
        tensor = value if isinstance(value, Tensor) else Tensor(value)
        message.CopyFrom(protos.AttrValue.FromString(b"".join(tensor._encoded)).tensor)
    elif kind == "func":
        function = FunctionRef(value) if isinstance(value, str) else value
        message.name = function.name
        for key, item in function.attrs.items():
            message.attr[key].CopyFrom(encode(item))
    else:
        dims = value.dims if isinstance(value, ShapeAttr) else value
        message.unknown_rank = dims is None
        for size in dims or ():
            message.dim.add(size=int(size) if isinstance(size, int | np.integer) else -1)


def functions_in(value: Any) -> Iterator[str]:
    """The functions that a decoded attribute names, however deeply."""
    if isinstance(value, FunctionRef):
        if value.name:
            yield value.name
        for inner in value.attrs.values():
            yield from functions_in(inner)
    elif isinstance(value, tuple) and value and isinstance(value[0], FunctionRef):
        for inner in value:
            yield from functions_in(inner)
