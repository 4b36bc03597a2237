"""The files that a result is made from: who may read them, and how they were when they were read.

A run notes its sources as it starts. Whatever is written while they are `current` is closed to whoever could not read
them, and does not replace one that has been saved anew. A graph, a result or a report that outlives its run keeps them.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from optihost.errors import InputError

ACCESS_LIST = "system.posix_acl_access"
T = TypeVar("T")


class Readers(NamedTuple):
    """Who, besides its owner, may read a file or enter a folder."""

    group: int
    in_group: bool
    others: bool

    @classmethod
    def of(cls, path: Path) -> "Readers":
        status = path.stat()
        group, others = (stat.S_IXGRP, stat.S_IXOTH) if stat.S_ISDIR(status.st_mode) else (stat.S_IRGRP, stat.S_IROTH)
        in_group, is_public = bool(status.st_mode & group), bool(status.st_mode & others)
        if in_group and not is_public and sys.platform == "linux":
            with contextlib.suppress(OSError):
                # With an access list, the group's bits are the most that any entry gives, and not what the group has.
                in_group = ACCESS_LIST not in os.listxattr(path)
        return cls(status.st_gid, in_group, is_public)

    def denied(self, group: int | None) -> int:
        """The mode bits that a file of this group must not have."""
        in_group = self.in_group if group == self.group else self.others
        return (0 if in_group else stat.S_IRWXG) | (0 if self.others else stat.S_IRWXO)


class Stamp(NamedTuple):
    """What tells one save of a file from the next."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Stamp | None":
        try:
            status = path.stat()
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass
class Provenance:
    readers: set[Readers] = field(default_factory=set)
    """Those of the graph, the weights and the model's own folders."""
    data_readers: set[Readers] = field(default_factory=set)
    """Those of what only running the model takes in, such as its assets."""
    stamps: dict[Path, Stamp | None] = field(default_factory=dict)
    remote_stamps: dict[str, Hashable] = field(default_factory=dict)

    def note(self, paths: Iterable[Path], *, is_data: bool = False) -> None:
        """Add files and folders that are about to be read. Whoever reads one that is missing will say so."""
        for path in paths:
            with contextlib.suppress(OSError, ValueError):
                if path.is_file():
                    # Writing replaces a link in a SavedModel's folder, and elsewhere what a link points to.
                    for name in (path.parent.resolve() / path.name, path.resolve()):
                        self.stamps[name] = Stamp.of(path)
                if path.is_file() or path.is_dir():
                    (self.data_readers if is_data else self.readers).add(Readers.of(path))

    def include(self, other: "Provenance") -> None:
        self.readers |= other.readers
        self.data_readers |= other.data_readers

    def with_data(self) -> "Provenance":
        """For what may hold the content of assets too."""
        return replace(self, readers=self.readers | self.data_readers)

    def check_replaceable(self, target: Path) -> None:
        """Raise InputError if writing here would lose a newer save, or would write weights that have changed."""
        for path, stamp in self.stamps.items():
            if (now := Stamp.of(path)) is None or now == stamp:
                continue
            if path.is_relative_to(target) or (_is_mapped.get() and stamp and now.inode == stamp.inode):
                raise changed(path)

    def note_replaced(self, target: Path) -> None:
        """A result's own save is no newer model."""
        self.stamps.update({path: Stamp.of(path) for path in self.stamps if path.is_relative_to(target)})


_current: ContextVar[Provenance | None] = ContextVar("provenance", default=None)
_is_mapped: ContextVar[bool | None] = ContextVar("is_mapped", default=None)


def changed(name: object) -> InputError:
    return InputError(f"{name} has changed since the model was read, so nothing was written. Optimize it again.")


def current() -> Provenance:
    return _current.get() or Provenance()


@contextlib.contextmanager
def set_within(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def applied(sources: Provenance) -> contextlib.AbstractContextManager[None]:
    """Within the block, what is written is made from these sources."""
    return set_within(_current, sources)


@contextlib.contextmanager
def tracked() -> Iterator[Provenance]:
    """Around a run, as a block or as a decorator. One that runs inside another is no more public than that."""
    sources = Provenance()
    sources.include(current())
    with applied(sources):
        yield sources


def restrict(new: Path, more: Iterable[Readers] = ()) -> None:
    """Close a new file to whoever could not read the current sources, or these others."""
    status = new.stat()
    if closed := status.st_mode & denied(status.st_gid, more):
        with contextlib.suppress(OSError):  # some file systems have no modes
            new.chmod(stat.S_IMODE(status.st_mode) & ~closed)


def denied(group: int | None, more: Iterable[Readers] = ()) -> int:
    bits = 0
    for readers in (*current().readers, *more):
        bits |= readers.denied(group)
    return bits


@contextlib.contextmanager
def reading(*, mapped: bool) -> Iterator[None]:
    """Say whether files may be mapped, or must be copied because what is made of them is handed to a caller.

    The outermost block decides. A command maps, since it writes its result before it ends.
    """
    with set_within(_is_mapped, mapped if _is_mapped.get() is None else _is_mapped.get()):
        yield


def must_copy() -> bool:
    return _is_mapped.get() is False
