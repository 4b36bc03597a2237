"""Listing a model's folder without leaving it, and putting new files into a folder so that a failure loses nothing."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from optihost.errors import InputError
from optihost.io.formats import provenance, replacing
from optihost.io.formats.provenance import Readers
from optihost.io.formats.scaling import Chunk, in_pieces

Content: TypeAlias = Path | Sequence[Chunk] | None
"""A file to copy, the bytes of a new one, or None for a folder."""

_CURRENT_FOLDER, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def listing(folder: Path, is_wanted: Callable[[str], bool], follow_links: bool = False) -> dict[str, Content]:
    """The wanted files and folders under a folder, by relative name. A link counts as what it points to."""
    root = folder.resolve()
    trusted = [root, *_blob_folders(root)]
    found: dict[str, Content] = {}
    pending = [("", root, False)]
    try:
        while pending:
            prefix, parent, is_linked = pending.pop()
            for path in sorted(parent.iterdir()):
                if replacing.TEMPORARY.fullmatch(path.name) or not is_wanted(prefix + path.name):
                    continue
                name, is_link = prefix + path.name, path.is_symlink()
                real = Path(os.path.realpath(path)) if is_link else path
                if is_link and not real.exists() and any(map(replacing.TEMPORARY.fullmatch, real.parts)):
                    continue  # a run that was killed left it, in the place of a file that only the other model has
                if not follow_links and not any(map(real.is_relative_to, trusted)):
                    raise InputError(
                        f"{folder / name} is a link that leads outside the model's folder. "
                        "If you trust it, add --follow-links."
                    )
                if real.is_dir() and not (is_link and is_linked):
                    found[name] = None
                    pending.append((f"{name}/", real, is_linked or is_link))
                elif real.is_file():
                    found[name] = real
                else:
                    raise InputError(f"{folder / name} is neither a plain file nor a plain folder")
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return found


def _blob_folders(folder: Path) -> list[Path]:
    """A Hugging Face cache keeps the files of REPOSITORY/snapshots/REVISION in REPOSITORY/blobs."""
    return [parent.with_name("blobs") for parent in folder.parents if parent.name == "snapshots"]


def entries(folder: Path) -> Iterator[str]:
    """The relative name of all under a folder that is not itself a folder. No link is followed."""
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in sorted(names + links))


def fill(
    folder: Path,
    contents: Mapping[str, Content],
    readers: Mapping[str, Collection[Readers]],
    old: Path,
    removed: Collection[str] = (),
) -> None:
    """Make `folder`, to take the place of `old`.

    Each file gets the permissions of the one that it replaces, less what its `readers` or its original did not have.
    """
    folder.mkdir()
    for name, content in contents.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is None:
            continue
        if isinstance(content, Path):
            if is_same_file(content, old / name):
                with contextlib.suppress(OSError):
                    os.link(content, path)
                    continue
            shutil.copyfile(content, path)
        else:
            with path.open("xb") as file:
                file.writelines(in_pieces(content))
        # A checkpoint's shards change their names when their number changes.
        siblings = (each for each in removed if each.partition(".")[0] == name.partition(".")[0])
        if earlier := name if (old / name).exists() else next(siblings, None):
            replacing.inherit(old / earlier, path)
        provenance.restrict(path, readers.get(name, [Readers.of(content)] if isinstance(content, Path) else ()))


def flush(folder: Path) -> None:
    """Have all that is in a folder reach the disk."""
    for parent, _, names in os.walk(folder, topdown=False):
        for file in (Path(parent, name) for name in names):
            if not file.is_symlink():
                replacing.flush(file)
        replacing.flush(Path(parent))


def is_same_file(content: Content, path: Path) -> bool:
    return isinstance(content, Path) and not path.is_symlink() and path.exists() and path.samefile(content)


def inherit_folders(old: Path, new: Path) -> None:
    for folder, _, _ in os.walk(new, topdown=False):
        if (earlier := old / Path(folder).relative_to(new)).is_dir():
            replacing.inherit(earlier, Path(folder))


def move_in(workspace: Path, folder: Path, removed: Collection[str], markers: Collection[str]) -> None:
    """Move the files of `workspace`/new into `folder`, and the `removed` ones out. A failure undoes it.

    This is for a file system without links. A marker is the file that readers open first. It leaves first and comes
    last, so nobody opens a mix of two models.
    """
    new, old, arriving = workspace / "new", workspace / "old", workspace / "arriving"
    added = sorted(entries(new), key=markers.__contains__)
    replaced = [name for name in added if os.path.lexists(folder / name) and name.partition("/")[0] not in removed]
    leaving = {*removed, *replaced}
    moves = [(folder / name, old / name) for name in sorted(leaving, key=lambda name: (name not in markers, name))]
    moves += [(new, arriving), *((arriving / name, folder / name) for name in added)]
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    except BaseException:
        if os.path.lexists(new) or os.path.lexists(moves[-1][0]):
            try:
                _undo(moves[: len(leaving)] if new.exists() else moves)
            except OSError as error:
                kept = old.rename(folder / f"old-model-{os.urandom(4).hex()}")
                raise InputError(f"writing {folder} failed halfway ({error}). Its old files are in {kept}.") from None
        raise
    for parent in {(folder / name).parent for name in added}:
        with contextlib.suppress(OSError):
            replacing.flush(parent)


def _undo(moves: Sequence[tuple[Path, Path]]) -> None:
    for source, target in reversed(moves):
        if source.is_dir() and not source.is_symlink() and not any(source.iterdir()):
            source.rmdir()  # it was made in the place of a link
        if os.path.lexists(target) and not os.path.lexists(source):
            target.replace(source)


def recover(workspace: Path, folder: Path) -> None:
    """Finish a `move_in` that was killed after the old files had left, and undo one that was killed before."""
    source = workspace / ("arriving" if (workspace / "arriving").is_dir() else "old")
    for name in [] if source.is_symlink() else list(entries(source)):
        target = folder / name
        if not os.path.lexists(target) and target.resolve().is_relative_to(folder):
            target.parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(target)


def exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step. False where the system or the file system cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    import ctypes

    system, first, second = ctypes.CDLL(None, use_errno=True), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):
        failed = system.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _RENAME_EXCHANGE)
    elif hasattr(system, "renamex_np"):
        failed = system.renamex_np(first, second, _RENAME_SWAP)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code))
    return not failed
