"""Reads TensorFlow's checkpoints without TensorFlow.

A bundle is an index and data shards, whose tensors are handed out as views of the files' bytes. The older format is one
table for each shard, with the elements inside.
"""

import abc
import contextlib
import glob
import itertools
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from optihost.errors import InputError, os_errors, suggest
from optihost.io.formats import files, protos, table, wire
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array, Tensor
from optihost.io.formats.wire import Piece

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"

Region: TypeAlias = tuple[tuple[int, int], ...]
"""A start and a length for each axis."""

_WHOLE_AXIS = -1
_MAX_RANK = 64
_RESIDENT_BYTES = 128 << 20
_Header = protos.message_class("BundleHeaderProto")
_Entry = protos.message_class("BundleEntryProto")
_Slices = protos.message_class("SavedTensorSlices")


class Checkpoint(abc.ABC):
    """The tensors under one prefix. Whatever is wrong with the files raises InputError."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.types: dict[str, tuple[DType, tuple[int, ...]]] = {}
        """Each tensor's type and shape."""
        self.size = 0
        """The bytes of data in its files."""
        self.opened: dict[Path, memoryview] = {}
        """The bytes of each file of data, by its real path."""

    @staticmethod
    def open(prefix: str | os.PathLike[str]) -> "Checkpoint":
        """Takes the prefix, or the name of the index or of a data shard."""
        given = os.fspath(prefix)
        for base in (given, given.removesuffix(".index"), given.rpartition(".data-")[0]):
            if base and os.path.isfile(f"{base}.index"):
                return Bundle(base)
        pattern = glob.escape(given.removesuffix("-?????-of-?????"))
        shards = [given] if os.path.isfile(given) else sorted(glob.glob(f"{pattern}-?????-of-?????"))
        if not shards:
            raise InputError(f"there is no checkpoint {given}: {given}.index is missing")
        return _Tables(given, shards)

    def describe(self, key: str) -> tuple[DType, tuple[int, ...]]:
        if key not in self.types:
            raise InputError(f"the checkpoint {self.prefix} has no tensor {key!r}.{suggest(key, self.types)}")
        return self.types[key]

    def read(self, key: str, region: Region | None = None) -> Array:
        """A tensor, or a region of it. Unless it has to be put together from slices, this copies nothing."""
        dtype, shape = self.describe(key)
        with self._checked(key):
            if dtype in HANDLES:
                raise DecodeError(f"no constant can hold a tensor of type {dtype}")
            wanted = _resolve(region or [(0, _WHOLE_AXIS)] * len(shape), shape)
            return _assemble(wanted, list(self._parts(key)), dtype)

    def tensor(self, key: str, region: Region | None = None) -> Tensor:
        """`read`, for use as a constant."""
        tensor = MappedTensor(self.read(key, region), self.types[key][0])
        tensor.checkpoint, tensor.checksum = self, None if region else self._checksum(key)
        return tensor

    def _checksum(self, key: str) -> int | None:
        """That of a whole tensor which has been read, if one is stored."""
        return None

    def _open_data(self, path: str) -> memoryview:
        data = _map(path)
        self.opened[Path(path).resolve()] = data
        return data

    def _note_use(self, size: int) -> None:
        """Hear that this many bytes are about to be read."""
        return

    def verify(self) -> None:
        """Check that all data is there and passes its checksums. Opening has done that for the tables."""
        return

    @abc.abstractmethod
    def _parts(self, key: str) -> Iterator[tuple[Region, Array]]: ...

    @contextlib.contextmanager
    def _checked(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except (DecodeError, ValueError, OverflowError) as error:
            what = "the checkpoint" if key is None else f"tensor {key!r} of the checkpoint"
            raise InputError(f"cannot read {what} {self.prefix}: {error}") from None


class MappedTensor(Tensor):
    """A tensor that tells its checkpoint when it is looked at."""

    __slots__ = ("checkpoint", "checksum")

    checkpoint: Checkpoint
    checksum: int | None
    """What its checkpoint has verified, so that a new one need not compute it again."""

    def numpy(self) -> Array:
        array = super().numpy()
        self.checkpoint._note_use(array.nbytes)
        return array

    def __reduce__(self) -> tuple[type[Tensor], tuple[Array, DType]]:
        return Tensor, (self.numpy(), self.dtype)


class Bundle(Checkpoint):
    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        with self._checked():
            values = table.read(_map(f"{prefix}.index"))
            header = _Header.FromString(bytes(values.pop(b"", b"")))
            if header.num_shards < 1:
                raise DecodeError("its index has no header")
            if header.endianness:
                raise DecodeError("it was written on a big-endian machine")
            self._entries = {key: _Entry.FromString(bytes(value)) for key, value in values.items()}
            for key, entry in self._entries.items():
                if not key.startswith(b"\0"):
                    self.types[_name(key)] = (DType.of(entry.dtype), _shape(entry.shape))
        count = header.num_shards
        self._shards = [self._open_data(f"{prefix}.data-{shard:05}-of-{count:05}") for shard in range(count)]
        self.size = sum(map(len, self._shards))
        self._verified: set[bytes] = set()
        self._used = 0

    def _note_use(self, size: int) -> None:
        """Give mapped pages back now and then, or a folded weight would be in memory beside its original."""
        self._used += size
        if self._used > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._used = size
            for shard in self._shards:
                if isinstance(shard.obj, mmap.mmap):
                    shard.obj.madvise(mmap.MADV_DONTNEED)

    def verify(self) -> None:
        for key in self.types:
            with self._checked(key):
                for stored, _ in self._stored(key):
                    self._content(stored)

    def _checksum(self, key: str) -> int | None:
        entry = self._entries[encode_key(key)]
        return None if entry.slices else int(entry.crc32c)

    def _stored(self, key: str) -> list[tuple[bytes, Region]]:
        """The entries that hold a tensor's bytes."""
        raw, shape = encode_key(key), self.types[key][1]
        slices = [_extents(each) for each in self._entries[raw].slices]
        found = [(_slice_key(raw, extents), _resolve(extents, shape)) for extents in slices]
        if any(stored not in self._entries for stored, _ in found):
            raise DecodeError("one of its slices is missing")
        if len({region for _, region in found}) < len(found):
            raise DecodeError("its slices overlap")
        return found or [(raw, tuple((0, size) for size in shape))]

    def _content(self, stored: bytes) -> memoryview:
        entry = self._entries[stored]
        if not 0 <= entry.shard_id < len(self._shards):
            raise DecodeError("it is in a shard that does not exist")
        shard = self._shards[entry.shard_id]
        if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > len(shard):
            raise DecodeError(f"data shard {entry.shard_id} is cut short")
        content: memoryview = shard[entry.offset : entry.offset + entry.size]
        if stored not in self._verified:
            self._note_use(len(content))
            if table.checksum(*_summed(content, entry)) != entry.crc32c:
                raise DecodeError(f"it fails its checksum, so data shard {entry.shard_id} is corrupt")
            self._verified.add(stored)
        return content

    def _parts(self, key: str) -> Iterator[tuple[Region, Array]]:
        dtype, room = self.types[key][0], self.size
        for stored, region in self._stored(key):
            shape, entry = tuple(length for _, length in region), self._entries[stored]
            room -= max(entry.size, 0)
            if (DType.of(entry.dtype), _shape(entry.shape)) != (dtype, shape):
                raise DecodeError("a slice has the wrong type or shape")
            content = self._content(stored)
            if room < 0:
                raise DecodeError("its slices share their bytes")
            if dtype is DType.string:
                lengths, start = _lengths(content, math.prod(shape))
                ends = itertools.pairwise(itertools.accumulate(lengths, initial=start + 4))
                yield region, np.array([bytes(content[a:b]) for a, b in ends], object).reshape(shape)
            elif len(content) == math.prod(shape) * dtype.numpy.itemsize:
                yield region, np.frombuffer(content, dtype.numpy).reshape(shape)
            else:
                raise DecodeError("its size does not fit its shape")

    def _records(self, key: str) -> Iterator[tuple[bytes, Message, Piece | None]]:
        """The index's keys and entries for a tensor, each with its bytes. The entry that lists slices has none."""
        if self._entries[encode_key(key)].slices:
            yield encode_key(key), self._entries[encode_key(key)], None
        with self._checked(key):
            for stored, _ in self._stored(key):
                yield stored, self._entries[stored], self._content(stored)


class _Tables(Checkpoint):
    def __init__(self, prefix: str, shards: Sequence[str]) -> None:
        super().__init__(prefix)
        self._slices: dict[str, list[Message]] = {}
        count = shards[0].rpartition("-of-")[2]
        with self._checked():
            if shards != [prefix] and count.isdecimal() and int(count) != len(shards):
                raise DecodeError(f"a shard is missing: there are {len(shards)} of {int(count)}")
            for shard in shards:
                for value in table.read(self._open_data(shard)).values():
                    self.size += len(value)
                    record = _Slices.FromString(bytes(value))
                    for meta in record.meta.tensor:
                        self.types[meta.name] = (DType.of(meta.type), _shape(meta.shape))
                    if record.HasField("data"):
                        self._slices.setdefault(record.data.name, []).append(record.data)

    def _parts(self, key: str) -> Iterator[tuple[Region, Array]]:
        dtype, shape = self.types[key]
        for saved in self._slices.get(key, ()):
            region, elements = _resolve(_extents(saved.slice), shape), saved.data
            elements.ClearField("tensor_shape")
            lengths = [length for _, length in region]
            stored = sum(len(value) for field, value in elements.ListFields() if field.name.endswith("_val"))
            if stored != math.prod(lengths) * (2 if dtype.numpy.kind == "c" else 1):
                raise DecodeError("its size does not fit its shape")
            elements.dtype = int(dtype)
            elements.tensor_shape.dim.add(size=math.prod(lengths))
            yield region, Tensor.from_proto(elements).numpy().reshape(lengths)


def _map(path: str) -> memoryview:
    if not os.path.isfile(path):
        raise InputError(f"the checkpoint's shard {path} is missing")
    with os_errors(f"cannot read {path}"), Path(path).open("rb") as file:
        return memoryview(files.content_of(file))


def _name(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def encode_key(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _shape(proto: Message) -> tuple[int, ...]:
    shape = tuple([dim.size for dim in proto.dim])
    if proto.unknown_rank or len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise DecodeError("a tensor has an impossible shape")
    return shape


def _extents(proto: Message) -> Region:
    return tuple((each.start, each.length if each.HasField("length") else _WHOLE_AXIS) for each in proto.extent)


def _resolve(extents: Sequence[tuple[int, int]], shape: tuple[int, ...]) -> Region:
    if len(extents) != len(shape):
        raise DecodeError("a slice has the wrong rank")
    region = tuple((0, size) if each[1] == _WHOLE_AXIS else each for each, size in zip(extents, shape, strict=True))
    if not all(0 <= start <= start + length <= size for (start, length), size in zip(region, shape, strict=True)):
        raise DecodeError("a slice lies outside it")
    return region


def _assemble(wanted: Region, parts: list[tuple[Region, Array]], dtype: DType) -> Array:
    shape, cuts = [length for _, length in wanted], []
    for region, array in parts:
        if region == wanted:
            return array
        source, target = [], []
        for (start, length), (origin, size) in zip(region, wanted, strict=True):
            low = max(start, origin)
            high = max(low, min(start + length, origin + size))
            source.append(slice(low - start, high - start))
            target.append(slice(low - origin, high - origin))
        cuts.append((tuple(target), array[tuple(source)]))
    # Counting first means that no more is allocated than the files hold.
    if sum(cut.size for _, cut in cuts) == math.prod(shape):
        whole, filled = np.empty(shape, dtype.numpy), np.zeros(shape, bool)
        for place, cut in cuts:
            whole[place], filled[place] = cut, True
        if filled.all():
            return whole
    raise DecodeError("its slices do not cover it")


def _lengths(content: memoryview, count: int) -> tuple[list[int], int]:
    """Strings are all their lengths, a checksum of those, and all their bytes. Returns where the lengths end too."""
    lengths, at = [], 0
    for _ in range(min(count, len(content) + 1)):
        length, at = wire.read_varint(content, at)
        lengths.append(length)
    if at + 4 + sum(lengths) != len(content):
        raise DecodeError("it is corrupt: its strings do not fit their lengths, so it cannot pass its checksum")
    return lengths, at


def _summed(content: memoryview, entry: Message) -> Iterator[Piece]:
    """What an entry's checksum is taken of: its bytes, but with lengths at a fixed width."""
    dtype, at = DType.of(entry.dtype), 0
    if dtype is DType.string:
        lengths, at = _lengths(content, math.prod(_shape(entry.shape)))
        yield b"".join([length.to_bytes(4 if length < 2**32 else 8, "little") for length in lengths])
    while dtype is DType.variant and at < len(content):
        length, start = wire.read_varint(content, at)
        at = start + length + 4
        yield from (length.to_bytes(8, "little"), content[start:at])
    yield content[at:]


def _slice_key(name: bytes, extents: Region) -> bytes:
    """The key of a slice, in an encoding that sorts as its fields do."""
    escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(extents) % 256]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_signed(number) for extent in extents for number in extent)


def _signed(number: int) -> bytes:
    """Two's complement in as few bytes as leave room to flip one leading bit for each."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return ((number ^ ((1 << size) - 1) << 7 * size) % (1 << 8 * size)).to_bytes(size, "big")
