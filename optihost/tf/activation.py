"""`activate`: the blocks that are open, and what Grappler's calls do while any is."""

import _thread
import atexit
import contextlib
import functools
import itertools
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from optihost.errors import InputError, OptihostError, OptihostWarning, suggest
from optihost.pipeline.options import Options
from optihost.pipeline.plan import Plan
from optihost.pipeline.plugins import explain
from optihost.pipeline.reporting.report import PassRecord
from optihost.pipeline.workers.importing import require_tensorflow
from optihost.tf.fusion import Fusion

if TYPE_CHECKING:
    from optihost.tf.registration import Registration

_OPTIONS = (
    *("plugins", "passes", "enable", "disable", "settings", "target", "fast_math", "device_type", "isolate"),
    *("serialize_each", "max_rounds"),
)
_EXIT_PATIENCE_SECONDS = 30


class _Block(NamedTuple):
    plan: Plan
    records: list[PassRecord]
    device_type: str
    fusion: Fusion


class _Host:
    """There is one, since TensorFlow takes one registration for a device type."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._blocks: dict[int, _Block] = {}  # replaced, never changed, so that reading it takes no lock
        self._numbers = itertools.count()
        self._registrations: dict[str, Registration] = {}
        self._interception = contextlib.ExitStack()
        self._busy: set[int] = set()  # the threads that are running a plan
        atexit.register(self._shut_down)

    def open(self, block: _Block) -> int:
        from optihost.tf import calls
        from optihost.tf.registration import Registration

        with self._changed:
            if block.device_type not in self._registrations:
                handler = functools.partial(self._handle, block.device_type)
                self._registrations[block.device_type] = Registration(block.device_type, handler)
            if not self._blocks:
                self._interception = calls.intercept(self._current, self._fusion)
            number = next(self._numbers)
            self._use({**self._blocks, number: block})
            return number

    def close(self, number: int) -> None:
        with self._changed:
            self._use({other: block for other, block in self._blocks.items() if other != number})

    def _use(self, blocks: dict[int, _Block]) -> None:
        self._blocks = blocks
        for device_type, registration in self._registrations.items():
            registration.switch.value = any(block.device_type == device_type for block in blocks.values())
        if not blocks:
            self._interception.close()

    def _current(self) -> tuple[int, ...]:
        """What a plugin itself runs in TensorFlow is outside all blocks."""
        return () if threading.get_ident() in self._busy else tuple(self._blocks)

    def _fusion(self, numbers: tuple[int, ...]) -> Fusion:
        return max((block.fusion for number, block in self._blocks.items() if number in numbers), default=Fusion.FIRST)

    def _shut_down(self) -> None:
        """The interpreter must not end under a thread that TensorFlow has sent into Python."""
        with self._changed:
            self._use({})
            self._changed.wait_for(lambda: not self._busy, _EXIT_PATIENCE_SECONDS)

    def _handle(self, device_type: str, data: bytes, preserve: list[str], fetch: list[str]) -> bytes | None:
        from optihost.tf import calls, live

        with self._changed:
            # A call that began before a block was opened is cached as one from outside it.
            tag = calls.tag_of_this_call()
            blocks = [self._blocks[number] for number in self._current() if tag is None or number in tag]
            plans = [(block.plan, block.records) for block in blocks if block.device_type == device_type]
            if not plans:
                return None
            self._busy.add(threading.get_ident())
        try:
            return live.optimize(data, preserve, fetch, plans, calls.postponed_fusion() if tag else None)
        except KeyboardInterrupt:
            _report("optihost was interrupted, and left a graph as it was")
            threading.Timer(0.01, _thread.interrupt_main).start()  # it cannot be raised through TensorFlow
        except BaseException as error:
            reason = str(error) if isinstance(error, OptihostError | OptihostWarning) else explain(error)
            _report(f"optihost left a graph as it was: {reason}")
        finally:
            with self._changed:
                self._busy.remove(threading.get_ident())
                self._changed.notify_all()
        return None


def _report(message: str) -> None:
    try:
        warnings.warn(message, OptihostWarning, stacklevel=2)
    except OptihostWarning:  # warnings are errors, and there is nobody to raise one to
        logging.getLogger("optihost").warning(message)


_host = _Host()


@contextlib.contextmanager
def activate(**options: Any) -> Iterator[list[PassRecord]]:
    """Within the block, run optimizers inside Grappler, once on each `tf.function` and Session graph, on any thread.

    The keywords are those of `optimize` that choose optimizers. With `plugins` and no `passes`, no built-in runs.
    An optimizer that fails is rolled back with a warning. The block's value is a list that records every pass.
    """
    for name in options:
        if name not in _OPTIONS:
            raise InputError(
                f"activate has no option {name!r}.{suggest(name, _OPTIONS) or ' It has: ' + ', '.join(_OPTIONS) + '.'}"
            )
    if options.get("plugins") and options.get("passes") is None:
        options["passes"] = ()
    plan = Plan(Options(**options, keep_going=True))
    plan.custom_ops()  # a bad declaration is an error here, and not a warning for each graph
    require_tensorflow("optihost.tf.activate")
    block = _Block(plan, [], plan.options.device_type.upper(), Fusion.wanted_by(plan))
    number = _host.open(block)
    try:
        yield block.records
    finally:
        _host.close(number)
