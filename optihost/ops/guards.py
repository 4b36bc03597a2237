"""What evaluators check before they answer: types with a CPU kernel, denormals, and the memory that a result takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType
from optihost.io.formats.tensors import Array
from optihost.ops.registry import Unfoldable

MAX_RESULT_BYTES = 256 << 20

WIDE_FLOATS = frozenset({DType.float32, DType.float64})
INDICES = frozenset({DType.int32, DType.int64})
SIGNED = INDICES | {DType.int8, DType.int16}
REALS = FLOATS | INTEGERS
COMPLEX = frozenset({DType.complex64, DType.complex128})
PLAIN = REALS | COMPLEX | {DType.bool, DType.string}

# By the name of the scalar type, so that bfloat16 needs no import. TensorFlow computes float16 in float32.
_SMALLEST_NORMAL = {"float32": 2.0**-126, "bfloat16": 2.0**-126, "float64": 2.0**-1022}


def require(condition: object) -> None:
    if not condition:
        raise Unfoldable


def compact(x: Array) -> Array:
    """The array with each axis along which it is broadcast cut to one element."""
    if 0 not in x.strides or not x.size:
        return x
    return x[tuple([slice(None) if stride else slice(1) for stride in x.strides])]


def is_uniform(x: Array) -> bool:
    """Whether one stored element stands for all."""
    return compact(x).size == 1


def uniform(x: Array, shape: Sequence[int]) -> Array:
    """A view of any shape that repeats an array's first element."""
    return np.broadcast_to(x[(slice(1),) * x.ndim + (...,)].reshape(()), shape)


def afford(shape: Sequence[int], itemsize: int, *inputs: Array) -> None:
    """Refuse a large result, unless an input already takes as much memory."""
    needed = math.prod(shape) * itemsize
    if needed > MAX_RESULT_BYTES and all(compact(x).nbytes < needed for x in inputs):
        raise Unfoldable


def normal(x: Array) -> Array:
    """Refuse an array with a denormal in it, which TensorFlow's kernels take for zero or flush to zero."""
    smallest = _SMALLEST_NORMAL.get(x.dtype.type.__name__)
    if smallest is None:
        return x
    if x.size == 1:
        if 0 < abs(x.item()) < smallest:
            raise Unfoldable
    elif x.size:
        magnitudes = np.abs(compact(x))
        # On a short array argmin takes a fraction of the time of min.
        if not magnitudes.item(magnitudes.argmin()) >= smallest and magnitudes[magnitudes < smallest].any():
            raise Unfoldable
    return x


def finite(x: Array) -> Array:
    stored = compact(x)
    require(np.count_nonzero(np.isfinite(stored)) == stored.size)
    return x


def ordered(x: Array) -> Array:
    """Refuse NaN and -0, which kernels, and the vector and scalar paths of one, rank differently."""
    if x.dtype.kind not in "iu":
        stored = compact(x)
        require(not (np.isnan(stored) | ((stored == 0) & np.signbit(stored))).any())
    return x


def pointwise(function: Callable[..., Any], *inputs: Array, itemsize: int = 0) -> Array:
    """Broadcast the inputs and apply a function, only once along each axis on which all of them repeat."""
    shape = inputs[0].shape
    for x in inputs:
        if x.shape != shape and x.ndim:
            shape = _broadcast_shape(inputs) if shape else x.shape
    stored = [compact(x) for x in inputs]
    if math.prod(shape) > MAX_RESULT_BYTES >> 4 and any(x.size > 1 for x in stored):
        afford(shape, itemsize or inputs[-1].itemsize, *inputs)
    result = np.asarray(function(*stored))
    return result if result.shape == shape else np.broadcast_to(result, shape)


def _broadcast_shape(inputs: Sequence[Array]) -> tuple[int, ...]:
    require(max(x.ndim for x in inputs) <= 32)
    shape = np.broadcast(*inputs).shape
    if len(shape) > 5:
        # TensorFlow joins neighbouring axes that broadcast alike, and has kernels for up to five.
        padded = [(1,) * (len(shape) - x.ndim) + x.shape for x in inputs]
        kinds = [[size == 1 for size in sizes] for sizes in zip(*padded, strict=True) if set(sizes) != {1}]
        require(sum(kinds[index] != kinds[index - 1] for index in range(1, len(kinds))) < 5)
    return shape


def scalar(x: Array) -> Any:
    """The Python value of an input that must be a scalar."""
    if x.ndim:
        raise Unfoldable
    return x.item()


def vector(x: Array) -> list[Any]:
    """The Python values of an input that must be a short vector, such as a shape or a list of axes."""
    if x.ndim != 1 or x.size > 1 << 20:
        raise Unfoldable
    values: list[Any] = x.tolist()
    return values


def zero(dtype: np.dtype[Any]) -> Array:
    return np.array(b"", object) if dtype.kind == "O" else np.zeros((), dtype)
