"""Running tf2onnx. This module is imported only in the worker."""

import contextlib
import json
import logging
import math
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import shape_inference, tf_loader, tf_utils, tfonnx, utils

from optihost.errors import InputError
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.models.wording import listed
from optihost.pipeline.options import Conversion
from optihost.runtimes import Refusal, load_converted
from optihost.runtimes.conversion import tables
from optihost.runtimes.conversion.onnx_forms import (
    comparisons,
    guards,
    integers,
    marks,
    reshapes,
    rewriting,
    scopes,
    storage,
)
from optihost.runtimes.conversion.onnx_forms.making import Maker
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.conversion.worker import gist
from optihost.runtimes.onnx import CHANNELS_FIRST, channels_first_order

OPSET = 18
"""The default, which is also the last that tf2onnx writes."""
_OLDEST_OPSET = 11

_LARGE, _HUGE = 2**14, 2**22
_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_WEIGHT_READERS = ("Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "GRU", "LSTM", "MatMul")

# tf2onnx takes an input of unknown rank for a scalar, and would then fold its Shape and its Rank to wrong values.
# It also gives one branch of a SelectV2 the shape of the other, though they may broadcast.
_infer_shape = shape_inference.infer_shape_for_op
shape_inference.infer_shape_for_op = lambda op: op.type not in ("Placeholder", "SelectV2") and _infer_shape(op)
scopes.keep_apart()


def _floor_mod(graph: Any, node: Any, name: str, arguments: Any) -> Any:
    """tf2onnx writes x - floor(x / y) * y, which is off by a whole divisor where the quotient rounds up."""
    make, (x, y) = Maker(graph), node.input
    if make.kind(x).kind != "f":
        node.type = "Mod"
        return node
    remainder, zero = make("Mod", x, y, fmod=1), make.constant(0, make.kind(x))
    has_other_sign = make("Less", make("Mul", remainder, make("Sign", y)), zero)
    node.type = "Where"
    graph.replace_inputs(node, [has_other_sign, make("Add", remainder, y), remainder])
    return node


_HANDLERS = {"ClipByValue": comparisons.clip, "FloorMod": _floor_mod, "TopKV2": comparisons.top_k}


def _choose_floats(graph: Any, nodes: list[Any]) -> list[Any]:
    """Else tf2onnx writes a choice as a weighted sum, which a NaN or an infinity spoils even where it is not chosen."""
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) in _FLOATS:
            node.set_attr("handles_nan", True)
    return nodes


