"""Noting the files behind what a user names as a model or a checkpoint, as the sources of the current run."""

import contextlib
import glob
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import provenance, saved_folder
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.locations import layouts, urls

# Each store has its own words for which save of a file this is.
_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "created")
_CHECKPOINT_ENDS = ("", ".index", ".data-*-of-*", "-?????-of-?????")


def note_model(source: Any) -> None:
    """Call this before the model is fetched. The folders above what was named do not count."""
    if isinstance(known := getattr(source, "_provenance", None), provenance.Provenance):
        provenance.current().include(known)
    if isinstance(source, str) and source == "-":  # it counts if the shell has opened a file for it
        return provenance.current().note([Path("/dev/stdin")])
    if (given := _local(source)) is None:
        return
    sources = provenance.current()
    with contextlib.suppress(InputError, OSError, ValueError):  # fetching it will say what is wrong
        path = layouts.model_at(given)
        sources.note([given, path])
        if path.is_dir() or saved_folder.is_saved_file(path):
            saved_folder.note(path if path.is_dir() else path.parent)
        elif path.suffix == ".meta":
            sources.note(_checkpoint_files(path.with_suffix("")), is_data=path == given)


def note_inputs(source: Any) -> None:
    """For a file of inputs that goes into the result."""
    if (given := _local(source)) is not None:
        provenance.current().note([given])


def note_checkpoint(source: Any) -> None:
    if not source or (given := _local(source)) is None:
        return
    sources = provenance.current()
    with contextlib.suppress(InputError, OSError, ValueError):
        folder = given.parent if given.name == layouts.STATE_FILE and given.is_file() else given
        prefixes: list[Path | None] = [Path(layouts.checkpoint_prefix(str(given)))]
        if folder.is_dir() and not os.path.isfile(f"{folder}.index"):
            sources.note([given, folder / "variables"])
            prefixes = [layouts.checkpoint_in(folder) or layouts.checkpoint_in(folder / "variables")]
        sources.note(file for prefix in prefixes if prefix for file in _checkpoint_files(prefix))


def _checkpoint_files(prefix: Path) -> list[Path]:
    names = (name for end in _CHECKPOINT_ENDS for name in glob.iglob(glob.escape(str(prefix)) + end))
    return [Path(name) for name in names if os.path.isfile(name)]


def _local(source: Any) -> Path | None:
    """The path of what is on this machine. Of what is in a store, only the state is noted."""
    if not isinstance(source, str | os.PathLike):
        return None
    if not isinstance(source, str) or not urls.is_url(source):
        return Path(os.path.expanduser(source))
    if not urls.is_web(source):
        with contextlib.suppress(Exception):  # fetching it will say what is wrong
            store, path = urls.connect(source)
            if getattr(store, "local_file", False) and "::" not in source:
                return Path(path)
            folder, _, name = path.rpartition("/")
            for each in (path, f"{folder}/variables") if name in SAVED_FILES else (path,):
                provenance.current().remote_stamps.update(_stamps(store, each))
    return None


def _stamps(store: Any, path: str) -> dict[str, Hashable]:
    """Those of the file at a path, or of the files under it that every save of a model writes."""
    store.invalidate_cache()
    return {
        store.unstrip_protocol(name): tuple(info.get(key) for key in _VERSION_KEYS)
        for name, info in store.find(path, detail=True).items()
        if name == path or name.rpartition("/")[2] in (*SAVED_FILES, "variables.index")
    }


def _current_stamps(store: Any, path: str) -> dict[str, Hashable]:
    """How the run's sources at or under this path are now."""
    known, url = provenance.current().remote_stamps, store.unstrip_protocol(path)
    if not any(f"{name}/".startswith(f"{url}/") for name in known):
        return {}
    return {name: stamp for name, stamp in _stamps(store, path).items() if name in known}


def check_unchanged(store: Any, path: str) -> None:
    """Raise InputError if writing here would replace a source that has been saved anew."""
    for name, stamp in _current_stamps(store, path).items():
        if stamp != provenance.current().remote_stamps[name]:
            raise provenance.changed(name)


def note_replaced(store: Any, path: str) -> None:
    with contextlib.suppress(Exception):  # the result is in place, so the run has succeeded
        provenance.current().remote_stamps.update(_current_stamps(store, path))
