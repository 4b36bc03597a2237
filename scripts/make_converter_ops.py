"""Ask the installed tf2onnx and TFLite converters which ops they take, and write optihost/targets/reader_ops.py.

python scripts/make_converter_ops.py [OUT]

tf2onnx keeps a register. The TFLite converter has none, so each op is converted alone, in a few guessed uses. It counts
as rejected if all of them come out as custom ops. No op is run. This takes a few minutes.
"""

import contextlib
import itertools
import multiprocessing
import os
import re
import resource
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import convert, schema_py_generated
from tensorflow.python.framework import op_def_library, op_def_registry

TYPES = (tf.float32, tf.int32)
SHAPES = ((2, 2), (2, 2, 2, 2), (2,), (), (2, 2, 2), (2, 2, 2, 2, 2))
INDICES = (0, [0, 1], [2, 2], [[0, 0], [0, 0]], [2, 2, 2, 2])
INTEGERS = (tf.int32.as_datatype_enum, tf.int64.as_datatype_enum)
INDEX_TYPES = (
    "Tidx",
    "Tindices",
    "Index",
    "Tshape",
    "Tpaddings",
    "Tperm",
    "Tmultiples",
    "Tlen",
    "Tdim",
    "Tblock_shape",
)
MAX_GUESSES, MAX_USES = 30, 4
UNPROBED = re.compile(
    "Dataset|TPU|Xla|Collective|Nccl|Cudnn|BoostedTrees|^Quantized.*And|^UniformQuantized|Sdca|Grad|^Anonymous|^Debug"
    "|Summary|Queue|Sampler|Iterator|Stage|^(Ordered)?Map|Reader|Accumulator"
)
"""The ops of input pipelines, training and other hardware, which a model for TFLite does not hold."""
CONDITIONAL = re.compile("ClipByValue|FakeQuant|QuantizeAndDequantize|MaxPoolV2|MatrixSetDiag|^Conv$")
"""The ops that can convert when their later inputs are constants of a kind that is not guessed here."""

# tf2onnx removes these, or rewrites them, before it looks for a handler.
ONNX_UNREGISTERED = """PartitionedCall StatefulPartitionedCall ReadVariableOp VarHandleOp Variable VariableV2 ResourceGather
ResourceGatherNd Switch Merge MatrixDiag MatrixSetDiag MatrixSetDiagV3 QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
QuantizeAndDequantizeV4 RaggedTensorToVariant HashTableV2 LookupTableFindV2 LookupTableSizeV2"""


def onnx_ops() -> set[str]:
    from tf2onnx import constants, handler, onnx_opset  # noqa: F401  (importing the handlers registers them)

    opsets = handler.tf_op.get_opsets()[constants.ONNX_DOMAIN]
    names = {name for opset in opsets for name in opset} | set(ONNX_UNREGISTERED.split())
    return {name for name in names if op_def_registry.get(name)}


def guess_attr(attr, dtype, rank):
    allowed = attr.allowed_values.list
    if attr.type == "type":
        choices = (dtype.as_datatype_enum, *INTEGERS, *allowed.type)
        return tf.as_dtype(next(each for each in choices if not allowed.type or each in allowed.type))
    length = max(attr.minimum, 1)
    guesses = {"int": max(attr.minimum, 2), "bool": False, "float": 1.0, "shape": [2], "list(type)": [dtype] * length}
    guesses |= {"string": allowed.s[0] if allowed.s else "ab->ba", "list(int)": [1] * max(attr.minimum, rank)}
    return (guesses | {"list(float)": [1.0], "list(shape)": [[2]] * length, "list(string)": ["a"]})[attr.type]


def build_use(op, dtype, shape, later_shape, index):
    """Add one use of an op to the default graph, and return its outputs. Indices are constants, as is usual."""
    given = {attr.name: guess_attr(attr, dtype, len(shape)) for attr in op.attr if not attr.HasField("default_value")}
    types = {attr.name: tf.as_dtype(attr.default_value.type) for attr in op.attr if attr.default_value.type} | given
    for argument in op.input_arg:
        kind = types[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type or dtype)
        count = given.get(argument.number_attr, len(given.get(argument.type_list_attr, "1")))
        is_index = kind in (tf.int32, tf.int64) and len(op.input_arg) > 1 and kind != dtype
        values = [
            tf.constant(np.array(index), kind) if is_index else tf.compat.v1.placeholder(kind, shape)
            for _ in range(count)
        ]
        shape = shape if is_index or later_shape is None else later_shape
        given[argument.name] = values if argument.number_attr or argument.type_list_attr else values[0]
    inferred = {name for each in op.input_arg for name in (each.type_attr, each.number_attr, each.type_list_attr)}
    given = dict.fromkeys(attr.name for attr in op.attr) | given
    made = op_def_library.apply_op(op.name, **{name: value for name, value in given.items() if name not in inferred})
    return tf.nest.flatten(made)[:1]


