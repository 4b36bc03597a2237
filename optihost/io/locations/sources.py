"""From whatever names a model or a checkpoint to a local path that the readers take."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optihost.errors import InputError, os_errors, without_secrets
from optihost.io.formats import containers
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.locations import layouts, urls

_WRAPPING = re.compile(r"(?i)\.(zip|tgz|tar(\.(gz|bz2|xz))?|keras|h5|hdf5)$")


def model_name(source: str) -> str:
    """The name that a model's result gets in a folder of results."""
    return _WRAPPING.sub("", urls.name_of(source))


def repository_at(source: str) -> layouts.Repository | None:
    """What a path or a URL holds, if it is a server's repository of models. A web server lists no folders."""
    if not urls.is_url(source):
        return layouts.local_repository(Path(source))
    if urls.is_web(source) or "::" in source:
        return None
    with urls.failures("read", source):
        store, top = urls.connect(source)

        def list_folder(name: str) -> list[str]:
            folder = f"{top}/{urls.inside(name, source).as_posix()}" if name else top
            paths = store.ls(folder, detail=False) if store.isdir(folder) else []
            return [each.rstrip("/").rpartition("/")[2] for each in paths if each.rstrip("/") != folder]

        return layouts.repository(list_folder)


@contextlib.contextmanager
def localize(source: Any) -> Iterator[Any]:
    """The path of a local copy of the file or folder at a URL, for the length of the block. Anything else is as given."""
    if not urls.is_url(source):
        yield os.path.expanduser(source) if isinstance(source, str) else source
        return
    from optihost.io.locations import downloads, web

    with scratch(source if urls.is_web(source) else source.rstrip("/"), urls.name_of(source) or "model") as local:
        with urls.failures("read", source):
            (web if urls.is_web(source) else downloads).download(source, local)
        yield str(local)


@contextlib.contextmanager
def scratch(source: str, name: str) -> Iterator[Path]:
    """A temporary path. Errors from the block speak of `source` in its place."""
    with tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True) as folder:
        local = Path(folder) / urls.inside(name, source)
        try:
            yield local
        except InputError as error:
            if folder not in str(error):
                raise
            shown = without_secrets(source)
            message = str(error).replace(str(local), shown)
            raise InputError(message.replace(folder, shown.rpartition("/")[0])) from None


@contextlib.contextmanager
def _standard_input() -> Iterator[str]:
    if sys.stdin is not None and sys.stdin.closed:
        raise InputError("- stands for standard input, which holds only one model. Give the other as a file.")
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("- stands for standard input, and no model is piped into it")
    with scratch("standard input", "model") as local:
        with os_errors("cannot read standard input"), sys.stdin as piped, local.open("wb") as copy:
            shutil.copyfileobj(piped.buffer, copy)
        yield str(local)


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    from optihost.io.locations import archives

    with scratch(str(path), "unpacked") as folder:
        archives.unpack(path, folder, str(path))
        yield folder


@contextlib.contextmanager
def find_model(source: str | os.PathLike[str], notes: list[str] | None = None) -> Iterator[Any]:
    """A model's local path, for the length of the block: downloaded, unpacked, or picked from its folder.

    `notes` is told which model was picked.
    """
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(_standard_input() if source == "-" else localize(source))
        root = Path(given)
        if containers.kind_of(root) in containers.ARCHIVES:
            root = stack.enter_context(_unpacked(root))
            path = layouts.model_in(root, os.fspath(given))
        else:
            path = layouts.model_at(root)
        if notes is not None and root in path.parents:
            shown = "standard input" if source == "-" else without_secrets(os.fspath(source))
            notes.append(f"The model is {path.relative_to(root).as_posix()} in {shown}.")
        yield given if path == Path(given) else str(path)


@contextlib.contextmanager
def fetch_checkpoint(source: str | os.PathLike[str] | None) -> Iterator[str | None]:
    """A checkpoint's local prefix, from its prefix, one of its files, its folder or an archive of that."""
    if not source:
        yield None
        return
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(localize(source)))
        if containers.kind_of(path) in containers.ARCHIVES:
            path = stack.enter_context(_unpacked(path))
            holders = {each.parent for each in path.rglob("*.index") if each.parent.name != "variables"}
            path = holders.pop() if len(holders) == 1 else path
        if path.name == layouts.STATE_FILE and layouts.latest_name(path.parent):
            path = path.parent
        if not os.path.isdir(path) or os.path.isfile(f"{path}.index"):
            yield layouts.checkpoint_prefix(str(path))
            return
        is_saved_model = any((path / name).is_file() for name in SAVED_FILES)
        prefix = layouts.checkpoint_in(path) or (layouts.checkpoint_in(path / "variables") if is_saved_model else None)
        if prefix is None:
            raise InputError(f"there is no checkpoint in the folder {path}")
        yield str(prefix)