def _relabel_einsums(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx puts an equation in lower case, which makes one label of "a" and "A"."""
    for node in nodes:
        if node.type == "Einsum" and not (equation := node.get_attr_str("equation")).islower():
            labels = dict(zip(dict.fromkeys(filter(str.isalpha, equation)), string.ascii_lowercase, strict=False))
            node.set_attr("equation", equation.translate(str.maketrans(labels)))
    return nodes


def _transpose_any_rank(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx ignores a product's flag to transpose an operand whose rank it does not know."""
    for node in [each for each in nodes if each.type.startswith(("MatMul", "BatchMatMul"))]:
        for index, flag in enumerate(("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")):
            if node.get_attr_value(flag) and graph.get_shape(x := node.input[index]) is None:
                turned = graph.make_node("Einsum", [x], {"equation": "...ij->...ji"}, dtypes=[graph.get_dtype(x)])
                graph.replace_input(node, x, turned.output[0], index)
                node.set_attr(flag, 0)
    return list(graph.get_nodes())


def convert(request: GraphRequest | SavedRequest, destination: str) -> None:
    options, narrow_types = request.options, set[DType]()
    opset = options.opset or OPSET
    if options.opset and opset not in range(_OLDEST_OPSET, (newest := _newest_opset(destination)) + 1):
        raise InputError(f"--opset takes {_OLDEST_OPSET} to {newest} with this ONNX Runtime, not {opset}")
    if isinstance(request, SavedRequest):
        graph, inputs, outputs, filled, names = tf_loader.from_saved_model(
            request.path, None, None, request.tags or "", [request.signature],
            return_initialized_tables=True, return_tensors_to_rename=True,
        )  # fmt: skip
    else:
        inputs, outputs = list(request.inputs.values()), list(request.outputs.values())
        graph = Graph.load(request.path)
        narrow_types = storage.widen(graph)
        rewriting.rewrite(graph, inputs + outputs, request.initializers, opset, options.onnxruntime_ops)
        graph = tf.compat.v1.GraphDef.FromString(graph.to_bytes())
        names = {tensor: key for key, tensor in (*request.inputs.items(), *request.outputs.items())}
        found = tables.contents(graph, request.initializers)
        filled = {node.attr["shared_name"].s: found[node.name] for node in graph.node if node.name in found}
        graph = tables.needed(graph, inputs + outputs) if request.initializers else graph
        # tf2onnx finds a recurrent layer in the form that Grappler leaves. Elsewhere Grappler only costs memory.
        if graph.library.function or any(node.op in ("Switch", "Enter") for node in graph.node):
            with tf.Graph().as_default():
                graph = tf_loader.tf_optimize(inputs, outputs, graph)
            _forget_moved_shapes(graph)
        for node in _node_defs(graph):
            marks.declare_shapes(node)
    model = _translate(
        graph, options, input_names=inputs, output_names=outputs, tensors_to_rename=names, initialized_tables=filled
    )
    del graph
    if narrow_types:
        storage.narrow(model.graph, narrow_types)
    for ends, keys in ((model.graph.input, list(request.inputs)), (model.graph.output, list(request.outputs))):
        ends.sort(key=lambda end, keys=keys: keys.index(end.name) if end.name in keys else len(keys))
    onnx.save(model, destination)
    del model
    try:
        load_converted(destination)
    except Refusal as refusal:
        raise InputError(f"ONNX Runtime does not load what tf2onnx made of it: {refusal}") from None


def _newest_opset(scratch: str) -> int:
    """The package onnx is often ahead of ONNX Runtime, which tells what it reads only by loading a file."""
    make = onnx.helper
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in "xy")
    graph = make.make_graph([make.make_node("Identity", ["x"], ["y"])], "trial", [x], [y])
    for opset in range(onnx.defs.onnx_opset_version(), OPSET, -1):
        onnx.save(make.make_model_gen_version(graph, opset_imports=[make.make_opsetid("", opset)]), scratch)
        with contextlib.suppress(Refusal):
            load_converted(scratch)
            return opset
    return OPSET


def _node_defs(graph: Any) -> list[Any]:
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def _forget_moved_shapes(graph: Any) -> None:
    """Grappler swaps the operands of nested sums and products to join their constants, and leaves their old shapes."""
    for node in _node_defs(graph):
        if node.op in ("Add", "AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Div"):
            node.attr.pop("_output_shapes", None)


