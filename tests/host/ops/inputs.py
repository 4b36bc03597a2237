"""Random tensors, shapes and axes that favour the edges: empty, size 1, extreme, and now and then invalid."""

import math
import random

import numpy as np

from optihost.io.formats.dtypes import FLOATS, INTEGERS, DType

COMMON = [DType.float32, DType.int32, DType.int64]
EVERY = [*sorted(FLOATS | INTEGERS), DType.bool, DType.string, DType.complex64, DType.complex128]

GENERATORS = {}
"""For each op, a function from a Draw to its arguments, with a dict of attributes last if it has any."""


def generates(ops, count=40):
    def register(function):
        for op in ops.split():
            assert op not in GENERATORS
            GENERATORS[op] = (function, count)
        return function

    return register


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def i32(value):
    return np.array(value, np.int32)


def f32(value):
    return np.array(value, np.float32)


class Draw(random.Random):
    op = ""
    allowed = EVERY

    def chance(self, probability):
        return self.random() < probability

    def flag(self):
        return self.chance(0.5)

    def dtype(self):
        usual = [dtype for dtype in COMMON if dtype in self.allowed]
        return self.choice(usual if usual and self.chance(0.4) else self.allowed)

    def size(self):
        return self.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 6])

    def shape(self, least=0, most=3):
        return [self.size() for _ in range(self.randint(least, most))]

    def broadcastable(self, shape):
        kept = shape[self.randint(0, len(shape)) :] if self.flag() else shape
        return [1 if self.chance(0.3) else size + self.chance(0.03) for size in kept]

    def axis(self, rank):
        return self.randint(-rank, rank - 1) if rank and self.chance(0.95) else self.choice([rank, -rank - 1])

    def index(self, values):
        return np.array(values, self.choice([np.int32, np.int32, np.int64]))

    def below(self, limit, shape):
        """Indices, which in a few cases are out of range."""
        slack = self.chance(0.08)
        values = [self.randint(-slack, max(limit - 1, 0) + slack) for _ in range(math.prod(shape))]
        return np.array(values, np.int32).reshape(shape)

    def floats(self, *shape):
        return f32([self.uniform(-2, 2) for _ in range(math.prod(shape))]).reshape(shape)

    def tensor(self, shape=None, dtype=None, wild=0.0):
        """`wild` is the chance that it holds extreme values."""
        shape, dtype = self.shape() if shape is None else shape, dtype or self.dtype()
        is_wild, is_positive = self.chance(wild), self.chance(0.3)
        count = 1 if self.chance(0.12) else math.prod(shape)
        values = np.array(
            [self._element(dtype, is_wild and self.chance(0.4), is_positive) for _ in range(count)], object
        )
        with np.errstate(all="ignore"):
            values = values.astype(np.float64).astype(dtype.numpy) if dtype in FLOATS else values.astype(dtype.numpy)
        return np.broadcast_to(values.reshape(()), shape) if count == 1 else values.reshape(shape)

    def _element(self, dtype, is_wild, is_positive):
        if dtype is DType.string:
            return self.choice([b"", b"a", b"bc", b"\xff\x00"])
        if dtype is DType.bool:
            return self.flag()
        if dtype in INTEGERS:
            limits = np.iinfo(dtype.numpy)
            if is_wild:
                return self.choice([limits.min, limits.max, limits.max // 2 + 2, max(limits.min, -1), 0])
            return self.randint(1 if is_positive else max(limits.min, -6), 9)
        if dtype not in FLOATS:
            return complex(self.uniform(-3, 3), self.uniform(-3, 3))
        if is_wild:
            edges = [
                0.0,
                0.0,
                math.inf,
                math.nan,
                0.5,
                1.5,
                2.5,
                1.0,
                1e-40,
                1e-310,
                1e-30,
                1e-7,
                3e38,
                1e300,
                2.0**31,
                90.0,
            ]
            return self.choice(edges) * self.choice([1, -1])
        return self.uniform(0.05, 1) if is_positive else self.uniform(-4, 4)
