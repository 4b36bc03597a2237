"""TensorFlow's element types, and their NumPy counterparts."""

import builtins
import enum
import functools
from typing import Any

import numpy as np

REF = 100
"""What a DataType number gains when the tensor is a reference to a v1 variable."""


class DType(enum.IntEnum):
    """An element type. The numbers are TensorFlow's, and the names are NumPy's or ml_dtypes'.

    `unknown` stands for a type that is not known, and is false in a condition.
    """

    unknown = 0
    float32 = 1
    float64 = 2
    int32 = 3
    uint8 = 4
    int16 = 5
    int8 = 6
    string = 7
    complex64 = 8
    int64 = 9
    bool = 10
    qint8 = 11
    quint8 = 12
    qint32 = 13
    bfloat16 = 14
    qint16 = 15
    quint16 = 16
    uint16 = 17
    complex128 = 18
    float16 = 19
    resource = 20
    variant = 21
    uint32 = 22
    uint64 = 23
    float8_e5m2 = 24
    float8_e4m3fn = 25
    float8_e4m3fnuz = 26
    float8_e4m3b11fnuz = 27
    float8_e5m2fnuz = 28
    int4 = 29
    uint4 = 30
    int2 = 31
    uint2 = 32
    float4_e2m1fn = 33

    def __repr__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    @property
    def numpy(self) -> np.dtype[Any]:
        """The type of arrays of these elements. Strings are `bytes` objects, and quantized types plain integers."""
        return _numpy_type(self)

    @property
    def is_float(self) -> builtins.bool:
        """Whether it is float16, bfloat16, float32 or float64."""
        return self in FLOATS

    @property
    def is_integer(self) -> builtins.bool:
        """Whether it is a signed or unsigned integer of 8 to 64 bits."""
        return self in INTEGERS

    @staticmethod
    def of(kind: Any) -> "DType":
        """The type for a NumPy dtype, a name such as "float32", or a DataType number (a reference's too)."""
        if isinstance(kind, np.dtype):
            return _of_numpy(kind)
        if isinstance(kind, int):
            return _BY_NUMBER.get(kind % REF, DType.unknown)
        if isinstance(kind, str) and kind in DType.__members__:
            return DType[kind]
        return _of_numpy(np.dtype(kind))


_BY_NUMBER = {int(member): member for member in DType}

FLOATS = frozenset({DType.float16, DType.bfloat16, DType.float32, DType.float64})
INTEGERS = frozenset(DType[f"{sign}int{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64))
QUANTIZED = frozenset(member for member in DType if member.name.startswith("q"))
HANDLES = frozenset({DType.unknown, DType.resource, DType.variant})
"""The types that no array can hold."""


@functools.cache
def _of_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "OSU":
        return DType.string
    if dtype.name not in DType.__members__:
        raise TypeError(f"TensorFlow has no element type for {dtype}")
    return DType[dtype.name]


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    if dtype in HANDLES:
        raise TypeError(f"no array can hold a tensor of type {dtype}")
    if dtype is DType.string:
        return np.dtype(object)
    name = dtype.name.removeprefix("q")
    if name == "bool" or hasattr(np, name):  # NumPy 1 has no `np.bool`
        return np.dtype(name)
    import ml_dtypes

    extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return extended
