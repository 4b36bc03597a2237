"""One model's way from IN to OUT."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from optihost import api
from optihost.errors import Cancelled, InputError, OptihostWarning
from optihost.io import locations
from optihost.io.formats import provenance, replacing
from optihost.models.destinations import implied_options
from optihost.pipeline.reporting.report import Report


class Job(NamedTuple):
    source: str
    destination: str
    report: str | None
    options: dict[str, Any]
    runs_model: bool = False
    """Whether it needs TensorFlow even without --verify."""

    def check(self) -> None:
        """Raise InputError for what can be seen to be wrong before the model is read."""
        is_converted = implied_options(self.destination, self.options).get("convert")
        locations.check_destination(self.destination)
        if locations.is_stdout(self.destination):
            if sys.stdout is not None and sys.stdout.isatty():
                raise InputError("a model is binary, and standard output is a terminal. Redirect it, or name a file.")
            if locations.is_stdout(self.report):
                raise InputError("the model and the report cannot both go to standard output")
        if self.runs_model or self.options.get("verify", is_converted and "verify_inputs" in self.options):
            from optihost.runtimes.tensorflow import runtime
            from optihost.verification import inputs

            runtime.require()
            inputs.read_supplied(self.options.get("verify_inputs"))
        elif "verify_inputs" in self.options and not self.options.keys() & {"enable", "passes", "plugins"}:
            warnings.warn("--verify-inputs does nothing without --verify", OptihostWarning, stacklevel=1)
        if self.report is None or locations.is_stdout(self.report):
            return
        for label, model in (("IN", self.source), ("OUT", self.destination)):
            if is_within(self.report, model):
                raise InputError(f"the report {self.report} would be written over or into {label}")
        locations.check_destination(self.report, may_be_folder=False)

    @provenance.reading(mapped=True)
    def run(
        self,
        observers: Sequence[Any] = (),
        before_swap: Callable[[], None] | None = None,
        make: Callable[..., api.Result] = api.optimize,
    ) -> Report:
        options = self.options | {
            "plugins": [*self.options.get("plugins", ()), *observers],
            "illustrate": bool(self.report and self.report.lower().endswith((".html", ".htm"))),
            **implied_options(self.destination, self.options),
        }
        with _alarm(self.options.get("deadline")):
            result = make(self.source, **options)
        # The report goes first, so that OUT changes only if all else has worked.
        if self.report:
            locations.publish(result.report.save, self.report)
        with replacing.before_swap(before_swap):
            result.save(self.destination)
        return result.report


def is_within(inner: str, outer: str) -> bool:
    """Whether one path or URL is, or lies in, another. A device such as /dev/null can take any number of writes."""
    if not locations.is_url(outer) and os.path.exists(outer) and not (os.path.isfile(outer) or os.path.isdir(outer)):
        return False
    first, second = (
        each if locations.is_url(each) else os.path.realpath(each).replace(os.sep, "/") for each in (inner, outer)
    )
    return f"{first.rstrip('/')}/".startswith(f"{second.rstrip('/')}/")


@contextlib.contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    """The host looks at its deadline between edits. A signal also ends a plugin that makes none."""
    if not seconds or seconds > 1e8 or not hasattr(signal, "setitimer"):
        yield
        return

    def expire(*_: Any) -> None:
        raise Cancelled(f"the run passed its deadline of {seconds:g} s")

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds + 0.5, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
