"""What replacing a file or a folder takes: a hidden temporary, the old permissions, a flush, and a point of no return.

A process holds a lock on each of its temporaries. The system drops that lock however the process ends, so a temporary
that can be locked was left by a run that was killed.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from optihost.io.formats import provenance
from optihost.io.formats.provenance import ACCESS_LIST

TEMPORARY = re.compile(r"\.(.*)\.[0-9a-f]{8}\.tmp", re.DOTALL)
SWITCH = "switch"
"""A temporary folder with a link of this name is still being read through, and must stay."""
_NAME_BYTES = 200
_DAY = 24 * 3600

_before_swap: ContextVar[Callable[[], None] | None] = ContextVar("before_swap", default=None)
_is_lasting: ContextVar[bool] = ContextVar("is_lasting", default=False)


def before_swap(callback: Callable[[], None] | None) -> contextlib.AbstractContextManager[None]:
    """Within the block, call this just before a result takes its place. A command stops heeding signals there."""
    return provenance.set_within(_before_swap, callback)


def announce_swap() -> None:
    if callback := _before_swap.get():
        callback()


def lasting() -> contextlib.AbstractContextManager[None]:
    """Within the block, even what replaces nothing is flushed to the disk. A scratch file is spared that."""
    return provenance.set_within(_is_lasting, True)


def is_lasting() -> bool:
    return _is_lasting.get()


def flush(path: Path) -> None:
    """Have a file's content, or a folder's names, reach the disk, as far as the system can be told to."""
    try:
        handle = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(handle)


def conclude(target: Path) -> None:
    """Call this once `target` has taken its place. It is too late to fail."""
    provenance.current().note_replaced(target)
    with contextlib.suppress(OSError):
        flush(target.parent)


def _stem(path: Path) -> str:
    return os.fsencode(path.name)[:_NAME_BYTES].decode(errors="ignore")


def beside(path: Path) -> Path:
    """An unused name in the same folder, from which a rename to `path` is atomic."""
    return path.with_name(f".{_stem(path)}.{os.urandom(4).hex()}.tmp")


@contextlib.contextmanager
def temporary(path: Path, *, is_folder: bool) -> Iterator[Path]:
    """A new, empty file or private folder beside `path`. Whatever still has its name after the block is removed."""
    while True:
        aside = beside(path)
        try:
            if is_folder:
                aside.mkdir(0o700)
            else:
                aside.touch(0o600 if path.exists() else _new_mode(path.parent), exist_ok=False)
            with contextlib.ExitStack() as held:
                try:
                    held.enter_context(locked(aside))
                except FileNotFoundError:  # another run cleared it away before it was locked
                    continue
                yield aside
                return
        finally:
            remove(aside)


def _new_mode(folder: Path) -> int:
    """Whoever opens a file while it is still empty can read on after its mode has changed."""
    status = folder.stat()
    inherits_group = status.st_mode & stat.S_ISGID or sys.platform != "linux"
    return 0o666 & ~provenance.denied(status.st_gid if inherits_group else os.getegid())


def clear_abandoned(path: Path, rescue: Callable[[Path], None] | None = None) -> None:
    """Remove the temporaries that killed runs left beside `path`. `rescue` first takes what it needs from each."""
    try:
        names = os.listdir(path.parent)
    except OSError:
        return
    for name in names:
        if (match := TEMPORARY.fullmatch(name)) and match[1] == _stem(path) and not (path.parent / name).is_symlink():
            aside = path.parent / name
            with contextlib.ExitStack() as held:
                try:
                    is_locked = held.enter_context(locked(aside, wait=False))
                    if not is_locked and time.time() - aside.stat().st_mtime < _DAY:
                        continue
                except OSError:
                    continue
                if rescue:
                    rescue(aside)
                remove(aside)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Keep other runs away from a file or a folder. It gives False where the file system has no locks."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    while True:
        handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            is_locked = True
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise
                logging.getLogger("optihost").info("waiting for another process to release %s", path)
                fcntl.flock(handle, fcntl.LOCK_EX)
            except OSError:
                is_locked = False
            if os.path.samestat(os.fstat(handle), path.stat()):  # else the last holder has replaced it
                yield is_locked
                return
        finally:
            os.close(handle)


def remove(path: Path) -> None:
    """Remove a temporary, read-only folders in it included. What cannot go stays for the next run."""
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR(path.lstat().st_mode):
            return path.unlink()
        if (path / SWITCH).is_symlink():
            return
        for folder, _, _ in os.walk(path):
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o700)
        shutil.rmtree(path, ignore_errors=True)


def inherit(old: Path, new: Path) -> None:
    """Give `new` the permissions of `old`, and its owner and group as far as this user may."""
    try:
        status = old.stat()
    except OSError:
        return
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    with contextlib.suppress(OSError):  # some file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(new, ACCESS_LIST, os.getxattr(old, ACCESS_LIST))
