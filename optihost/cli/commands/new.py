"""`optihost new`."""

from pathlib import Path

import click

from optihost.cli import helping


@click.command("new", cls=helping.Command)
@click.argument("name")
@click.option("--into", type=click.Path(file_okay=False, path_type=Path), default=".", help="Where to make the folder.")
def command(name: str, into: Path) -> None:
    """Start a plugin package in the folder NAME, with a working rule and a passing test."""
    from optihost.cli.tools.scaffold import create

    folder, optimizer = create(name, into)
    click.echo(f"wrote {folder}. Next:\n")
    for step in (
        f"pip install -e {folder}/",
        f"pytest {folder}",
        f"optihost optimize IN.pb -o OUT.pb --enable {optimizer}",
    ):
        click.echo(f"  {step}")
