"""Constant tensors: read from an attribute without copying, and encoded from an array."""

import contextlib
import functools
import math
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from optihost.errors import InputError
from optihost.io.formats import protos, scaling, wire
from optihost.io.formats.dtypes import FLOATS, HANDLES, INTEGERS, DType
from optihost.io.formats.protos import Message
from optihost.io.formats.scaling import Chunk, Scaled
from optihost.io.formats.wire import Piece

Array: TypeAlias = NDArray[Any]
"""The type of a NumPy array, for annotations."""

MAX_DECODED_BYTES = 2**31
"""The most that a constant which stores only its first few values is spread out to."""

_ATTR_TENSOR, _TENSOR_CONTENT = 8, 4
_DTYPE_TAG, _SHAPE_TAG = 0x08, 0x12
_LONGEST_HEAD = 160
_SAMPLE = 32
_SPREAD = 1 << 16

# The list that holds a type's elements when tensor_content does not, and what that list's entries are.
_LISTS: dict[DType, tuple[str, type]] = {
    DType.float32: ("float_val", np.float32),
    DType.float64: ("double_val", np.float64),
    DType.complex64: ("scomplex_val", np.float32),
    DType.complex128: ("dcomplex_val", np.float64),
    DType.float16: ("half_val", np.uint16),
    DType.bfloat16: ("half_val", np.uint16),
    DType.int64: ("int64_val", np.int64),
    DType.uint32: ("uint32_val", np.uint32),
    DType.uint64: ("uint64_val", np.uint64),
    DType.bool: ("bool_val", np.bool_),
    DType.string: ("string_val", object),
}
_INT_LIST = ("int_val", np.int32)


