"""How a plugin declares an op that TensorFlow does not ship."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optihost.errors import InputError
from optihost.formats import attrs as attr_codec
from optihost.formats import protos
from optihost.formats.dtypes import DType
from optihost.formats.protos import Message
from optihost.ops.signatures import Signature
from optihost.ops.traits import CAREFUL, Trait, with_implied

_CPP_TYPES = {"float": "float32", "double": "float64", "half": "float16"}
_ATTR_TYPE = r"string|int|float|bool|type|shape|tensor|func"


@dataclass(frozen=True)
class CustomOp:
    """An op's signature, spelled as in C++'s REGISTER_OP: "x: T", "xs: N * T", "ids: int32", "T: type".

    An undeclared op is stateful and opaque. A `pure` one can be merged, pruned and matched like any other.
    """

    name: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    attrs: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    pure: bool = False
    shape: Callable[..., Any] | None = None
    """Takes the attributes and a `Fact` for each input. Returns the output's shape, or a list with one for each."""
    evaluate: Callable[..., Any] | None = None
    """Takes the attributes and an array for each input. Returns the output, or a list of them."""
    traits: Trait | None = None
    """All that is true of it. Giving them vouches that it has no others, such as `CAN_RAISE` and `SHARES_MEMORY`."""
    reference: Callable[..., Any] | None = None
    """Takes a `Builder`, the attributes and a `Value` for each input. Builds the outputs from standard ops."""
    region: str | None = None
    """For an op that holds a region: the attribute with that function, which has the op's inputs and outputs."""

    def _signature(self) -> Signature:
        proto = protos.OpDef(name=self.name, is_stateful=not self.pure)
        kinds = {}
        for spec in self.attrs:
            name, kind = self._parse(rf"(\w+): *({_ATTR_TYPE}|list\((?:{_ATTR_TYPE})\))", spec, "T: type")
            kinds[name] = kind
            attr = proto.attr.add(name=name, type=kind)
            if name in self.defaults:
                attr.default_value.CopyFrom(attr_codec.encode(self.defaults[name], kind))
        for spec in self.inputs:
            self._fill(proto.input_arg.add(), spec, kinds)
        for spec in self.outputs:
            self._fill(proto.output_arg.add(), spec, kinds)
        return Signature._of(proto, CAREFUL if self.traits is None else with_implied(self.traits))

    def _parse(self, pattern: str, spec: str, example: str) -> tuple[str, ...]:
        match = re.fullmatch(pattern, spec.strip())
        if not match:
            raise InputError(f"custom op {self.name!r}: cannot read {spec!r}. Write it like {example!r}.")
        return match.groups("")

    def _fill(self, argument: Message, spec: str, kinds: Mapping[str, str]) -> None:
        argument.name, argument.number_attr, kind = self._parse(r"(\w+): *(?:(\w+) *\* *)?(\w+)", spec, "x: T")
        if argument.number_attr and kinds.get(argument.number_attr) != "int":
            raise InputError(f"custom op {self.name!r}: {spec!r} needs the attribute '{argument.number_attr}: int'")
        if kinds.get(kind) == "type":
            argument.type_attr = kind
        elif kinds.get(kind) == "list(type)":
            argument.type_list_attr = kind
        elif _CPP_TYPES.get(kind, kind) in DType.__members__:
            argument.type = int(DType[_CPP_TYPES.get(kind, kind)])
        else:
            raise InputError(f"custom op {self.name!r}: in {spec!r}, {kind!r} is neither a type nor a type attribute")
