"""The built-in optimizers, one to a module, grouped by subject. They are found like anyone's plugins."""

from collections.abc import Iterator

import optihost

from .schedule import SCHEDULE


def optihost_plugins() -> list[optihost.Optimizer]:
    return SCHEDULE


def optihost_alternatives(
    graph: optihost.Graph, item: optihost.Item, report: optihost.Report
) -> Iterator[optihost.Alternative]:
    from .alternatives import offer

    return offer(graph, item, report)
