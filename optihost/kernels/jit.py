"""Runs one kernel source either interpreted or compiled.

A kernel is plain Python over integer arrays. Interpreted, it gets memoryviews, whose elements are Python ints. Compiled,
it and its helpers have gone through numba: when the package was built, in an earlier process or in this one. Loading and
compiling both take time, so each is put off until interpreting has cost about as much, or plainly would.
"""

import functools
import inspect
import logging
import os
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from optihost.errors import InputError
from optihost.kernels import code_cache, machine_code, sources
from optihost.kernels.tables import NODE_COUNT, Tables

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=tuple[Any, ...])
F = TypeVar("F", bound=Callable[..., Any])

LOAD_FROM = 800
"""The node count from which loading machine code is quicker than interpreting."""
COMPILE_FROM = 200_000
"""The count of rows from which a single call pays for compiling. Both costs grow with a kernel's length."""

# What each step costs, in seconds.
_LOADING_LLVM = 0.04
_STARTING_NUMBA = 0.5
_COMPILING_A_BYTE = 0.0002

log = logging.getLogger("optihost")
_lock = threading.RLock()
_state = types.SimpleNamespace(mode="auto", is_eager=False, loads=False, interpreted=0.0, announced=False)


def helper(function: F) -> F:
    """Mark a function that kernels call, by a global name.

    It stays an ordinary function, and it may not allocate arrays.
    """
    function.__dict__["compiled_from"] = function
    return function


def compiles_to(source: Callable[..., Any]) -> Callable[[F], F]:
    """Mark a helper whose compiled form is another function: a loop, where Python has a built-in that is quicker."""

    def mark(function: F) -> F:
        function.__dict__["compiled_from"] = source
        return function

    return mark


def is_compiled(size: int) -> bool:
    """Whether work on this many nodes uses machine code, where there is some. Once it does, all later work does."""
    if _state.mode != "auto":
        return bool(_state.mode == "always")
    if not _state.loads:
        _state.loads = size >= LOAD_FROM or _state.interpreted >= _LOADING_LLVM
    return bool(_state.loads)


def read_mode() -> None:
    """Look at the environment. That takes as long as calling a kernel, so it is done once for each graph."""
    mode = os.environ.get("OPTIHOST_JIT") or "auto"
    if mode not in ("always", "never", "auto"):
        raise InputError(f"OPTIHOST_JIT is {mode!r}, but must be always, never or auto")
    _state.mode = "never" if _is_set("NUMBA_DISABLE_JIT") else mode


def prefer_compiled() -> None:
    _state.is_eager = _state.loads = True


