"""Which model a folder stands for: its newest version, its latest checkpoint, or the one model in a download."""

import codecs
import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from optihost.errors import InputError
from optihost.io.formats import files, folders
from optihost.io.formats.saved_folder import SAVED_FILES

STATE_FILE = "checkpoint"
"""TensorFlow's Saver names its latest checkpoint in this file."""

_LATEST = re.compile(rb'(?m)^\s*model_checkpoint_path\s*:\s*"(.*)"')
_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
# A download often holds one model in several forms. The first of these that it has is read.
_FORMS = (
    r"(.*/)?saved_model\.pb(txt)?",
    r".*\.(keras|h5|hdf5)",
    r".*\.pb",
    r".*\.meta",
    r"(?!.*label_?map)(.*)\.pbtxt",
)


class Repository(NamedTuple):
    """A server's folder of models. The names are relative to it."""

    versions: list[str]
    """Each SavedModel, as NAME/VERSION."""
    others: list[str]


def repository(list_folder: Callable[[str], list[str]]) -> Repository | None:
    """None unless the folder is a repository. `list_folder` gives the names in a folder under it, and none for a file."""

    def is_version(folder: str) -> bool:
        return newest([folder.rpartition("/")[2]]) is not None and not set(list_folder(folder)).isdisjoint(SAVED_FILES)

    top = sorted(name for name in list_folder("") if not name.startswith("."))
    if not {*SAVED_FILES, STATE_FILE}.isdisjoint(top) or any(map(is_version, top)):
        return None
    found = Repository([], [])
    for model in top:
        inside = [f"{model}/{name}" for name in sorted(list_folder(model))]
        versions = list(filter(is_version, inside))
        found.versions.extend(versions)
        found.others.extend([name for name in inside if name not in versions] if versions else [model])
    return found if found.versions else None


def local_repository(folder: Path) -> Repository | None:
    def list_folder(name: str) -> list[str]:
        try:
            return os.listdir(folder / name)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"cannot read {folder / name}: {error.strerror}") from None

    return repository(list_folder) if os.path.isdir(folder) and not any(folder.glob("*.index")) else None


def newest(names: Iterable[str]) -> str | None:
    """The highest of the names that are version numbers."""
    return max((name for name in names if re.fullmatch(r"[0-9]{1,30}", name)), key=int, default=None)


def checkpoint_prefix(name: str) -> str:
    """The prefix of the checkpoint that a file is a part of, or else the name as it is."""
    return _PART.sub("", name)


def latest_name(folder: Path) -> str | None:
    """The name in a folder's state file. The path before it is that of the machine that trained the model."""
    if (folder / STATE_FILE).is_file() and (match := _LATEST.search(files.read(folder / STATE_FILE))):
        try:
            return PureWindowsPath(os.fsdecode(codecs.decode(match[1], "unicode_escape").encode("latin-1"))).name
        except UnicodeError:
            return None
    return None


def checkpoint_in(folder: Path) -> Path | None:
    """The prefix of a folder's latest checkpoint, or of its only one."""
    if (latest := latest_name(folder)) and (_exists(folder / latest)):
        return folder / latest
    found = sorted(path.with_suffix("") for path in folder.glob("*.index"))
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"the folder {folder} holds several checkpoints. Give one's prefix: {names}")
    return found[0] if found else None


def _exists(prefix: Path) -> bool:
    shards = glob.iglob(f"{glob.escape(str(prefix))}-?????-of-?????")
    return os.path.isfile(f"{prefix}.index") or os.path.isfile(prefix) or any(shards)


def model_at(path: Path) -> Path:
    """The SavedModel or the file that a path stands for. Where nothing fits, the reader will say what is wrong."""
    if os.path.isdir(path):
        if _is_saved_model(path):
            return path
        if version := newest(each.name for each in path.glob("[0-9]*") if _is_saved_model(each)):
            return path / version
        if found := local_repository(path):
            raise InputError(
                f"{path} is a repository of models. Name one, such as {path / found.versions[0]}. "
                "Only `optihost optimize`, with it as the only IN, takes them all."
            )
        prefix = checkpoint_in(path)
    elif path.suffix == ".meta":
        return path
    else:
        prefix = Path(checkpoint_prefix(str(path)))
        if prefix == path and os.path.exists(path) and latest_name(path.parent) != path.name:
            return path
    if prefix is not None and os.path.isfile(f"{prefix}.meta"):
        return Path(f"{prefix}.meta")
    if prefix is not None and os.path.isfile(f"{prefix}.index"):
        raise InputError(
            f"{path} is a checkpoint with no .meta file beside it, so it holds weights but no graph. "
            f"Give the graph as the model, and this as --checkpoint."
        )
    return path


def _is_saved_model(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in SAVED_FILES)


def model_in(folder: Path, source: str) -> Path:
    """The model in an unpacked download, at any depth."""
    names = list(folders.entries(folder))
    for form in _FORMS:
        found = [folder / name for name in names if re.fullmatch(form, name, re.DOTALL)]
        found = sorted({each.parent if each.name in SAVED_FILES else each for each in found})
        found = [each for each in found if not any(parent in found for parent in each.parents)]
        if len(found) > 1 and len({each.parent for each in found}) == 1:
            latest = newest(each.name for each in found) or f"{latest_name(found[0].parent)}.meta"
            found = [each for each in found if each.name == latest] or found
        if len(found) > 1:
            shown = ", ".join(each.relative_to(folder).as_posix() for each in found[:10])
            raise InputError(f"{source} holds several models: {shown}. Unpack it, and name one.")
        if found:
            return found[0]
    raise InputError(f"{source} holds no SavedModel, graph or checkpoint's .meta file, and is not a .keras file")
