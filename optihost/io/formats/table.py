"""LevelDB's sorted table, which is the index of a checkpoint. Reading checks every bound and every block's checksum."""

import struct
from collections.abc import Iterator, Mapping

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from optihost.io.formats import wire
from optihost.io.formats.wire import Piece

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER, _TRAILER = 48, 5
_PLAIN, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 22  # its best is 64 bytes from 3
_MAX_KEY_RATIO = 64  # a writer spells every 16th key in full, so shared prefixes cannot add up to more


def checksum(*parts: Piece) -> int:
    """The masked CRC32C that tables and checkpoints store."""
    crc = 0
    for part in parts:
        # The library refuses a memoryview, but takes a read-only array over the same memory.
        crc = google_crc32c.extend(crc, np.frombuffer(memoryview(part).toreadonly(), np.uint8))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read(data: Piece) -> dict[bytes, memoryview]:
    """A table's values by key. Raises DecodeError if it is damaged."""
    view = memoryview(data)
    if len(view) < _FOOTER or view[-len(_MAGIC) :] != _MAGIC:
        raise DecodeError("it is cut short, or is no checkpoint")
    footer, blocks = view[-_FOOTER:], view[:-_FOOTER]
    index_offset, index_size, _ = _handle(footer, _handle(footer, 0)[2])
    found: dict[bytes, memoryview] = {}
    end = 0
    for _, handle in _entries(_block(blocks, index_offset, index_size)):
        offset, size, _ = _handle(handle, 0)
        if offset < end:
            raise DecodeError("its blocks overlap")
        end = offset + size + _TRAILER
        found.update(_entries(_block(blocks, offset, size)))
    return found


def _handle(data: Piece, at: int) -> tuple[int, int, int]:
    offset, at = wire.read_varint(data, at)
    size, at = wire.read_varint(data, at)
    return offset, size, at


def _block(data: memoryview, offset: int, size: int) -> memoryview:
    end = offset + size
    if end + _TRAILER > len(data):
        raise DecodeError("a block lies past its end")
    if checksum(data[offset : end + 1]) != struct.unpack_from("<I", data, end + 1)[0]:
        raise DecodeError("a block fails its checksum")
    block = data[offset:end]
    if data[end] == _PLAIN:
        return block
    if data[end] != _SNAPPY:
        raise DecodeError("a block has an unknown compression")
    import cramjam

    if wire.read_varint(block, 0)[0] > _MAX_SNAPPY_RATIO * size:
        raise DecodeError("a compressed block claims an impossible size")
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(bytes(block))))
    except cramjam.DecompressionError:
        raise DecodeError("a compressed block is damaged") from None


def _entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """A block is its entries, the offsets of those that share no prefix with the one before, and the count of those."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    if end < 0:
        raise DecodeError("a block is cut short")
    at, key, room = 0, b"", _MAX_KEY_RATIO * len(block)
    while at < end:
        shared, fresh, at = _handle(block, at)
        size, at = wire.read_varint(block, at)
        room -= shared + fresh
        if shared > len(key) or at + fresh + size > end or room < 0:
            raise DecodeError("an entry does not fit its block")
        key = key[:shared] + block[at : at + fresh]
        at += fresh + size
        yield key, block[at - size : at]


def encode(values: Mapping[bytes, bytes]) -> bytes:
    """A table with one uncompressed block of data."""
    out = bytearray()

    def add_block(entries: list[tuple[bytes, bytes]]) -> bytes:
        block, starts = bytearray(), []
        for key, value in entries:
            starts.append(len(block))
            block += b"\0" + wire.varint(len(key)) + wire.varint(len(value)) + key + value
        starts = starts or [0]
        block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
        handle = wire.varint(len(out)) + wire.varint(len(block))
        block.append(_PLAIN)
        out.extend(block + struct.pack("<I", checksum(bytes(block))))
        return handle

    data = add_block(sorted(values.items()))
    handles = add_block([]) + add_block([(max(values), data)])
    return bytes(out) + handles.ljust(_FOOTER - len(_MAGIC), b"\0") + _MAGIC
