"""What a kernel's machine code is made from: its bytecode, its helpers, and the constants that they all read."""

import functools
import importlib.util
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

digest_of = importlib.util.source_hash
"""What Python tells a changed source by. It differs between Python's releases, as their bytecode does."""

_LIBRARIES = ("builtins", "math", "numpy")


class Source:
    """A function, with the values that its free names had when it was first looked at. numba freezes those too."""

    def __init__(self, function: Any) -> None:
        self.function, code = function, function.__code__
        self._codes = list(_nested(code))
        self._names = [name for each in self._codes for name in each.co_names]
        self.values = {name: function.__globals__[name] for name in self._names if name in function.__globals__}
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        self.enclosed = dict(zip(code.co_freevars, cells, strict=True))

    @functools.cached_property
    def reached(self) -> list["Source"]:
        """This function, and each helper that it calls, directly or not."""
        found = [self]
        for source in found:
            for helper in source.helpers:
                if helper not in found:
                    found.append(helper)
        return found

    @functools.cached_property
    def helpers(self) -> list["Source"]:
        return [found for value in (*self.values.values(), *self.enclosed.values()) if (found := helper_source(value))]

    @functools.cached_property
    def size(self) -> int:
        """The bytes of bytecode that compiling it goes through."""
        return sum(len(code.co_code) for source in self.reached for code in source._codes)

    @functools.cached_property
    def digest(self) -> bytes | None:
        """It changes with anything that can change the machine code. None if a value is of a kind that cannot be told."""
        try:
            calls = [[self.reached.index(helper) for helper in source.helpers] for source in self.reached]
            return digest_of(b"".join(source._own_digest for source in self.reached) + repr(calls).encode())
        except _Untold:
            return None

    def matches_digest(self) -> bool:
        """Not so once an array or a module that it reads has changed in this process."""
        try:
            return all(source._own_digest == source._present_digest() for source in self.reached)
        except _Untold:
            return False

    @functools.cached_property
    def _own_digest(self) -> bytes:
        return self._present_digest()

    def _present_digest(self) -> bytes:
        told = [self._tell(self.function.__defaults__), self._tell(self.function.__code__)]
        told += [(name, self._tell(value)) for name, value in (*self.values.items(), *self.enclosed.items())]
        return digest_of(repr(told).encode())

    def _tell(self, value: Any, modules: tuple[Any, ...] = ()) -> Any:
        """A value as plain data, which is the same in every process."""
        if value is None or type(value) in (int, bool, float, str, bytes, slice):
            return value
        if helper_source(value):
            return ["helper"]
        if isinstance(value, tuple):
            return [getattr(value, "_fields", ()), *map(self._tell, value)]
        if isinstance(value, types.CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars
            return [value.co_code, value.co_exceptiontable, value.co_argcount, names, self._tell(value.co_consts)]
        if isinstance(value, frozenset):
            return ["set", sorted(repr(self._tell(each)) for each in value)]
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, digest_of(value.tobytes())]
        if isinstance(value, types.ModuleType):
            read = [name for name in self._names if name in vars(value) and value not in modules]
            return [value.__name__, [(name, self._tell(vars(value)[name], (*modules, value))) for name in read]]
        if callable(value) and str(getattr(value, "__module__", "")).split(".")[0] in _LIBRARIES:
            return [value.__module__, getattr(value, "__name__", None) or repr(value)]
        raise _Untold


class _Untold(Exception):
    pass


source_of = functools.cache(Source)


def helper_source(value: Any) -> Source | None:
    """What is compiled in place of a value, if that is a helper."""
    if isinstance(value, types.FunctionType) and hasattr(value, "compiled_from"):
        return source_of(value.compiled_from)
    return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _nested(each)
