"""`optihost demo`."""

import click

from optihost.cli import helping


@click.command("demo", cls=helping.Command)
@click.option("-o", "--output", "destination", metavar="OUT", help="Also write the optimized model.")
@click.option("--original", metavar="FILE", help="Also write the model as it was, to try other commands on.")
def command(destination: str | None, original: str | None) -> None:
    """Optimize a small model that comes with optihost, and show what changed."""
    from optihost import Graph, api
    from optihost.cli import display
    from optihost.io import locations

    display.line("A small frozen Keras network with batch norm and attention, from `image` to `scores`:")
    result = api.optimize(api.demo_model(), inputs=["image"], outputs=["scores"])
    display.summary(result.report, with_ops=True)
    for path, graph in ((original, Graph(api.demo_model())), (destination, result.graph)):
        if path:
            locations.publish(graph.save, path)
            display.line(f"wrote {path}")
