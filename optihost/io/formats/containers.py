"""Telling archives and Keras files by their content."""

import re
from pathlib import Path

from optihost.io.formats import files

ARCHIVES = ("zip", "tar", "gzip", "bzip2", "xz")
KERAS = ("keras", "hdf5")
HEAD = 512
TAR_MARK = slice(257, 262)

_MARKS = {
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "hdf5": rb"\x89HDF\r\n",
    "tar": rb"(?s).{148}[0-7 \0]{8}.{101}ustar[\0 ]",
}


def kind_of(path: Path) -> str | None:
    """One of `ARCHIVES` or `KERAS`, or None for anything else."""
    head = files.head(path, HEAD)
    kind = next((kind for kind, mark in _MARKS.items() if re.match(mark, head)), None)
    return "keras" if kind == "zip" and _is_keras(path) else kind


def _is_keras(path: Path) -> bool:
    """Other downloads have a config.json too, but not Keras's weights beside it."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False
    return "config.json" in names and any(name.startswith("model.weights.") for name in names)