def uses(op):
    """The arguments of `build_use` for a few different uses that pass TensorFlow's shape checks."""
    allowed = next((attr.allowed_values.list.type for attr in op.attr if attr.name == "T"), None)
    takes_index = any(each.type in INTEGERS for each in op.input_arg) or any(
        each.name in INDEX_TYPES for each in op.attr
    )
    several = len(op.input_arg) > 1
    guesses = itertools.product(
        (None, (), (2,)) if several else (None,), INDICES if several and takes_index else (0,), SHAPES
    )
    guesses = [(shape, later, index) for later, index, shape in guesses][:MAX_GUESSES]
    found = []
    with tf.Graph().as_default():
        for dtype in TYPES if allowed and all(each.as_datatype_enum in allowed for each in TYPES) else TYPES[:1]:
            valid = (guess for guess in guesses if is_valid(op, dtype, *guess))
            found += [(dtype, *guess) for guess in itertools.islice(valid, MAX_USES)]
            guesses = [use[1:] for use in found]
    return found


def is_valid(op, *use) -> bool:
    try:
        build_use(op, *use)
    except (KeyError, TypeError, ValueError):
        return False
    return True


def custom_count(op, chosen) -> int | None:
    """How many custom ops the converter leaves of these uses, or None if it fails on them."""
    with tf.Graph().as_default() as graph:
        outputs = [output for use in chosen for output in build_use(op, *use)]
    inputs = [node.outputs[0] for node in graph.get_operations() if node.type == "Placeholder"]
    options = {"allow_custom_ops": True, "target_ops": {tf.lite.OpsSet.TFLITE_BUILTINS}}
    try:
        content = convert.convert_graphdef(graph.as_graph_def(), inputs, outputs, **options) if inputs else None
    except Exception:  # a guess was no valid use
        return None
    if content is None:
        return None
    model = schema_py_generated.ModelT.InitFromPackedBuf(content, 0)
    return sum(bool(model.operatorCodes[each.opcodeIndex].customCode) for each in model.subgraphs[0].operators or ())


def tflite_rejects(op) -> bool:
    chosen = uses(op)
    return bool(chosen) and (custom_count(op, chosen) or 0) >= len(chosen)


def is_handle(argument) -> bool:
    return argument.is_ref or argument.type in (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


def probe(names, answers) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in names:
        answers.send(tflite_rejects(op_def_registry.get(name)))


def tflite_rejected_ops() -> set[str]:
    """An invalid use can abort the converter, so a worker does the converting and is replaced when it dies."""
    ops = (op_def_registry.get(name) for name in sorted(dir(tf.raw_ops)))
    ops = (op for op in ops if op and op.output_arg and not op.deprecation.version and not is_handle(op.output_arg[0]))
    names = [op.name for op in ops if not any(map(is_handle, op.input_arg)) and not UNPROBED.search(op.name)]
    names = [name for name in names if not CONDITIONAL.search(name)]
    rejected = set()
    while names:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(target=probe, args=(names, sender))
        worker.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while names:
                name = names.pop(0)
                rejected |= {name} if receiver.recv() else set()
                print(name, "is rejected" if name in rejected else "", flush=True)
        worker.join()
    return rejected


def listing(name: str, ops: set[str], meaning: str) -> str:
    body = textwrap.fill(" ".join(sorted(ops)), 116, initial_indent="    ", subsequent_indent="    ")
    return f'\n{name} = """\n{body}\n"""\n"""{meaning}"""\n'


def main(out: Path) -> None:
    header = '"""What the converters make of TensorFlow\'s ops. Written by scripts/make_converter_ops.py."""\n'
    accepted = listing("ONNX_ACCEPTS", onnx_ops(), f"The ops that tf2onnx {version('tf2onnx')} can convert.")
    meaning = f"The ops for which the converter of TensorFlow {tf.__version__} was seen to have no TFLite builtin."
    out.write_text(header + accepted + listing("TFLITE_REJECTS", tflite_rejected_ops(), meaning))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1] / "optihost/targets/reader_ops.py")
