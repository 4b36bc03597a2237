"""Writes TensorFlow's checkpoints without TensorFlow: some tensors of an old one, and new ones."""

import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from optihost.io.formats import protos, table, wire
from optihost.io.formats.checkpoint import Bundle, Checkpoint, MappedTensor, Region, encode_key
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array, Tensor
from optihost.io.formats.wire import Piece

SHARD_BYTES = 1 << 30
"""A data shard is no larger than this, unless one tensor is."""

_Header = protos.message_class("BundleHeaderProto")
_Entry = protos.message_class("BundleEntryProto")


class Revision(Checkpoint):
    """A checkpoint that is yet to be written. It copies no tensor, and can be read like any other."""

    def __init__(self, base: Checkpoint | None, kept: Collection[str], added: Mapping[str, Tensor]) -> None:
        """It has the `kept` keys of `base`, and the `added` tensors, which win."""
        super().__init__(base.prefix if base else "")
        self._base, self._added = base, dict(added)
        self.types = {key: base.describe(key) for key in kept} if base else {}
        self.types |= {key: (tensor.dtype, tensor.shape) for key, tensor in added.items()}

    def _parts(self, key: str) -> Iterator[tuple[Region, Array]]:
        if key in self._added:
            yield tuple((0, size) for size in self.types[key][1]), self._added[key].numpy()
        elif self._base:
            yield from self._base._parts(key)

    def files(self, shard_bytes: int = SHARD_BYTES) -> dict[str, list[Piece]]:
        """The index and the data shards, by what their names add to the prefix."""
        index: dict[bytes, bytes] = {}
        shards: list[list[Piece]] = [[]]
        offset = 0
        for key in sorted(self.types):
            for stored, entry, content in self._records(key):
                placed = _Entry(dtype=entry.dtype, shape=entry.shape, slices=entry.slices, crc32c=entry.crc32c)
                if content is not None:
                    if offset and offset + len(content) > shard_bytes:
                        shards.append([])
                        offset = 0
                    placed.shard_id, placed.offset, placed.size = len(shards) - 1, offset, len(content)
                    shards[-1].append(content)
                    offset += len(content)
                index[stored] = placed.SerializeToString()
        index[b""] = _Header(num_shards=len(shards), version={"producer": 1}).SerializeToString()
        data = {f".data-{number:05}-of-{len(shards):05}": pieces for number, pieces in enumerate(shards)}
        return {".index": [table.encode(index)], **data}

    def _records(self, key: str) -> Iterator[tuple[bytes, Message, Piece | None]]:
        """As `Bundle._records`. What comes from a bundle is not decoded, so variants and slices stay as they are."""
        if key not in self._added and isinstance(self._base, Bundle | Revision):
            yield from self._base._records(key)
            return
        dtype, shape = self.types[key]
        tensor = self._added.get(key)
        array = self.read(key) if tensor is None else tensor.numpy()
        known = tensor.checksum if isinstance(tensor, MappedTensor) else None
        content, checksum = _encode_strings(array) if dtype is DType.string else _encode_numbers(array, known)
        dims: list[Any] = [{"size": size} for size in shape]
        yield encode_key(key), _Entry(dtype=int(dtype), shape={"dim": dims}, crc32c=checksum), content


def _encode_numbers(array: Array, checksum: int | None) -> tuple[Piece, int]:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return content, table.checksum(content) if checksum is None else checksum


def _encode_strings(array: Array) -> tuple[Piece, int]:
    """Strings are all their lengths, a checksum of those, and all their bytes. Checksums take lengths at a fixed width."""
    texts = array.ravel().tolist()
    lengths = b"".join([len(text).to_bytes(4 if len(text) < 2**32 else 8, "little") for text in texts])
    rest = b"".join([struct.pack("<I", table.checksum(lengths)), *texts])
    return b"".join([*(wire.varint(len(text)) for text in texts), rest]), table.checksum(lengths, rest)
