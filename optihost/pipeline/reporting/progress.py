"""How long work tells a progress bar what it is at."""

from collections.abc import Callable
from contextvars import ContextVar

LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("progress", default=None)


def report_progress(step: str) -> None:
    if listener := LISTENER.get():
        listener(step)