class Tensor:
    """An immutable constant, whose elements are decoded when first asked for.

    It is made from an array, a list, a number or any DLPack tensor. An array is not copied, so do not change it
    afterwards. Python numbers become float32 or int32. Tensors are equal if their types, shapes and bits are.

    `np.asarray` accepts a tensor, and so does any framework's `from_dlpack`, for the types that NumPy can export. The
    memory is shared if it is aligned and contiguous, and if the framework has DLPack 1, which can mark it as read-only.
    """

    __slots__ = ("_array", "_content", "_digest", "_hash", "_head", "_pieces", "_spreads", "_stored", "dtype", "shape")

    dtype: DType
    shape: tuple[int, ...]
    _array: Array | None
    _content: Piece
    _digest: Any
    _hash: int
    _head: Message
    _pieces: tuple[Piece, ...] | None
    _spreads: bool  # decoding would spread a short list over a far larger shape, so that a tiny file could fill memory
    _stored: int

    def __init__(self, value: Any, dtype: DType | None = None) -> None:
        """Wrap an array, a number, a list or a DLPack tensor. Python numbers become float32 or int32.

        The array is not copied, so leave it unchanged afterwards.
        """
        array = _as_array(value, dtype).view()
        array.setflags(write=False)
        self.dtype = DType.of(array.dtype) if dtype is None else dtype
        self.shape, self._array, self._pieces, self._spreads, self._stored = array.shape, array, None, False, 0

    @classmethod
    def _from_attr(cls, attr_value: Piece) -> "Tensor":
        """The tensor in a serialized AttrValue. Large content stays a view of those bytes."""
        self = cls.__new__(cls)
        self._array, self._pieces, self._stored, self._spreads = None, (attr_value,), len(attr_value), False
        if content_at := _content_start(attr_value):
            self._head, self.dtype, self.shape = _read_head(bytes(attr_value[:content_at]))
            self._content = memoryview(attr_value)[content_at:]
            return self
        self._head = protos.AttrValue.FromString(bytes(attr_value)).tensor
        self._content = self._head.tensor_content
        self.dtype = DType.of(self._head.dtype)
        self.shape = tuple([dim.size for dim in self._head.tensor_shape.dim])
        if not self._content and self.dtype not in HANDLES and self.size > max(_SPREAD, 4 * self._stored):
            with contextlib.suppress(ValueError):
                self._spreads = len(_listed(self._head, self.dtype)) > 1
        return self

    @classmethod
    def from_proto(cls, proto: Message) -> "Tensor":
        """Read a TensorProto."""
        return cls._from_attr(wire.field(_ATTR_TENSOR, proto.SerializeToString()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _encoded(self) -> tuple[Piece, ...]:
        """The serialized AttrValue, in pieces so that large content is never copied."""
        if self._pieces is None:
            self._pieces = _encode(self.numpy(), self.dtype)
        return self._pieces

    @property
    def _chunks(self) -> tuple[Chunk, ...]:
        """`_encoded`, for a writer."""
        return self._encoded

    @property
    def stored_bytes(self) -> int:
        """How much of a file this tensor takes."""
        if not self._stored:
            self._stored = sum(map(len, self._chunks))
        return self._stored

    def numpy(self) -> Array:
        """The elements, read-only. One value stored for a large shape comes as a broadcast view of that value."""
        if self._array is None:
            try:
                array = self._decode()
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"cannot read a {self.dtype}{list(self.shape)} constant: {error}") from None
            array.flags.writeable = False
            self._array = array
        return self._array

    def _decode(self) -> Array:
        kind, shape = self.dtype.numpy, self.shape
        if self._head.tensor_shape.unknown_rank or (shape and min(shape) < 0):
            raise ValueError("its shape is not fully known")
        if len(self._content):
            if self.dtype is DType.string:
                return _unpack_strings(self._content, self.size).reshape(shape)
            return np.frombuffer(self._content, kind).reshape(shape)
        size = self.size
        stored = _listed(self._head, self.dtype)[:size]
        if len(stored) == size:
            return stored.reshape(self.shape)
        if len(stored) <= 1:
            zero = np.full((), b"", object) if self.dtype is DType.string else np.zeros((), kind)
            return np.broadcast_to(stored.reshape(()) if len(stored) else zero, self.shape)
        if size * kind.itemsize > MAX_DECODED_BYTES:
            raise ValueError("it would take more than 2 GiB")
        return np.concatenate([stored, np.broadcast_to(stored[-1:], size - len(stored))]).reshape(self.shape)

    def single_value(self) -> Array | None:
        """The 0-d array that every element equals bit for bit, if there is one."""
        return single_value(self.numpy())

    def scaled(self, factor: Array, view: tuple[int, ...]) -> "Tensor | None":
        """Its floats, seen in the shape `view`, times a factor. None if one would not be finite, or would underflow.

        A large result takes no memory until its elements are read, and is otherwise computed as the model is written.
        Any type but float32 and float64 gives None.
        """
        if self.dtype not in (DType.float32, DType.float64):
            return None
        old, factor = self._as_scaled(view), np.array(factor, self.dtype.numpy)
        if self.size <= scaling.BLOCK:
            array = scaling.checked(old, factor, np.empty(view, factor.dtype))
            return None if array is None else Tensor(array.reshape(self.shape))
        new = Scaled(old.array, (*old.factors, factor))
        if (ends := new.checked_ends(_SAMPLE)) is None:
            return None
        first, last = ends
        may_be_uniform = first[0] == last  # which is stored as one value
        return Tensor(new.whole().reshape(self.shape)) if may_be_uniform else ScaledTensor(self, new, first)

    def _as_scaled(self, view: tuple[int, ...]) -> Scaled:
        return Scaled(self.numpy().reshape(view), ())

    def __hash__(self) -> int:
        """Real weights differ in their first elements, so most are never read in full."""
        if not hasattr(self, "_hash"):
            sample: Any
            if self._array is None and self.dtype is DType.float32 and len(self._content) == 4 * self.size > 0:
                sample = bytes(self._content[: 4 * _SAMPLE])  # most weights are never decoded
            else:
                sample = _bits(self.numpy().flat[:_SAMPLE]) if self._is_comparable() else self.stored_bytes
            self._hash = hash((self.dtype, self.shape, sample))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor) or (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return self is other or (hash(self) == hash(other) and self._whole() == other._whole())

    def _is_comparable(self) -> bool:
        if self._spreads:
            return False
        try:
            self.numpy()
        except InputError:
            return False
        return True

    def _whole(self) -> Any:
        if not hasattr(self, "_digest"):
            if not self._is_comparable():
                self._digest = ("encoded", b"".join(self._encoded))
            elif (single := self.single_value()) is not None:
                self._digest = ("uniform", _bits(single))
            elif self.dtype is DType.string or self.size <= _SAMPLE:
                self._digest = _bits(self.numpy())
            else:
                import hashlib

                self._digest = hashlib.sha256(np.ascontiguousarray(self.numpy()).view(np.uint8).data).digest()
        return self._digest

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype) if copy is None else np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        array = self.numpy()
        # Only version 1 of DLPack can say "read-only", so an older consumer gets elements of its own.
        shareable = (options.get("max_version") or (0, 0))[0] >= 1 and array.flags.aligned and array.flags.c_contiguous
        if not shareable:
            if options.get("copy") is False:
                raise BufferError("this constant cannot be shared without a copy")
            array = _aligned_copy(array)
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}>"


