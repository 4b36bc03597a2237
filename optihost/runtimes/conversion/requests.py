"""What the host hands to a converter in the worker."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphRequest:
    """A frozen GraphDef."""

    path: str
    inputs: dict[str, str]
    """For each name that the result is to have, the graph's tensor."""
    outputs: dict[str, str]
    initializers: list[str]
    """The nodes that fill its tables and variables."""
    signature: str
    is_calibrated: bool = False
    """Whether its FakeQuant ops are there to make the arithmetic 8-bit."""


@dataclass(frozen=True)
class SavedRequest:
    """One signature of a SavedModel."""

    path: str
    tags: list[str]
    signature: str
