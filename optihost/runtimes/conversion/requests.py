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
    is_calibrated: bool = False
    """Whether its FakeQuant ops are there to make the arithmetic 8-bit."""
    may_keep_state: bool = False
    """Whether the user has asked for an op that keeps state which the model does not have."""
    options: Conversion = field(default_factory=Conversion)


@dataclass(frozen=True)
class SavedRequest:
    """One signature of a SavedModel."""

    path: str
    tags: list[str]
    signature: str
    inputs: list[str]
    """Its keys, in the order that the result is to have."""
    outputs: list[str]
    options: Conversion = field(default_factory=Conversion)
