"""The command line. Each module in `commands` is one command, and imports what it needs only when it runs."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

import click

from optihost.cli import commands, helping
from optihost.errors import OptihostError, OptihostWarning, printable, without_secrets

INTERRUPTED = 130
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        if name not in self.list_commands(ctx):
            from optihost.errors import suggest

            ctx.fail(f"No such command {cmd_name!r}.{suggest(name, self.list_commands(ctx))}")
        command: click.Command = importlib.import_module(f"{commands.__name__}.{name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        found = ((name, self.get_command(ctx, name)) for name in self.list_commands(ctx))
        with formatter.section("Commands"):
            formatter.write_dl([(name, helping.first_sentence(command)) for name, command in found if command])

    def invoke(self, ctx: click.Context) -> Any:
        from optihost.io.formats import provenance

        try:
            with warnings.catch_warnings(), provenance.reading(mapped=True):
                warnings.simplefilter("always", OptihostWarning)
                warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
                return super().invoke(ctx)
        except OptihostError as error:
            if os.environ.get("OPTIHOST_TRACEBACK"):
                raise
            say(f"error: {error}")
            ctx.exit(error.exit_status)
        except MemoryError:
            say("error: out of memory. Nothing was written.")
            ctx.exit(1)
        except KeyboardInterrupt:
            say("interrupted")
            ctx.exit(INTERRUPTED)


def say(message: str) -> None:
    """Write to standard error. A message may quote a model, so it cannot be trusted with the terminal."""
    if sys.stderr is not None:
        with may_go_unheard(sys.stderr):
            print("\n".join(map(printable, without_secrets(message).split("\n"))), file=sys.stderr)


@contextlib.contextmanager
def may_go_unheard(stream: TextIO | None) -> Iterator[None]:
    """For what is printed beside the real work: a closed pipe or a full disk does not change the exit status."""
    if stream is None:
        yield
        return
    try:
        yield
        stream.flush()
    except OSError:
        # Python flushes the stream again at exit, and would make a failure there the exit status.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def stop_heeding_signals() -> None:
    """Once OUT is being swapped in, the run has succeeded, and exit status 130 would say that OUT is as it was."""
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, signal.SIG_IGN)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="optihost")
def cli() -> None:
    """Optimize TensorFlow graphs, with built-in passes and your own plugins.

    Exit status: 0 done, 1 an optimizer or a verification failed, 2 bad usage or bad input.
    """


def main() -> None:
    log = logging.getLogger("optihost")
    log.setLevel(logging.INFO)
    log.addHandler(_Notices())
    log.propagate = False
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            with contextlib.suppress(ValueError):
                signal.signal(number, _interrupt)  # so that files written aside are cleaned up
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Nearly all objects of a run live to its end, so looking for garbage among them often, or at exit, only takes time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    # NumPy's OpenBLAS starts a thread for each core, and by default they all spin for a while before they sleep.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    cli(prog_name="optihost")
