"""Compute products and convolutions in float16 or bfloat16, and what lies between them where that saves casts.

This loses digits. Inputs, outputs and variables stay float32. So do the ops that need its range, such as Exp, Sum and
Softmax, the arithmetic that follows those, an op with a constant that the half type cannot hold, and on a CPU an op whose
kernel would also accumulate in the half type. A value that meets no half arithmetic, such as an id among features, is never
rounded. Of the remaining choices it takes one with the fewest casts. It pays only on a device with fast half arithmetic.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    hidden = MatMul(x, float32[2, 2]{1, 2, 3, 4})
    active = Relu(hidden)
    scores = MatMul(active, float32[2, 2]{5, 6, 7, 8})
    y = Softmax(scores)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    narrow = Cast(x, DstT=float16)
    hidden = MatMul(narrow, float16[2, 2]{1, 2, 3, 4})
    active = Relu(hidden)
    product = MatMul(active, float16[2, 2]{5, 6, 7, 8})
    scores = Cast(product, DstT=float32)
    y = Softmax(scores)
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from optihost import Builder, DType, Graph, InputError, Item, Node, Trait, Value, closure, op_info, ops_with

from ._fewest_casts import half_side

_MODERATE = (*ops_with(Trait.ADD), "AddN", "BiasAdd", "Sub", "Mul", "Neg", "Abs", "Maximum", "Minimum", "Erf", "Erfc")
"""Beside activations, pools and batch norms: the arithmetic whose results are about as large as its operands."""
_GROWING = ("Exp", "Expm1", "Pow", "Square", "SquaredDifference", "Sum", "Prod", "Cumsum", "Cumprod", "L2Loss")
"""The arithmetic whose results may be far larger than its operands."""
_RANGES = {DType.float16: (2.0**-14, 65504.0), DType.bfloat16: (2.0**-126, 3.38e38)}


@dataclass(frozen=True)
class Options:
    dtype: Literal["float16", "bfloat16"] = "float16"
    """The half type."""
    allow: tuple[str, ...] = ()
    """More ops that always compute in the half type."""
    follow: tuple[str, ...] = ()
    """More ops that compute in it only where that saves casts."""
    deny: tuple[str, ...] = ()
    """More ops that stay float32."""

    def __post_init__(self) -> None:
        if twice := {op for op in self.allow + self.follow if (self.allow + self.follow + self.deny).count(op) > 1}:
            raise ValueError(f"{min(twice)} is in two lists")


def _type_attr(node: Node) -> str:
    return "Tparams" if "Tparams" in node.attrs else "T"


def _typed(node: Node, *, outputs: bool = False) -> list[bool]:
    """For each input or output, whether its type changes with the node's. A batch norm's statistics stay float32."""
    signature = node.graph.signature(node.op)
    arguments = () if signature is None else signature.outputs if outputs else signature.inputs
    counts = [node.attrs[each.number_attr] if each.number_attr else 1 for each in arguments]
    return [
        each.type_attr == _type_attr(node) for each, count in zip(arguments, counts, strict=True) for _ in range(count)
    ]


def _operands(node: Node) -> list[Value]:
    return [value for value, is_typed in zip(node.inputs, _typed(node), strict=True) if is_typed]


def _reads_as_operand(node: Node, value: Value) -> bool:
    return all(is_typed for x, is_typed in zip(node.inputs, _typed(node), strict=False) if x == value)


def _survives(value: Value, half: DType) -> bool:
    """Whether a value is no constant, or one that neither overflows the half type nor vanishes in it, as an epsilon may."""
    if (array := value.constant) is None or not array.size:
        return True
    single = value.number
    largest = abs(single) if single is not None else max(-float(array.min()), float(array.max()))
    return bool(largest == 0 or _RANGES[half][0] <= largest <= _RANGES[half][1])


class _Chooser:
    """Sorts the float32 nodes into those that are half, those that may be, and the rest."""

    def __init__(self, item: Item, options: Options) -> None:
        self._item, self._options, self.half = item, options, DType[options.dtype]

    def can_be_half(self, node: Node) -> bool:
        if not node.is_pure or node.attrs.get(_type_attr(node)) is not DType.float32 or node.op in self._options.deny:
            return False
        info, types = op_info(node.op), {**node.attrs, _type_attr(node): self.half}
        is_named = node.op in (*self._options.allow, *self._options.follow)
        if not is_named and self.half in info.imprecise_types and self._item.device_type_of(node) == "CPU":
            return False
        has_kernel = info.runs_on_cpu(None, **types) or (is_named and not info.cpu_kernels)
        return (
            has_kernel
            and len(_typed(node)) == len(node.inputs)
            and all(_survives(x, self.half) for x in _operands(node))
        )

    def is_exact(self, node: Node) -> bool:
        """Whether it gives the same result whether a cast comes before it or after."""
        picks = node.has(Trait.MOVES_DATA | Trait.MEASURES | Trait.SELECT) or node.op.startswith(("MaxPool", "Relu"))
        return picks and self.can_be_half(node)

    def may_follow(self, node: Node) -> bool:
        is_moderate = node.has(Trait.ACTIVATION | Trait.POOL | Trait.BATCH_NORM) or node.op in _MODERATE
        return ((is_moderate or node.op in self._options.follow) and self.can_be_half(node)) or self.is_exact(node)

    def choose(self, graph: Graph) -> set[Node]:
        heavy = ops_with(Trait.LINEAR | Trait.FUSED) - {"BiasAdd", *self._options.follow} | {*self._options.allow}
        half = set(filter(self.can_be_half, graph.nodes(*heavy)))
        following = {node for node in graph.nodes() if node not in half and self.may_follow(node)} if half else set()

        def after(nodes: Iterable[Node]) -> set[Node]:
            return following.intersection(closure(nodes, lambda node: following.intersection(node.users)))

        # A value that needs the range of float32 may still need it after some more arithmetic.
        sources = {value.node for node in following for value in _operands(node)}
        wide = [node for node in sources - following - half if _may_be_large(node, self.half)]
        free = set(filter(self.is_exact, following)) | (after(half) - after(wide))
        return half | half_side(_tensors(half | free), half, free, self._early_roundings(half, free))

    def _early_roundings(self, half: set[Node], free: set[Node]) -> Iterator[tuple[Node, Node | None]]:
        """Each node that would round a value which it only moves, with each user. That is harmless if all are half."""
        rounded = set(half)
        for node in sorted(free, key=lambda node: node.position):
            if not self.is_exact(node) or all(x.node in rounded or _is_held(x, self.half) for x in _operands(node)):
                rounded.add(node)
                continue
            for value in itertools.compress(node.outputs, _typed(node, outputs=True)):
                yield from ((node, user if _reads_as_operand(user, value) else None) for user in value.users)
            if node.is_preserved and any(_typed(node, outputs=True)):
                yield node, None


def _is_held(value: Value, half: DType) -> bool:
    """Whether the half type holds a value exactly: it is cast from that type, or is one short number."""
    if value.node.op == "Cast":
        return value.node.inputs[0].dtype is half
    return value.number is not None and bool(float(half.numpy.type(value.number)) == value.number)


def _may_be_large(node: Node, half: DType) -> bool:
    """Whether a node that stays float32 may give values beyond the half type, from ordinary inputs."""
    if node.has(Trait.ELEMENTWISE) and not all(_survives(value, half) for value in node.inputs):
        return True
    return node.op in _GROWING


def _tensors(nodes: set[Node]) -> list[list[Node | None]]:
    """For each tensor whose type may change, its producer and its users. None stands for one that needs float32."""
    readers: dict[Value, list[Node | None]] = {}
    given: set[Value] = set()
    for node in sorted(nodes, key=lambda node: node.position):
        for value in _operands(node):
            readers.setdefault(value, []).append(node)
        for value in itertools.compress(node.outputs, _typed(node, outputs=True)):
            readers.setdefault(value, [])
            given.add(value)
    tensors = []
    for value, users in readers.items():
        if value.constant is None:
            has_others = value.node.is_preserved or not set(value.users) <= set(users)
            tensors.append([*users, value.node if value in given else None, *[None] * has_others])
    return tensors


def _narrowed(build: Builder, value: Value, half: DType) -> Value:
    node = value.node
    if (array := value.constant) is not None:
        single = value.number
        return build.constant(
            array.astype(half.numpy) if single is None else np.broadcast_to(half.numpy.type(single), array.shape)
        )
    if node.op == "Cast" and node.is_pure and node.inputs[0].dtype is half:
        return node.inputs[0]
    return build.Cast(value, DstT=half)


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    for op in (*options.allow, *options.follow, *options.deny):
        if graph.signature(op) is None:
            raise InputError(f"there is no op {op!r}")
    chooser = _Chooser(item, options)
    narrowed: dict[tuple[Value, str], Value] = {}
    for node in sorted(chooser.choose(graph), key=lambda node: node.position):
        build, inputs = graph.builder(node), node.inputs
        for index in itertools.compress(range(len(inputs)), _typed(node)):
            # A constant in a v1 loop belongs to its frame, so it is not shared.
            key = (inputs[index], node.name if node.loop_depth and inputs[index].tensor is not None else node.placement)
            if key not in narrowed or not narrowed[key].node.is_alive:
                narrowed[key] = _narrowed(build, inputs[index], chooser.half)
            inputs[index] = narrowed[key]
        types: dict[str, Any] = {_type_attr(node): chooser.half}
        pairs = zip(build.copy(node, inputs, **types).outputs, _typed(node, outputs=True), strict=True)
        outputs = [build.Cast(value, DstT=DType.float32) if is_typed else value for value, is_typed in pairs]
        graph.replace(node, outputs, rule="compute_in_half", same_values=False)
        build.discard()
