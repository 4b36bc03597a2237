"""Which ops a settled graph has, and where. Most optimizers ask this first and then leave, so it is kept until an edit."""

from collections.abc import Sequence

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Store
from optihost.kernels import tables as c


class OpIndex:
    def __init__(self, store: Store) -> None:
        rows = store.order
        if store.functions:
            rows = rows[store.nodes[rows, c.FLAGS] & (c.ARGUMENT | c.RESULT) == 0]
        self._rows, self._forms = rows, store.nodes[:, c.FORM].take(rows)
        counts = np.bincount(self._forms)
        self._form_count = len(counts)
        self.forms_in_use: list[int] = counts.nonzero()[0].tolist()
        self.op_counts: dict[str, int] = {}
        self._forms_of: dict[str, list[int]] = {}
        listed, forms, totals, forms_of = counts.tolist(), store.forms, self.op_counts, self._forms_of
        for form in self.forms_in_use:
            op = forms[form].op
            if op in totals:
                totals[op] += listed[form]
                forms_of[op].append(form)
            else:
                totals[op], forms_of[op] = listed[form], [form]

    def rows(self, ops: Sequence[str]) -> Array:
        """The rows with any of these ops, or all for none, in order."""
        if not ops:
            return self._rows.copy()
        wanted = bytearray(self._form_count)
        for op in ops:
            for form in self._forms_of.get(op, ()):
                wanted[form] = 1
        if 1 not in wanted:
            return np.zeros(0, np.int32)
        found: Array = self._rows.compress(np.frombuffer(wanted, bool).take(self._forms))
        return found


def op_index(store: Store) -> OpIndex:
    settle(store)
    return store.derived(OpIndex)
