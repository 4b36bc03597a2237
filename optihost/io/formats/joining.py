"""Joins the pieces of a model into one `bytes`."""

import bisect
import ctypes
import itertools
import mmap
import os
from collections.abc import Sequence

import numpy as np

from optihost.io.formats.scaling import Chunk, Scaled, in_pieces
from optihost.io.formats.wire import Piece

_LARGE = 8 << 20
_UNLOCKED = 1 << 15  # from this size on NumPy copies a piece, which it does without the interpreter's lock
_MOST_THREADS = 4  # more do not get more out of the memory
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)


def join(pieces: Sequence[Chunk]) -> bytes:
    """`b"".join`. For real weights, that spends most of its time on page faults, which huge pages and threads spare."""
    ends = list(itertools.accumulate(map(len, pieces), initial=0))
    size = ends[-1]
    if size < _LARGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return b"".join([piece.whole().data if isinstance(piece, Scaled) else piece for piece in pieces])
    from concurrent.futures import ThreadPoolExecutor

    # Python's C interface lets the maker of a new bytes object fill it in.
    joined: bytes = _unfilled_bytes(("PyBytes_FromStringAndSize", ctypes.pythonapi))(None, size)
    address = np.frombuffer(joined, np.uint8).ctypes.data
    skipped = -address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    out = memoryview((ctypes.c_char * size).from_address(address)).cast("B")

    def put(at: int, piece: Piece) -> int:
        end = at + len(piece)
        if len(piece) < _UNLOCKED:
            out[at:end] = piece
        else:
            np.copyto(np.frombuffer(out[at:end], np.uint8), np.frombuffer(piece, np.uint8))
        return end

    def fill(start: int, end: int) -> None:
        for index in range(bisect.bisect_right(ends, start) - 1, bisect.bisect_left(ends, end)):
            piece, at = pieces[index], ends[index]
            if not isinstance(piece, Scaled):
                put(max(start, at), memoryview(piece)[max(start - at, 0) : end - at])
            elif at >= start:  # all of it falls to the thread in whose range it starts
                for block in in_pieces([piece]):
                    at = put(at, block)

    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    bounds = [size * index // count for index in range(count + 1)]
    with ThreadPoolExecutor(count) as pool:
        others = pool.map(fill, bounds[1:], bounds[2:])
        fill(*bounds[:2])
        list(others)
    return joined
