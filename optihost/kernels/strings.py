"""The string pool: every name and encoded attribute set is stored once, and compared by its row."""

from optihost.kernels.jit import compiles_to, helper, kernel
from optihost.kernels.tables import (
    HASH,
    KIND,
    NONE,
    OWNER,
    POOL_COUNT,
    SIZE,
    START,
    STRING_COUNT,
    Ints,
    Tables,
)

_PRIME = 2147483629
_NOT_NEGATIVE = 2**63 - 1  # a mask that changes nothing, but spares the division its care for signs


def _hash_loop(data: Ints, start: int, end: int) -> int:
    # These loops count from zero over a slice. The compiler then sees that no index is negative, and checks none for it.
    part, value = data[start:end], 0
    for index in range(len(part) >> 2):
        at = 4 * index
        word = part[at] * 16777216 + part[at + 1] * 65536 + part[at + 2] * 256 + part[at + 3]
        value = ((value * 4294967296 + word) & _NOT_NEGATIVE) % _PRIME
    tail = part[len(part) & ~3 :]
    for at in range(len(tail)):
        value = value * 256 + tail[at]
    return value % _PRIME


@compiles_to(_hash_loop)
def hash_bytes(data: Ints, start: int, end: int) -> int:
    return int.from_bytes(data[start:end]) % _PRIME


def _same_loop(one: Ints, at: int, other: Ints, other_at: int, size: int) -> bool:
    left, right, differences = one[at:], other[other_at:], 0
    for offset in range(size):
        differences |= left[offset] != right[offset]
    return differences == 0


@compiles_to(_same_loop)
def same_bytes(one: Ints, at: int, other: Ints, other_at: int, size: int) -> bool:
    return bytes(one[at : at + size]) == bytes(other[other_at : other_at + size])


def _copy_loop(out: Ints, at: int, data: Ints, start: int, size: int) -> None:
    target, source = out[at:], data[start:]
    for offset in range(size):
        target[offset] = source[offset]


@compiles_to(_copy_loop)
def copy_bytes(out: Ints, at: int, data: Ints, start: int, size: int) -> None:
    out[at : at + size] = data[start : start + size]


def _find_loop(data: Ints, start: int, end: int, byte: int) -> int:
    while start < end and data[start] != byte:
        start += 1
    return start


@compiles_to(_find_loop)
def find_byte(data: Ints, start: int, end: int, byte: int) -> int:
    """The first position of a byte, or `end`."""
    found = bytes(data[start:end]).find(byte)
    return end if found < 0 else start + found


@helper
def mix(value: int, more: int) -> int:
    """Fold an integer into a 31-bit hash, which is the same in interpreted and in compiled code.

    No step leaves 63 bits, so Python's integers and the machine's agree.
    """
    value = value * 2654435761 + (more & 0x7FFFFFFF) * 1000000007 + 40503
    return (value ^ (value >> 29)) & 0x7FFFFFFF


@helper
def slot_of(t: Tables, data: Ints, start: int, end: int, kind: int, code: int) -> int:
    """The slot that holds this string, or else the empty one where it belongs."""
    slots, strings = t.slots, t.strings
    mask = len(slots) - 1
    slot = code & mask
    while slots[slot] != NONE:
        row = slots[slot]
        alike = strings[row, HASH] == code and strings[row, KIND] == kind and strings[row, SIZE] == end - start
        if alike and same_bytes(t.pool, strings[row, START], data, start, end - start):
            break
        slot = (slot + 1) & mask
    return slot


@helper
def lookup(t: Tables, data: Ints, start: int, end: int, kind: int) -> int:
    """The row of a string, or NONE."""
    row: int = t.slots[slot_of(t, data, start, end, kind, mix(hash_bytes(data, start, end), kind))]
    return row


@helper
def intern(t: Tables, data: Ints, start: int, end: int, kind: int) -> int:
    """The row of a string, added if it is new. The caller has made room."""
    code = mix(hash_bytes(data, start, end), kind)
    slot = slot_of(t, data, start, end, kind, code)
    row: int = t.slots[slot]
    if row == NONE:
        counts, strings = t.counts, t.strings
        row = counts[STRING_COUNT]
        copy_bytes(t.pool, counts[POOL_COUNT], data, start, end - start)
        strings[row, START] = counts[POOL_COUNT]
        strings[row, SIZE] = end - start
        strings[row, KIND] = kind
        strings[row, HASH] = code
        strings[row, OWNER] = NONE
        t.slots[slot] = row
        counts[STRING_COUNT] += 1
        counts[POOL_COUNT] += end - start
    return row


@kernel
def rehash(t: Tables) -> None:
    """Fill `t.slots`, which is all NONE, from `t.strings`."""
    slots, strings = t.slots, t.strings
    mask = len(slots) - 1
    for row in range(t.counts[STRING_COUNT]):
        slot = strings[row, HASH] & mask
        while slots[slot] != NONE:
            slot = (slot + 1) & mask
        slots[slot] = row
