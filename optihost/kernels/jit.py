"""Runs one kernel source either interpreted or compiled.

A kernel is plain Python over integer arrays. Interpreted, it gets memoryviews, whose elements are Python ints. Compiled,
it and its helpers have gone through numba, in this process or an earlier one. Compiling takes about a minute, which only
a large graph earns back. Cached machine code needs no numba, so it pays for much smaller ones.
"""

import functools
import inspect
import logging
import os
import threading
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from optihost.errors import InputError
from optihost.kernels import code_cache, machine_code
from optihost.kernels.tables import NODE_COUNT, Tables

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound=tuple[Any, ...])
F = TypeVar("F", bound=Callable[..., Any])

COMPILE_FROM = 8000
"""The node count from which kernels are compiled, if they are not in the cache."""
LOAD_FROM = 400
"""The node count from which loading cached kernels is quicker than interpreting them."""

log = logging.getLogger("optihost")
_lock = threading.RLock()
_state = types.SimpleNamespace(mode="auto", compiled=False, loaded=False, announced=False)


def helper(function: F) -> F:
    """Mark a function that kernels call. It stays an ordinary function, and it may not allocate arrays."""
    function.__dict__["compiled_from"] = function
    return function


def compiles_to(source: Callable[..., Any]) -> Callable[[F], F]:
    """Mark a helper whose compiled form is another function: a loop, where Python has a built-in that is quicker."""

    def mark(function: F) -> F:
        function.__dict__["compiled_from"] = source
        return function

    return mark


def is_compiled(size: int) -> bool:
    """Whether work on this many nodes runs compiled. Once it does, the loading is paid for, so all later work does."""
    if _state.mode != "auto":
        return bool(_state.mode == "always")
    if size >= LOAD_FROM and not _state.compiled:
        _state.compiled = size >= COMPILE_FROM
        _state.loaded = _state.loaded or code_cache.is_warm()
    return bool(_state.compiled or _state.loaded)


def read_mode() -> None:
    """Look at OPTIHOST_JIT. That takes as long as calling a kernel, so it is done once for each graph."""
    mode = os.environ.get("OPTIHOST_JIT") or "auto"
    if mode not in ("always", "never", "auto"):
        raise InputError(f"OPTIHOST_JIT is {mode!r}, but must be always, never or auto")
    _state.mode = mode


def prefer_compiled() -> None:
    _state.compiled = True


class Kernel(Generic[P, R]):
    """A function over `Tables`, NumPy arrays and integers. It allocates nothing: its caller passes the output arrays."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._count = function.__code__.co_argcount
        self._entries: dict[machine_code.Kinds, machine_code.Entry] = {}
        self._uncached: set[machine_code.Kinds] = set()
        self._dispatcher: Any = None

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
        result: R = self._compiled(arguments) if is_compiled(size) else self._interpreted(arguments)
        return result

    def _bound(self, size: int, *arguments: Any) -> Callable[..., R]:
        """The kernel with its first arguments given, to call many times with the others, which are integers.

        Describing arrays takes longer than a short kernel runs.
        """
        function: Any = self._function
        if not is_compiled(size):
            return functools.partial(function, *map(_view, arguments))
        count = self._count - len(arguments)
        kinds, frame = machine_code.describe(arguments)
        kinds += (int,) * count
        if entry := self._entries.get(kinds) or self._prepare(kinds):
            return entry.bound(frame, count, arguments)
        return lambda *numbers: self._compiled((*arguments, *numbers))

    def _interpreted(self, arguments: tuple[Any, ...]) -> Any:
        function: Any = self._function
        return function(*map(_view, arguments))

    def _compiled(self, arguments: tuple[Any, ...]) -> Any:
        kinds, frame = machine_code.describe(arguments)
        if entry := self._entries.get(kinds) or self._prepare(kinds):
            return entry(frame)
        return self._dispatcher(*arguments) if self._dispatcher else self._interpreted(arguments)

    def _prepare(self, kinds: machine_code.Kinds) -> machine_code.Entry | None:
        """Load the machine code for these kinds of arguments, or make it if the graph is worth that."""
        may_compile = _state.compiled or _state.mode == "always"
        if kinds in self._uncached and (self._dispatcher or not may_compile):
            return None
        with _lock:
            if kinds in self._entries:
                return self._entries[kinds]
            # With bounds checks, a kernel has to raise numba's own errors.
            is_plain = None not in kinds and not os.environ.get("NUMBA_BOUNDSCHECK")
            code = code_cache.read(self._function, kinds) if is_plain else None
            if code is None and may_compile:
                _announce()
                from optihost.kernels import compiling

                if code := compiling.machine_code_of(self._function, kinds) if is_plain else None:
                    code_cache.write(self._function, kinds, code)
                else:
                    self._dispatcher = self._dispatcher or compiling.dispatcher_of(self._function)
            if code is None:
                self._uncached.add(kinds)
                return None
            self._entries[kinds] = machine_code.Entry(code, self._function.__name__)
            return self._entries[kinds]


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """Make a function a kernel: compiled by numba for larger graphs or after `warmup()`, else interpreted."""
    return Kernel(function)


def views(tables: T) -> T:
    """A named tuple of arrays as memoryviews, which Python indexes several times as fast."""
    return tuple.__new__(type(tables), [table.data for table in tables])


def _view(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return views(argument)
    return argument.data if isinstance(argument, np.ndarray) else argument


def _announce() -> None:
    if not _state.announced:
        _state.announced = True
        log.info("Compiling kernels with numba. This takes up to a minute, and is cached for later runs.")
