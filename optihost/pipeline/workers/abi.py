"""Grappler's C interface, as declared in TensorFlow's c/experimental/grappler/grappler.h, for ctypes."""

import ctypes
import functools
import sys
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from optihost.errors import InputError

OFF, ON = 1, 2
VERSION = (0, 0, 1)
TOGGLES = (
    *("disable_model_pruning", "implementation_selector", "function_optimization", "common_subgraph_elimination"),
    *("arithmetic_optimization", "debug_stripper", "constant_folding", "shape_optimization", "auto_mixed_precision"),
    *("auto_mixed_precision_onednn_bfloat16", "auto_mixed_precision_mkl", "pin_to_host_optimization"),
    *("layout_optimizer", "remapping", "loop_optimization", "dependency_optimization", "auto_parallel"),
    *("memory_optimization", "scoped_allocator_optimization"),
)
_HEAD = (("struct_size", c_size_t), ("ext", c_void_p))


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("data_deallocator", c_void_p))


class Configs(ctypes.Structure):
    _fields_ = (*_HEAD, *((name, c_int) for name in TOGGLES))


class Functions(ctypes.Structure):
    _fields_ = (*_HEAD, ("create_func", c_void_p), ("optimize_func", c_void_p), ("destroy_func", c_void_p))


class Registration(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        *((f"{part}_version", c_int32) for part in ("major", "minor", "patch")),
        ("device_type", c_void_p),
        ("optimizer_configs", POINTER(Configs)),
        ("optimizer", POINTER(Functions)),
    )


InitGraph = ctypes.CFUNCTYPE(None, POINTER(Registration), c_void_p)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "TF_NewStatus": (c_void_p,),
    "TF_DeleteStatus": (None, c_void_p),
    "TF_SetStatus": (None, c_void_p, c_int, c_void_p),
    "TF_GetCode": (c_int, c_void_p),
    "TF_Message": (c_char_p, c_void_p),
    "TF_NewBufferFromString": (POINTER(Buffer), c_char_p, c_size_t),
    "TF_DeleteBuffer": (None, POINTER(Buffer)),
    **{
        f"TF_Get{which}List{suffix}": (None, c_void_p, *rest, c_void_p)
        for which in ("NodesToPreserve", "FetchNodes")
        for suffix, rest in (("Size", (c_void_p, c_void_p)), ("", (c_void_p, c_void_p, c_int, c_void_p, c_size_t)))
    },
}


@functools.cache
def libraries() -> list[ctypes.CDLL]:
    """The shared libraries that importing TensorFlow has loaded."""
    folder = Path(str(sys.modules["tensorflow"].__file__)).parent
    found = (next(iter(sorted(folder.glob(f"libtensorflow_{part}.*"))), None) for part in ("framework", "cc"))
    return [ctypes.CDLL(str(path)) for path in found if path]


def function(symbol: str, *signature: Any) -> Any:
    """One of TensorFlow's functions. The signature is its result's type and then its arguments'."""
    for library in libraries():
        if hasattr(library, symbol):
            return ctypes.CFUNCTYPE(*signature or _SIGNATURES[symbol])((symbol, library))
    raise InputError(
        f"this build of TensorFlow lacks Grappler's plugin entry point: it does not export {symbol}. "
        "The Linux wheels do. Elsewhere, export the model and use optihost.optimize."
    )
