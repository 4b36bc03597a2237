"""Runs a model through TensorFlow's C++ loader, as TensorFlow Serving does. Nothing checks the shape of a feed."""

import ctypes
import functools
import os
import tempfile
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

v1 = tf.compat.v1
_STRING_BYTES = 24
_PROTOTYPES = {
    "TF_NewStatus": (c_void_p,),
    "TF_DeleteStatus": (None, c_void_p),
    "TF_GetCode": (c_int, c_void_p),
    "TF_Message": (c_char_p, c_void_p),
    "TF_NewGraph": (c_void_p,),
    "TF_DeleteGraph": (None, c_void_p),
    "TF_NewSessionOptions": (c_void_p,),
    "TF_SetConfig": (None, c_void_p, c_char_p, c_size_t, c_void_p),
    "TF_LoadSessionFromSavedModel": (c_void_p, c_void_p, c_void_p, c_char_p, c_void_p, c_int, *[c_void_p] * 3),
    "TF_DeleteSession": (None, c_void_p, c_void_p),
    "TF_GraphOperationByName": (c_void_p, c_void_p, c_char_p),
    "TF_SessionRun": (None, *[c_void_p] * 4, c_int, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p),
    "TF_AllocateTensor": (c_void_p, c_int, c_void_p, c_int, c_size_t),
    "TF_DeleteTensor": (None, c_void_p),
    "TF_TensorData": (c_void_p, c_void_p),
    "TF_TensorType": (c_int, c_void_p),
    "TF_NumDims": (c_int, c_void_p),
    "TF_Dim": (c_int64, c_void_p, c_int),
    "TF_StringInit": (None, c_void_p),
    "TF_StringCopy": (None, c_void_p, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (c_void_p, c_void_p),
    "TF_StringGetSize": (c_size_t, c_void_p),
}


class Refused(Exception):
    """The error that a server would send back."""


class _Port(ctypes.Structure):
    _fields_ = (("node", c_void_p), ("index", c_int))


@functools.cache
def _library():
    library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _checked(function, *arguments):
    c = _library()
    status = c.TF_NewStatus()
    result = function(*arguments, status)
    code, message = c.TF_GetCode(status), c.TF_Message(status)
    c.TF_DeleteStatus(status)
    if code:
        raise Refused(" ".join(message.decode(errors="replace").split()))
    return result


def _config(grappler):
    config = v1.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    if not grappler:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config.SerializeToString()


@functools.cache
def _options(grappler):
    options, config = _library().TF_NewSessionOptions(), _config(grappler)
    _checked(_library().TF_SetConfig, options, config, len(config))
    return options


def _to_tensor(array):
    c, array = _library(), np.asarray(array, order="C")
    is_text = array.dtype == object
    size = array.size * _STRING_BYTES if is_text else array.nbytes
    dtype = tf.string if is_text else tf.as_dtype(array.dtype)
    tensor = c.TF_AllocateTensor(dtype.as_datatype_enum, (c_int64 * array.ndim)(*array.shape), array.ndim, size)
    data = c.TF_TensorData(tensor)
    if is_text:
        for index, text in enumerate(array.flat):
            c.TF_StringInit(data + index * _STRING_BYTES)
            c.TF_StringCopy(data + index * _STRING_BYTES, text, len(text))
    elif size:
        ctypes.memmove(data, array.ctypes.data, size)
    return tensor


def _to_array(tensor):
    c = _library()
    dtype, data = tf.as_dtype(c.TF_TensorType(tensor)), c.TF_TensorData(tensor)
    array = np.empty([c.TF_Dim(tensor, axis) for axis in range(c.TF_NumDims(tensor))], dtype.as_numpy_dtype)
    if dtype == tf.string:
        for index in range(array.size):
            text = data + index * _STRING_BYTES
            array.flat[index] = ctypes.string_at(c.TF_StringGetDataPointer(text), c.TF_StringGetSize(text))
    elif array.size:
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
    c.TF_DeleteTensor(tensor)
    return array


def read(folder):
    return SavedModel.FromString(Path(folder, "saved_model.pb").read_bytes())


def all_nodes(saved):
    graph = saved.meta_graphs[0].graph_def
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def save_graph(content, inputs, outputs, initializer, folder):
    """Write a GraphDef as a SavedModel. `inputs` and `outputs` give a tensor's name for each key."""
    saved = SavedModel()
    meta = saved.meta_graphs.add(graph_def=v1.GraphDef.FromString(content))
    meta.meta_info_def.tags.append("serve")
    signature = meta.signature_def["serving_default"]
    for side, names in (signature.inputs, inputs), (signature.outputs, outputs):
        for key, name in names.items():
            side[key].name = name
    if any(node.name == initializer for node in meta.graph_def.node):
        meta.collection_def["saved_model_main_op"].node_list.value.append(initializer)
    folder.mkdir()
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


class Server:
    """A loaded SavedModel. Unless `grappler` is set, it is run exactly as it is written."""

    def __init__(self, folder, grappler=False):
        c, self.saved = _library(), read(folder)
        signature = self.saved.meta_graphs[0].signature_def["serving_default"]
        self.inputs, self.outputs = (
            {key: side[key].name for key in sorted(side)} for side in (signature.inputs, signature.outputs)
        )
        for node in all_nodes(self.saved):
            if node.op.endswith("PartitionedCall") and not grappler:  # a call ignores the session's configuration
                node.attr["config_proto"].s = _config(grappler)
        self._copy = tempfile.TemporaryDirectory(dir=folder.parent)
        Path(self._copy.name, "saved_model.pb").write_bytes(self.saved.SerializeToString())
        for part in folder.iterdir():
            if part.is_dir():
                Path(self._copy.name, part.name).symlink_to(part)
        self._graph, tags, path = c.TF_NewGraph(), (c_char_p * 1)(b"serve"), os.fsencode(self._copy.name)
        self._session = _checked(
            c.TF_LoadSessionFromSavedModel, _options(grappler), None, path, tags, 1, self._graph, None
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _checked(_library().TF_DeleteSession, self._session)
        _library().TF_DeleteGraph(self._graph)
        self._copy.cleanup()

    def _ports(self, side, keys):
        ports = []
        for key in keys:
            node, _, index = side.get(key, "").partition(":")
            if not (found := _library().TF_GraphOperationByName(self._graph, node.encode())):
                raise Refused(f"the model has no tensor for {key!r}")
            ports.append(_Port(found, int(index or 0)))
        return (_Port * len(ports))(*ports)

    def run(self, feeds, keys):
        """The outputs of these keys. Raises Refused."""
        c, fed, fetched = _library(), self._ports(self.inputs, feeds), self._ports(self.outputs, keys)
        given, results = (c_void_p * len(fed))(*map(_to_tensor, feeds.values())), (c_void_p * len(fetched))()
        try:
            arguments = (fed, given, len(fed), fetched, results, len(fetched), None, 0, None)
            _checked(c.TF_SessionRun, self._session, None, *arguments)
        finally:
            for tensor in given:
                c.TF_DeleteTensor(tensor)
        return dict(zip(keys, map(_to_array, results), strict=True))

    def needs(self, key):
        """The inputs without which an output cannot be fetched."""

        def node_of(name):
            return name.lstrip("^").partition(":")[0]

        nodes = {node.name: node for node in self.saved.meta_graphs[0].graph_def.node}
        pending, seen = [node_of(self.outputs[key])], set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += map(node_of, nodes[name].input)
        return [each for each, name in self.inputs.items() if node_of(name) in seen]