class ScaledTensor(Tensor):
    """What `Tensor.scaled` gives for large weights. Once its elements have been read, it is like any other tensor."""

    __slots__ = ("_scaled",)

    def __init__(self, like: Tensor, scaled: Scaled, first_elements: Array) -> None:
        self.dtype, self.shape = like.dtype, like.shape
        self._array, self._pieces, self._spreads, self._stored = None, None, False, 0
        self._scaled: Scaled | None = scaled
        self._hash = hash((self.dtype, self.shape, _bits(first_elements)))

    def numpy(self) -> Array:
        if (scaled := self._scaled) is not None:
            array = scaled.whole().reshape(self.shape)
            array.flags.writeable = False
            self._array, self._scaled = array, None
        return super().numpy()

    @property
    def _chunks(self) -> tuple[Chunk, ...]:
        scaled = self._scaled
        return self._encoded if scaled is None else (_write_head(self.dtype, self.shape, len(scaled)), scaled)

    def _as_scaled(self, view: tuple[int, ...]) -> Scaled:
        scaled = self._scaled
        return scaled if scaled is not None and scaled.array.shape == view else super()._as_scaled(view)


def single_value(array: Array) -> Array | None:
    """The 0-d array that every element equals bit for bit, if there is one."""
    if array.size == 0 or (array.size > 1 and (first := array.item(0)) != array.item(-1) and first == first):
        return None
    distinct = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    value = distinct.flat[:1].reshape(())
    if distinct.size == 1:
        return value
    if array.dtype == object:
        return value if bool((distinct == value).all()) else None
    pattern = value.tobytes()
    head = distinct.flat[:16]  # real weights differ at once, which spares reading the rest
    same = head.tobytes() == pattern * head.size and distinct.tobytes() == pattern * distinct.size
    return value if same else None


def single_number(tensor: Tensor) -> Any:
    """The real number or bool that every element is, as a Python object, or None."""
    dtype = tensor.dtype
    if not (dtype in FLOATS or dtype in INTEGERS or dtype is DType.bool) or not tensor._is_comparable():
        return None
    single = single_value(tensor.numpy())
    return None if single is None else float(single) if dtype in FLOATS else single.item()


def _bits(array: Array) -> Any:
    return tuple(array.ravel().tolist()) if array.dtype == object else array.tobytes()


def _as_array(value: Any, dtype: DType | None) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype.isnative:
        return value if dtype is None else value.astype(dtype.numpy, copy=False)
    if isinstance(value, Tensor):
        value = value.numpy()
    elif not isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "__dlpack__"):
            value = np.from_dlpack(value)
        elif not hasattr(value, "__array__"):
            plain = np.asarray(value)
            if plain.dtype.kind in "SU":
                plain = np.asarray(value, object)  # NumPy's own strings drop trailing zero bytes
            elif dtype is None and plain.dtype == np.float64:
                dtype = DType.float32
            elif dtype is None and plain.dtype == np.int64 and ((plain > -(2**31)) & (plain < 2**31)).all():
                dtype = DType.int32
            value = plain
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        strings = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
        if not all(isinstance(item, bytes) for item in strings):
            raise TypeError(f"cannot make a tensor of {value!r}")
        return np.array(strings, object).reshape(array.shape)
    return array.astype(array.dtype.newbyteorder("=") if dtype is None else dtype.numpy, copy=False)


