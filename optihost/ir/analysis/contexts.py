"""In which runs each tensor of a graph with Switch and Merge is live. kernels/branches.py says what a context is."""

from collections.abc import Iterator

import numpy as np

from optihost.ir.store.op_index import OpIndex
from optihost.ir.store.store import Store
from optihost.kernels import branches as kernels
from optihost.kernels import tables as c


class Contexts:
    def __init__(self, store: Store) -> None:
        count = len(store.nodes)
        self.state = np.zeros((count, 3), np.int32)
        self.tree = np.zeros((4 * len(store.order) + 1, 6), np.int32)
        two_way = np.zeros(count, np.int32)
        two_way[store.derived(OpIndex).rows(("Switch", "RefSwitch"))] = 1
        kernels.find_contexts(store.tables, store.order, two_way, self.state, self.tree)

    def of(self, node: int, port: int = c.CONTROL) -> int:
        """When an output is live, or without a port, when the node runs."""
        outputs: int = 0 if port == c.CONTROL else self.state.item(node, kernels.OUTPUT_CONTEXT)
        return outputs + port if outputs else int(self.state.item(node, kernels.CONTEXT))

    def decisions(self, context: int) -> Iterator[tuple[int, int, int]]:
        """The row, the port and the value of each predicate that is known in a context, innermost first."""
        for _ in range(min(self.tree[context, kernels.LEVEL], kernels.MAX_STEPS)):
            context, _, branch, predicate, port, _ = self.tree[context].tolist()
            if branch != c.NONE:
                yield predicate, port, branch
