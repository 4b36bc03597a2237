"""The process in which Keras and the converters run. They are noisy and may crash, and they keep global state."""

import contextlib
import os
import pkgutil
import traceback
from typing import Any

from optihost.errors import InputError, OptihostError, printable
from optihost.pipeline.clock import Clock
from optihost.pipeline.workers.importing import no_stderr
from optihost.pipeline.workers.process import Crashed, Worker

# It lingers, so that reading a Keras file and converting it import TensorFlow once.
_WORKER = Worker(
    {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"},
    idle_seconds=15,
)


def call(function: str, *arguments: Any, clock: Clock) -> Any:
    """Call "module:function" in the worker. Whatever goes wrong there is an InputError."""
    try:
        return _WORKER.call(clock.check, f"{__name__}:serve", function, arguments)
    except Crashed as error:
        raise InputError(f"{error}{', perhaps for lack of memory' * ('SIGKILL' in str(error))}") from None


def close() -> None:
    _WORKER.close()


def serve(function: str, arguments: tuple[Any, ...]) -> Any:
    """The worker's side of `call`."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with contextlib.ExitStack() as stack:
        if not os.environ.get("OPTIHOST_TRACEBACK"):
            stack.enter_context(no_stderr())
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        try:
            return pkgutil.resolve_name(function)(*arguments)
        except OptihostError:
            raise
        except Exception as error:
            traceback.print_exc()
            raise InputError(f"{type(error).__name__}: {gist(str(error))}") from None


def gist(message: str) -> str:
    """A library's message in one short line."""
    line = printable(" ".join(message.partition("Original stack trace")[0].split()))
    return line if len(line) < 500 else f"{line[:300]} ... {line[-150:]}"
