"""TFRecord files: each record has its length and a checksum of that before it, and its own checksum after it."""

import gzip
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO

from optihost.errors import InputError, os_errors
from optihost.io.formats.table import checksum
from optihost.io.formats.wire import Piece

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
    with os_errors(f"cannot read {name}"):
        file = _open(path)
    with file:
        yield from read_stream(file, name)


def read_stream(file: IO[bytes] | gzip.GzipFile, name: str) -> Iterator[bytes]:
    count = 0
    try:
        while header := file.read(_HEADER.size):
            length = _length(header)
            record = file.read(length or 0)
            if length is None or file.read(_FOOTER.size) != _FOOTER.pack(checksum(record)):
                raise EOFError
            yield record
            count += 1
    except (EOFError, OSError, zlib.error):
        raise InputError(f"{name} is damaged or cut short after {count:,} records") from None


def encode(records: Iterable[bytes]) -> list[Piece]:
    """The bytes of a plain file of these records."""
    pieces: list[Piece] = []
    for record in records:
        length = len(record).to_bytes(8, "little")
        pieces += [_HEADER.pack(len(record), checksum(length)), record, _FOOTER.pack(checksum(record))]
    return pieces
