"""One model's way from IN to OUT."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optihost import api
from optihost.cli import display, may_go_unheard, stop_heeding_signals
from optihost.errors import InputError, OptihostWarning
from optihost.io import locations
from optihost.io.formats import outputs, provenance, replacing
from optihost.pipeline.clock import Clock
from optihost.pipeline.reporting.report import Report
from optihost.pipeline.task import Task

Make = Callable[[str, dict[str, Any], outputs.Format], api.Result]
"""Makes the result for a source, the keywords and the output format."""


def optimize(source: str, options: dict[str, Any], output: outputs.Format) -> api.Result:
    return api.run(source, Task.of(options, output))


class Job(NamedTuple):
    source: str
    destination: str
    report: str | None
    options: dict[str, Any]
    runs_model: bool = False
    """Whether it needs TensorFlow even without --verify."""
    fixed_output: outputs.Format | None = None
    """The format to write whatever the destination's name says, as TensorFlow's old tools do."""

    @property
    def output(self) -> outputs.Format:
        return self.fixed_output or outputs.for_destination(self.destination)

    def check(self) -> None:
        """Raise InputError for what can be seen to be wrong before the model is read."""
        is_converted = Task.of(self.options, self.output).output.converter is not None
        locations.check_destination(self.destination)
        if locations.is_stdout(self.destination):
            if self.fixed_output is None and sys.stdout is not None and sys.stdout.isatty():
                raise InputError("a model is binary, and standard output is a terminal. Redirect it, or add --text.")
            if locations.is_stdout(self.report):
                raise InputError("the model and the report cannot both go to standard output")
        runs_model = self.runs_model or self.options.get("warmup_requests")
        if runs_model or self.options.get("verify", is_converted and "verify_inputs" in self.options):
            from optihost.runtimes.tensorflow import runtime
            from optihost.verification import inputs

            runtime.require()
            inputs.read_supplied(self.options.get("verify_inputs"))
        elif "verify_inputs" in self.options and not self.options.keys() & {"enable", "passes", "plugins"}:
            warnings.warn(
                "without --verify, --verify-inputs gives only the shapes for the cost", OptihostWarning, stacklevel=1
            )
        check_side_file("the report", self.report, {"IN": self.source, "OUT": self.destination})

    @provenance.reading(mapped=True)
    def run(self, make: Make = optimize, before_swap: Callable[[], None] | None = None) -> Report:
        is_illustrated = bool(self.report and self.report.lower().endswith((".html", ".htm")))
        with _alarm(self.options.get("deadline")):
            result = make(self.source, self.options | {"illustrate": is_illustrated}, self.output)
        # The report goes first, so that OUT changes only if all else has worked.
        if self.report:
            locations.publish(result.report.save, self.report)
        with replacing.before_swap(before_swap):
            result._write(self.destination, self.output)
        return result.report

    def perform(self, make: Make, show: Callable[[Report], None] | None, *other_files: str | None) -> None:
        """Run it as a command's only job, and `show` the report. `make` may write `other_files` too."""
        is_streamed = any(map(locations.is_stdout, (self.destination, self.report, *other_files)))
        with locations.reserve_stdout() if is_streamed else contextlib.nullcontext():
            report = self.run(make, stop_heeding_signals)
            if show is not None:
                with may_go_unheard(sys.stdout):
                    show(report)
                    display.line(f"wrote {self.destination}")


def check_side_file(what: str, path: str | None, others: dict[str, str | None]) -> None:
    """Raise InputError unless a file can be written there, and beside these others, which are given by their labels."""
    if not path or locations.is_stdout(path):
        return
    for label, other in others.items():
        if other and is_within(path, other):
            raise InputError(f"{what} {path} would be written over or into {label}")
    locations.check_destination(path, may_be_folder=False)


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
    clock = Clock(seconds)
    before = signal.signal(signal.SIGALRM, lambda *_: clock.check())
    signal.setitimer(signal.ITIMER_REAL, seconds + 0.5, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
