"""Changing what belongs to the whole process, such as its warning filters, while other threads may do the same.

Saving a setting and putting it back is not enough: the second thread would save, and later restore, the first one's.
"""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


def shared_by_threads(change: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Like `contextlib.contextmanager`, but the first thread to enter makes the change, and the last to leave undoes it."""
    lock, undo, users = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    @functools.wraps(change)
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(contextlib.contextmanager(change)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return shared


@contextlib.contextmanager
def no_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore the warnings of this thread alone."""
    thread: int | None = threading.get_ident()

    class InThisThread(type):
        def __subclasscheck__(cls, other: type) -> bool:
            return threading.get_ident() == thread and issubclass(other, category)

    entry = ("ignore", None, InThisThread("Ignored", (Warning,), {}), None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        thread = None  # another thread's `catch_warnings` may have copied the entry
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@contextlib.contextmanager
def no_log(logger: logging.Logger) -> Iterator[None]:
    """Drop what this thread alone logs there."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)
