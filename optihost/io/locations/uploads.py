"""Sending a result to a store, so that a failure leaves what was there."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from optihost.errors import InputError, OptihostWarning
from optihost.io.formats import files, folders, replacing, saved_folder
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.locations import urls

_ABANDONED_AFTER = 24 * 3600


def upload(local: Path, url: str) -> None:
    """Send a file, or a SavedModel's folder. Of what is there, only the old model's own files go."""
    store, path = urls.connect(url)
    if local.name in SAVED_FILES and local.is_file():
        with local.open("rb") as opened:
            if saved_folder.is_saved_model(opened.read(saved_folder.HEAD)):
                local, path = local.parent, path.rpartition("/")[0]
    if not local.is_dir():
        replaceable(store, path, url, may_be_folder=False)
        if getattr(store, "local_file", False):
            return files.write(Path(path), [files.read(local)])
        return _send(store, {path: local}, (), [], path)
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
    new = {f"{path}/{name}": local / name for name in written}
    _send(store, new, {f"{path}/{name}" for name in old}, [f"{path}/{name}" for name in removed], path)


def replaceable(store: Any, path: str, url: str, may_be_folder: bool) -> set[str]:
    """The files in the SavedModel's folder that is there now, if any. Any other folder is refused."""
    old = set(urls.contents(store, path))
    if old and not may_be_folder:
        raise InputError(f"cannot write {url}: it is a folder")
    heads = (store.cat_file(f"{path}/{name}", start=0, end=saved_folder.HEAD) for name in SAVED_FILES if name in old)
    if old and not any(map(saved_folder.is_saved_model, heads)):
        raise InputError(f"cannot write {url}: it is a folder that is not a SavedModel")
    return old


def _send(store: Any, new: dict[str, Path], old: Collection[str], removed: list[str], path: str) -> None:
    """No store replaces a folder in one step. So all is sent aside first, and only copies within the store follow."""
    if path in new and _is_object_store(store):
        store.put_file(str(new[path]), path)  # an object appears whole or not at all
        replacing.announce_swap()
        return
    aside = f"{path if '/' in path else f'{path}/'}.{os.urandom(4).hex()}.tmp"  # beside a bucket is another bucket
    # saved_model.pb goes last: a server that watches the folder takes it as the sign of a complete model.
    names = sorted(new, key=lambda name: name.rpartition("/")[2] in SAVED_FILES)
    staged = {name: f"{aside}.new{number}" for number, name in enumerate(names)}
    backups = {name: f"{aside}.old{number}" for number, name in enumerate(names) if name in old}
    placed: list[str] = []
    disposable = [*staged.values(), *backups.values()]
    try:
        for name in names:
            _make_parent(store, staged[name])
            store.put_file(str(new[name]), staged[name])
        for name, backup in backups.items():
            store.cp_file(name, backup)
        replacing.announce_swap()
        for name in names:
            _make_parent(store, name)
            placed += [name] if len(names) > 1 else []
            store.cp_file(staged[name], name)
    except BaseException as error:
        try:
            for name in reversed(placed):
                if name in backups:
                    store.cp_file(backups[name], name)
                elif store.exists(name):
                    store.rm_file(name)
        except Exception:
            disposable = list(staged.values())
            kept = ", ".join(f"{name} at {backup}" for name, backup in backups.items())
            raise InputError(f"writing {path} failed halfway ({error}). The old files are kept: {kept}") from None
        raise
    else:
        for name in removed:
            try:
                store.rm_file(name)
            except Exception as error:  # the new model is in place, so the run has succeeded
                warnings.warn(f"could not remove the old model's {name}: {error}", OptihostWarning, stacklevel=1)
    finally:
        for name in disposable:
            with contextlib.suppress(Exception):
                store.rm_file(name)
        store.invalidate_cache()
    with contextlib.suppress(Exception):
        _clear_abandoned(store, aside.rsplit(".", 2)[0])


def _clear_abandoned(store: Any, stem: str) -> None:
    """A store has no locks, so what a killed run left is told from a running upload by its age."""
    for name in store.ls(stem.rpartition("/")[0], detail=False):
        is_ours = re.fullmatch(re.escape(stem) + r"\.[0-9a-f]{8}\.tmp\.(new|old)\d+", name)
        if is_ours and time.time() - store.modified(name).timestamp() > _ABANDONED_AFTER:
            store.rm_file(name)


def _is_object_store(store: Any) -> bool:
    """fsspec has no flag for this, but its clients for S3, Google Cloud and Azure are the asynchronous ones."""
    return bool(getattr(store, "async_impl", False))


def _make_parent(store: Any, name: str) -> None:
    """An object store has no folders, and would take this as a request for a new bucket."""
    if not _is_object_store(store):
        store.makedirs(name.rpartition("/")[0] or "/", exist_ok=True)
