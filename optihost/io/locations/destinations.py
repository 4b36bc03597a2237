"""Putting a result at a path, at a URL or on standard output."""

import contextlib
import glob
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from optihost.errors import InputError, os_errors
from optihost.io.formats import replacing, saved_folder
from optihost.io.locations import urls

_STDOUT_NAMES = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_reserved: ContextVar[IO[bytes] | None] = ContextVar("reserved", default=None)


def is_stdout(destination: Any) -> bool:
    return isinstance(destination, str | os.PathLike) and os.fspath(destination) in _STDOUT_NAMES


@contextlib.contextmanager
def reserve_stdout() -> Iterator[None]:
    """Keep standard output for `publish`. Whatever else is printed in the block, even by C code, goes to standard error."""
    if sys.stdout is None:
        raise InputError("cannot write to standard output: it is closed")
    with contextlib.ExitStack() as stack:
        sys.stdout.flush()
        stream: IO[bytes] = sys.stdout.buffer
        if sys.stdout is sys.__stdout__ and sys.stderr is not None:
            stream = stack.enter_context(open(os.dup(1), "wb", buffering=0))
            stack.callback(os.dup2, stream.fileno(), 1)
            os.dup2(2, 1)
        stack.callback(_reserved.reset, _reserved.set(stream))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def publish(save: Callable[[Any], None], destination: Any) -> None:
    """Call `save` with the destination, or with a local path whose content is then sent there."""
    if not is_stdout(destination) and not urls.is_url(destination):
        with replacing.lasting():
            save(os.path.expanduser(destination))
        return
    name = "model" if is_stdout(destination) else urls.name_of(destination) or "model"
    with tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True) as temporary:
        local = Path(temporary) / "out" / urls.inside(name, destination)
        local.parent.mkdir()
        with replacing.before_swap(None):
            save(str(local))
        if is_stdout(destination):
            _stream(local)
        else:
            from optihost.io.locations import uploads

            with urls.failures("write", destination), replacing.lasting():
                uploads.upload(local, destination)


def _stream(file: Path) -> None:
    with os_errors("cannot write to standard output"):
        sys.stdout.flush()
        stream = _reserved.get() or sys.stdout.buffer
        with file.open("rb") as opened:
            while block := memoryview(opened.read(2**20)):
                while block:
                    block = block[stream.write(block) or 0 :]
        stream.flush()
    replacing.announce_swap()


def existing(parts: Sequence[str]) -> list[str]:
    """The paths or URLs that there are with these parts, and a number between each two."""
    pattern = "[0-9]*".join(map(glob.escape, [os.path.expanduser(parts[0]), *parts[1:]])).rstrip("/")
    if urls.is_url(pattern):
        with urls.failures("read", parts[0]):
            store, path = urls.connect(pattern)
            found = [store.unstrip_protocol(each) for each in store.glob(path)]
    else:
        found = glob.glob(pattern)
    ending = r"\d+".join(map(re.escape, [os.path.basename(parts[0]), *parts[1:]])).rstrip("/")
    return sorted(each for each in found if re.search(f"{ending}$", each))


def check_destination(destination: str, *, may_be_folder: bool = True) -> None:
    """Raise InputError for a destination that can be seen to be unwritable, before any work is spent on it."""
    if is_stdout(destination):
        return
    if urls.is_url(destination):
        from optihost.io.locations import uploads

        with urls.failures("write", destination):
            uploads.replaceable(*urls.connect(destination), destination, may_be_folder)
        return
    try:
        path = Path(os.path.expanduser(destination))
        if path.is_dir() and not may_be_folder:
            raise InputError(f"cannot write {destination}: it is a folder")
        if path.is_dir():
            with replacing.locked(path):
                saved_folder.check(path)
            if os.access(path, os.W_OK):
                return
        elif path.exists() and not path.is_file():
            return  # a pipe or a device
        with tempfile.TemporaryFile(dir=next(each for each in (*path.resolve().parents, path) if each.exists())):
            pass
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot write {destination}: {getattr(error, 'strerror', None) or error}") from None
