"""Which ops and types each reader takes. scripts/make_reader_ops.py gets the answers from the readers themselves."""

import functools
import json
from collections.abc import Mapping, Set
from pathlib import Path

STRUCTURE = frozenset(
    {
        *("Const", "Placeholder", "Identity", "IdentityN", "NoOp", "PartitionedCall", "StatefulPartitionedCall"),
        *("If", "StatelessIf", "While", "StatelessWhile", "Switch", "Merge", "Enter", "Exit", "NextIteration"),
    }
)
"""The ops that compute nothing. A rewrite makes one only where the model had such structure already."""

_CONVOLUTIONS = frozenset({"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"})
_OPENCV_IDIOMS = frozenset(
    {"Cast", "Fill", "Maximum", "Minimum", "Neg", "NoOp", "Prod", "Rsqrt", "Shape", "StopGradient", "Unpack"}
)
"""OpenCV has no layer for these, but takes them inside a batch norm, a flatten, a resize or an activation."""


@functools.cache
def _table() -> Mapping[str, Mapping[str, Mapping[str, str]]]:
    table: Mapping[str, Mapping[str, Mapping[str, str]]] = json.loads(
        Path(__file__).with_name("reader_ops.json").read_bytes()
    )
    return table


def ops_of(reader: str) -> Mapping[str, str]:
    """The ops that a reader takes, each with the names of the float types in which it does not."""
    return _table()[reader]["lacked_types_by_op"]


def opencv_may_read(ops: Set[str]) -> bool:
    """Whether a model with these ops is a convolutional network that OpenCV's small importer may be given."""
    return not _CONVOLUTIONS.isdisjoint(ops) and all(op in ops_of("opencv") for op in ops - _OPENCV_IDIOMS)
