"""Calling a compiled kernel without numba, which takes most of a second to import.

A kernel's entry point takes a *frame*: 64-bit words that hold each integer argument, and each array's address and sizes.
"""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Kinds: TypeAlias = tuple[Any, ...]
"""For each argument: int, bool, an `ArrayKind`, a `TablesKind`, or None for anything else."""
ArrayKind: TypeAlias = tuple[str, int, bool]
"""An array's type code, its rank, and whether it may be written."""

_WORDS = [struct.Struct(f"{count}q").pack for count in range(66)]
_INT32 = np.dtype("i")
_first_byte = ctypes.c_char.from_buffer
_described: dict[tuple[Any, ...], tuple[Any, bytes, list[Any]]] = {}


class Code(NamedTuple):
    symbol: str
    results: str
    """The `struct` format of what the kernel returns, in words. It is empty for None, and in brackets for a tuple."""
    object_file: bytes


def describe(arguments: tuple[Any, ...]) -> tuple[Kinds, bytes]:
    """What the machine code is specialized for, and the frame to call it with."""
    kinds, frame = [], b""
    for argument in arguments:
        kind: Any = type(argument)
        if kind is np.ndarray:
            kind, words = _array(argument)
        elif kind is int or kind is bool:
            words = _WORDS[1](argument)
        elif isinstance(argument, tuple):
            kind, words = _tables(argument)
        elif isinstance(argument, np.signedinteger | np.bool_):
            kind, words = bool if kind is np.bool_ else int, _WORDS[1](int(argument))
        else:
            kind, words = None, b""
        kinds.append(kind)
        frame += words
    return tuple(kinds), frame


def _array(array: Any) -> tuple[ArrayKind | None, bytes]:
    flags, dtype, rank = array.flags, array.dtype, array.ndim
    if dtype is _INT32 and flags.carray and array.size:  # the usual kind, told quickly
        return ("i", rank, True), _WORDS[1 + rank](ctypes.addressof(_first_byte(array)), *array.shape)
    if not (flags.c_contiguous and flags.aligned and dtype.isbuiltin == 1 and dtype.kind in "biuf"):
        return None, b""
    # Of the two ways to an address, the first is several times as quick.
    is_writable = flags.writeable
    address = ctypes.addressof(_first_byte(array)) if is_writable and array.size else array.ctypes.data
    return (dtype.char, rank, is_writable), _WORDS[1 + rank](address, *array.shape)


def _tables(tables: tuple[Any, ...]) -> tuple[Any, bytes]:
    """The same tables come again and again, so their description is kept for as long as all of them live."""
    key = (type(tables), *map(id, tables))
    if found := _described.get(key):
        return found[0], found[1]
    parts = [_array(each) if type(each) is np.ndarray else (None, b"") for each in tables]
    if not hasattr(tables, "_fields") or any(kind is None for kind, _ in parts):
        return None, b""
    kind, words = _shared(type(tables), tuple(kind for kind, _ in parts)), b"".join(words for _, words in parts)
    forget = functools.partial(_described.pop, key)
    _described[key] = kind, words, [weakref.ref(each, forget) for each in tables]
    return kind, words


class TablesKind:
    """A named tuple's class and its arrays' kinds. There is one object for each, so that it is quick to look up."""

    def __init__(self, tuple_class: Any, arrays: tuple[ArrayKind, ...]) -> None:
        self.tuple_class, self.arrays = tuple_class, arrays

    def __repr__(self) -> str:
        return f"{self.tuple_class.__name__}{self.tuple_class._fields}{self.arrays}"


_shared = functools.cache(TablesKind)


@functools.cache
def target_machine() -> Any:
    """Any processor of this architecture, so that a cache may be shared, or built into an image."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    return target.create_target_machine(opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    from llvmlite import binding

    return binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())


def can_run() -> bool:
    """Whether LLVM loads here and may make memory executable. systemd's MemoryDenyWriteExecute forbids that."""
    try:
        from llvmlite import binding

        binding.check_jit_execution()
    except (OSError, MemoryError):  # the second is from ctypes, which makes code for llvmlite's callbacks
        return False
    return True


def _load(code: Code) -> int:
    from llvmlite import binding

    engine = _engine()
    if not engine.get_function_address(code.symbol):
        engine.add_object_file(binding.ObjectFileRef.from_data(code.object_file))
        engine.finalize_object()
    address: int = engine.get_function_address(code.symbol)
    return address


_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
"""It takes the frame and a place for the results, and returns whether the kernel raised an exception."""


class Entry:
    """Loaded machine code. It runs without the interpreter's lock."""

    def __init__(self, code: Code, name: str) -> None:
        self._function, self._name = _PROTOTYPE(_load(code)), name
        self._results, self._is_tuple = struct.Struct(code.results.strip("()")), code.results.startswith("(")
        self._scratch = ctypes.c_int64 * (self._results.size // 8)

    def __call__(self, frame: bytes) -> Any:
        scratch = self._scratch()
        if self._function(frame, scratch):
            raise self._failure()
        results = self._results.unpack(scratch)
        return results if self._is_tuple else results[0] if results else None

    def bound(self, frame: bytes, count: int, arrays: Any) -> Callable[..., Any]:
        """A call for one thread, with `count` more integers after this frame. It keeps the frame's `arrays` alive."""
        function, pack, unpack, scratch = self._function, _WORDS[count], self._results.unpack, self._scratch()
        place = ctypes.c_void_p(ctypes.addressof(scratch))

        def call(*numbers: int, _alive: Any = arrays) -> Any:
            if function(frame + pack(*numbers), place):
                raise self._failure()
            results = unpack(scratch)
            return results if self._is_tuple else results[0] if results else None

        return call

    def _failure(self) -> RuntimeError:
        return RuntimeError(f"the kernel {self._name} raised an exception. OPTIHOST_JIT=never shows which.")
