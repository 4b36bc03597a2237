"""How a plugin declares an op that TensorFlow does not ship."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import attrs as attr_codec
from optihost.io.formats import protos
from optihost.ops.signatures import Signature
from optihost.ops.traits import CAREFUL, Trait, with_implied


@dataclass(frozen=True)
class CustomOp:
    """Declares an op that TensorFlow does not ship.

    One that is not declared is taken to have side effects, and is left alone.

    The signature is spelled as in C++'s REGISTER_OP. `inputs` and `outputs` look like "x: T", "xs: N * T" or "ids:
    int32". `attrs` look like "T: {float, half}", "N: int >= 1" or "sizes: list(int) = [1, 1]".
    """

    name: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    attrs: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Default values of attributes, as Python values. They override any in `attrs`."""
    pure: bool = False
    """If true, it has no state and no side effects, so it can be merged, pruned and matched like any other op."""
    shape: Callable[..., Any] | None = None
    """Takes the attributes and a `Fact` for each input. Returns the output's shape, or a list with one for each."""
    evaluate: Callable[..., Any] | None = None
    """Takes the attributes and an array for each input. Returns the output, or a list of them."""
    traits: Trait | None = None
    """All that is true of it. Giving them vouches that it has no others, such as `CAN_RAISE` and `SHARES_MEMORY`."""
    reference: Callable[..., Any] | None = None
    """Takes a `Builder`, the attributes and a `Value` for each input. Builds the outputs from standard ops.

    Verification runs those in its place, and they give the shapes if there is no `shape`.
    """
    region: str | None = None
    """For an op that holds a region: the attribute with that function, which serves as its reference.

    The function has the op's inputs and outputs.
    """
    cost: Callable[..., Any] | None = None
    """Takes the attributes and a `Fact` with a shape of numbers for each input. Returns flops, or flops and bytes."""

    def _signature(self) -> Signature:
        from optihost.ops import specs  # it needs protobuf's text format, which takes a while to import

        proto = protos.OpDef(name=self.name, is_stateful=not self.pure)
        try:
            for spec in self.attrs:
                specs.fill_attr(attr := proto.attr.add(), spec)
                if attr.name in self.defaults:
                    attr.default_value.CopyFrom(attr_codec.encode(self.defaults[attr.name], attr.type))
            kinds = {attr.name: attr.type for attr in proto.attr}
            for listed, arguments in ((self.inputs, proto.input_arg), (self.outputs, proto.output_arg)):
                for spec in listed:
                    specs.fill_argument(arguments.add(), spec, kinds)
        except ValueError as error:
            raise InputError(f"custom op {self.name!r}: {error}") from None
        return Signature._of(proto, CAREFUL if self.traits is None else with_implied(self.traits))


@dataclass(frozen=True)
class DefinedOp(CustomOp):
    """An op of which only the binary OpDef is known. Nobody has vouched that it is pure."""

    op_def: bytes = b""

    def _signature(self) -> Signature:
        proto = protos.OpDef.FromString(self.op_def)
        proto.is_stateful = True
        return Signature._of(proto)
