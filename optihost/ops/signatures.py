"""Op signatures: TensorFlow's own from the shipped table, and those that plugins and function libraries declare."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from optihost.io.formats import attrs as attr_codec
from optihost.io.formats import protos
from optihost.io.formats.dtypes import REF, DType
from optihost.io.formats.protos import Message
from optihost.ops.info import traits_of_op
from optihost.ops.traits import CAREFUL, Trait

TENSORFLOW = "2.22"
"""The release that the table and the .proto sources follow."""

MAX_INPUTS, MAX_OUTPUTS = 1 << 24, 1 << 16
"""The most tensors that one argument may stand for. A node that claims more is left alone."""


class Argument(NamedTuple):
    """An input or output in a signature. See ArgDef in protos/ops.proto."""

    name: str
    dtype: DType
    type_attr: str
    number_attr: str
    type_list_attr: str
    is_ref: bool


class Run(NamedTuple):
    """Consecutive tensors of one argument that have one type."""

    label: str
    first_index: int
    length: int
    dtype: DType


@dataclass(frozen=True, eq=False)
class Signature:
    """The inputs, outputs and attributes of an op or a function, as in TensorFlow's OpDef."""

    name: str
    inputs: tuple[Argument, ...]
    """Like `outputs`, arguments that have `name`, `dtype`, `type_attr`, `number_attr`, `type_list_attr` and `is_ref`."""
    outputs: tuple[Argument, ...]
    attr_types: Mapping[str, str]
    """Such as "int" or "list(type)", for every declared attribute."""
    defaults: Mapping[str, Any]
    is_stateful: bool
    proto: Message
    """The OpDef."""
    traits: Trait = CAREFUL

    @classmethod
    def _of(cls, proto: Message, traits: Trait = CAREFUL) -> "Signature":
        attrs = list(proto.attr) if proto.attr else ()
        return cls(
            proto.name,
            _arguments(proto.input_arg),
            _arguments(proto.output_arg),
            {attr.name: attr.type for attr in attrs},
            {a.name: attr_codec.decode(a.default_value) for a in attrs if a.HasField("default_value")},
            proto.is_stateful or proto.is_distributed_communication,
            proto,
            traits,
        )

    @functools.cached_property
    def _has_several_outputs(self) -> bool:
        """Or a list of them, of whatever length."""
        return len(self.outputs) > 1 or any(each.number_attr or each.type_list_attr for each in self.outputs)

    @functools.cached_property
    def _encoded_defaults(self) -> Mapping[str, bytes]:
        given = (attr for attr in self.proto.attr if attr.HasField("default_value"))
        return {attr.name: attr.default_value.SerializeToString(deterministic=True) for attr in given}


def _arguments(listed: Any) -> tuple[Argument, ...]:
    return tuple([_argument(a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr, a.is_ref) for a in listed])


@functools.lru_cache(maxsize=1024)
def _argument(name: str, dtype: int, type_attr: str, number_attr: str, type_list_attr: str, is_ref: bool) -> Argument:
    return Argument(name, DType.of(dtype), type_attr, number_attr, type_list_attr, is_ref or dtype > REF)


def expand(arguments: tuple[Argument, ...], attrs: Mapping[str, Any], limit: int = MAX_OUTPUTS) -> list[Run] | None:
    """The tensors that arguments stand for under these attributes, or None if the attributes do not say."""
    runs: list[Run] = []
    for argument in arguments:
        if argument.type_list_attr:
            types = attrs.get(argument.type_list_attr)
            if not isinstance(types, tuple) or not all(isinstance(dtype, DType) for dtype in types):
                return None
            for index, dtype in enumerate(types):
                if index and runs[-1].dtype is dtype:
                    runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
                else:
                    runs.append(Run(argument.name, index, 1, dtype))
            continue
        length = attrs.get(argument.number_attr) if argument.number_attr else 1
        if type(length) is not int or not 0 <= length <= limit:
            return None
        dtype = attrs.get(argument.type_attr) if argument.type_attr else argument.dtype
        if length:
            runs.append(Run(argument.name, 0, length, dtype if isinstance(dtype, DType) else DType.unknown))
    return runs


@functools.cache
def table() -> Mapping[str, Message]:
    """TensorFlow's OpDefs by name. scripts/make_op_table.py writes the file."""
    listed = protos.OpList.FromString(Path(__file__).with_name("table.pb").read_bytes())
    return {op.name: op for op in listed.op}


@functools.lru_cache(maxsize=4096)
def standard(name: str) -> Signature | None:
    """The signature of one of TensorFlow's ops."""
    return Signature._of(table()[name], traits_of_op(name)) if name in table() else None
