"""Running tf2onnx. This module is imported only in the worker."""

import logging
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx import tf_loader, tf_utils

from optihost.conversion import tables
from optihost.conversion.requests import GraphRequest, SavedRequest
from optihost.conversion.worker import gist
from optihost.errors import InputError
from optihost.runtimes import Refusal, load_converted

OPSET = 18


def convert(request: GraphRequest | SavedRequest, destination: str) -> None:
    if isinstance(request, SavedRequest):
        graph, inputs, outputs, filled, names = tf_loader.from_saved_model(
            request.path, None, None, request.tags or "", [request.signature],
            return_initialized_tables=True, return_tensors_to_rename=True,
        )  # fmt: skip
    else:
        graph = tf.compat.v1.GraphDef.FromString(Path(request.path).read_bytes())
        inputs, outputs = list(request.inputs.values()), list(request.outputs.values())
        names = {tensor: key for key, tensor in (*request.inputs.items(), *request.outputs.items())}
        found = tables.contents(graph, request.initializers)
        filled = {node.attr["shared_name"].s: found[node.name] for node in graph.node if node.name in found}
        graph = tables.needed(graph, inputs + outputs) if request.initializers else graph
        # tf2onnx finds a recurrent layer in the form that Grappler leaves. Elsewhere Grappler only costs memory.
        if graph.library.function or any(node.op in ("Switch", "Enter") for node in graph.node):
            with tf.Graph().as_default():
                graph = tf_loader.tf_optimize(inputs, outputs, graph)
    model = _translate(
        graph, input_names=inputs, output_names=outputs, tensors_to_rename=names, initialized_tables=filled
    )
    del graph
    onnx.save(model, destination)
    del model
    try:
        load_converted(destination)
    except Refusal as refusal:
        raise InputError(f"ONNX Runtime does not load what tf2onnx made of it: {refusal}") from None


class _Complaints(logging.Handler):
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


def _translate(graph: Any, **settings: Any) -> Any:
    # With its weights taken out, the graph is cheap to copy, which TensorFlow and tf2onnx do many times.
    weights = tf_utils.compress_graph_def(graph)
    complaints, log = _Complaints(), logging.getLogger("tf2onnx")
    tf2onnx.utils.INTERNAL_NAME = 1  # the counter behind its nodes' names, so that each run gives the same names
    log.addHandler(complaints)
    try:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(graph, name="")
            converted = tf2onnx.tfonnx.process_tf_graph(
                imported, continue_on_error=True, opset=OPSET, const_node_values=weights, **settings
            )
    except Exception:
        if not complaints.ops:
            raise
    finally:
        log.removeHandler(complaints)
    if complaints.ops:
        found = ", ".join(f"{op} ({where})" for op, where in complaints.ops.items())
        raise InputError(f"tf2onnx cannot convert {found}")
    # To survive an optimizer's failure, tf2onnx copies the whole model before each one.
    is_small = sum(map(len, weights.values())) < 2**25
    del weights
    return tf2onnx.optimizer.optimize_graph(converted, catch_errors=is_small).make_model("converted by optihost")
