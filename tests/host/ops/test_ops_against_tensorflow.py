"""Every shape rule and evaluator, on generated inputs, against the kernel that TensorFlow runs."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from ops import (
    array_cases,  # noqa: F401
    math_cases,  # noqa: F401
    network_cases,  # noqa: F401
    odd_windows,
)
from ops.graphs import GRAPHS
from ops.inputs import GENERATORS
from ops.oracle import OpCase, Run, calls
from support import assert_same

import optihost
from optihost.io.formats.dtypes import DType
from optihost.ops import registry
from optihost.ops.facts import Fact

ROUNDED = {
    *("Acos", "Acosh", "AddN", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "BatchMatMul", "BatchMatMulV2"),
    *("BatchMatMulV3", "Cos", "Cosh", "Elu", "Erf", "Erfc", "Exp", "Expm1", "Inv", "Lgamma", "LinSpace", "Log"),
    *("Log1p", "LogSoftmax", "MatMul", "Mean", "Pow", "Prod", "Reciprocal", "Rsqrt", "Selu", "Sigmoid", "Sin"),
    *("Sinh", "Softmax", "Softplus", "Softsign", "Sum", "Tan", "Tanh"),
}
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-6, "float64": 1e-13}

# The sizes of these ops' outputs depend on values that facts do not hold, or on the device.
OPEN_ENDED = {
    *("DecodeJpeg", "DecodePng", "DecodeRaw", "DecodeWav", "DepthwiseConv2dNative", "DynamicPartition", "Equal"),
    *("FusedBatchNorm", "FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3", "FusedBatchNormV2"),
    *("FusedBatchNormV3", "ListDiff", "NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3", "NotEqual"),
    *("Range", "SegmentMax", "SegmentMean", "SegmentMin", "SegmentProd", "SegmentSum", "SparseSegmentMean"),
    *("SparseSegmentSqrtN", "SparseSegmentSum", "StringSplit", "StringSplitV2", "Unique", "Where"),
}


def compare(call, expected, actual):
    for want, got in zip(expected, actual, strict=True):
        if (want.dtype, want.shape, want.tobytes()) == (got.dtype, got.shape, got.tobytes()):
            continue
        tolerance = TOLERANCES.get(want.dtype.name, 0) if call.op in ROUNDED else 0
        if not tolerance:
            assert_same([want], [got])
            continue
        assert (want.dtype, want.shape) == (got.dtype, got.shape)
        # A sum may cancel, so its error goes by the size of its terms.
        is_sum = call.op in ("AddN", "Mean", "Sum") or "MatMul" in call.op
        terms = [np.abs(x[np.isfinite(x)]).max(initial=1) for x in call.arrays if is_sum and x.dtype.kind == "f"]
        scale = np.prod(terms, dtype=float) if "MatMul" in call.op else max(terms, default=1)
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance * scale)


@pytest.mark.parametrize("op", sorted(GENERATORS))
def test_op(op):
    ran = folded = 0
    results = {}
    for draw, call in calls(op):
        expected, actual, facts = call.tensorflow(), call.evaluate(), call.infer()
        if expected is None:
            assert actual is None, f"TensorFlow raises for {call}"
            assert not is_proven(call, [Fact.of(x) for x in call.arrays]) or not has_kernel(call), call
            continue
        ran += 1
        if actual is not None:
            folded += 1
            try:
                compare(call, expected, actual)
            except AssertionError as error:
                raise AssertionError(f"{call}: {expected} != {actual}") from error
        for fact, array in zip(facts, expected, strict=True):
            Run().check(fact, array, call)
            assert fact.static_shape is not None or op in OPEN_ENDED or not is_regular(call), call
        for _ in range(4):
            run = Run(results)
            blurred = [run.blur(array, draw) for array in call.arrays]
            for fact, array in zip(call.infer(blurred), expected, strict=True):
                run.check(fact, array, (call, blurred))
    assert ran, "TensorFlow refused every input"
    assert folded >= ran / 8 or not registry.find_evaluator(op), f"only {folded} of {ran} were folded"


def is_proven(call, facts):
    """Whether the op's proof says that it cannot raise."""
    proof = registry.find_proof(call.op)
    try:
        return proof is not None and proof(call.form.attrs, *facts)
    except (registry.Unfoldable, ValueError, IndexError):
        return False


def has_kernel(call):
    return optihost.op_info(call.op).runs_on_cpu(**call.form.attrs)


def is_regular(call):
    """False for the oddities that a kernel lets through, and about which a rule need say nothing."""
    if any(x.dtype == DType.int32.numpy and x.size > 64 for x in call.arrays[1:]):
        return False
    return call.op != "StridedSlice" or call.form.attrs["ellipsis_mask"] >> len(call.arrays[1]) == 0


def _channels_first(values, width=1):
    groups = [values[start : start + width] for start in range(0, len(values), width)]
    return [value for group in (groups[0], groups[-1], *groups[1:-1]) for value in group]


@pytest.mark.parametrize(
    "op",
    [
        "AvgPool",
        "AvgPool3D",
        "Conv2D",
        "Conv2DBackpropInput",
        "Conv3D",
        "DepthToSpace",
        "DepthwiseConv2dNative",
        "MaxPool",
        "SpaceToDepth",
    ],
)
def test_channels_first_is_channels_last_transposed(op):
    """TensorFlow's own CPU kernels take only channels last."""
    compared = 0
    for _, call in calls(op):
        expected, arrays = call.tensorflow(), list(call.arrays)
        if expected is None:
            continue
        image = 2 if op == "Conv2DBackpropInput" else 0
        arrays[image] = np.moveaxis(arrays[image], -1, 1)
        if image and len(arrays[0]) == 4:
            arrays[0] = arrays[0][[0, 3, 1, 2]]
        attrs = {**call.form.attrs, "data_format": "NCDHW" if "3D" in op else "NCHW"}
        for name, width in {"strides": 1, "ksize": 1, "dilations": 1, "explicit_paddings": 2}.items():
            if attrs.get(name):
                attrs[name] = _channels_first(attrs[name], width)
        (fact,) = OpCase.of(op, arrays, attrs).infer()
        Run().check(fact, np.moveaxis(expected[0], -1, 1), call)
        compared += fact.static_shape is not None
    assert compared > 5


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_windows_over_all_their_attributes(onednn):
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, odd_windows.__file__, "200"], env=environment, capture_output=True, text=True
    )
    assert re.findall(r"(\w+): [1-9]\d* ran, 0 false", done.stdout) == odd_windows.OPS, done.stdout + done.stderr


def test_fused_depthwise_convolution_has_the_shape_of_the_plain_one():
    """Only builds with oneDNN can run it."""
    image, weights = np.ones((2, 5, 7, 2), np.float32), np.ones((3, 3, 2, 4), np.float32)
    attrs = {"strides": [1, 2, 2, 1], "padding": "VALID"}
    (expected,) = OpCase.of("DepthwiseConv2dNative", [image, weights], attrs).tensorflow()
    fused = OpCase.of("_FusedDepthwiseConv2dNative", [image, weights, [np.ones(8, np.float32)]], attrs)
    assert fused.infer()[0].shape == expected.shape


def test_every_registered_op_is_exercised():
    registry.find_evaluator("")
    in_graphs = {op for text, _ in GRAPHS.values() for op in optihost.Graph.parse(text).op_counts()}
    assert set(registry._evaluators) - set(GENERATORS) == set()
    assert set(registry._shape_rules) - set(GENERATORS) - in_graphs == {"_FusedDepthwiseConv2dNative"}