class Kernel(Generic[P, R]):
    """A function over `Tables`, NumPy arrays and integers. It allocates nothing: its caller passes the output arrays."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function)
        self._function: Any = function
        self._count = function.__code__.co_argcount
        self._entries: dict[machine_code.Kinds, machine_code.Entry] = {}
        self._missing: set[machine_code.Kinds] = set()  # not on disk
        self._settled: set[machine_code.Kinds] = set()  # nor to be made here
        self._dispatcher: Any = None
        self._interpreted = 0.0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return self.run(first.counts[NODE_COUNT] if isinstance(first, Tables) else len(first), *args, **kwargs)

    def run(self, size: int, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the kernel for work on `size` nodes, where its first argument does not tell."""
        arguments: tuple[Any, ...] = args
        if kwargs or len(args) != self._count:
            bound = inspect.signature(self._function).bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = bound.args
        result: R = self._call(size, arguments) if is_compiled(size) else self._interpret(*map(_view, arguments))
        return result

    def _bound(self, size: int, *arguments: Any) -> Callable[..., R]:
        """The kernel with its first arguments given, to call many times with the others, which are integers.

        Describing arrays takes longer than a short kernel runs.
        """
        count = self._count - len(arguments)
        kinds, frame = machine_code.describe(arguments)
        kinds += (int,) * count

        def find() -> Callable[..., R] | None:
            entry = self._entry(kinds, 0) if is_compiled(size) else None
            return entry.bound(frame, count, arguments) if entry else None

        if compiled := find():
            return compiled
        viewed = tuple(map(_view, arguments))

        def call(*numbers: int) -> Any:
            nonlocal compiled
            if compiled := compiled or find():
                return compiled(*numbers)
            if self._dispatcher and is_compiled(size):
                return self._call(size, (*arguments, *numbers))
            return self._interpret(*viewed, *numbers)

        return call

    def _interpret(self, *arguments: Any) -> Any:
        started = time.thread_time()
        result = self._function(*arguments)
        seconds = time.thread_time() - started
        self._interpreted += seconds
        _state.interpreted += seconds
        return result

    def _call(self, size: int, arguments: tuple[Any, ...]) -> Any:
        kinds, frame = machine_code.describe(arguments)
        if entry := self._entries.get(kinds):
            return entry(frame)
        longest = max((len(each) for each in arguments if isinstance(each, np.ndarray) and each.ndim), default=0)
        if entry := self._entry(kinds, min(size, longest)):
            return entry(frame)
        if self._dispatcher:
            from optihost.kernels import compiling

            try:
                return self._dispatcher(*arguments)
            except compiling.CannotCompile:
                if _state.mode == "always":
                    raise
                # When a kernel is compiled depends on the clock, and whether a run succeeds must not.
                log.warning(
                    "numba cannot compile the kernel %s. OPTIHOST_JIT=always shows why.", self._function.__name__
                )
                self._dispatcher = False
        return self._interpret(*map(_view, arguments))

    def _entry(self, kinds: machine_code.Kinds, rows: int) -> machine_code.Entry | None:
        """The machine code for these kinds of arguments: loaded, or made if that pays by now."""
        if kinds in self._entries or kinds in self._settled or (kinds in self._missing and not self._pays(rows)):
            return self._entries.get(kinds)
        with _lock:
            if kinds not in self._entries and (code := self._code(kinds, rows)):
                self._entries[kinds] = machine_code.Entry(code, self._function.__name__)
            return self._entries.get(kinds)

    def _code(self, kinds: machine_code.Kinds, rows: int) -> machine_code.Code | None:
        source = sources.source_of(self._function)
        # With bounds checks, a kernel has to raise numba's own errors.
        is_plain = None not in kinds and not _is_set("NUMBA_BOUNDSCHECK")
        code = code_cache.read(source, kinds) if is_plain else None
        if code is None and not self._pays(rows):
            self._missing.add(kinds)
            return None
        code = (code or self._compile(source, kinds, is_plain)) if machine_code.can_run() else None
        if code is None:
            self._settled.add(kinds)
        return code

    def _compile(self, source: sources.Source, kinds: machine_code.Kinds, is_plain: bool) -> machine_code.Code | None:
        """Machine code that stands alone, or else None and a dispatcher."""
        from optihost.kernels import compiling

        if compiling.is_switched_off():
            return None
        _announce()
        code = compiling.machine_code_of(source, kinds) if is_plain else None
        if code:
            code_cache.write(source, kinds, code)
        elif self._dispatcher is None:
            self._dispatcher = compiling.dispatcher_of(source)
        return code

    def _pays(self, rows: int) -> bool:
        """Whether to compile now, before a call that works through up to this many rows."""
        if _state.is_eager or _state.mode == "always" or rows >= COMPILE_FROM:
            return True
        start = 0 if "optihost.kernels.compiling" in sys.modules else _STARTING_NUMBA
        return self._interpreted >= start + _COMPILING_A_BYTE * sources.source_of(self._function).size


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """Make a function a kernel: interpreted until that has cost what compiling would, then compiled and cached.

    Its arguments are `Tables`, integer arrays and integers. It may not allocate arrays, so pass it the ones that it
    fills.
    """
    return Kernel(function)


def views(tables: T) -> T:
    """A named tuple of arrays as memoryviews, which Python indexes several times as fast."""
    return tuple.__new__(type(tables), [table.data for table in tables])


def _view(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return views(argument)
    return argument.data if isinstance(argument, np.ndarray) else argument


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip() not in ("", "0")


def _announce() -> None:
    if not _state.announced:
        _state.announced = True
        log.info("Compiling kernels with numba. Each takes a second or so, and is cached for later runs.")
