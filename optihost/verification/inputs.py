"""The values that verification feeds: supplied, pinned, or drawn from a fixed seed."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.formats.dtypes import HANDLES, DType
from optihost.formats.tensors import Array
from optihost.graph.graph import Graph
from optihost.locations import localize
from optihost.pipeline.interface import Interface, pin_inputs
from optihost.runtimes import Dims, Refusal, as_array

_MAX_ELEMENTS = 2**28
_WORDS = ("the", "a", "of", "cat", "dog", "hello", "world", "good", "bad", "movie", "1", "2")
# For an op that reads an input beside its weights: the input's rank, and the weights' axis that gives its last size.
_WEIGHTED = {"MatMul": (2, 0), "Conv2D": (4, 2), "DepthwiseConv2dNative": (4, 2), "Conv3D": (5, 3)}


@dataclass(frozen=True)
class Style:
    """One way to draw inputs. `batches` has an open first size for each call, and `size` is any other open size."""

    batches: tuple[int, int]
    size: int
    rank: int
    floats: tuple[float, float]
    integers: tuple[int, int]
    strings: str
    channels: int | None = None
    """The last size of an input of rank 4 or more, if it is open."""


STYLES = (
    Style((2, 3), 32, 2, (-1, 1), (0, 99), "words"),
    Style((2, 3), 32, 2, (0.1, 1), (0, 9), "examples"),
    Style((2, 2), 2, 1, (0.1, 1), (0, 1), "numbers"),
    Style((1, 1), 32, 4, (0, 1), (0, 9), "words", channels=3),
    Style((1, 1), 32, 4, (0, 1), (0, 9), "words", channels=1),
    Style((1, 1), 224, 4, (0.1, 1), (1, 1), "examples", channels=3),
    Style((1, 1), 3, 3, (0.1, 1), (0, 1), "words"),
    Style((1, 1), 1, 0, (0.1, 1), (1, 1), "empty"),
    Style((1, 1), 1, 2, (1, 1), (0, 0), "empty"),
)
"""From the most searching to the tamest. Verification uses the first that the original model accepts."""


@dataclass(frozen=True)
class Spec:
    key: str
    dtype: DType
    shape: Dims

    @property
    def is_flag(self) -> bool:
        return self.dtype is DType.bool and not self.shape

    def narrowed(self, dims: Sequence[int | None] | None) -> "Spec":
        """With its open sizes taken from `dims`, if that has the same rank."""
        if dims is None or (self.shape is not None and len(dims) != len(self.shape)):
            return self
        given = [None if dim is None or dim < 0 else dim for dim in dims]
        pairs = zip(self.shape or given, given, strict=True)
        return Spec(self.key, self.dtype, tuple(new if old is None else old for old, new in pairs))


def dims_of(tensor: Any) -> Dims:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def implied_dims(tensor: Any) -> Iterator[Dims]:
    """Shapes that would suit the ops which read a `tf.Tensor`."""
    for user in (user for user in tensor.consumers() if user.inputs[0] is tensor):
        if user.type == "Reshape" and (target := dims_of(user.outputs[0])):
            yield target
            yield None if None in target else 1, math.prod(size for size in target if size is not None)
        elif user.type in _WEIGHTED and (weights := dims_of(user.inputs[1])):
            rank, axis = _WEIGHTED[user.type]
            if user.type == "MatMul" and not user.get_attr("transpose_a"):
                yield None, weights[int(user.get_attr("transpose_b"))]
            elif user.type != "MatMul" and user.get_attr("data_format").endswith(b"C"):
                yield (*[None] * (rank - 1), weights[axis])


def draw(spec: Spec, style: Style, call: int, example: bytes = b"") -> Array:
    """A seeded value. It depends on the input's own key, and not on which other inputs there are."""
    if spec.dtype in HANDLES:
        raise Refusal(f"the input {spec.key!r} is a {spec.dtype} handle, which no array can hold", False)
    key, dtype = spec.key.lower(), spec.dtype.numpy
    is_switch = spec.is_flag or (spec.dtype.is_float and re.search("keep|drop", key))
    rank = 0 if is_switch else min(style.rank, 1) if spec.dtype is DType.string and example else style.rank
    dims = spec.shape if spec.shape is not None else (None,) * rank
    if len(dims) >= 4 and dims[-1] is None:
        dims = (*dims[:-1], style.channels)
    shape = tuple((style.size if axis else style.batches[call]) if d is None else d for axis, d in enumerate(dims))
    if math.prod(shape) > _MAX_ELEMENTS:
        raise Refusal(f"the input {spec.key!r} would have the shape {list(shape)}, which is too large to draw")
    rng = np.random.default_rng([zlib.crc32(spec.key.encode(errors="replace")), call])
    if is_switch and not shape:  # training off, and dropout keeping everything
        return np.asarray("keep" in key and not spec.is_flag).astype(dtype)
    if spec.dtype is DType.string:
        texts: Callable[[], bytes] = {
            "words": lambda: " ".join(rng.choice(_WORDS, rng.integers(1, 4))).encode(),
            "numbers": lambda: str(rng.integers(10)).encode(),
            "examples": lambda: example,
            "empty": bytes,
        }[style.strings]
        return np.array([texts() for _ in range(math.prod(shape))], "O").reshape(shape)
    if spec.dtype is DType.bool:
        return np.asarray(rng.random(shape) < 0.5)
    if "int" in dtype.name:
        low, high = style.integers
        high = min(high, 1) if re.search("mask|segment|type", key) else high
        return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(dtype)
    values: Any = rng.uniform(*style.floats, shape)
    return np.asarray(values + 1j * rng.uniform(*style.floats, shape) if dtype.kind == "c" else values).astype(dtype)


