"""What the host hands to a converter in the worker."""

from dataclasses import dataclass, field

from optihost.pipeline.options import Conversion


@dataclass(frozen=True)
class GraphRequest:
    """A frozen GraphDef."""

    path: str
    inputs: dict[str, str]
    """For each name that the result is to have, in order, the graph's tensor."""
    outputs: dict[str, str]
    initializers: list[str]
    """The nodes that fill its tables and variables."""
    signature: str
    has_ranges: bool = False
    """Whether it has FakeQuant ops, from which the arithmetic can be made 8-bit."""
    may_keep_state: bool = False
    """Whether the user has asked for an op that keeps state which the model does not have."""
    options: Conversion = field(default_factory=Conversion)
    others: tuple["GraphRequest", ...] = ()
    """Further signatures of the same graph, for a format that holds several."""
    will_be_quantized: bool = False
    """Whether the file is only the float one that the format's quantizers start from."""
    small_weights: frozenset[int] = frozenset()
    """The element counts of the weights that are stored in 8 or 16 bits, as they must be in the result."""


@dataclass(frozen=True)
class SavedRequest:
    """One signature of a SavedModel. The fields are as in a `GraphRequest`."""

    path: str
    tags: list[str]
    signature: str
    inputs: list[str]
    """Its keys, in the order that the result is to have."""
    outputs: list[str]
    options: Conversion = field(default_factory=Conversion)
    others: tuple["SavedRequest", ...] = ()
    will_be_quantized: bool = False

    @property
    def signatures(self) -> list[str]:
        return [each.signature for each in (self, *self.others)]
