"""Kernels' machine code on disk: what came with the package, and the user's cache.

A file that is missing, damaged, not trusted or cannot be written only costs time.
"""

import contextlib
import functools
import os
import platform
import sys
import tempfile
from pathlib import Path

from optihost.kernels.machine_code import Code, Kinds
from optihost.kernels.sources import Source, digest_of

SHIPPED = Path(__file__).with_name("compiled")
"""The build fills it. Whoever can write there can also change the Python beside it, so it is trusted as that is."""
_CHECKSUM = 8


def folder() -> Path:
    own = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or own or os.path.expanduser("~/.cache"), "optihost-kernels")


def read(source: Source, kinds: Kinds) -> Code | None:
    for place in (SHIPPED, folder()):
        with contextlib.suppress(OSError):
            path = place / _name(source, kinds)
            if place is not SHIPPED:
                _check_trust(place.stat())
            with path.open("rb") as file:
                if place is not SHIPPED:
                    _check_trust(os.fstat(file.fileno()))
                checksum, data = file.read(_CHECKSUM), file.read()
            if checksum == digest_of(path.name.encode() + data):
                symbol, results, object_file = data.split(b"\n", 2)
                return Code(symbol.decode(), results.decode(), object_file)
    return None


def write(source: Source, kinds: Kinds, code: Code) -> None:
    if not source.matches_digest():
        return
    data = f"{code.symbol}\n{code.results}\n".encode() + code.object_file
    with contextlib.suppress(OSError):
        path = folder() / _name(source, kinds)
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        _check_trust(path.parent.stat())
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, path.name)
            draft.touch(0o644)
            draft.write_bytes(digest_of(path.name.encode() + data) + data)
            draft.replace(path)


def _check_trust(status: os.stat_result) -> None:
    """Windows has no such owners and modes. There the user's cache is private by its place."""
    if sys.platform != "win32" and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        raise PermissionError("another user could have written it")


def _name(source: Source, kinds: Kinds) -> str:
    """The code stands alone and has a calling convention of our own, so the versions of numba and LLVM are left out."""
    if source.digest is None:
        raise OSError("its code depends on more than can be seen")
    return f"{source.function.__name__}-{digest_of(_compiler() + source.digest + repr(kinds).encode()).hex()}.code"


@functools.cache
def _compiler() -> bytes:
    texts = [Path(__file__).with_name(name).read_bytes() for name in ("compiling.py", "machine_code.py")]
    return digest_of(b"".join([*texts, f"{sys.platform} {platform.machine()} {sys.maxsize}".encode()]))
