"""Puts a kernel's object file into executable memory. On x86-64 Linux that takes so little that LLVM need not be loaded."""

import ctypes
import mmap
import struct
import sys
from typing import NamedTuple

_X86_64_OBJECT = struct.pack("<4sBB", b"\x7fELF", 2, 1), struct.pack("<HH", 1, 62)
"""How an ELF file says that it is 64-bit and little-endian, and then that it is relocatable and for x86-64."""
_SYMBOLS, _RELOCATIONS = 2, 4  # kinds of section
_IS_WRITTEN, _IS_LOADED = 1, 2  # flags of a section
_ABSOLUTE_64 = 1  # the only kind of relocation that the large code model has

_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<4xIQ8xQQIIQ8x"), struct.Struct("<I2xHQ8x"), struct.Struct("<QIIq")
_mapped: list[mmap.mmap] = []  # code stays for as long as the process does


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    """For the table of symbols, the section with their names."""
    target: int
    """For a table of relocations, the section that they patch."""
    alignment: int


def link(object_file: bytes, symbol: str) -> int | None:
    """The address of a function in the file. None if the file or the system needs a full linker."""
    if sys.platform != "linux" or (object_file[:6], object_file[16:20]) != _X86_64_OBJECT:
        return None
    table, count = struct.unpack_from("<40xQ12xH", object_file)
    sections = [_Section(*each) for each in _SECTION.iter_unpack(object_file[table : table + count * _SECTION.size])]
    contents = [object_file[each.offset : each.offset + each.size] for each in sections]
    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        # The image is read-only. What numba would write to is never used, and a use of it is left to LLVM below.
        if section.flags & _IS_LOADED and not section.flags & _IS_WRITTEN:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[index] = len(image)
            image += contents[index]
    memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    [(symbols, names)] = [
        (contents[i], contents[each.link]) for i, each in enumerate(sections) if each.kind == _SYMBOLS
    ]
    addresses, entry = [], None
    for name, home, offset in _SYMBOL.iter_unpack(symbols):
        addresses.append(base + starts[home] + offset if home in starts else None)
        if names.startswith(symbol.encode() + b"\0", name):
            entry = addresses[-1]
    for section, content in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.target in starts:
            for offset, kind, number, addend in _RELOCATION.iter_unpack(content):
                if kind != _ABSOLUTE_64 or (address := addresses[number]) is None:
                    return None
                struct.pack_into("<Q", image, starts[section.target] + offset, address + addend)
    memory[:] = image
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(base), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    _mapped.append(memory)
    return entry
