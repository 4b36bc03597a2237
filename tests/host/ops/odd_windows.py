"""Calls of every pool and convolution over all of their attributes, also those that the documentation forbids.

Run as a program, it prints each call for which inference says what the kernel does not do. It is one, because oneDNN
brings other kernels and is chosen when TensorFlow starts.
"""

import os
import sys

import numpy as np
from ops.inputs import Draw, f32, i32
from ops.oracle import OpCase, Run

from optihost.io.formats.dtypes import DType
from optihost.ops import signatures

HAS_ONEDNN = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
_NAMES = """AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax QuantizedAvgPool QuantizedMaxPool Conv2D Conv3D
    _FusedConv2D QuantizedConv2D DepthwiseConv2dNative Dilation2D ExtractImagePatches AvgPoolGrad AvgPool3DGrad MaxPoolGrad
    MaxPoolGradV2 MaxPool3DGrad Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput
    Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter"""
OPS = _NAMES.split()


def _attrs(draw, signature, rank):
    choices = {attr.name: [each.decode() for each in attr.allowed_values.list.s] for attr in signature.proto.attr}
    layout = draw.choice([each for each in choices.get("data_format", ()) if "VECT" not in each] or ["NHWC"])
    spatial = range(2, rank) if layout[1] == "C" else range(1, rank - 1)

    def sizes(most, least=1, width=1):
        odds = [draw.choice([0, 1]) if axis in spatial else 0.15 for axis in range(rank) for _ in range(width)]
        return [draw.randint(least, most) if draw.chance(each) else least for each in odds]

    attrs = {"ksize": sizes(4), "ksizes": sizes(4), "strides": sizes(3), "dilations": sizes(2), "rates": sizes(2)}
    attrs |= {"padding": draw.choice(choices["padding"]), "data_format": layout, "include_batch_in_index": draw.flag()}
    attrs["explicit_paddings"] = sizes(3, 0, 2) if attrs["padding"] == "EXPLICIT" or draw.chance(0.05) else []
    if "Depthwise" in draw.op or "QuantizedConv" in draw.op:  # they take only equal strides
        attrs["strides"][spatial[1]] = attrs["strides"][spatial[0]]
    if draw.chance(0.2) and "Pool" in draw.op:  # across channels
        attrs["ksize"] = [2 if axis and axis not in spatial else 1 for axis in range(rank)]
        attrs["strides"] = attrs["ksize"] if draw.flag() else attrs["strides"]
    image = [draw.choice([0, 1, 2, 3, 5, 6, 7]) if axis in spatial else 4 for axis in range(rank)]
    image[0] = draw.choice([0, 1, 2, 2, 4])
    return attrs, image


def _call(draw):
    op, signature = draw.op, signatures.standard(draw.op)
    rank = 5 if "3D" in op else 4
    attrs, shape = _attrs(draw, signature, rank)
    dtype = np.uint8 if "Quantized" in op else draw.choice([np.float32, np.float32, np.float16, np.float64])
    window = [draw.randint(1, 4) for _ in range(rank - 2)]
    depths = [4] if op == "Dilation2D" else [4, 2] if "Depthwise" in op else [draw.choice([4, 4, 2]), 6]
    x, weights = np.ones(shape, dtype), np.ones([*window, *depths], dtype)
    lists = [i32(attrs["ksize"]), i32(attrs["strides"])]
    arguments = {"Quantized": [f32(0), f32(1)], "MaxPoolV2": lists, "_Fused": [[np.ones(6, dtype)], []]}
    rest = next((given for name, given in arguments.items() if op.startswith(name)), [])
    given = [x, weights, *rest * (1 + ("Quantized" in op))] if "Conv" in op or op == "Dilation2D" else [x, *rest]
    forward = op.split("Grad")[0].split("Backprop")[0]
    attrs |= {"fused_ops": ["BiasAdd"], "num_args": 1}
    attrs |= dict.fromkeys(("T", "Tinput", "Tfilter") if "Quantized" in op else (), DType.quint8)

    def case(name, arrays):
        known = signatures.standard(name).attr_types
        return OpCase.of(name, arrays, {key: value for key, value in attrs.items() if key in known})

    if op == "_FusedConv2D" and not x.size:
        return None  # it may end the process
    if op == "QuantizedConv2D" and 0 in (case(op, given).infer()[0].shape or ()):
        return None  # in TensorFlow 2.20 it ends the process
    if forward == op:
        return case(op, given)
    if (results := case(forward, given).tensorflow()) is None:
        return None
    if not (y := results[0]).size:
        return None  # some kernels end the process
    if "MaxPool" in op:
        return case(op, [x, y, y, *lists * op.endswith("V2")])
    if "Filter" in op:
        return case(op, [x, i32(weights.shape), y])
    return case(op, [i32(shape), *[weights] * ("Conv" in op), y])


def _has_no_work(call, output):
    """Where the result is empty, oneDNN's kernels hand on their input. TensorFlow's own are the reference for that."""
    given, inferred = call.arrays[0].shape, call.infer()[0].shape or ()
    return 0 in (*given, *inferred) or (None in inferred and output.shape == given)


def false_facts(op, count):
    """How many calls TensorFlow ran, and a line for each fact that was false."""
    draw, ran, faults = Draw(op), 0, []
    draw.op = op
    for _ in range(count):
        if (call := _call(draw)) is None or (outputs := call.tensorflow()) is None:
            continue
        if HAS_ONEDNN and _has_no_work(call, outputs[0]):
            continue
        ran += 1
        run = Run()
        for facts in (None, [run.blur(array, draw) for array in call.arrays]):
            for fact, array in zip(call.infer(facts), outputs, strict=True):
                if not run.is_true(fact, array):
                    shapes = [each.shape if each.dtype != np.int32 else each.tolist() for each in call.arrays]
                    faults.append(f"{op} {shapes} {dict(call.form.attrs)}: {array.shape}, not {fact.shape}")
    return ran, faults


if __name__ == "__main__":
    for name in sys.argv[2:] or OPS:
        ran, faults = false_facts(name, int(sys.argv[1]))
        print(f"{name}: {ran} ran, {len(faults)} false", *faults[:5], sep="\n", flush=True)
