"""Running TensorFlow's TFLite converter. This module is imported only in the worker."""

import re
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.convert_phase import ConverterError

from optihost.errors import InputError
from optihost.models.extraction import RESTORE
from optihost.runtimes import Refusal, load_converted
from optihost.runtimes.conversion import tables
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest
from optihost.runtimes.conversion.worker import gist


def convert(request: GraphRequest | SavedRequest, destination: str) -> bool:
    """Returns whether the result writes to a variable."""
    saved = request if isinstance(request, SavedRequest) else _as_saved_model(request)
    converter = tf.lite.TFLiteConverter.from_saved_model(saved.path, [saved.signature], set(saved.tags))
    if isinstance(request, GraphRequest) and request.is_calibrated:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    try:
        content = converter.convert()
    except ConverterError as error:
        raise InputError(_explain(str(error))) from None
    Path(destination).write_bytes(content)
    try:
        load_converted(destination)
    except Refusal as refusal:
        raise InputError(f"LiteRT does not load what the converter made of it: {refusal}") from None
    model = schema.Model.GetRootAs(content)
    codes = {model.OperatorCodes(index).BuiltinCode() for index in range(model.OperatorCodesLength())}
    if schema.BuiltinOperator.HASHTABLE_FIND in codes and schema.BuiltinOperator.HASHTABLE_IMPORT not in codes:
        raise InputError("the converter leaves its lookup tables empty")
    return schema.BuiltinOperator.ASSIGN_VARIABLE in codes


def _as_saved_model(request: GraphRequest) -> SavedRequest:
    """Only from a SavedModel does the converter write a signature, and the code that fills tables and variables."""
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    meta.meta_info_def.tags.append("serve")
    meta.graph_def.ParseFromString(Path(request.path).read_bytes())
    initializers = request.initializers
    if found := tables.contents(meta.graph_def, initializers):
        # The converter drops an initializer that reads a file, and leaves its table empty.
        initializers = [tables.add_import(meta.graph_def, name, *each) for name, each in found.items()]
        initializers += [name for name in request.initializers if name == RESTORE]
        ends = [*request.inputs.values(), *request.outputs.values(), *initializers]
        meta.graph_def.CopyFrom(tables.needed(meta.graph_def, ends))
    if initializers:
        name = "initialize"
        while any(node.name == name for node in meta.graph_def.node):
            name += "_"
        meta.graph_def.node.add(name=name, op="NoOp", input=[f"^{each}" for each in initializers])
        meta.collection_def["saved_model_main_op"].node_list.value.append(name)
    _describe(meta, request)
    folder = Path(request.path).with_name("frozen")
    folder.mkdir(exist_ok=True)
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return SavedRequest(str(folder), ["serve"], request.signature)


def _describe(meta: Any, request: GraphRequest) -> None:
    signature = meta.signature_def[request.signature]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(meta.graph_def, name="")
        for infos, tensors in ((signature.inputs, request.inputs), (signature.outputs, request.outputs)):
            for key, name in tensors.items():
                infos[key].CopyFrom(tf.compat.v1.saved_model.build_tensor_info(graph.get_tensor_by_name(name)))


def _explain(message: str) -> str:
    if ops := re.findall(r"(?m)^(?:TF Select|Custom) ops: (.*)", message):
        return f"TFLite has no builtin for {', '.join(ops)}"
    if "TensorList" in message and ("static" in message or "element_shape" in message):
        return "the TFLite converter needs static shapes inside a loop"
    errors = re.findall(r"error: (?:loc\(.*\): )?(.*)", message)
    return f"the TFLite converter says: {gist(errors[0] if errors else message)}"
