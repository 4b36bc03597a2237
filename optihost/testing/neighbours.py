"""Graphs like an author's example, with other types, shapes, constants and attributes. A pattern often matches them too."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from optihost.io.formats import protos
from optihost.io.formats.dtypes import FLOATS, DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import split_name
from optihost.models.signatures import set_shape
from optihost.testing.hard_inputs import Feeds, hard_values
from optihost.verification.results import is_inexact

Shape = tuple[int, ...]

_TYPES = [DType[name] for name in "float32 float64 float16 bfloat16 complex64 int32 int64 int8 uint8 bool".split()]  # noqa: SIM905
_MAX_INPUTS, _MAX_CONSTANTS = 3, 4
_OTHER_WORDS = {"SAME": "VALID", "VALID": "SAME", "REFLECT": "SYMMETRIC", "SYMMETRIC": "REFLECT"}


@dataclass(frozen=True)
class Neighbour:
    kind: str
    description: str
    data: bytes
    feeds: tuple[Feeds, ...]
    """Ordinary inputs for it, in each set of shapes that is to be tried."""

    @property
    def proto(self) -> Message:
        return protos.GraphDef.FromString(self.data)


def with_other_types(example: Neighbour) -> Iterator[Neighbour]:
    """The type of the first number or truth value that is fed gives way to each other one, throughout the graph.

    So does a type that the graph only casts to.
    """
    [feeds] = example.feeds
    old = next((dtype for array in feeds.values() if (dtype := DType.of(array.dtype)) in _TYPES), None)
    for new in _TYPES if old else ():
        if new is not old and old is not None:
            proto = example.proto
            _retype(proto, old, new)
            cast = {name: _cast(array, new) if array.dtype == old.numpy else array for name, array in feeds.items()}
            if not _would_abort(proto):
                yield Neighbour("other types", f"{old} is {new}", proto.SerializeToString(), (cast,))
    cast_to = {DType.of(node.attr["DstT"].type) for node in example.proto.node if node.op == "Cast"}
    for inner in sorted(cast_to - {DType.of(array.dtype) for array in feeds.values()})[:1]:
        for new in (each for each in (DType.float16, DType.int32, DType.uint8) if each is not inner):
            proto = example.proto
            _retype(proto, inner, new)
            if not _would_abort(proto):
                yield Neighbour("other types", f"{inner} is {new}", proto.SerializeToString(), example.feeds)


def _nodes(proto: Message) -> list[Message]:
    return [*proto.node, *(node for function in proto.library.function for node in function.node_def)]


def _would_abort(proto: Message) -> bool:
    """TensorFlow's If ends the process on a condition of one of these types."""
    conditions = {DType.of(node.attr["Tcond"].type) for node in _nodes(proto) if "Tcond" in node.attr}
    return not conditions.isdisjoint((DType.float16, DType.bfloat16, DType.complex64))


def _cast(array: Array, dtype: DType) -> Array:
    """Fractions are rounded away from zero, so that a factor does not vanish."""
    if array.dtype.kind == "c":
        array = array.real
    if is_inexact(array) and (dtype.is_integer or dtype is DType.bool):
        array = np.sign(array) * np.ceil(np.abs(array.astype(np.float64)))
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype.numpy)


def _retype(proto: Message, old: DType, new: DType) -> None:
    for node in _nodes(proto):
        for attr in node.attr.values():
            if attr.type == old:
                attr.type = int(new)
            elif attr.list.type:
                attr.list.type[:] = [int(new) if each == old else each for each in attr.list.type]
            elif attr.tensor.dtype == old:
                _store(attr, _cast(Tensor.from_proto(attr.tensor).numpy(), new))
    for signature in (function.signature for function in proto.library.function):
        for argument in (*signature.input_arg, *signature.output_arg):
            if argument.type == old:
                argument.type = int(new)


def _store(attr: Message, array: Array) -> None:
    attr.ParseFromString(b"".join(Tensor(array)._encoded))


def with_other_shapes(example: Neighbour, fixed: Collection[str]) -> Iterator[Neighbour]:
    """Inputs that are empty, have sizes of one or broadcast: as declared shapes, and behind shapes that are open.

    The `fixed` inputs keep theirs.
    """
    [feeds] = example.feeds
    shapes = {name: array.shape for name, array in feeds.items() if name not in fixed}
    others = [each for each in _other_shapes(shapes) if each != shapes]
    others = list({tuple(each.values()): each for each in others}.values())
    for other in others:
        listed = ", ".join(f"{split_name(name)[0]} is {list(shape)}" for name, shape in other.items())
        yield replace(declared(example, other), kind="other shapes", description=listed)
    open_sizes = {name: (-1,) * len(shape) for name, shape in shapes.items()}
    same_ranks = [each for each in others if list(map(len, each.values())) == list(map(len, shapes.values()))]
    for description, declaration, tried in (
        ("no size is declared", open_sizes, same_ranks),
        ("no shape is declared", dict.fromkeys(shapes), others),
    ):
        tried_feeds = (feeds, *(_resized(feeds, each) for each in tried))
        yield Neighbour("other shapes", description, _redeclared(example, declaration), tried_feeds)
    fitting = tuple(_resized(feeds, each) for each in same_ranks)
    yield Neighbour("other shapes", "the open sizes are 0 or 1", example.data, fitting)


