"""`optihost warmup`."""

import time

import click

from optihost.cli import helping


@click.command("warmup", cls=helping.Command)
def command() -> None:
    """Compile and cache the kernels and the Python sources. Only an editable install lacks them."""
    import optihost

    started = time.monotonic()
    optihost.warmup()
    click.echo(f"The kernels are ready ({time.monotonic() - started:.1f} s).")
