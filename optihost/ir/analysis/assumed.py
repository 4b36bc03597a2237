"""Inference for one typical run. It believes what is declared, so it serves for estimates and never for a rewrite."""

from collections.abc import Mapping, Sequence

from optihost.io.formats.tensors import Array
from optihost.ir.analysis import rules
from optihost.ir.analysis.inference import Inference
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Store
from optihost.kernels import memo
from optihost.kernels import tables as c
from optihost.ops.facts import Fact


class AssumedRun(Inference):
    """Inputs have the given shapes, or else their declared ones with a batch size, and variables keep theirs."""

    def __init__(self, store: Store, shapes: Mapping[int, Sequence[int]], batch: int) -> None:
        super().__init__(store, dict)
        self._shapes, self._batch, self.trusts_variables = shapes, batch, True
        self.has_guessed = False
        """Whether an input had an unknown size besides its first."""
        settle(store)
        self._cover()
        self._budget = 8 * len(store.order) + 20_000

    def enter(self, function: str, arguments: Sequence[Fact] | None) -> None:
        """Infer the top level or a function's body. `output` and `inputs` answer for it until it is inferred again."""
        self._active = ["", function]
        self._sweep(function, arguments)

    def loop_variables(self, body: str, initial: list[Fact]) -> list[Fact]:
        """What holds for a While's variables in every iteration."""
        self._active = ["", ""]
        return self._iterate(body, initial) or [Fact(fact.dtype) for fact in initial]

    def kinds(self, rows: Array) -> Array:
        """For each row, a number that nodes share if they have the same op, attributes, inputs' facts and facts."""
        state = self._known.tables.state[rows].astype("int64")
        asked = state[:, memo.QUESTION]
        asked[asked == c.NONE] = -1 - state[asked == c.NONE, memo.INFERRED_FORM]
        kinds: Array = (asked << 32) + state[:, memo.OUTCOME]
        return kinds

    def _answer(self, node: int, question: int) -> None:
        fact = self._assumed(node)
        if fact is None:
            super()._answer(node, question)
            return
        self._assign(node, [rules.conform(self._store.form_of(node).first_type, fact)])
        self._known.view.questions[question, memo.ANSWER] = memo.PER_NODE
        self._known.view.state[node, memo.QUESTION] = question

    def _assumed(self, node: int) -> Fact | None:
        store = self._store
        form = store.form_of(node)
        if node in self._shapes:
            return Fact(shape=tuple(self._shapes[node]))
        if form.op == "PlaceholderWithDefault" and not store.view.nodes[node, c.FED]:
            return next(iter(self.inputs(node)), None)
        if form.traits & c.ENTRY and (declared := store.declared_shape(node, 0)) is not None:
            self.has_guessed |= None in declared[1:]
            return Fact(
                shape=tuple([(1 if axis else self._batch) if n is None else n for axis, n in enumerate(declared)])
            )
        return None
