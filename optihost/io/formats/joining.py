"""Joins the pieces of a model into one `bytes`."""

import bisect
import ctypes
import itertools
import mmap
import os
from collections.abc import Sequence

import numpy as np

from optihost.io.formats.wire import Piece

_LARGE = 8 << 20
_UNLOCKED = 1 << 15  # from this size on NumPy copies a piece, which it does without the interpreter's lock
_MOST_THREADS = 4  # more do not get more out of the memory
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)


def join(pieces: Sequence[Piece]) -> bytes:
    """`b"".join`. For real weights, that spends most of its time on page faults, which huge pages and threads spare."""
    ends = list(itertools.accumulate(map(len, pieces), initial=0))
    size = ends[-1]
    if size < _LARGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return b"".join(pieces)
    from concurrent.futures import ThreadPoolExecutor

    # Python's C interface lets the maker of a new bytes object fill it in.
    joined: bytes = _unfilled_bytes(("PyBytes_FromStringAndSize", ctypes.pythonapi))(None, size)
    address = np.frombuffer(joined, np.uint8).ctypes.data
    skipped = -address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    out = memoryview((ctypes.c_char * size).from_address(address)).cast("B")

    def fill(start: int, end: int) -> None:
        for index in range(bisect.bisect_right(ends, start) - 1, bisect.bisect_left(ends, end)):
            low, high = max(start, ends[index]), min(end, ends[index + 1])
            part = memoryview(pieces[index])[low - ends[index] : high - ends[index]]
            if high - low < _UNLOCKED:
                out[low:high] = part
            else:
                np.copyto(np.frombuffer(out[low:high], np.uint8), np.frombuffer(part, np.uint8))

    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    bounds = [size * index // count for index in range(count + 1)]
    with ThreadPoolExecutor(count) as pool:
        others = pool.map(fill, bounds[1:], bounds[2:])
        fill(*bounds[:2])
        list(others)
    return joined
