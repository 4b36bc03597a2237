"""Ask each installed reader which ops and types it takes, and write optihost/ops/targets/reader_ops.json.

python scripts/make_reader_ops.py [READER ...]

tf2onnx and TensorFlow.js keep a register of their ops. OpenCV is shown each op, and says if it has no layer for it. The
TFLite converter is given each op alone in a few uses, and takes it if one comes out as builtins. Both converters are then
given each op that they take in the other types of float. This takes about ten minutes.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import re
import resource
import sys
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.lite.python import convert, schema_py_generated
from tensorflow.python.framework import op_def_library, op_def_registry

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "optihost/ops/targets/reader_ops.json"
TYPES = (tf.float32, tf.float16, tf.bfloat16, tf.float64)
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
MAX_GUESSES, MAX_USES = 30, 3
UNPROBED = re.compile(
    "Dataset|TPU|Xla|Collective|Nccl|Cudnn|BoostedTrees|^Quantized.*And|^UniformQuantized|Sdca|Grad$|GradV|^Anonymous"
    "|^Debug|Summary|Queue|Sampler|Iterator|Stage|^(Ordered)?Map|Reader|Accumulator|SparseCore"
)
"""The ops of input pipelines, training and other hardware, which no converter takes."""

# tf2onnx removes these, or rewrites them, before it looks for a handler.
ONNX_UNREGISTERED = """PartitionedCall StatefulPartitionedCall ReadVariableOp VarHandleOp Variable VariableV2 ResourceGather
ResourceGatherNd Switch Merge MatrixDiag MatrixSetDiag MatrixSetDiagV3 QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
QuantizeAndDequantizeV4 RaggedTensorToVariant HashTableV2 LookupTableFindV2 LookupTableSizeV2"""

# These give a graph its structure or hold its state, so that none can be converted alone.
TFLITE_STRUCTURE = """Const Placeholder PlaceholderWithDefault NoOp Assert IdentityN PartitionedCall
StatefulPartitionedCall If
StatelessIf While StatelessWhile Switch Merge Enter Exit NextIteration LoopCond VarHandleOp ReadVariableOp AssignVariableOp
ResourceGather VariableV2 HashTableV2 LookupTableFindV2 LookupTableImportV2 LookupTableSizeV2
EmptyTensorList TensorListReserve
TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack TensorListPushBack TensorListLength TensorListResize
TensorListConcatV2"""


def real_uses():
    """Uses of the ops whose operands must fit each other in ways that are not guessed. Each takes a 4-D image."""
    raw, ones = tf.raw_ops, np.ones
    window = {"strides": [1] * 4, "padding": "SAME"}
    volume = {"strides": [1] * 5, "padding": "SAME"}
    norm = {name: ones(2, np.float32) for name in ("scale", "offset", "mean", "variance")} | {"is_training": False}
    diagonal = {"k": 0, "padding_value": 0.0}

    def flat(x, *shape):
        return tf.reshape(x, shape)

    def boxes(x):
        return {"boxes": flat(x, 8, 4), "scores": flat(x, 32)[:8], "max_output_size": 2, "iou_threshold": 0.5}

    return {
        "BatchToSpaceND": lambda x: tf.batch_to_space(flat(x, 4, 2, 2, 2), [2, 2], [[0, 0]] * 2),
        "BiasAdd": lambda x: tf.nn.bias_add(x, ones(2)),
        "BroadcastTo": lambda x: tf.broadcast_to(x, [3, 4, 4, 2]),
        "Bucketize": lambda x: raw.Bucketize(input=x, boundaries=[0.0, 1.0]),
        "Cast": lambda x: tf.cast(x, tf.bool),
        "ClipByValue": lambda x: raw.ClipByValue(t=x, clip_value_min=0, clip_value_max=1),
        "ConcatV2": lambda x: tf.concat([x, x], 1),
        "Conv2D": lambda x: raw.Conv2D(input=x, filter=ones((2, 2, 2, 2)), **window),
        "Conv2DBackpropInput": lambda x: tf.nn.conv2d_transpose(x, tf.ones((2, 2, 2, 2), x.dtype), [1, 8, 8, 2], 2),
        "Conv3D": lambda x: raw.Conv3D(input=x[None], filter=ones((1, 2, 2, 2, 2)), **volume),
        "Conv3DBackpropInputV2": lambda x: tf.nn.conv3d_transpose(
            x[None], tf.ones((1, 2, 2, 2, 2), x.dtype), [1, 1, 4, 4, 2], 1
        ),
        "DepthToSpace": lambda x: tf.nn.depth_to_space(flat(x, 1, 2, 2, 8), 2),
        "DepthwiseConv2dNative": lambda x: raw.DepthwiseConv2dNative(input=x, filter=ones((2, 2, 2, 1)), **window),
        "Einsum": lambda x: raw.Einsum(inputs=[x[0], x[0]], equation="abk,ack->abc"),
        "FakeQuantWithMinMaxArgs": tf.quantization.fake_quant_with_min_max_args,
        "FakeQuantWithMinMaxVars": lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1, 1),
        "FakeQuantWithMinMaxVarsPerChannel": lambda x: tf.nn.conv2d(
            x,
            raw.FakeQuantWithMinMaxVarsPerChannel(
                inputs=ones((2, 2, 2, 2)), min=-ones(2), max=ones(2), narrow_range=True
            ),
            1,
            "SAME",
        ),
        "Fill": lambda x: tf.fill([2, 2], tf.reduce_sum(x)),
        "FusedBatchNorm": lambda x: raw.FusedBatchNorm(x=x, **norm)[0],
        "FusedBatchNormV3": lambda x: raw.FusedBatchNormV3(x=x, **norm)[0],
        "GatherNd": lambda x: tf.gather_nd(x, [[0, 1]]),
        "MatrixSetDiag": lambda x: raw.MatrixSetDiag(input=flat(x, 2, 4, 4), diagonal=ones((2, 4))),
        "MatrixSetDiagV3": lambda x: raw.MatrixSetDiagV3(input=flat(x, 2, 4, 4), diagonal=ones((2, 4)), k=0),
        "MatrixDiagV3": lambda x: raw.MatrixDiagV3(diagonal=x, num_rows=-1, num_cols=-1, **diagonal),
        "MaxPoolV2": lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], **window),
        "MirrorPad": lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT"),
        "NonMaxSuppressionV4": lambda x: raw.NonMaxSuppressionV4(
            **boxes(x), score_threshold=0.0, pad_to_max_output_size=True
        )[0],
        "NonMaxSuppressionV5": lambda x: raw.NonMaxSuppressionV5(
            **boxes(x), score_threshold=0.0, soft_nms_sigma=0.0, pad_to_max_output_size=True
        )[0],
        "OneHot": lambda x: tf.one_hot(tf.argmax(x, 3), 2, dtype=x.dtype),
        "Pad": lambda x: tf.pad(x, [[0, 1]] * 4),
        "PadV2": lambda x: tf.pad(x, [[0, 1]] * 4, constant_values=1),
        "QuantizeAndDequantizeV4": lambda x: tf.quantization.quantize_and_dequantize_v2(x, -1, 1, range_given=True),
        "RFFT": lambda x: tf.abs(tf.signal.rfft(flat(x, 4, 8))),
        "RFFT2D": lambda x: tf.abs(tf.signal.rfft2d(flat(x, 4, 8))),
        "Range": lambda x: tf.range(tf.reduce_sum(x)),
        "Reshape": lambda x: flat(x, 4, 8),
        "ResizeBilinear": lambda x: raw.ResizeBilinear(images=x, size=[8, 8]),
        "ResizeNearestNeighbor": lambda x: raw.ResizeNearestNeighbor(images=x, size=[8, 8]),
        "ReverseSequence": lambda x: tf.reverse_sequence(x, [2], 1, 0),
        "ScatterNd": lambda x: tf.scatter_nd([[1]], x, [2, 4, 4, 2]),
        "SegmentSum": lambda x: tf.math.segment_sum(x, [0]),
        "Select": lambda x: raw.Select(condition=x > 0, x=x, y=x * x),
        "SelectV2": lambda x: tf.where(x > 0, x, x * x),
        "Slice": lambda x: tf.slice(x, [0] * 4, [1] * 4),
        "SpaceToBatchND": lambda x: tf.space_to_batch(x, [2, 2], [[0, 0]] * 2),
        "SparseToDense": lambda x: raw.SparseToDense(
            sparse_indices=[1], output_shape=[4], sparse_values=flat(x, 32)[:1], default_value=0
        ),
        "Split": lambda x: tf.split(x, 2, 1)[0],
        "SplitV": lambda x: tf.split(x, [1, 3], 1)[0],
        "StridedSlice": lambda x: x[:, 1:],
        "TensorScatterAdd": lambda x: tf.tensor_scatter_nd_add(x, [[0]], x),
        "TensorScatterUpdate": lambda x: tf.tensor_scatter_nd_update(x, [[0]], x * x),
        "Tile": lambda x: tf.tile(x, [1, 2, 1, 1]),
        "TopKV2": lambda x: tf.math.top_k(x, 1)[0],
        "XlaDynamicUpdateSlice": lambda x: xla.dynamic_update_slice(x, x[:, :1], tf.argmax(flat(x, 8, 4), 0, tf.int32)),
        "Transpose": lambda x: tf.transpose(x, [0, 3, 1, 2]),
    }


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


def is_valid(op, *use) -> bool:
    try:
        build_use(op, *use)
    except (KeyError, TypeError, ValueError):
        return False
    return True


def graphs(name, dtype):
    """A few graphs, each with one use of an op in this type, and that use's output."""
    op = op_def_registry.get(name)
    allowed = next((attr.allowed_values.list.type for attr in op.attr if attr.name == "T"), None)
    if dtype != tf.float32 and (allowed is None or (allowed and dtype.as_datatype_enum not in allowed)):
        return
    if name in real_uses():
        with contextlib.suppress(TypeError, ValueError):
            with tf.Graph().as_default() as graph:
                output = real_uses()[name](tf.compat.v1.placeholder(dtype, (1, 4, 4, 2)))
            yield graph, output
        return
    takes_index = any(each.type in INTEGERS for each in op.input_arg) or any(
        each.name in INDEX_TYPES for each in op.attr
    )
    several = len(op.input_arg) > 1
    guesses = itertools.product(
        (None, (), (2,)) if several else (None,), INDICES if several and takes_index else (0,), SHAPES
    )
    with tf.Graph().as_default():
        uses = [(dtype, shape, later, index) for later, index, shape in itertools.islice(guesses, MAX_GUESSES)]
        uses = list(itertools.islice((use for use in uses if is_valid(op, *use)), MAX_USES))
    for use in uses:
        with tf.Graph().as_default() as graph:
            [output] = build_use(op, *use)
        yield graph, output


