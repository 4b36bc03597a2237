"""Short-lived processes that need TensorFlow. One worker spends the seconds to import it, and each is a fork of that."""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from optihost.errors import OptihostError
from optihost.pipeline.workers import server
from optihost.pipeline.workers.process import Crashed, Worker

_IDLE_SECONDS = 30
_POLL_SECONDS = 0.05
_serials = itertools.count()
_open: set[int] = set()
_PARENT = Worker({"TF_CPP_MIN_LOG_LEVEL": "3"}, _IDLE_SECONDS, is_needed=lambda: bool(_open))
"""The worker that is forked. It outlasts its last fork for a while, since another run may follow."""


class Fork:
    """An object that lives in a process of its own. Use it as a context manager."""

    def __init__(self, kind: str, check: Callable[[], None], max_bytes: float | None = None) -> None:
        """`kind` is "module:Class". `check` may raise to end every fork, and `max_bytes` limits this one's memory."""
        self._serial, self._kind, self._check, self._max_bytes = next(_serials), kind, check, max_bytes
        _open.add(self._serial)
        self._is_started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Raises Crashed if the process ends, takes longer than `seconds` or outgrows its memory. It is then gone."""
        try:
            if not self._is_started:
                _PARENT.call(self._check, f"{__name__}:_start", self._serial, self._kind)
                self._is_started = True
            request = (self._serial, method, arguments, seconds, self._max_bytes)
            answer, error = _PARENT.call(self._check, f"{__name__}:_relay", *request)
        except BaseException:
            self._is_started = False
            raise
        if error is not None:
            raise error
        return answer

    def close(self) -> None:
        if self._is_started and _PARENT.is_running:
            with contextlib.suppress(Crashed):
                _PARENT.call(lambda: None, f"{__name__}:_end", self._serial)
        self._is_started = False
        _open.discard(self._serial)


def memory(pid: int | str = "self") -> tuple[int, int] | None:
    """The bytes that a process holds now and at its peak, without its libraries. Only Linux tells."""
    try:
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        now, peak, files = (int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM", "RssFile"))
    except (OSError, KeyError, ValueError):
        return None
    return now - files, peak - files


# The worker's side

_children: dict[int, tuple[Any, Connection, int]] = {}


def _start(serial: int, kind: str) -> None:
    importlib.import_module(kind.partition(":")[0]).preload()
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(kind, theirs, os.getpid()), daemon=True)
    child.start()
    theirs.close()
    _children[serial] = child, ours, (memory() or (0,))[0]


def _serve(kind: str, pipe: Connection, parent: int) -> None:
    server.die_with(parent)
    instance = pkgutil.resolve_name(kind)()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            reply: tuple[Any, Exception | None]
            try:
                reply = getattr(instance, method)(*arguments), None
            except Exception as error:
                is_ours = type(error).__module__.startswith("optihost")
                reply = None, error if is_ours else OptihostError(f"{type(error).__name__}: {error}")
            pipe.send(reply)


def _relay(serial: int, method: str, arguments: Any, seconds: float | None, max_bytes: float | None) -> Any:
    if serial not in _children:
        return None, Crashed("its process has ended")
    child, pipe, idle = _children[serial]
    started, reason = time.monotonic(), ""
    try:
        pipe.send((method, arguments))
        while not reason and not pipe.poll(_POLL_SECONDS):
            if seconds is not None and time.monotonic() - started > seconds:
                reason = "it ran out of time"
            elif max_bytes is not None and (memory(child.pid) or (0,))[0] - idle > max_bytes:
                reason = f"it takes more than {max_bytes / 1e6:,.0f} MB of memory"
        if not reason:
            return pipe.recv()
    except (EOFError, OSError):
        child.join(5)
        status = child.exitcode or 0
        reason = f"it crashed with {signal.Signals(-status).name}" if status < 0 else f"it exited with status {status}"
    _end(serial)
    return None, Crashed(reason)


def _end(serial: int) -> None:
    if serial in _children:
        child, pipe, _ = _children.pop(serial)
        child.kill()
        child.join()
        pipe.close()
