"""Just enough of protobuf's wire format to put a message together from pieces, or to step over a large field."""

from collections.abc import Iterator
from typing import TypeAlias

from google.protobuf.message import DecodeError

Piece: TypeAlias = bytes | memoryview

MAX_MESSAGE = 2**31 - 1
"""No protobuf parser reads a longer message."""

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def header(number: int, size: int) -> bytes:
    """What stands before a length-delimited field's `size` bytes."""
    return varint(number << 3 | LENGTH) + varint(size)


def field(number: int, payload: Piece) -> bytes:
    return header(number, len(payload)) + payload


def read_varint(data: Piece, at: int) -> tuple[int, int]:
    """A varint's value, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            break
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError("a number is cut short")


def fields(data: Piece) -> Iterator[tuple[int, int, int, int]]:
    """For each field of a message: its tag, where it starts, where its payload starts, and where it ends."""
    start = 0
    while start < len(data):
        tag, payload = read_varint(data, start)
        if tag & 7 == LENGTH:
            size, payload = read_varint(data, payload)
            end = payload + size
        elif tag & 7 == VARINT:
            end = read_varint(data, payload)[1]
        elif tag & 7 in (FIXED32, FIXED64):
            end = payload + (4 if tag & 7 == FIXED32 else 8)
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(data):
            raise DecodeError("a field is cut short")
        yield tag, start, payload, end
        start = end