def placeholders(graph):
    return [node.outputs[0] for node in graph.get_operations() if node.type == "Placeholder"]


def converts_to_tflite(graph, output):
    options = {"allow_custom_ops": True, "target_ops": {tf.lite.OpsSet.TFLITE_BUILTINS}}
    content = convert.convert_graphdef(graph.as_graph_def(), placeholders(graph), [output], **options)
    return not any(code.customCode for code in schema_py_generated.ModelT.InitFromPackedBuf(content, 0).operatorCodes)


def converts_to_onnx(graph, output):
    import onnxruntime
    from tf2onnx import optimizer, tfonnx

    inputs = [each.name for each in placeholders(graph)]
    converted = tfonnx.process_tf_graph(graph, opset=17, input_names=inputs, output_names=[output.name])
    return bool(onnxruntime.InferenceSession(optimizer.optimize_graph(converted).make_model("op").SerializeToString()))


def verdicts(converts, name):
    """For each type in which a use of the op could be built, whether one converted."""
    found = {}
    for dtype in TYPES if next(graphs(name, tf.float32), None) else (tf.int32,):
        for graph, output in graphs(name, dtype):
            found[dtype.name] = False
            with contextlib.suppress(Exception):
                found[dtype.name] = converts(graph, output)
            if found[dtype.name]:
                break
        if not any(found.values()):
            break
    return found


