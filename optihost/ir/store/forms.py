"""A form is an op with its attributes. Thousands of nodes share one, so Python decodes each just once."""

import bisect
import functools
import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from optihost.io.formats import attrs as attr_codec
from optihost.io.formats import protos, wire
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.kernels.tables import CALLS, SPECIAL
from optihost.ops.safety import traits_of
from optihost.ops.signatures import MAX_INPUTS, Signature, expand, standard

_OP_FIELD, _ATTR_FIELD = 2, 5
LONGEST_SHARED = 256
"""The most bytes of a form that graphs share."""
_RENUMBERED = {"_read_only_resource_inputs": "list(int)", "_num_original_outputs": "int"}
"""The attributes of a call that no signature declares, and that edits compute with. One of another type is not shown."""


class Form:
    __slots__ = (
        "_run_ends",
        "attrs",
        "first_type",
        "functions",
        "identity",
        "inputs",
        "op",
        "output_count",
        "outputs",
        "proto",
        "signature",
        "traits",
    )

    def __init__(self, proto: Message, signature: Signature | None, is_function: bool, known: dict[bytes, Any]) -> None:
        """`proto` is a NodeDef with only the op and the attributes. `known` has a graph's decoded values by encoding."""
        self.proto, self.signature = proto, signature
        self.op: str = proto.op
        attrs = dict(signature.defaults) if signature else {}
        defaults = signature._encoded_defaults if signature else {}
        distinct = []
        stored = proto.attr
        for name in sorted(stored):
            value = stored[name]
            encoded = value.SerializeToString(deterministic=True)
            if encoded not in known:
                known[encoded] = attr_codec.decode(value)
            if name not in _RENUMBERED or has_type(known[encoded], _RENUMBERED[name]):
                attrs[name] = known[encoded]
            if encoded != defaults.get(name):
                distinct.append((name, encoded))
        self.attrs: Mapping[str, Any] = MappingProxyType(attrs)
        self.identity = (self.op, *distinct)
        self.inputs = expand(signature.inputs, attrs, MAX_INPUTS) if signature else None
        self.outputs = expand(signature.outputs, attrs) if signature else None
        self.output_count = None if self.outputs is None else sum(run.length for run in self.outputs)
        self._run_ends = list(itertools.accumulate(run.length for run in self.outputs or ()))
        self.first_type = self.output_type(0)
        self.traits = traits_of(signature, attrs, is_function)
        if signature and (self.inputs is None or self.outputs is None or not _fits(signature, attrs)):
            self.traits |= SPECIAL
        self.functions: tuple[str, ...] = ()
        if self.traits & CALLS:
            named = [name for value in attrs.values() for name in attr_codec.functions_in(value)]
            self.functions = (self.op, *named) if is_function else tuple(named)

    def output_type(self, port: int) -> DType:
        index = bisect.bisect_right(self._run_ends, port)
        return self.outputs[index].dtype if self.outputs and index < len(self.outputs) else DType.unknown

    def input_type(self, index: int) -> DType:
        for run in self.inputs or ():
            if index < run.length:
                return run.dtype
            index -= run.length
        return DType.unknown

    def output_label(self, port: int) -> str:
        """How a function body spells this output after the node's name, such as "output:0"."""
        index = bisect.bisect_right(self._run_ends, port)
        run = (self.outputs or [])[index]
        return f"{run.label}:{run.first_index + port - (self._run_ends[index] - run.length)}"


@functools.lru_cache(maxsize=2048)
def shared(encoding: bytes) -> Form | None:
    """The form, if it is of one of TensorFlow's ops and means the same in any graph that has no function of that name.

    Most of a model's forms are those of every other, and a run reads its graph again after each plugin that gives bytes.
    """
    proto = decode(encoding)
    if (signature := standard(proto.op)) is None or "func" in signature.attr_types.values():
        return None
    form = Form(proto, signature, False, {})
    is_mutable = form.traits & CALLS or any(hasattr(value, "WhichOneof") for value in form.attrs.values())
    return None if is_mutable else form


_PYTHON_TYPES: dict[str, type] = {
    "string": str,
    "int": int,
    "float": float,
    "bool": bool,
    "type": DType,
    "shape": attr_codec.ShapeAttr,
    "func": attr_codec.FunctionRef,
}


def _fits(signature: Signature, attrs: Mapping[str, Any]) -> bool:
    """Whether a rule can read each declared attribute as its declared type. Only types and shapes may be left out."""
    for name, declared in signature.attr_types.items():
        if name not in attrs:
            if declared not in ("type", "shape", "tensor"):
                return False
        elif not has_type(attrs[name], declared):
            return False
    return True


def has_type(value: Any, declared: str) -> bool:
    if not declared.startswith("list("):
        return isinstance(value, _PYTHON_TYPES.get(declared, object))
    return isinstance(value, tuple) and (not value or has_type(value[0], declared[5:-1]))


def encode(op: str, attrs: Mapping[str, Any], signature: Signature | None) -> tuple[bytes, int]:
    """A form's bytes as the scanner would gather them, and how many of them are the op's field."""
    declared = signature.attr_types if signature else {}
    parts = [wire.field(_OP_FIELD, op.encode())]
    for name in sorted(attrs):
        value = attr_codec.encode(attrs[name], declared.get(name, "")).SerializeToString(deterministic=True)
        parts.append(wire.field(_ATTR_FIELD, wire.field(1, name.encode()) + wire.field(2, value)))
    return b"".join(parts), len(parts[0])


def decode(encoding: bytes) -> Message:
    return protos.NodeDef.FromString(encoding)