class _UnconvertedOps(logging.Handler):
    """tf2onnx only logs the ops that it cannot convert, and leaves them in its result."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.ops: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        arguments: Any = record.args
        if str(record.msg).startswith("Tensorflow op ["):
            self.ops.setdefault(arguments[1], f"node {arguments[0]!r}")
        elif str(record.msg).startswith("Failed to convert node") and record.exc_info:
            op = arguments[1].__self__.__name__ if hasattr(arguments[1], "__self__") else "an op"
            self.ops.setdefault(op, f"node {arguments[0]!r}: {gist(str(record.exc_info[1]))}")


def _translate(graph: Any, options: Conversion, **settings: Any) -> Any:
    opset = options.opset or OPSET
    # With its weights taken out, the graph is cheap to copy, which TensorFlow and tf2onnx do many times.
    weights = tf_utils.compress_graph_def(graph)
    unconverted, log = _UnconvertedOps(), logging.getLogger("tf2onnx")
    utils.INTERNAL_NAME = 100  # the counter behind its nodes' names, so that each run gives the same names
    log.addHandler(unconverted)
    try:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(graph, name="")
            converted = tfonnx.process_tf_graph(
                imported,
                continue_on_error=True,
                opset=min(opset, OPSET),
                custom_rewriter=[
                    _choose_floats,
                    _relabel_einsums,
                    _transpose_any_rank,
                    reshapes.keep_zeros,
                    marks.unpack,
                ],
                custom_op_handlers={op: (handler, []) for op, handler in _HANDLERS.items()},
                const_node_values=weights,
                **settings,
            )
    except Exception:
        if not unconverted.ops:
            raise
    finally:
        log.removeHandler(unconverted)
    if unconverted.ops:
        found = ", ".join(f"{op} ({where})" for op, where in unconverted.ops.items())
        raise InputError(f"tf2onnx cannot convert {found}")
    del weights
    _put_channels_first(converted, options.channels_first)
    guards.add(converted)
    held = _take_weights(converted)
    converted = reshapes.optimized(converted)
    integers.make_exact(converted)
    model = _at_opset(converted.make_model("converted by optihost"), opset)
    del converted
    if options.channels_first:
        model.metadata_props.add(key=CHANNELS_FIRST, value=json.dumps(options.channels_first))
    inputs = [each for each in model.graph.input if each.name not in held]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    while held:
        name, array = held.popitem()
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def _put_channels_first(graph: Any, names: Sequence[str]) -> None:
    """The transposes that this adds cancel those around the convolutions."""
    for name in dict.fromkeys(names):
        ends = list(dict.fromkeys([*graph.input_names, *graph.outputs]))
        if name not in ends:
            raise InputError(f"--channels-first names {name!r}, but the inputs and outputs are {listed(ends, 10)}")
        shape = graph.get_shape(name)
        if shape is None or len(shape) < 3:
            raise InputError(f"--channels-first needs three or more axes, and {name!r} is not known to have them")
        order = channels_first_order(len(shape))
        if name in graph.input_names:
            turned = graph.insert_new_node_on_output("Transpose", name, perm=np.argsort(order).tolist())
            graph.set_shape(turned.output[0], shape)
        else:
            end = graph.get_node_by_output(name)  # tf2onnx puts an Identity before each output
            turned = graph.insert_new_node_on_input(end, "Transpose", end.input[0], perm=order)
            graph.set_shape(turned.output[0], [shape[axis] for axis in order])
        graph.set_shape(name, [shape[axis] for axis in order])


def _at_opset(model: Any, opset: int) -> Any:
    """The model at that opset, with the domains that its ops need."""
    domains = {node.domain for node in _all_nodes(model.graph)}
    needed = [
        onnx.helper.make_opsetid(each, 1) for each in (marks.RUNTIME_DOMAIN, marks.LATER_DOMAIN) if each in domains
    ]
    model.opset_import.extend(needed)
    if opset <= OPSET:
        return model
    model = onnx.version_converter.convert_version(model, opset)
    for node in _all_nodes(model.graph):
        node.domain = node.domain.removeprefix(marks.LATER_DOMAIN)
    imports = [each for each in model.opset_import if each.domain != marks.LATER_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(imports)
    model.ir_version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return model


def _all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _take_weights(graph: Any) -> dict[str, Any]:
    """Turn the large constants into inputs, and return their values.

    tf2onnx's optimizers copy each constant dozens of times, and protobuf frees no copy until the end.
    """
    held = {}
    for node in [each for each in graph.get_nodes() if each.is_const() and each.output[0] not in graph.outputs]:
        name = node.output[0]
        size = math.prod(graph.get_shape(name) or ())
        # A smaller one that still has to be transposed or cast is left for the optimizers to fold.
        if size >= _HUGE or (
            size >= _LARGE and all(each.type in _WEIGHT_READERS for each in graph.find_output_consumers(name))
        ):
            held[name], dtype = node.get_tensor_value(as_list=False), graph.get_dtype(name)
            graph.remove_node(node.name)
            graph.add_graph_input(name, dtype, list(held[name].shape))
    return held
