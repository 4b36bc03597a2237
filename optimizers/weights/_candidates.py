"""Finds the weights that a lossy optimizer may change, and reports what became of them."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, Value

from ._channels import uses

FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Options:
    minimum_size: int = 1024
    """Tensors with fewer elements stay as they are."""
    exclude: tuple[str, ...] = ()
    """Glob patterns. A tensor stays as it is if one matches its name, or that of a node that uses it."""

    def __post_init__(self) -> None:
        if self.minimum_size < 0:
            raise ValueError("minimum_size cannot be negative")


class Candidates:
    """Yields the weights that one optimizer may change, and adds up what it did to them."""

    def __init__(self, name: str, graph: Graph, item: Item, options: Options) -> None:
        self.name, self.graph, self.item, self.options = name, graph, item, options
        self.changed = self.out_of_range = self.before = self.after = 0

    def __iter__(self) -> Iterator[tuple[Node, Array, float, float]]:
        """Each Const, its elements, and the least and the greatest of them."""
        unmatched = dict.fromkeys(self.options.exclude)
        for node in self.graph.nodes("Const"):
            tensor = node.output.tensor
            if tensor is None or tensor.dtype is not DType.float32:
                continue
            if self.options.exclude:
                names = [node.name, *(user.name for user, _, _ in uses(node.output, len(tensor.shape)))]
                matched = [p for p in self.options.exclude if any(fnmatch.fnmatchcase(name, p) for name in names)]
                unmatched = {pattern: None for pattern in unmatched if pattern not in matched}
                if matched:
                    continue
            # A constant that lists only its first few values is small already.
            if tensor.size < max(self.options.minimum_size, 2) or tensor.stored_bytes < 4 * tensor.size:
                continue
            if _is_scale(node) or (array := node.output.constant) is None:
                continue
            low, high = float(array.min()), float(array.max())
            if not high - low <= float(FLOAT32.max):
                self.out_of_range += 1
            elif low != high:
                yield node, array, low, high
        for pattern in unmatched:
            self.item.warn(f"{self.name}: no float32 constant, and no user of one, is named like {pattern!r}")

    def store(self, node: Node, build: Builder, widened: Value, *parts: Value) -> None:
        """Replace a Const by `widened`, if the constants that it is computed from are smaller."""
        before, *after = (value.tensor.stored_bytes if value.tensor else 0 for value in (node.output, *parts))
        if sum(after) < before and self.graph.replace(node, widened, rule=self.name):
            self.changed, self.before, self.after = self.changed + 1, self.before + before, self.after + sum(after)
        build.discard()

    def summarize(self, outcome: str = "") -> None:
        outcome = outcome or f"went from {self.before:,} to {self.after:,} bytes, {self.before - self.after:,} saved"
        left = f". {self.out_of_range:,} stayed as they were: not finite, or out of range" if self.out_of_range else ""
        self.item.note(f"{self.name}: {self.changed:,} tensor{'s' * (self.changed != 1)} {outcome}{left}")


def _is_scale(node: Node) -> bool:
    """Whether it holds the scales of weights that are in 8 bits already."""
    if any(user.op.startswith("_FusedQuantized") for user in node.users):
        return True
    factors = (value.node for user in node.users if user.op == "Mul" for value in user.inputs)
    return any(f.op == "Cast" and f.attrs.get("SrcT") is DType.int8 and f.inputs[0].tensor is not None for f in factors)
