"""What a model does with an input, found by following the input through the graph and its calls.

This only chooses inputs. A fault here can make verification see less, but cannot make it pass a difference that it saw.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optihost.io.formats.dtypes import DType
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.ops.traits import Trait

LOOKUPS = ("LookupTableFindV2", "LookupTableFind")
PARSERS = ("ParseExampleV2", "ParseExample", "ParseSingleExample")
_DECODERS = (
    *("DecodeJpeg", "DecodeAndCropJpeg", "DecodeImage", "DecodePng", "DecodeGif", "DecodeBmp"),
    *("DecodeWav", "DecodeRaw", "DecodePaddedRaw"),
)
"""Where several may read one input, the graph picks by the content, so any will do. The first is preferred."""
_INDEXING = (
    *("Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd", "SparseSoftmaxCrossEntropyWithLogits"),
    *("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"),
)
"""Each has the indexed tensor as its first input, and the indices as its second."""
DEMANDING_OPS = frozenset(
    {*LOOKUPS, *PARSERS, *_DECODERS, *_INDEXING, "OneHot", "DecodeBase64", "DecodeCSV", "StringToNumber"}
)

_CARRIERS = ("Cast", "EnsureShape", "Unique", "SparseFillEmptyRows")
"""Beside the ops that move, forward or select elements, those after which an input's elements can still be recognised."""
_MAX_DEPTH = 4  # of formats inside formats
_SIZING = re.compile(
    r"Range|LinSpace|Fill|Tile|BroadcastTo|.*Bincount|.*Segment.*|.*Pad(V2)?|Resize.*|OneHot|Empty|ScatterNd|SparseToDense"
    r"|Random.*|Stateless.*|While|LoopCond|TensorListReserve|TensorArrayV3"
)
"""Ops whose time or memory grows with the value of an input."""
_FORGETS_MAGNITUDE = re.compile(r"ShapeN?|Size|Rank|Arg(Max|Min)|ZerosLike|OnesLike")


class Feature(NamedTuple):
    dtype: DType
    length: int
    demand: "Demand"


@dataclass
class Demand:
    keys: list[Any] = field(default_factory=list)
    """The keys of the tables that it is looked up in."""
    limit: int | None = None
    """It is an index, and must be below this."""
    is_split: bool = False
    is_number: bool = False
    decoder: Node | None = None
    decoded_shape: tuple[int, ...] | None = None
    """The shape that the graph insists on for what the decoder gives."""
    base64: "Demand | None" = None
    features: dict[bytes, Feature] | None = None
    """It is a serialized tf.train.Example with these."""
    columns: list[Feature] = field(default_factory=list)
    """It is a line of CSV with these, separated by `delimiter`."""
    delimiter: bytes = b","

    @property
    def key_count(self) -> int:
        """The size of the largest vocabulary that any part of it is drawn from."""
        parts = [each.demand for each in (*(self.features or {}).values(), *self.columns)]
        return max([len(self.keys), *(part.key_count for part in (*parts, self.base64) if part)])


class _Place(NamedTuple):
    value: Value
    callers: tuple[Node, ...] = ()
    """The calls by which its function was entered. One function may serve many inputs, each with a table of its own."""


class Tracer:
    def __init__(self, read_keys: Callable[[Node], Sequence[Any]]) -> None:
        """`read_keys` gives the keys of the table that a node makes."""
        self._read_keys = read_keys

    def demand(self, value: Value) -> Demand:
        return self._demand(_Place(value), 0)

    def features(self, parsers: Iterable[Node]) -> Demand:
        """An Example that suits all of these, for an input that cannot be followed to its parser."""
        return Demand(features={key: each for node in parsers for key, each in self._features(node, (), 0)})

    def _demand(self, start: _Place, depth: int) -> Demand:
        demand, decoders = Demand(), []
        for value, callers in closure([start], _onward) if depth < _MAX_DEPTH else ():
            for user in value.users:
                position = user.inputs.index(value)
                if user.op in LOOKUPS and position == 1:
                    keys = self._read_keys(_origin(user.inputs[0], callers))
                    is_text = start.value.dtype is DType.string
                    demand.keys += [key for key in keys if isinstance(key, bytes) == is_text]
                elif (limit := _limit(user, position)) and start.value.dtype is not DType.string:
                    demand.limit = min(limit, demand.limit or limit)
                elif position:
                    continue
                elif user.op in _DECODERS:
                    decoders.append(_Place(user.output, callers))
                elif user.op in PARSERS:
                    demand.features = (demand.features or {}) | dict(self._features(user, callers, depth))
                elif user.op == "DecodeBase64":
                    demand.base64 = self._demand(_Place(user.output, callers), depth + 1)
                elif user.op == "DecodeCSV":
                    demand.delimiter = user.attrs["field_delim"].encode()
                    demand.columns = [self._feature(_Place(each, callers), 1, depth) for each in user.outputs]
                elif user.op == "StringToNumber":
                    demand.is_number = True
                    demand.limit = self._demand(_Place(user.output, callers), depth + 1).limit
                demand.is_split |= user.op.startswith("StringSplit")
        if decoders:
            first = min(decoders, key=lambda place: _DECODERS.index(place.value.node.op))
            demand.decoder, demand.decoded_shape = first.value.node, _enforced_shape(first)
        return demand

    def _feature(self, place: _Place, length: int, depth: int) -> Feature:
        return Feature(place.value.dtype, length, self._demand(place, depth + 1))

    def _features(self, parser: Node, callers: tuple[Node, ...], depth: int) -> Iterator[tuple[bytes, Feature]]:
        attrs, outputs = parser.attrs, parser.outputs
        sparse, dense, ragged = (len(attrs.get(name, ())) for name in ("sparse_types", "Tdense", "ragged_value_types"))
        if parser.op == "ParseSingleExample":
            keys = [key.encode(errors="surrogateescape") for key in (*attrs["sparse_keys"], *attrs["dense_keys"])]
        else:
            listed = parser.inputs[2 : 5 if parser.op == "ParseExampleV2" else 2 + sparse + dense]
            keys = [key for each in listed if each.constant is not None for key in each.constant.ravel().tolist()]
        values = [*outputs[sparse : 2 * sparse], *outputs[3 * sparse : 3 * sparse + dense + ragged]]
        sizes = [math.prod(size or 1 for size in shape.dims or ()) for shape in attrs["dense_shapes"]]
        for key, value, length in zip(keys, values, [*[1] * sparse, *sizes, *[1] * ragged], strict=False):
            yield key, self._feature(_Place(value, callers), length, depth)


