"""Makes a Python function Grappler's plugin for a device type. That lasts as long as the process, so it has a switch."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p
from typing import Any, TypeAlias

import numba
from numba import types
from numba.extending import intrinsic

from optihost.errors import InputError
from optihost.pipeline.workers import abi

Handler: TypeAlias = Callable[[bytes, list[str], list[str]], bytes | None]
"""Takes a GraphDef, the nodes to preserve and the tensors to fetch. Returns the new graph, or None. It never raises."""

_INIT = "_ZN10tensorflow8grappler15InitGraphPluginEPFvP30TP_OptimizerRegistrationParamsP10TSL_StatusE"
_CREATE_OPTIMIZERS = (
    "_ZN10tensorflow8grappler28PluginGraphOptimizerRegistry16CreateOptimizersERKSt3setINSt7__cxx1112basic_string"
    "IcSt11char_traitsIcESaIcEEESt4lessIS8_ESaIS8_EE"
)
_OK, _UNCHANGED = 0, 10  # Grappler reads the status ABORTED as "did nothing"


class _Returned(ctypes.Structure):
    """Room for a C++ result. A structure of this size is returned through a hidden pointer, as those are."""

    _fields_ = (("words", c_size_t * 3),)


class Registration:
    def __init__(self, device_type: str, handler: Handler) -> None:
        register = abi.function(_INIT, _Returned, abi.InitGraph)
        if _is_taken(device_type):
            raise InputError(
                f"another Grappler plugin is registered for {device_type} in this process, and TensorFlow allows only "
                "one for a device type. Instead of loading it into TensorFlow, give its library in `plugins`."
            )
        self.switch = c_int(0)
        self._handler = handler
        self._device_type = ctypes.create_string_buffer(device_type.encode())
        self._callback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)(self._optimize)
        self._entries = _compile(self.switch, self._callback, self._device_type)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # TensorFlow's threads may outlive the interpreter
        register(abi.InitGraph(self._fill))
        if not _is_taken(device_type):
            raise InputError("this build of TensorFlow refused to register a Grappler plugin")

    def _fill(self, given: Any, status: int) -> None:
        given.contents.device_type = ctypes.addressof(self._device_type)
        functions = given.contents.optimizer.contents
        functions.create_func, functions.optimize_func = (entry.address for entry in self._entries)
        functions.destroy_func = ctypes.cast(ctypes.CDLL(None).free, c_void_p)

    def _optimize(self, graph: int, item: int, result: int, status: int) -> None:
        given = abi.Buffer.from_address(graph)
        data = ctypes.string_at(given.data, given.length)
        answer = self._handler(data, sorted(_names("NodesToPreserve", item)), _names("FetchNodes", item))
        if answer is not None:
            # TensorFlow frees the copy, with a function that is not Python's.
            copy = abi.function("TF_NewBufferFromString")(answer, len(answer))
            ctypes.memmove(result, copy, ctypes.sizeof(abi.Buffer))
            copy.contents.data_deallocator = None
            abi.function("TF_DeleteBuffer")(copy)
            abi.function("TF_SetStatus")(status, _OK, b"")


def _compile(switch: c_int, callback: Any, text: Any) -> tuple[Any, Any]:
    """The functions that Grappler calls. They are machine code so that, switched off, they never enter Python.

    Waiting for the interpreter's lock could deadlock a thread of TensorFlow's, and at exit would abort the process.
    """
    set_status = abi.function("TF_SetStatus")
    calloc = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_size_t)(("calloc", ctypes.CDLL(None)))
    switch_at, empty_at = ctypes.addressof(switch), ctypes.addressof(text) + len(text) - 1
    compiled: Any = numba.cfunc

    def create() -> Any:
        return calloc(1, 1)

    def optimize(state: Any, graph: Any, item: Any, result: Any, status: Any) -> None:
        set_status(status, _UNCHANGED, _pointer(empty_at))
        # Grappler creates a state for each graph, and goes through its passes twice. Only the first time counts.
        was_called = numba.carray(state, 1, types.uint8)
        if not was_called[0] and numba.carray(_pointer(switch_at), 1, types.intc)[0]:
            callback(graph, item, result, status)
        was_called[0] = 1

    return compiled(types.voidptr())(create), compiled(types.void(*[types.voidptr] * 5))(optimize)


def _as_pointer(context: Any, address: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], target.get_value_type(types.voidptr))

    return types.voidptr(types.intp), generate


_pointer: Any = intrinsic(_as_pointer)


def _is_taken(device_type: str) -> bool:
    """TensorFlow aborts on a second registration, and only C++ can ask it: with a std::set of one std::string.

    The symbol's name fixes their layout as libstdc++'s. The optimizer that the answer may hold is a few bytes lost.
    """
    create = abi.function(_CREATE_OPTIMIZERS, _Returned, c_void_p)
    name = ctypes.create_string_buffer(device_type.encode())
    tree, leaf = (c_size_t * 6)(), (c_size_t * 8)()
    header, root = ctypes.addressof(tree) + ctypes.sizeof(c_size_t), ctypes.addressof(leaf)
    tree[:] = [0, 0, root, root, root, 1]  # comparator, colour, root, first, last, count
    leaf[:6] = [1, header, 0, 0, ctypes.addressof(name), len(name) - 1]  # colour, parent, left, right, text, length
    begin, end, _ = create(tree).words
    return bool(begin != end)


def _names(which: str, item: int) -> list[str]:
    status = abi.function("TF_NewStatus")()
    count, size = c_int(), c_size_t()
    abi.function(f"TF_Get{which}ListSize")(item, ctypes.byref(count), ctypes.byref(size), status)
    starts, lengths = (c_void_p * count.value)(), (c_size_t * count.value)()
    storage = ctypes.create_string_buffer(size.value)
    abi.function(f"TF_Get{which}List")(item, starts, lengths, count, storage, size, status)
    abi.function("TF_DeleteStatus")(status)
    return [ctypes.string_at(start, length).decode() for start, length in zip(starts, lengths, strict=True)]
