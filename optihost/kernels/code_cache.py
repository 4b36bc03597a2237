"""Kernels' machine code on disk. A file that is missing, damaged or cannot be written only costs a compile."""

import contextlib
import functools
import importlib.util
import json
import os
import platform
import sys
import types
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import files, provenance, replacing
from optihost.kernels.machine_code import Code, Kinds

_KERNELS = Path(__file__).parent
_CHECKSUM = 8
_hash = importlib.util.source_hash
"""What Python tells a changed source by. It differs between releases, and unlike hashlib it does not load OpenSSL."""


def helpers_of(function: Any) -> dict[str, Any]:
    """The sources of the helpers that a function calls, by the names that it uses."""
    scope = function.__globals__
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    return {
        name: value.compiled_from
        for name, value in named.items()
        if isinstance(value, types.FunctionType) and hasattr(value, "compiled_from")
    }


@functools.cache
def _digest(path: Path) -> bytes:
    sources = sorted(path.glob("*.py")) if path.is_dir() else [path]
    return _hash(b"".join(file.read_bytes() for file in sources))


def _folders() -> list[Path]:
    """Where to look, in order. A folder's name covers these sources, and so the format of the files in it."""
    name = f"optihost-{sys.platform}-{platform.machine()}-{_digest(_KERNELS).hex()}"
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, name)]
    own = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return [_KERNELS / "__pycache__" / name, Path(own or os.path.expanduser("~/.cache"), name)]


@functools.cache
def is_warm() -> bool:
    """Whether an earlier run has left any kernels."""
    try:
        return any(map(os.path.isdir, _folders()))
    except OSError:
        return False


def _name(function: Any, kinds: Kinds) -> str:
    """It changes with the file of any helper that the kernel reaches. Raises OSError if there is no such file."""
    reached, pending = {function}, [function]
    while pending:
        fresh = set(helpers_of(pending.pop()).values()) - reached
        reached |= fresh
        pending += fresh
    if any(each.__closure__ for each in reached):
        raise OSError("its code depends on more than its source")
    sources = {Path(name) for name in {each.__code__.co_filename for each in reached}}
    digests = sorted(_digest(path) for path in sources if path.parent != _KERNELS)
    described = f"{function.__module__} {function.__code__.co_firstlineno} {kinds}".encode()
    return f"{function.__name__}-{_hash(b''.join([*digests, described])).hex()}.code"


def read(function: Any, kinds: Kinds) -> Code | None:
    with contextlib.suppress(OSError):
        name = _name(function, kinds)
        for folder in _folders():
            with contextlib.suppress(OSError):
                data = (folder / name).read_bytes()
                if _hash(data[_CHECKSUM:]) == data[:_CHECKSUM]:
                    header, _, object_file = data[_CHECKSUM:].partition(b"\n")
                    return Code(**json.loads(header), object_file=object_file)
    return None


def write(function: Any, kinds: Kinds, code: Code) -> None:
    header = json.dumps({"symbol": code.symbol, "results": code.results, "is_tuple": code.is_tuple})
    data = header.encode() + b"\n" + code.object_file
    # The cache is no part of the run's result, and other users may share it.
    with contextlib.suppress(OSError), replacing.before_swap(None), provenance.applied(provenance.Provenance()):
        for folder in _folders():
            with contextlib.suppress(InputError):
                return files.write(folder / _name(function, kinds), [_hash(data), data])
