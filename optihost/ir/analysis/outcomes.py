"""The growing tables behind inference, and the numbering of facts that lets a kernel compare them."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from optihost.kernels import jit, memo
from optihost.kernels.memo import Memo
from optihost.kernels.tables import NONE
from optihost.ops.facts import Fact

_FIRST_QUESTIONS = 1024  # a power of two


class Outcomes:
    """An outcome is the facts of all of one node's outputs."""

    def __init__(self) -> None:
        self.facts = [Fact()]
        self._fact_numbers = {Fact(): memo.NO_FACT}
        self._outcomes: dict[tuple[Fact, ...], int] = {}
        self.loop_heads: dict[Hashable, tuple[Fact, int]] = {}
        """The fact and the outcome of a v1 loop's Merge, by all that they follow from."""
        self.decisions: dict[Hashable, Any] = {}
        """What others have concluded from these numbers, which mean nothing once the tables are gone."""
        self._adopt(
            Memo(
                state=np.zeros((0, memo.STATE_COLUMNS), np.int32),
                questions=np.zeros((0, memo.QUESTION_COLUMNS), np.int32),
                slots=np.zeros(0, np.int32),
                words=np.zeros(8192, np.int32),
                constants=np.zeros(0, np.int32),
                scalars=np.zeros(0, np.int32),
                counts=np.zeros(memo.COUNTS, np.int64),
            )
        )
        self.number(())  # so that a row of zeros means that nothing is known

    def _adopt(self, tables: Memo) -> None:
        self.tables = tables
        self.view = jit.views(tables)

    def _grow(self, name: str, length: int, fill: Any = 0) -> None:
        old = getattr(self.tables, name)
        if length > len(old):
            new = np.full((max(length, 2 * len(old)), *old.shape[1:]), fill, old.dtype)
            new[: len(old)] = old
            self._adopt(self.tables._replace(**{name: new}))

    def cover(self, nodes: int, tensors: int, forms: int) -> None:
        """Make room for this many rows of the graph's tables."""
        self._grow("state", nodes, (0, NONE, NONE))
        self._grow("constants", tensors)
        self._grow("scalars", forms, NONE)

    def make_room(self, inputs: int) -> None:
        """Make room for one more question, about a node with this many inputs."""
        counts = self.view.counts
        self._grow("words", counts[memo.WORD_COUNT] + memo.KEY_HEAD + inputs)
        if counts[memo.QUESTION_COUNT] == len(self.tables.questions):
            self._grow("questions", max(counts[memo.QUESTION_COUNT] + 1, _FIRST_QUESTIONS))
            slots = np.full(2 * len(self.tables.questions), NONE, np.int32)
            count = counts[memo.QUESTION_COUNT]
            memo.rehash_questions.run(count, self.tables.questions, count, slots)
            self._adopt(self.tables._replace(slots=slots))

    def number(self, facts: Sequence[Fact]) -> int:
        facts = tuple(facts)
        outcome = self._outcomes.get(facts)
        if outcome is None:
            outcome = self._outcomes[facts] = self.view.counts[memo.WORD_COUNT]
            if outcome + len(facts) >= len(self.view.words):
                self._grow("words", outcome + 1 + len(facts))
            words = self.view.words
            words[outcome] = len(facts)
            for at, fact in enumerate(facts, outcome + 1):
                words[at] = number = self._fact_numbers.setdefault(fact, len(self.facts))
                if number == len(self.facts):
                    self.facts.append(fact)
            self.view.counts[memo.WORD_COUNT] += 1 + len(facts)
        return outcome

    def inputs(self, question: int) -> list[Fact]:
        facts, words, key = self.facts, self.view.words, self.view.questions[question, memo.KEY]
        return [facts[number] for number in words[key + memo.KEY_HEAD : key + memo.KEY_HEAD + words[key]]]

    def fact(self, node: int, port: int) -> Fact:
        return self.facts[memo.fact_of(self.view, node, port)]
