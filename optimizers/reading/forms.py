"""Asks a question once for each op with its attributes. A model has only tens of those."""

from collections.abc import Callable

import numpy as np

from optihost import Graph, Node
from optihost.kernels import FORM


def nodes_by_form(graph: Graph, accepts: Callable[[Node], object]) -> list[Node]:
    """The nodes, in order, of each form whose first node is accepted."""
    rows = graph.rows()
    _, firsts, forms = np.unique(graph.tables.nodes[rows, FORM], return_index=True, return_inverse=True)
    is_accepted = np.array([bool(accepts(graph.node(row))) for row in rows[firsts].tolist()], bool)
    return [graph.node(row) for row in rows[is_accepted[forms]].tolist()]
