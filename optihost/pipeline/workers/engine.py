"""The worker's side of native plugins and of Grappler's own passes. Only a worker may import it."""

import ctypes
import functools
import importlib.util
import sys
from typing import Any

from google.protobuf import json_format

from optihost.errors import InputError
from optihost.io.formats.protos import Message
from optihost.pipeline.workers import abi, placement
from optihost.pipeline.workers.importing import no_stderr

# The package's own __init__ takes most of the import's seconds, and loads the installed plugins, any of which might
# take the device type. So the package is left empty, and only Grappler's modules are imported.
_package = importlib.util.find_spec("tensorflow")
assert _package
sys.modules.setdefault("tensorflow", importlib.util.module_from_spec(_package))

with no_stderr():
    importlib.import_module("tensorflow.python.pywrap_tensorflow")
    from tensorflow.core.framework import graph_pb2, op_def_pb2, types_pb2
    from tensorflow.core.protobuf import config_pb2, device_properties_pb2, meta_graph_pb2
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.framework import errors_impl, op_def_registry
    from tensorflow.python.grappler import cluster, tf_optimizer


def _examine(path: str) -> tuple[str, list[str]]:
    """A library's device type and the toggles that it turns off. TensorFlow would abort on any fault found here."""
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise InputError(f"cannot be loaded as a shared library: {str(error).removeprefix(f'{path}: ')}") from None
    if not hasattr(library, "TF_InitGraph"):
        raise InputError('does not export TF_InitGraph. In C++, include grappler.h or declare it extern "C".')
    configs, functions = abi.Configs(ctypes.sizeof(abi.Configs)), abi.Functions(ctypes.sizeof(abi.Functions))
    given = abi.Registration(
        ctypes.sizeof(abi.Registration), None, *abi.VERSION, None, ctypes.pointer(configs), ctypes.pointer(functions)
    )
    status = abi.function("TF_NewStatus")()
    abi.InitGraph(("TF_InitGraph", library))(given, status)
    code, message = abi.function("TF_GetCode")(status), abi.function("TF_Message")(status)
    abi.function("TF_DeleteStatus")(status)
    if code:
        raise InputError(f"refused to register: TF_InitGraph gave status {code}: {message.decode(errors='replace')}")
    device_type = ctypes.string_at(given.device_type).decode(errors="replace") if given.device_type else ""
    required = {
        "device_type": device_type,
        "optimizer->optimize_func": functions.optimize_func,
        "struct_size": given.struct_size,
        "optimizer->struct_size": functions.struct_size,
        "optimizer_configs->struct_size": configs.struct_size,
    }
    for field, value in required.items():
        if not value:
            raise InputError(f"has a bad registration: TF_InitGraph must set params->{field}")
    first, *others = abi.TOGGLES
    unwanted = [first] * (getattr(configs, first) == abi.ON) + [n for n in others if getattr(configs, n) == abi.OFF]
    return device_type, unwanted


@functools.cache
def register(path: str) -> tuple[str, list[str], list[bytes]]:
    """Load a plugin. Returns its device type, the toggles that it turns off, and the OpDefs that it has brought."""
    known = _registered_ops().keys()
    for library in abi.libraries():
        ctypes.CDLL(library._name, ctypes.RTLD_GLOBAL)  # a plugin need not be linked to them
    found = _examine(path)
    pywrap_tf_session.TF_LoadPluggableDeviceLibrary(path)
    return *found, [op.SerializeToString() for name, op in sorted(_registered_ops().items()) if name not in known]


def _registered_ops() -> dict[str, Message]:
    buffer = pywrap_tf_session.TF_GetAllOpList()
    listed = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer))
    pywrap_tf_session.TF_DeleteBuffer(buffer)
    return {op.name: op for op in listed.op}


def optimize(request: dict[str, Any]) -> tuple[bytes | None, str | None]:
    """The new graph or None for no change, and the reason if that is for a failure."""
    if "library" in request:
        register(request["library"])
    if not request["preserve"]:
        return None, None  # Grappler refuses a graph of which nothing is wanted
    original = graph_pb2.GraphDef.FromString(request.pop("graph_buf"))
    model = _model(original, request)
    types = placement.place(model.graph_def, request["device_type"], op_def_registry.get)
    config = config_pb2.ConfigProto(allow_soft_placement=True)
    if not request.get("lowers"):
        config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"  # for which If and While stay functional
    always = {"min_graph_nodes": -1, "fail_on_optimizer_errors": True, "disable_tfg_optimizer": True}
    json_format.ParseDict(always | request["rewriter"], config.graph_options.rewrite_options)
    machine = cluster.Cluster(devices=[_device(kind) for kind in sorted({"CPU", *types})])
    try:
        result = tf_optimizer.OptimizeGraph(config, model, verbose=False, cluster=machine)
    except (errors_impl.OpError, ValueError, RuntimeError) as error:
        return None, f"{type(error).__name__}: {error}"
    finally:
        machine.Shutdown()
    changed = placement.restore(result, original, op_def_registry.get)
    return result.SerializeToString(deterministic=True) if changed else None, None


def _model(graph: Message, request: dict[str, Any]) -> Message:
    """Grappler takes feeds from the signatures, fetches from "train_op", and other nodes to keep from any collection."""
    model = meta_graph_pb2.MetaGraphDef(graph_def=graph)
    for name, dtype in request["feeds"].items():
        feed = model.signature_def["feeds"].inputs[name]
        feed.name, feed.dtype = name, dtype or types_pb2.DT_FLOAT
    model.collection_def["train_op"].node_list.value.extend(request["fetch"] or request["preserve"])
    model.collection_def["preserved"].node_list.value.extend(request["preserve"])
    return model


def _device(kind: str) -> Message:
    """A device that is described and not probed, so that the result does not depend on this machine's."""
    device = device_properties_pb2.NamedDevice(name=placement.device(kind))
    described = device.properties
    described.type, described.frequency, described.num_cores = kind, 1000, 8
    described.memory_size, described.bandwidth = 16 << 30, 100_000_000
    if kind == "GPU":
        described.environment.update(architecture="8.0", cuda="12000", cudnn="9000")
    return device