def _other_shapes(shapes: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    changes = (
        lambda shape: (),
        lambda shape: (1,) * len(shape),
        lambda shape: (1,) * len(shape[:1]) + shape[1:],
        lambda shape: shape[:-1] + (1,) * len(shape[:1]),
        lambda shape: (0,) * len(shape[:1]) + shape[1:],
        lambda shape: shape[1:],
        lambda shape: (2, *shape),
    )
    for change in changes:
        yield {name: change(shape) for name, shape in shapes.items()}
        for name in list(shapes)[:_MAX_INPUTS]:
            yield {**shapes, name: change(shapes[name])}


def declared(example: Neighbour, shapes: Mapping[str, Shape]) -> Neighbour:
    """The same graph for inputs of these shapes."""
    return replace(example, data=_redeclared(example, shapes), feeds=(_resized(example.feeds[0], shapes),))


def _resized(feeds: Feeds, shapes: Mapping[str, Shape]) -> Feeds:
    return feeds | {name: np.resize(feeds[name], shape) for name, shape in shapes.items()}


def _redeclared(example: Neighbour, shapes: Mapping[str, Shape | None]) -> bytes:
    proto = example.proto
    for node in proto.node:
        node.attr.pop("_output_shapes", None)
        if node.op == "Placeholder" and (name := f"{node.name}:0") in shapes:
            set_shape(node.attr["shape"].shape, shapes[name])
    return bytes(proto.SerializeToString())


def with_other_constants(example: Neighbour, names: Sequence[str], *, hard: bool) -> Iterator[Neighbour]:
    """Each of these constants that holds floats is negated, broadcasts the other operand, or has a `hard` value."""
    rank = max((array.ndim for array in example.feeds[0].values()), default=0)
    for name, array in list(_constants(example, names, FLOATS).items())[:_MAX_CONSTANTS]:
        others = {"is negated": -array}
        if array.size == 1:
            others["has more axes than any input"] = np.resize(array, (2,) + (1,) * rank)
            for length in {each.shape[-1] for each in example.feeds[0].values() if each.ndim} - {0, 1}:
                others[f"is a vector of {length}"] = (array.ravel() * np.arange(1, length + 1)).astype(array.dtype)
        if hard and array.size:
            for value in hard_values(array.dtype)[[0, -1, -4]]:
                others[f"starts with {value}"] = changed = array.copy()
                changed.flat[0] = value
        yield from _with_constant(example, name, others)


def with_other_integers(example: Neighbour, names: Sequence[str]) -> Iterator[Neighbour]:
    """Each of these constants that holds a few integers, such as an axis or a permutation, holds others nearby."""
    arrays = _constants(example, names, (DType.int32, DType.int64))
    for name, array in [(name, array) for name, array in arrays.items() if 0 < array.size <= 8][:_MAX_CONSTANTS]:
        nearby = (np.roll(array, 1), array + 1, array - 1, -array)
        others = {f"is {each.tolist()}": np.asarray(each, array.dtype) for each in nearby if (each != array).any()}
        yield from _with_constant(example, name, others)


def _constants(example: Neighbour, names: Sequence[str], types: Collection[DType]) -> dict[str, Array]:
    return {
        node.name: Tensor.from_proto(node.attr["value"].tensor).numpy()
        for node in example.proto.node
        if node.name in names and node.op == "Const" and DType.of(node.attr["dtype"].type) in types
    }


def _with_constant(example: Neighbour, name: str, others: Mapping[str, Array]) -> Iterator[Neighbour]:
    for description, other in others.items():
        proto = example.proto
        [node] = [node for node in proto.node if node.name == name]
        _store(node.attr["value"], other)
        yield Neighbour("other constants", f"{name!r} {description}", proto.SerializeToString(), example.feeds)


def with_other_attributes(example: Neighbour, graph: Graph, names: Sequence[str]) -> Iterator[Neighbour]:
    """Each attribute of these nodes has another value. A rule that builds a node anew tends to forget the defaults."""
    for node in (graph[name] for name in names):
        for key, value in node.attrs.items() if node.is_pure and not node.call and node.op != "Const" else ():
            if (other := _other_value(key, value)) is not None:
                changed = graph.copy()
                changed.update(changed[node.name], attrs={key: other})
                yield Neighbour(
                    "other attributes", f"{node.name!r} has {key}={other}", changed.to_bytes(), example.feeds
                )


def _other_value(key: str, value: object) -> object:
    if key.startswith("_") or key == "is_training":
        return None
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return value * 2 if key == "epsilon" else -value
    if key in ("axis", "batch_dims") and type(value) is int:
        return 0 if value else 1
    if key in ("strides", "dilations") and value == (1, 1, 1, 1):
        return (1, 2, 2, 1)
    return _OTHER_WORDS.get(value) if isinstance(value, str) else None
