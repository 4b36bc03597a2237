"""Computes a complex tensor as two real ones, through Fourier transforms of a fixed length and plain arithmetic."""

import math
from typing import NamedTuple

import numpy as np

from optihost import Array, Builder, DType, Node, Value, shapes

_SHORT = 512
"""A longer transform is made of two shorter ones, whose matrices are far smaller."""
_LONGEST = 2048
"""For one that cannot be split."""
_DEEPEST = 100
_ON_EACH_PART = (
    *("Identity", "Neg", "Sum", "Mean", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"),
    *("Slice", "StridedSlice", "GatherV2", "Pad", "ReverseV2"),
)


class NotReal(Exception):
    """The tensor has no such form."""


class Parts(NamedTuple):
    real: Value
    imaginary: Value

    def times(self, real: Value | Array, imaginary: Value | Array) -> "Parts":
        return Parts(self.real * real - self.imaginary * imaginary, self.real * imaginary + self.imaginary * real)

    def power(self) -> Value:
        return self.real * self.real + self.imaginary * self.imaginary


def has_builtin(node: Node) -> bool:
    """Whether this is the one transform that TFLite computes itself."""
    [length] = (node.inputs[1].fact.ints or [0]) if node.op == "RFFT" else [0]
    return length > 1 and length.bit_count() == 1 and node.inputs[0].dtype is DType.float32


class Splitter:
    def __init__(self, build: Builder, keeps_builtins: bool) -> None:
        self._build, self._keeps_builtins = build, keeps_builtins
        self._known: dict[Value, Parts] = {}

    def parts(self, z: Value, depth: int = 0) -> Parts:
        """Raises NotReal."""
        if z not in self._known:
            if not z.node.is_pure or depth > _DEEPEST:
                raise NotReal
            self._known[z] = self._split(z, depth + 1)
        return self._known[z]

    def _split(self, z: Value, depth: int) -> Parts:
        build, node = self._build, z.node
        kind = DType.float32 if z.dtype is DType.complex64 else DType.float64
        given = [self.parts(each, depth) for each in node.inputs if each.dtype is z.dtype]
        if (array := z.constant) is not None:
            return Parts(build.constant(array.real.copy()), build.constant(array.imag.copy()))
        if node.op in _ON_EACH_PART:
            return Parts(*(build.copy(node, [each, *node.inputs[1:]], T=kind).output for each in given[0]))
        if node.op in ("Add", "AddV2", "Sub", "ConcatV2", "Pack"):
            others = node.inputs[len(given) :]
            return Parts(*(build.copy(node, [*each, *others], T=kind).output for each in zip(*given, strict=True)))
        match node.op:
            case "Complex" if shapes.same(*node.inputs):
                return Parts(*node.inputs)
            case "Complex":
                real, imaginary = node.inputs
                return Parts(real + build.ZerosLike(imaginary), imaginary + build.ZerosLike(real))
            case "Cast" if node.inputs[0].dtype is kind:
                return Parts(node.inputs[0], build.ZerosLike(node.inputs[0]))
            case "Conj":
                return Parts(given[0].real, -given[0].imaginary)
            case "Mul":
                return given[0].times(*given[1])
            case "Exp":
                radius, angle = build.Exp(given[0].real), given[0].imaginary
                return Parts(radius * build.Cos(angle), radius * build.Sin(angle))
            case "RFFT" if self._keeps_builtins and has_builtin(node):
                return Parts(build.Real(z, Tout=kind), build.Imag(z, Tout=kind))
            case "RFFT":
                length = _length(node)
                x, size = self._unpadded(node.inputs[0], length)
                return self._transform(x, None, len(z.shape or ()), size, length, length // 2 + 1)
            case "FFT" | "IFFT" if z.shape and isinstance(count := z.shape[-1], int) and count:
                if node.op == "FFT":
                    return self._transform(*given[0], len(z.shape), count, count, count)
                return self._inverse(given[0], len(z.shape), np.full(count, 1 / count), count)
        raise NotReal

    def signal(self, irfft: Node) -> Value:
        """The result of an IRFFT. A bin counts twice if it has a mirror image."""
        length, z = _length(irfft), irfft.inputs[0]
        bins = np.arange(length // 2 + 1)
        parts = Parts(*(self._first(each, len(bins), z) for each in self.parts(z)))
        weights = np.where((bins == 0) | (2 * bins == length), 1, 2) / length
        return self._inverse(parts, len(z.shape or ()), weights, length).real

    def _inverse(self, z: Parts, rank: int, weights: Array, length: int) -> Parts:
        """It is the forward transform with the two parts exchanged, before and after."""
        factors = weights.astype(z.real.dtype.numpy)
        imaginary, real = self._transform(z.imaginary * factors, z.real * factors, rank, len(factors), length, length)
        return Parts(real, imaginary)

    def _first(self, x: Value, count: int, like: Value) -> Value:
        """Along the last axis."""
        size = (like.shape or (0,))[-1]
        if isinstance(size, int) and size < count:
            raise NotReal
        return x if size == count else self._cut(x, len(like.shape or ()), count)

    def _cut(self, x: Value, rank: int, count: int) -> Value:
        return self._build.Slice(x, [0] * rank, [-1] * (rank - 1) + [count])

    def _unpadded(self, x: Value, length: int) -> tuple[Value, int]:
        """The samples that count, and how many they are."""
        node = x.node
        if node.op == "Pad" and node.is_pure and (amounts := node.inputs[1].fact.ints) and not any(amounts[:-1]):
            size = (node.inputs[0].shape or (None,))[-1]
            if isinstance(size, int) and 0 < size <= length <= size + amounts[-1]:
                return node.inputs[0], size
        return self._first(x, length, x), length

    def _transform(self, real: Value, imaginary: Value | None, rank: int, size: int, length: int, bins: int) -> Parts:
        """The first `bins` of the transform of `size` samples, which zeros fill up to `length`."""
        build = self._build
        rows = max(each for each in range(1, math.isqrt(length) + 1) if length % each == 0)
        if not rank or (rows == 1 and length > _LONGEST):
            raise NotReal
        if length > _SHORT and rows > 1:
            return Parts(
                *(self._cut(each, rank, bins) for each in self._in_two_steps(real, imaginary, rank, size, rows, length))
            )
        cosines, sines = _roots(size, bins, length, real.dtype)

        def product(x: Value, matrix: Array) -> Value:
            if rank == 1:
                return build.Reshape(build.MatMul(build.Reshape(x, [1, size]), matrix), [bins])
            return build.node("MatMul" if rank == 2 else "BatchMatMulV2", x, matrix).output

        if imaginary is None:
            return Parts(product(real, cosines), product(real, sines))
        return Parts(
            product(real, cosines) - product(imaginary, sines), product(real, sines) + product(imaginary, cosines)
        )

    def _in_two_steps(
        self, real: Value, imaginary: Value | None, rank: int, size: int, rows: int, length: int
    ) -> Parts:
        """Cooley and Tukey's way: in a grid, down the columns, a turn of each element, and along the rows."""
        build, columns = self._build, length // rows
        leading = build.Slice(build.Shape(real), [0], [rank - 1])

        def shaped(x: Value, *sizes: int) -> Value:
            return build.Reshape(x, build.ConcatV2([leading, list(sizes)], 0) if rank > 1 else list(sizes))

        def turned(x: Value) -> Value:
            return build.Transpose(x, [*range(rank - 1), rank, rank - 1])

        def grid(x: Value) -> Value:
            return turned(shaped(build.Pad(x, [[0, 0]] * (rank - 1) + [[0, length - size]]), rows, columns))

        down = self._transform(grid(real), None if imaginary is None else grid(imaginary), rank + 1, rows, rows, rows)
        real, imaginary = map(turned, down.times(*_roots(columns, rows, length, real.dtype)))
        along = self._transform(real, imaginary, rank + 1, columns, columns, columns)
        return Parts(*(shaped(turned(each), length) for each in along))


def _length(transform: Node) -> int:
    lengths = transform.inputs[1].fact.ints
    if not lengths or len(lengths) > 1 or lengths[0] < 1:
        raise NotReal
    return lengths[0]


def _roots(rows: int, columns: int, length: int, dtype: DType) -> tuple[Array, Array]:
    """The parts of exp(-2 pi i row column / length). Those that should be zero are."""
    roots = np.exp(-2j * np.pi * np.arange(length) / length)
    powers = np.outer(np.arange(rows), np.arange(columns)) % length
    real, imaginary = (np.where(np.abs(each) < 1e-14, 0, each).astype(dtype.numpy) for each in (roots.real, roots.imag))
    return real[powers], imaginary[powers]