def _aligned_copy(array: Array) -> Array:
    """TensorFlow's kernels abort on memory that does not start at a multiple of 64."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _content_start(data: Piece) -> int:
    """Where the content starts, if this is the usual encoding: a type, a shape, and content up to the end. Else 0."""
    size = len(data)
    if size < 9 or data[0] != _ATTR_TENSOR << 3 | wire.LENGTH:
        return 0
    length, at = wire.read_varint(data, 1)
    if at + length != size or length < 7 or data[at] != _DTYPE_TAG or data[at + 2] != _SHAPE_TAG:
        return 0
    if data[at + 1] > 0x7F or data[at + 3] > 0x7F or (at := at + 4 + data[at + 3]) + 2 >= size:
        return 0
    if data[at] != _TENSOR_CONTENT << 3 | wire.LENGTH:
        return 0
    length, at = wire.read_varint(data, at + 1)
    return at if at + length == size and at < _LONGEST_HEAD else 0


@functools.lru_cache(maxsize=1024)
def _read_head(front: bytes) -> tuple[Message, DType, tuple[int, ...]]:
    """What stands before the content. A model has far fewer of these than tensors."""
    start = wire.read_varint(front, 1)[1]
    end = start + 4 + front[start + 3]
    if start > 6 or len(front) - end > 6:
        raise DecodeError("a length takes more than five bytes")
    head = protos.TensorProto.FromString(front[start:end])
    return head, DType.of(head.dtype), tuple([dim.size for dim in head.tensor_shape.dim])


def _head_of(dtype: DType, shape: tuple[int, ...]) -> Message:
    head = protos.TensorProto(dtype=int(dtype))
    head.tensor_shape.SetInParent()
    for size in shape:
        head.tensor_shape.dim.add(size=size)
    return head


@functools.lru_cache(maxsize=1024)
def _write_head(dtype: DType, shape: tuple[int, ...], size: int) -> bytes:
    """What stands before `size` bytes of content."""
    front: bytes = _head_of(dtype, shape).SerializeToString() + wire.header(_TENSOR_CONTENT, size)
    return wire.header(_ATTR_TENSOR, len(front) + size) + front


def _listed(head: Message, dtype: DType) -> Array:
    if dtype.name.startswith(("float8", "float4")):
        return np.frombuffer(head.float8_val, dtype.numpy)
    name, entry = _LISTS.get(dtype, _INT_LIST)
    entries: Array = np.array(getattr(head, name)[:], np.int32 if name == "half_val" else entry).astype(entry)
    if entry is np.float32 and np.isnan(entries).any():
        entries = _stored_floats(head, name)
    return entries.astype(dtype.numpy) if name == "int_val" else entries.view(dtype.numpy)


def _stored_floats(head: Message, name: str) -> Array:
    """A list of float32 with its bits as stored. Read as Python floats, a signalling NaN would become a quiet one."""
    data, tag = head.SerializeToString(), head.DESCRIPTOR.fields_by_name[name].number << 3 | wire.LENGTH
    return next(np.frombuffer(data[start:end], "<f4") for found, _, start, end in wire.fields(data) if found == tag)


def _unpack_strings(content: Piece, count: int) -> Array:
    """As content, strings are all their lengths and then all their bytes."""
    if count > len(content):
        raise ValueError("its strings are cut short")
    at, lengths, strings = 0, [], []
    for _ in range(count):
        length, at = wire.read_varint(content, at)
        lengths.append(length)
    if at + sum(lengths) != len(content):
        raise ValueError("its strings do not fill its content")
    for length in lengths:
        strings.append(bytes(content[at : at + length]))
        at += length
    return np.array(strings, object)


def _encode(array: Array, dtype: DType) -> tuple[Piece, ...]:
    if dtype in HANDLES:
        raise TypeError(f"a constant cannot have type {dtype}")
    # Short vectors keep their content, because some importers read a list of one as a scalar.
    single = single_value(array) if array.size == 1 or array.nbytes > 64 else None
    is_listed = single is not None and (dtype in _LISTS or dtype is DType.int32)
    if array.size and not is_listed and dtype is not DType.string:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return _write_head(dtype, array.shape, len(content)), content
    head = _head_of(dtype, array.shape)
    if dtype is DType.string:
        head.string_val.extend((array if single is None else single).ravel().tolist())
    elif single is not None:
        name, entry = _LISTS.get(dtype, _INT_LIST)
        if entry is np.float32:  # as bytes, which keeps a signalling NaN
            head.MergeFromString(wire.field(head.DESCRIPTOR.fields_by_name[name].number, single.tobytes()))
        else:
            getattr(head, name).extend(single.reshape(1).view(entry).tolist())
    return (wire.field(_ATTR_TENSOR, head.SerializeToString()),)
