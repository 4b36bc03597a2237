"""Keeps Python's garbage collector from searching the whole process again and again during a run."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLD = 100_000


@contextlib.contextmanager
def rarely_collected() -> Iterator[None]:
    """Nearly all objects of a run that are not freed at once live to its end, so there is little garbage to find."""
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _THRESHOLD:  # the program, or a run in another thread, has seen to it
        yield
        return
    gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(threshold)