def read_supplied(given: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    with localize(given) as path:
        try:
            with open(path, "rb") as file:
                if not zipfile.is_zipfile(file):
                    raise InputError(f"{given} is not an .npz file. Write one with numpy.savez(path, name=array).")
            with np.load(path, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
        except OSError as error:
            raise InputError(f"cannot read {given}: {error.strerror or error}") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            hint = " Store strings with dtype 'S' or 'U', since pickles are never read." * ("pickle" in str(error))
            raise InputError(f"cannot read {given}: {str(error).rstrip('.')}.{hint}") from None


def supplied_value(spec: Spec, given: Any) -> Array:
    """A user's array in the input's type, if that loses no more than a float's precision."""
    array = as_array(given)
    if spec.dtype in HANDLES or (array.dtype.kind in "OSU") != (spec.dtype is DType.string):
        raise InputError(f"the input {spec.key!r} takes {spec.dtype} values, not {array.dtype}")
    if spec.dtype is DType.string:
        texts = [each.encode() if isinstance(each, str) else each for each in array.ravel().tolist()]
        converted = np.array(texts, object).reshape(array.shape)
    elif array.dtype.kind == "V" and array.dtype.name.startswith("void"):  # how an .npz holds bfloat16
        if array.dtype.itemsize != spec.dtype.numpy.itemsize:
            raise InputError(f"the input {spec.key!r} takes {spec.dtype} values, not {array.dtype}")
        converted = array.view(spec.dtype.numpy)
    else:
        with np.errstate(invalid="ignore"):
            converted = array.astype(spec.dtype.numpy)
        if converted.dtype.kind in "iub" and (converted != array).any():
            raise InputError(f"the input {spec.key!r} takes {spec.dtype} values, and those supplied do not fit that")
    if spec.shape is not None and spec.narrowed(array.shape).shape != array.shape:
        raise InputError(f"the input {spec.key!r} has the shape {list(spec.shape)}, not {list(array.shape)}")
    return converted


def pinned_value(spec: Spec, given: Any) -> Array:
    """The value that `--input-value` gives an input. It is read by the same code that pins it."""
    graph = Graph()
    name = graph.builder().node("Placeholder", name=spec.key, dtype=spec.dtype, shape=spec.shape).name
    pin_inputs(graph, Interface(), {}, {name: given})
    tensor = graph[name].tensor
    assert tensor is not None
    return np.array(tensor.numpy())
