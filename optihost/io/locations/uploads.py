"""Sending a result to a store, so that a failure leaves what was there, and a kill never leaves a mix that loads.

No store replaces a folder in one step. So the new files are sent aside first, to ASIDE/new, and the old ones are copied
to ASIDE/old. Then saved_model.pb is removed, the other files are copied into place, and the new saved_model.pb comes
last. From what is aside, the next run completes an upload that was killed while the folder had no saved_model.pb.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import files, folders, replacing, saved_folder
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.locations import noting, urls

_ABANDONED_AFTER = 24 * 3600
_ASIDE = r"\.[0-9a-f]{8}\.tmp"


def upload(local: Path, url: str) -> None:
    """Send a file, or a SavedModel's folder. Of what is there, only the old model's own files go."""
    store, path = urls.connect(url)
    if saved_folder.is_saved_file(local):
        local, path = local.parent, path.rpartition("/")[0]
    if not local.is_dir():
        replaceable(store, path, url, may_be_folder=False)
        if getattr(store, "local_file", False):
            return files.write(Path(path), [files.read(local)])
        return _send_file(store, local, path)
    if getattr(store, "local_file", False):
        return saved_folder.write(Path(path), {name: local / name for name in folders.entries(local)})
    old = replaceable(store, path, url, may_be_folder=True)
    if not old and store.isfile(path):
        raise InputError(f"cannot write the folder {url}: it is a file")
    written, removed = saved_folder.merge(
        old,
        list(folders.entries(local)),
        lambda name: store.cat_file(f"{path}/{name}"),
        lambda name: files.read(local / name),
    )
    _send_folder(store, {name: local / name for name in written}, (old & {*written}) | {*removed}, path)
    saved_folder.say_removed(removed, path)


def replaceable(store: Any, path: str, url: str, may_be_folder: bool) -> set[str]:
    """The files in the SavedModel's folder that is there now, if any. Any other folder is refused."""
    old = _contents(store, path)
    if old and may_be_folder and old.isdisjoint(SAVED_FILES) and _complete_killed(store, path):
        old = _contents(store, path)
    if old and not may_be_folder:
        raise InputError(f"cannot write {url}: it is a folder")
    heads = (store.cat_file(f"{path}/{name}", start=0, end=saved_folder.HEAD) for name in SAVED_FILES if name in old)
    if old and not any(map(saved_folder.is_saved_model, heads)):
        raise InputError(f"cannot write {url}: it is a folder that is not a SavedModel")
    return old


def _contents(store: Any, path: str) -> set[str]:
    """A bucket has what is aside inside it."""
    return {name for name in urls.contents(store, path) if not re.match(f"{_ASIDE}/", name)}


def _stem(path: str) -> str:
    return path if "/" in path else f"{path}/"  # beside a bucket is another bucket


def _new_aside(path: str) -> str:
    return f"{_stem(path)}.{os.urandom(4).hex()}.tmp"


def _asides(store: Any, path: str) -> list[str]:
    """None are known where the folder above may not be listed."""
    with contextlib.suppress(Exception):
        names = [name.rstrip("/") for name in store.ls(_stem(path).rpartition("/")[0], detail=False)]
        return [name for name in names if re.fullmatch(re.escape(_stem(path)) + _ASIDE, name)]
    return []


def _send_file(store: Any, local: Path, path: str) -> None:
    noting.check_unchanged(store, path)
    if _is_object_store(store):
        store.put_file(str(local), path)  # an object appears whole or not at all
        replacing.announce_swap()
    else:
        aside = _new_aside(path)
        try:
            _make_parent(store, aside)
            store.put_file(str(local), aside)
            noting.check_unchanged(store, path)
            replacing.announce_swap()
            store.mv(aside, path)
        finally:
            _discard(store, aside)
        _clear_abandoned(store, path)
    noting.note_replaced(store, path)


def _send_folder(store: Any, new: Mapping[str, Path], leaving: Collection[str], path: str) -> None:
    aside = _new_aside(path)
    try:
        for name in _marker_last(new):
            _make_parent(store, f"{aside}/new/{name}")
            store.put_file(str(new[name]), f"{aside}/new/{name}")
        for name in leaving:
            _copy(store, f"{path}/{name}", f"{aside}/old/{name}")
        noting.check_unchanged(store, path)
        replacing.announce_swap()
    except BaseException:
        _discard(store, aside)
        raise
    try:
        _install(store, f"{aside}/new", new, leaving, path)
    except BaseException as error:
        try:
            _install(store, f"{aside}/old", leaving, new, path)
        except Exception:
            raise InputError(f"writing {path} failed halfway ({error}). Its old files are in {aside}/old.") from None
        _discard(store, aside)
        raise
    _discard(store, aside)
    _clear_abandoned(store, path)
    noting.note_replaced(store, path)


def _marker_last(names: Collection[str]) -> list[str]:
    """A loader takes saved_model.pb as the sign of a complete model."""
    return sorted(names, key=lambda name: (name in SAVED_FILES, name))


def _install(store: Any, source: str, arriving: Collection[str], leaving: Collection[str], path: str) -> None:
    for name in (*SAVED_FILES, *(name for name in leaving if name not in arriving)):
        if (name in leaving or name in arriving) and store.exists(f"{path}/{name}"):
            store.rm_file(f"{path}/{name}")
    for name in _marker_last(arriving):
        _copy(store, f"{source}/{name}", f"{path}/{name}")


def _copy(store: Any, source: str, target: str) -> None:
    _make_parent(store, target)
    store.cp_file(source, target)


def _complete_killed(store: Any, path: str) -> bool:
    """If that upload is still running, this only does what it is about to."""
    markers = [f"{aside}/new/{name}" for aside in _asides(store, path) for name in SAVED_FILES]
    if not (complete := list(filter(store.exists, markers))):
        return False
    aside = max(complete, key=store.modified).rsplit("/", 2)[0]
    _install(store, f"{aside}/new", urls.contents(store, f"{aside}/new"), urls.contents(store, f"{aside}/old"), path)
    return True


def _discard(store: Any, aside: str) -> None:
    """The new saved_model.pb goes first, so that what is left of the rest is never taken for a model."""
    with contextlib.suppress(Exception):
        store.invalidate_cache()
        for name in sorted(store.find(aside), key=lambda name: name.removeprefix(f"{aside}/new/") not in SAVED_FILES):
            store.rm_file(name)
        if not _is_object_store(store) and store.isdir(aside):
            store.rm(aside, recursive=True)
    store.invalidate_cache()


def _clear_abandoned(store: Any, path: str) -> None:
    """A store has no locks, so what a killed run left is told from a running upload by its age."""
    with contextlib.suppress(Exception):
        for aside in _asides(store, path):
            if all(time.time() - store.modified(name).timestamp() > _ABANDONED_AFTER for name in store.find(aside)):
                _discard(store, aside)


def _is_object_store(store: Any) -> bool:
    """fsspec has no flag for this, but its clients for S3, Google Cloud and Azure are the asynchronous ones."""
    return bool(getattr(store, "async_impl", False))


def _make_parent(store: Any, name: str) -> None:
    """An object store has no folders, and would take this as a request for a new bucket."""
    if not _is_object_store(store):
        store.makedirs(name.rpartition("/")[0] or "/", exist_ok=True)