def opencv_has_layer(name):
    import cv2

    graph = tf.compat.v1.GraphDef(node=[{"name": "x", "op": "Placeholder"}, {"name": "y", "op": name, "input": ["x"]}])
    try:
        net = cv2.dnn.readNetFromTensorflow(np.frombuffer(graph.SerializeToString(), np.uint8))
        net.setInput(np.ones((1, 2, 4, 4), np.float32))
        net.forward()
    except cv2.error as error:
        return "Can't create layer" not in str(error)
    return True


def ask_each(question, names, if_it_dies):
    """An invalid use can abort a reader, so a worker does the asking and is replaced when it dies."""

    def work(sender):
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for name in names[len(answers) :]:
            sender.send(question(name))

    answers = []
    while len(answers) < len(names):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(target=work, args=(sender,))
        worker.start()
        sender.close()
        try:
            while len(answers) < len(names):
                answers.append(receiver.recv())
                print(names[len(answers) - 1], answers[-1], flush=True)
        except EOFError:
            answers.append(if_it_dies)
        worker.join()
    return dict(zip(names, answers, strict=True))


def is_handle(argument):
    return argument.is_ref or argument.type in (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


def plain_ops():
    """The ops that compute tensors from tensors."""
    ops = filter(None, map(op_def_registry.get, sorted({*dir(tf.raw_ops), *real_uses()})))
    ops = (
        op
        for op in ops
        if op.output_arg and not op.deprecation.version and (op.name in real_uses() or not UNPROBED.search(op.name))
    )
    return [op.name for op in ops if op.input_arg and not any(map(is_handle, [*op.input_arg, *op.output_arg]))]


def lacked_types(found):
    return " ".join(name for name, converts in found.items() if not converts) if found.get("float32") else ""


def onnx():
    from tf2onnx import constants, handler, onnx_opset  # noqa: F401  (importing the handlers registers them)

    opsets = handler.tf_op.get_opsets()[constants.ONNX_DOMAIN]
    names = set(
        filter(op_def_registry.get, {name for opset in opsets for name in opset} | set(ONNX_UNREGISTERED.split()))
    )
    found = ask_each(lambda name: verdicts(converts_to_onnx, name), [name for name in plain_ops() if name in names], {})
    return version("tf2onnx"), {name: lacked_types(found.get(name, {})) for name in names}


def tflite():
    found = ask_each(lambda name: verdicts(converts_to_tflite, name), plain_ops(), {})
    taken = {name: lacked_types(each) for name, each in found.items() if any(each.values())}
    return tf.__version__, taken | dict.fromkeys(TFLITE_STRUCTURE.split(), "")


def tfjs():
    package = ROOT / "tests/tfjs/node_modules/@tensorflow/tfjs-converter"
    registers = "".join(path.read_text() for path in package.glob("dist/operations/op_list/*.js"))
    names = filter(op_def_registry.get, re.findall(r"'tfOpName': '(\w+)'", registers))
    return json.loads((package / "package.json").read_text())["version"], dict.fromkeys(names, "")


def opencv():
    # It takes a BatchToSpaceND only as the end of a dilated convolution.
    found = ask_each(opencv_has_layer, plain_ops(), True) | dict.fromkeys(
        ("Const", "Placeholder", "BatchToSpaceND"), True
    )
    return version("opencv-python-headless"), {name: "" for name, has_layer in found.items() if has_layer}


if __name__ == "__main__":
    for reader in (tfjs, opencv, tflite, onnx):
        if reader.__name__ in sys.argv[1:] or not sys.argv[1:]:
            release, ops = reader()
            table = json.loads(TABLE.read_text()) if TABLE.exists() else {}
            table[reader.__name__] = {"release": release, "lacked_types_by_op": ops}
            TABLE.write_text(json.dumps(table, indent=0, sort_keys=True) + "\n")
