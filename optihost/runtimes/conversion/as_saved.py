"""A frozen graph as a SavedModel with one signature. This module is imported only in the worker."""

import re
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
    others = tuple(map(as_saved_model, request.others))
    return SavedRequest(str(folder), ["serve"], request.signature, *ends, request.options, others)


def _write(request: GraphRequest, folder: Path) -> None:
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    meta.meta_info_def.tags.append("serve")
    meta.graph_def.ParseFromString(Path(request.path).read_bytes())
    for body in (meta.graph_def.node, *(each.node_def for each in meta.graph_def.library.function)):
        for node in body:
            # They have one kernel. Only by the older does the TFLite converter know a quantization-aware model.
            node.op = node.op.replace("QuantizeAndDequantizeV4", "QuantizeAndDequantizeV2")
    initializers = request.initializers
    if found := tables.contents(meta.graph_def, initializers):
        # The TFLite converter drops an initializer that reads a file, and leaves its table empty.
        initializers = [tables.add_import(meta.graph_def, name, *each) for name, each in found.items()]
        initializers += [name for name in request.initializers if name == RESTORE]
        sides = (side for each in (request, *request.others) for side in (each.inputs, each.outputs))
        ends = [tensor for side in sides for tensor in side.values()]
        meta.graph_def.CopyFrom(tables.needed(meta.graph_def, [*ends, *initializers]))
    if initializers:
        name = "initialize"
        while any(node.name == name for node in meta.graph_def.node):
            name += "_"
        meta.graph_def.node.add(name=name, op="NoOp", input=[f"^{each}" for each in initializers])
        meta.collection_def["saved_model_main_op"].node_list.value.append(name)
    _describe(meta, request)
    _rename_lookalikes(meta)
    folder.mkdir()
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def _rename_lookalikes(meta: Any) -> None:
    """TensorFlow's loader loses a node whose name differs from another's only in case, as "mean" does from "Mean"."""
    taken, seen, renamed = {node.name.lower() for node in meta.graph_def.node}, set[str](), dict[str, str]()
    for node in meta.graph_def.node:
        if (name := node.name).lower() in seen:
            while name.lower() in taken:
                name += "_"
            taken.add(name.lower())
            renamed[node.name], node.name = name, name
        seen.add(name.lower())
    if not renamed:
        return

    def new(tensor: str) -> str:
        return re.sub(r"[^^:]+", lambda found: renamed.get(found[0], found[0]), tensor, count=1)

    for node in meta.graph_def.node:
        node.input[:] = list(map(new, node.input))
        node.attr.pop("_class", None)  # it names nodes, for the sake of devices
    for signature in meta.signature_def.values():
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            info.name = new(info.name)
    for collection in meta.collection_def.values():
        collection.node_list.value[:] = list(map(new, collection.node_list.value))


def _describe(meta: Any, request: GraphRequest) -> None:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(meta.graph_def, name="")
        for each in (request, *request.others):
            signature = meta.signature_def[each.signature]
            for infos, tensors in ((signature.inputs, each.inputs), (signature.outputs, each.outputs)):
                for key, name in tensors.items():
                    infos[key].CopyFrom(tf.compat.v1.saved_model.build_tensor_info(graph.get_tensor_by_name(name)))
