"""Copying a model from a store into a local folder, with the files that belong to it."""

import re
import shutil
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import saved_folder
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.locations import layouts, urls

_BLOCK = 16 * 2**20
_CHECKPOINT_PARTS = r"(\.meta|\.index|\.data-\d+-of-\d+)"


def download(url: str, local: Path) -> None:
    """A saved_model.pb brings its folder with it, and any part of a checkpoint the other parts."""
    store, path = urls.connect(url)
    parent, _, name = path.rpartition("/")
    if name in SAVED_FILES and store.isfile(path):
        wanted = {path: local}
        for part in saved_folder.FOLDERS if store.isdir(parent) else ():
            for each in urls.contents(store, f"{parent}/{part}"):
                wanted[f"{parent}/{part}/{each}"] = local.parent / part / urls.inside(each, url)
    elif store.isfile(path):
        prefix = layouts.checkpoint_prefix(path)
        wanted = {path: local} | (_checkpoint(store, prefix, local) if prefix != path else {})
    elif names := urls.contents(store, path):
        wanted = {f"{path}/{each}": local / urls.inside(each, url) for each in _of_one_model(names, url)}
    else:
        wanted = _checkpoint(store, path, local)
    if not wanted:
        store.info(path)  # `isfile` hides why it failed, and that may be a refused login
        raise FileNotFoundError(path)
    for remote, file in wanted.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            store.open(
                remote, "rb", block_size=_BLOCK, cache_type="blockcache", cache_options={"maxblocks": 4}
            ) as reader,
            file.open("wb") as writer,
        ):
            shutil.copyfileobj(reader, writer, _BLOCK)


def _of_one_model(names: list[str], url: str) -> list[str]:
    if any(name in SAVED_FILES for name in names):
        return names
    if version := layouts.newest(name.partition("/")[0] for name in names if name.partition("/")[2] in SAVED_FILES):
        return [name for name in names if name.startswith(f"{version}/")]
    top = [name for name in names if "/" not in name]
    if any(name == layouts.STATE_FILE or name.endswith(".index") for name in top):
        return top
    raise InputError(f"{url} is a folder, but not a SavedModel: it has no saved_model.pb")


def _checkpoint(store: Any, prefix: str, local: Path) -> dict[str, Path]:
    if not store.isfile(f"{prefix}.index"):
        return {}
    names = store.ls(prefix.rpartition("/")[0], detail=False)
    parts = [name for name in names if re.fullmatch(re.escape(prefix) + _CHECKPOINT_PARTS, name)]
    return {name: local.with_name(name.rpartition("/")[2]) for name in parts}
