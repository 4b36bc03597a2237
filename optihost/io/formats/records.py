"""TFRecord files: each record has its length and a checksum of that before it, and its own checksum after it."""

import gzip
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO

from optihost.errors import InputError
from optihost.io.formats.table import checksum

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def _open(path: str | os.PathLike[str]) -> IO[bytes] | gzip.GzipFile:
    with open(path, "rb") as file:
        is_compressed = file.read(3) == b"\x1f\x8b\x08"
    return gzip.open(path) if is_compressed else open(path, "rb")


def _length(header: bytes) -> int | None:
    if len(header) != _HEADER.size:
        return None
    length, expected = _HEADER.unpack(header)
    return length if checksum(header[:8]) == expected and length < 2**31 else None


def is_records(path: str | os.PathLike[str]) -> bool:
    with _open(path) as file:
        return _length(file.read(_HEADER.size)) is not None


def read(path: str | os.PathLike[str], name: str) -> Iterator[bytes]:
    """The records of a plain or gzipped file, one at a time. `name` is what errors call the file."""
    count = 0
    try:
        with _open(path) as file:
            while header := file.read(_HEADER.size):
                length = _length(header)
                record = file.read(length or 0)
                if length is None or file.read(_FOOTER.size) != _FOOTER.pack(checksum(record)):
                    raise EOFError
                yield record
                count += 1
    except (EOFError, OSError, zlib.error):
        raise InputError(f"{name} is damaged or cut short after {count:,} records") from None
