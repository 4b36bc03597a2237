"""`Worker`: calls functions in another Python process, which may crash or hang without harm to this one."""

import atexit
import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

from optihost.errors import printable

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.server import serve; serve(int(sys.argv[1]))"
_POLL_SECONDS = 0.02
_FATAL = re.compile(
    r"^F\d{4} .*?\] *(.*)|: F [^ ]*\] *(.*)|(what\(\):.*|.*Assertion .* failed.*|.*symbol lookup error.*)"
)


class Crashed(Exception):
    """The worker ended in the middle of a call. The message says how."""


class _Process:
    """One life of a worker. A thread of its own does the reads and writes, since either can block for ever."""

    def __init__(
        self, environment: Mapping[str, str], idle_seconds: float | None, is_needed: Callable[[], bool]
    ) -> None:
        self._is_needed = is_needed
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.owner = os.getpid()
        self.child: subprocess.Popen[bytes] | None = None
        self.is_ended = self.is_claimed = False
        self._state = threading.RLock()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._relayed = 0
        self._recent_output = ""
        _running.add(self)
        threading.Thread(target=self._converse, args=(environment, idle_seconds), daemon=True, name="optihost").start()

    def _converse(self, environment: Mapping[str, str], idle_seconds: float | None) -> None:
        try:
            # Linux kills the child when the thread that started it ends, so it has to be this one.
            with self._state:
                if self.is_ended:
                    return
                self.child = child = subprocess.Popen(
                    [sys.executable, "-u", "-P", "-c", _START, str(self.owner), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env={**environment, **os.environ},
                    start_new_session=True,
                )
            assert child.stdin and child.stdout
            with child.stdin, child.stdout:
                while (request := self._next_request(idle_seconds)) is not None:
                    pickle.dump(request, child.stdin, pickle.HIGHEST_PROTOCOL)
                    child.stdin.flush()
                    del request
                    self.replies.put(pickle.load(child.stdout))
        except Exception as error:
            self.replies.put(error)

    def _next_request(self, idle_seconds: float | None) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return self.requests.get(timeout=idle_seconds)
            with self._state:
                if not self.is_claimed and not self._is_needed():
                    self.end()

    def claim(self) -> bool:
        """Keep the process from being ended as idle. False if it is gone already."""
        with self._state:
            self.is_claimed = True
            is_dead = self.child is not None and self.child.poll() is not None
            return not (self.is_ended or is_dead) and self.owner == os.getpid()

    def exchange(self, request: Any, check: Callable[[], None]) -> Any:
        self.requests.put(request)
        while True:
            try:
                reply = self.replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                check()
                # A child of the worker may hold the pipe open after its death.
                reply = EOFError() if self.child and self.child.poll() is not None else None
            self._relay()
            if isinstance(reply, Exception):
                raise Crashed(self._describe_end(reply))
            if reply is not None:
                return reply

    def _relay(self) -> None:
        """Pass on what the worker has printed."""
        self._log.seek(self._relayed)
        if data := self._log.read():
            self._relayed += len(data)
            text = data.decode(errors="replace")
            self._recent_output = (self._recent_output + text)[-20_000:]
            print("\n".join(map(printable, text.expandtabs().split("\n"))), end="", file=sys.stderr, flush=True)

    def _describe_end(self, error: Exception) -> str:
        if self.child is None:
            return f"its worker process could not be started: {error}"
        try:
            status = self.child.wait(5)
        except subprocess.TimeoutExpired:
            return "its worker process stopped answering"
        self._relay()
        names = {each.value: each.name for each in signal.Signals}
        how = (
            f"crashed with {names.get(-status, f'signal {-status}')}" if status < 0 else f"exited with status {status}"
        )
        fatal = next(filter(None, map(_FATAL.search, self._recent_output.splitlines())), None)
        return f"its worker process {how}" + (f": {fatal[fatal.lastindex or 0][:300].strip()}" if fatal else "")

    def end(self, grace_seconds: float = 0) -> None:
        """Kill the worker and whatever it has started."""
        if self.owner != os.getpid():
            return
        with self._state:
            if self.is_ended:
                return
            self.is_ended = True
            _running.discard(self)
            self.requests.put(None)
            if self.child is not None:
                if grace_seconds and self.is_claimed:
                    self.child.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self.child.wait(grace_seconds)
                if hasattr(os, "killpg"):
                    with contextlib.suppress(OSError):
                        os.killpg(self.child.pid, signal.SIGKILL)
                self.child.kill()
                self.child.wait()
            self._log.close()


_running: set[_Process] = set()


@atexit.register
def _end_all() -> None:
    for process in list(_running):
        process.end()


class Worker:
    """The process starts at the first call, and again at the next one after it has ended. Threads take turns."""

    def __init__(
        self,
        environment: Mapping[str, str] | None = None,
        idle_seconds: float | None = None,
        grace_seconds: float = 0,
        is_needed: Callable[[], bool] = lambda: False,
    ) -> None:
        """`environment` has defaults for the worker's own. After `idle_seconds` without a call, the process ends,
        unless it `is_needed`. A call that is broken off gets SIGTERM and `grace_seconds` to clean up, before it is killed.
        """
        self._environment, self._idle_seconds, self._grace_seconds = environment or {}, idle_seconds, grace_seconds
        self._is_needed = is_needed
        self._process: _Process | None = None
        self._turn = threading.Lock()

    def call(self, check: Callable[[], None], function: str, *arguments: Any) -> Any:
        """Call "module:function", which may raise an OptihostError. While it runs, `check` may raise to end it."""
        while not self._turn.acquire(timeout=_POLL_SECONDS):
            check()
        try:
            if self._process is None or not self._process.claim():
                self.close()
                self._process = _Process(self._environment, self._idle_seconds, self._is_needed)
                self._process.claim()
            answer, error = self._process.exchange((function, arguments), check)
            self._process.is_claimed = False
        except BaseException:
            self.close()
            raise
        finally:
            self._turn.release()
        if error is not None:
            raise error
        return answer

    @property
    def is_running(self) -> bool:
        return self._process is not None and not self._process.is_ended

    def close(self) -> None:
        if self._process is not None:
            self._process.end(self._grace_seconds)
