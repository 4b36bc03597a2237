"""`optihost warmup`."""

import time

import click

from optihost.cli import helping


@click.command("warmup", cls=helping.Command)
def command() -> None:
    """Compile the numba kernels and the Python sources and cache them, so that later runs do not wait."""
    import optihost

    started = time.monotonic()
    optihost.warmup()
    click.echo(f"The kernels are ready ({time.monotonic() - started:.1f} s).")
