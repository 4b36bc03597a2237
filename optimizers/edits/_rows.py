"""The trait bits of every node at once."""

import numpy as np

from optihost import Graph
from optihost.kernels import (
    FORM,
    TRAITS,
)


def traits_by_row(graph: Graph) -> list[int]:
    """The trait bits of each row."""
    tables = graph.tables
    traits: list[int] = np.take(tables.forms[:, TRAITS], tables.nodes[:, FORM], mode="clip").tolist()
    return traits
