"""The loop that a worker process runs. Requests come on standard input, and replies go to standard output."""

import contextlib
import ctypes
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback

from optihost import errors

_PR_SET_PDEATHSIG = 1


def serve(parent: int) -> None:
    die_with(parent)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A plugin that reads or prints must not reach those pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pickle.load(requests)
            reply: tuple[object, Exception | None]
            try:
                reply = pkgutil.resolve_name(function)(*arguments), None
            except errors.OptihostError as error:
                if os.environ.get("OPTIHOST_TRACEBACK"):
                    traceback.print_exc()
                # The host cannot import a plugin's own subclass.
                reply = None, error if type(error).__module__ == errors.__name__ else errors.OptihostError(str(error))
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            del arguments, reply


def die_with(parent: int) -> None:
    """Leave no orphan, even if the host is killed while a plugin hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    elif os.name == "posix":
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
