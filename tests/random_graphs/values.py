"""The values of a graph under construction: their samples, how they may be compared, and their text."""

import functools
import inspect
import json
import math
from dataclasses import dataclass

import numpy as np

from optihost.runtimes.tensorflow import runtime

BATCH = 7
"""In a sample, the size that changes from run to run. No fixed size is a multiple of it."""

LINEAR = {
    *("MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"),
    *("Conv2DBackpropInput", "FusedBatchNorm", "FusedBatchNormV3", "_FusedMatMul", "_FusedConv2D"),
}
MOVING = {
    *("Identity", "IdentityN", "Snapshot", "StopGradient", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"),
    *("Slice", "StridedSlice", "Split", "SplitV", "Unpack", "GatherV2", "ReverseV2", "BroadcastTo", "MirrorPad"),
    *("SpaceToBatchND", "BatchToSpaceND", "EnsureShape", "CheckNumerics", "PreventGradient"),
}
JOINING = {"ConcatV2", "Concat", "Pack", "Select", "SelectV2", "Pad", "PadV2", "Fill", "IdentityN"}
SIZING = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_SUMS = {"Add", "AddV2", "Sub", "Mul", "Neg", "Abs", "BiasAdd", "Relu", "Relu6", "LeakyRelu", "Maximum", "Minimum"}
_SUMS |= {"Square", "SquaredDifference", "Max", "Min", "MaxPool", "Conj"}
SMOOTH = LINEAR | MOVING | JOINING | SIZING | _SUMS | {"Tanh", "Sigmoid", "Elu", "Erf", "Erfc", "AddN", "Sum", "Mean"}
"""The ops that keep a small error in their input small."""
EXACT = MOVING | JOINING | SIZING | _SUMS | {"Cast", "Floor", "Ceil", "Rint", "Round", "Sign", "RealDiv", "Div"}
"""The ops whose floats are the same whoever computes them."""
LOWERED = {
    "onnx": {"Erfc", "Expm1", "Log1p"},
    "tflite": {"Erf", "Erfc", "Expm1", "Log1p", "Softplus", "AddN"},
    "tfjs": {"Erfc"},
}


class Rejected(Exception):
    """TensorFlow refuses the node, or its result could not be compared."""


@dataclass(eq=False)
class Value:
    name: str
    scope: object
    sample: object
    """An eager tensor that it could hold. None for a handle."""
    loose: bool = False
    """Whether a rewrite may move its rounding."""
    varying: bool = True
    """Whether it is sure not to be computed ahead of time."""
    used: bool = False
    handle: str = ""

    def __post_init__(self):
        self.dtype = self.handle or self.sample.dtype.name
        self.shape = () if self.handle else tuple(self.sample.shape)
        self.rank, self.size = len(self.shape), math.prod(self.shape)
        self.node = self.name.split(":")[0]

    def seen_as(self, name, scope):
        return Value(name, scope, self.sample, self.loose, self.varying, handle=self.handle)


class Raw(str):
    """An attribute that is already in the text form."""


def is_float(dtype):
    return dtype.startswith(("float", "complex"))


def is_dynamic(size):
    return size > 0 and size % BATCH == 0


@functools.cache
def _parameters(op):
    """Python renames some of an op's inputs."""
    return list(inspect.signature(getattr(runtime.tensorflow().raw_ops, op)).parameters)


def evaluate(op, arguments, attrs):
    tf = runtime.tensorflow()
    attrs = {name: tf.as_dtype(value) if isinstance(value, Raw) else value for name, value in attrs.items()}
    attrs = {"axis" if name == "squeeze_dims" else name: value for name, value in attrs.items()}
    try:
        results = getattr(tf.raw_ops, op)(**dict(zip(_parameters(op), arguments, strict=False)), **attrs)
    except (tf.errors.OpError, ValueError) as error:
        raise Rejected(f"{op}: {error}") from None
    return list(results) if isinstance(results, list | tuple) else [results]


def text(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, np.ndarray):
        flat = value.ravel()
        elements = flat[:1] if flat.tobytes() == flat[:1].tobytes() * flat.size else flat
        return f"{value.dtype}{list(value.shape)}{{{', '.join(map(text, elements.tolist()))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text, value))}]"
    if isinstance(value, complex):
        return f"{value.real}{value.imag:+}j"
    return json.dumps(value) if isinstance(value, str | bool) else str(value)


def draw(rng, dtype, shape, style):
    """An array that is "wild" (NaN, infinities, both zeros, limits), "tame" or "positive"."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype == "complex64":
        return np.asarray(draw(rng, "float32", shape, "tame") + 1j * draw(rng, "float32", shape, "tame"), dtype)
    if is_float(dtype):
        usual = rng.uniform(0.5, 2, shape) if style == "positive" else rng.normal(0, 2, shape)
        special = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.0, -0.0, 1.0, -1.0, 6.0, 7.5, 0.5, 2.5]
    else:
        limits = np.iinfo(dtype)
        usual = rng.integers(-4 if limits.min and style != "positive" else 0, 9, shape).astype(dtype)
        special = np.array([limits.min + 1, limits.max, 0, 1], dtype)
    share = rng.choice([0.05, 0.3, 0.6]) if style == "wild" else 0
    return np.where(rng.random(shape) < share, rng.choice(special, shape), usual).astype(dtype)
