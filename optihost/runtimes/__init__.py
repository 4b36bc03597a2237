"""Running models: in TensorFlow, and converted ones in the runtimes that read them.

Nothing here judges a result. Verification, profiling, tuning and calibration do that.
"""

import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from optihost.io.formats import outputs
from optihost.io.formats.tensors import Array

Arrays: TypeAlias = dict[str, Array]
Dims: TypeAlias = tuple[int | None, ...] | None


class Refusal(Exception):
    """A runtime would not load or run a model. The message is its reason, in one line."""

    def __init__(self, reason: str, depends_on_inputs: bool = True) -> None:
        super().__init__(reason)
        self.depends_on_inputs = depends_on_inputs

    def without_values(self) -> str:
        """Only the type of error and its node, where the runtime's own words may quote an input."""
        if not self.depends_on_inputs:
            return str(self)
        kind, place = re.match(r"\w+Error(?=: )", str(self)), re.search(r" \(at \S+\)$", str(self))
        return (kind[0] if kind else "an error") + (place[0] if place else "")


class Program(Protocol):
    """A converted model, loaded by its own runtime. Inputs and outputs have the names that its file gives them."""

    runtime: str
    """The runtime's name, for messages."""
    signatures: Sequence[str]
    """Empty if there is only one way to call it. The methods then get None."""

    def inputs(self, signature: str | None) -> Mapping[str, Dims]:
        """The shape that each input must have, with None for a size that is open."""

    def run(self, signature: str | None, values: Mapping[str, Array]) -> Arrays:
        """All outputs, for a value for each input. State carries over to the next call. Raises Refusal."""


def is_converted(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and outputs.of_name(source).converter is not None


def load_converted(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Raises Refusal if the runtime rejects the file, and InputError if the runtime is not installed."""
    converter = outputs.of_name(path).converter
    assert converter is not None
    program: Program = pkgutil.resolve_name(converter.load)(Path(path), threads)
    return program


def as_array(value: Any) -> Array:
    """A fetched value. A scalar string stays an object, or its length would become part of its type."""
    array = np.array(value, object) if isinstance(value, bytes) else np.asarray(value)
    return array[array.dtype.names[0]] if array.dtype.names else array  # TensorFlow's quantized types are records
