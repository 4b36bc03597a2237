"""What comes before importing TensorFlow: checking that it is installed, and silencing its libraries."""

import importlib.util
import os
import sys
from collections.abc import Iterator

from optihost.errors import InputError
from optihost.pipeline.workers.process_state import shared_by_threads

HOW_TO_INSTALL = "Install it with: pip install 'optihost[tensorflow]'"


def require_tensorflow(job: str) -> None:
    """Raise InputError if TensorFlow is not installed, without the seconds that importing it takes."""
    if sys.modules.get("tensorflow") is None and importlib.util.find_spec("tensorflow") is None:
        raise InputError(f"{job} needs TensorFlow. {HOW_TO_INSTALL}")


@shared_by_threads
def no_stderr() -> Iterator[None]:
    """TensorFlow's libraries write to the descriptor as they load, before any log level applies."""
    try:
        saved = os.dup(2)
    except OSError:
        yield
        return
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