def must_stay_small(value: Value) -> bool:
    """Whether an integer input may become a size or a count, or a float input may be cast to an integer.

    Such a cast may give a size too, and TensorFlow's kernels disagree on the cast of what the integer cannot hold.
    """
    is_float = value.dtype.is_float

    def onward(place: _Place) -> Iterator[_Place]:
        for each in _onward(place, lambda user: not _FORGETS_MAGNITUDE.fullmatch(user.op)):
            if not is_float or each.value.dtype is not DType.bool:  # an integer's comparison may end a loop
                yield each

    for each, _ in closure([_Place(value)], onward):
        for user in each.users:
            if user.op == "Cast" and each.dtype.is_float and user.output.dtype.is_integer:
                return True
            if not is_float and not each.dtype.is_float and _SIZING.fullmatch(user.op):
                return True
    return False


def _onward(place: _Place, passes: Callable[[Node], bool] = lambda user: False) -> Iterator[_Place]:
    """Where a value's elements go next: into and out of functions, and through ops that leave them recognisable."""
    value, callers = place
    for user in value.users:
        positions = [index for index, each in enumerate(user.inputs) if each == value]
        if call := user.call:
            for index in positions if user not in callers else ():
                entered = call.functions if index >= call.skipped else ()
                yield from (_Place(each.arguments[index - call.skipped], (*callers, user)) for each in entered)
        elif user.op == "_Retval":
            if callers and (call := callers[-1].call) and user.function in call.callees:
                index = user.function.result_nodes.index(user)
                yield _Place(callers[-1].outputs[index], callers[:-1])
                if call.condition:
                    yield _Place(user.function.arguments[index], callers)
        elif passes(user) or _carries(user, value, positions):
            kinds = (DType.string, DType.variant) if value.dtype is DType.string else None
            is_array = user.op.startswith("TensorArray")  # its flow, a float, stands for the content
            yield from (_Place(each, callers) for each in user.outputs if not kinds or is_array or each.dtype in kinds)


def _carries(user: Node, value: Value, positions: list[int]) -> bool:
    if user.op.startswith(("TensorList", "TensorArray")):
        return value.dtype not in (DType.int32, DType.resource) or positions == [2]
    if value.dtype is DType.string:
        return user.op not in (*LOOKUPS, *PARSERS, "DecodeBase64", "DecodeCSV", "ReadFile")
    if user.op in _CARRIERS or user.has(Trait.MOVES_DATA | Trait.FORWARDS | Trait.SELECT):
        # In most ops only the first input is data, and the others are shapes, axes or indices.
        joins = user.has(Trait.MERGE | Trait.SELECT) or user.op in ("ConcatV2", "Pack", "SparseFillEmptyRows")
        return joins or 0 in positions
    return False


def _origin(handle: Value, callers: tuple[Node, ...]) -> Node:
    """The node that makes a resource."""
    while True:
        node = handle.node
        if node.op == "_Arg" and node.function and callers and (call := callers[-1].call):
            handle, callers = call.arguments[node.function.arguments.index(handle)], callers[:-1]
        elif node.has(Trait.IDENTITY | Trait.SWITCH | Trait.ENTER):
            handle = node.inputs[0]
        else:
            return node


def _limit(user: Node, position: int) -> int | None:
    """The size that an input of this node indexes."""
    if user.op == "OneHot" and position == 0:
        return (user.inputs[1].fact.ints or (None,))[0]
    if user.op not in _INDEXING or position != 1:
        return None
    indexed = user.inputs[0].fact
    shape = (indexed.content or indexed).shape or ()
    axis = -1 if user.op.endswith("Logits") else user.attrs.get("batch_dims", 0)
    axes = user.inputs[2].fact.ints or () if user.op == "GatherV2" else (axis,)
    if user.op.endswith("Nd"):
        width = (user.inputs[1].shape or (None,))[-1]
        axes = tuple(range(width if isinstance(width, int) else len(shape)))
    sizes = (shape[axis] for axis in axes if -len(shape) <= axis < len(shape))
    return min((size for size in sizes if isinstance(size, int)), default=None)


def _enforced_shape(decoded: _Place) -> tuple[int, ...] | None:
    for value, _ in closure([decoded], lambda place: _onward(place, lambda user: user.has(Trait.ELEMENTWISE))):
        if value.node.op in ("Reshape", "EnsureShape"):
            sizes = tuple(size for size in value.shape or () if isinstance(size, int))
            if math.prod(sizes) > 1:
                return sizes
    return None
