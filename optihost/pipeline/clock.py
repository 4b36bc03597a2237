"""A run's deadline and its cancellation."""

import threading
import time

from optihost.errors import Cancelled


class Clock:
    """Tells when a run has to stop. It starts when it is made."""

    def __init__(self, deadline: float | None = None, cancel: threading.Event | None = None) -> None:
        self._deadline, self._cancel, self._started = deadline, cancel, time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - self.seconds

    def check(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise Cancelled("the run was cancelled")
        if self._deadline is not None and self.seconds >= self._deadline:
            raise Cancelled(f"the run passed its deadline of {self._deadline:g} s")
