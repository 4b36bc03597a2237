"""A frozen graph as a SavedModel with one signature. This module is imported only in the worker."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from optihost.models.extraction import RESTORE
from optihost.runtimes.conversion import tables
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest


def as_saved_model(request: GraphRequest | SavedRequest) -> SavedRequest:
    if isinstance(request, SavedRequest):
        return request
    folder = Path(request.path).with_name("frozen")
    if not folder.exists():
        _write(request, folder)
    ends = list(request.inputs), list(request.outputs)
    return SavedRequest(str(folder), ["serve"], request.signature, *ends, request.options)


def _write(request: GraphRequest, folder: Path) -> None:
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    meta.meta_info_def.tags.append("serve")
    meta.graph_def.ParseFromString(Path(request.path).read_bytes())
    initializers = request.initializers
    if found := tables.contents(meta.graph_def, initializers):
        # The TFLite converter drops an initializer that reads a file, and leaves its table empty.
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
    folder.mkdir()
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def _describe(meta: Any, request: GraphRequest) -> None:
    signature = meta.signature_def[request.signature]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(meta.graph_def, name="")
        for infos, tensors in ((signature.inputs, request.inputs), (signature.outputs, request.outputs)):
            for key, name in tensors.items():
                infos[key].CopyFrom(tf.compat.v1.saved_model.build_tensor_info(graph.get_tensor_by_name(name)))
