"""The least and the greatest value that an integer tensor can hold."""

import numpy as np

from optihost import Trait, Value

HASHES = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong")

_MAX_DEPTH = 6


def bounds(value: Value, depth: int = _MAX_DEPTH) -> tuple[int, int]:
    limits = np.iinfo(value.dtype.numpy)
    found = _inferred(value, depth - 1) if depth else None
    # A result that does not fit its type has wrapped around.
    return found if found and limits.min <= found[0] <= found[1] <= limits.max else (int(limits.min), int(limits.max))


def _inferred(value: Value, depth: int) -> tuple[int, int] | None:
    node, inputs = value.node, value.node.inputs
    if value.tensor is not None:
        array = value.constant if value.tensor.size <= 1024 else None
        return (int(array.min()), int(array.max())) if array is not None and array.size else None
    if not node.is_pure:
        return None
    if node.op in HASHES:
        return 0, node.attrs["num_buckets"] - 1
    if node.op == "Bucketize":
        return 0, len(node.attrs["boundaries"])
    if node.op == "Cast" or node.has(Trait.RESHAPE | Trait.IDENTITY):
        return bounds(inputs[0], depth) if inputs[0].dtype.is_integer else None
    if not node.has(Trait.ADD | Trait.SELECT) and node.op not in ("FloorMod", "Maximum", "Minimum"):
        return None
    (low, high), (other_low, other_high) = (bounds(each, depth) for each in inputs[-2:])
    match node.op:
        case "Add" | "AddV2":
            return low + other_low, high + other_high
        case "FloorMod":
            return (0, other_high - 1) if other_low > 0 else None
        case "Maximum":
            return max(low, other_low), max(high, other_high)
        case "Minimum":
            return min(low, other_low), min(high, other_high)
    return min(low, other_low), max(high, other_high)
