"""What a destination's name says about the format to write."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats.files import TEXT_SUFFIXES
from optihost.io.formats.saved_folder import SAVED_FILES as SAVED_FILES

_NEVER_WRITTEN = re.compile(r"(?i)\.(keras|h5|hdf5|zip|tar|tgz|gz|bz2|xz)$")


def check_name(path: str | os.PathLike[str]) -> None:
    """Refuse a name that promises a format which optihost does not write."""
    if (match := _NEVER_WRITTEN.search(os.fspath(path))) and not os.path.isdir(path):
        raise InputError(f"cannot write {path}: optihost writes no {match[0]} files. Name a folder or a .pb file.")


def converted_to(path: str | os.PathLike[str]) -> str | None:
    """The target whose converter writes such a file, if any."""
    suffix = Path(os.fspath(path)).suffix.lower()
    return suffix[1:] if suffix in (".onnx", ".tflite") else None


def implied_options(path: str | os.PathLike[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `optimize` that follow from where the result goes."""
    check_name(path)
    if (target := converted_to(path)) is None:
        return {"as_graph": is_graph(path), "as_saved_model": is_saved_model(path)}
    if os.path.isdir(path):
        raise InputError(f"cannot write {path}: it is a folder")
    if given.get("target", target) != target:
        raise InputError(f"{path} needs the target {target}, not {given['target']}. Leave the target out.")
    return {"target": target, "convert": True}


def is_meta(path: str | os.PathLike[str]) -> bool:
    """Whether it names a binary or text meta graph, such as model.meta or model.meta.txt."""
    name = Path(path).name.lower()
    return name.endswith((".meta", *(f".meta{suffix}" for suffix in TEXT_SUFFIXES))) and not os.path.isdir(path)


def is_text(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in TEXT_SUFFIXES


def is_graph(path: str | os.PathLike[str]) -> bool:
    """Whether it asks for a GraphDef, whatever kind of model was read."""
    is_named = Path(path).suffix.lower() == ".pb" or is_text(path)
    return is_named and Path(path).name not in SAVED_FILES and not is_meta(path) and not os.path.isdir(path)


def is_saved_model(path: str | os.PathLike[str]) -> bool:
    """Whether it asks for a SavedModel, whatever kind of model was read."""
    return Path(path).name in SAVED_FILES and not os.path.isdir(path)
