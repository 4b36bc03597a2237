"""Counts an optimizer's rewrites by rule, and is the place where a run can be stopped or cut short."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from optihost.ir.analysis.needs import NeededInputs
from optihost.ir.graph.tally import Tally
from optihost.ops.targets.profile import TargetProfile


class RewriteCounter:
    def __init__(self, check: Callable[[], None] = lambda: None, limit: int | None = None) -> None:
        """`check` raises when the run is cancelled. After `limit` rewrites the editor refuses all further ones."""
        self.check, self.limit = check, limit
        self.total = 0
        self.counts: Counter[str] = Counter()
        self.first: dict[str, tuple[str, str]] = {}  # for each rule, the function and the node where it first fired
        self.last: tuple[str, str, str] | None = None  # the rule, the function and the node
        self.depth = 0  # inside `Graph.rewrite`, edits are parts of one rewrite
        self.figure: Callable[[str, Any], None] | None = None  # adds to the running optimizer's report
        self.profile: TargetProfile | None = None  # what the running optimizer's new nodes are held to
        self.keeps_gradients = False  # whether its replacements must leave the same tensors with a gradient
        self.disallowed: set[int] = set()  # the rows of the nodes that it has built against that profile
        self.allowed: set[Hashable] = set()  # the forms that the profile has been found to allow
        self.keeps_needs = True  # false while an edit that may make outputs need further inputs is judged
        self.needed_inputs: NeededInputs | None = None
        self.has_built = False  # whether it has described a node of its own, and not only moved or copied some
        self.warn: Callable[[str], None] | None = None  # set for a plugin, whose patterns and claims are then checked
        self.tallies: defaultdict[str, Tally] | None = None  # by rule. Set with `warn`, and it outlasts one call
        self.sites: set[tuple[Any, ...]] = set()  # a plugin's rule, a row, and what it matched when it fired there
        self.untrusted: set[str] = set()  # the rules that claimed the same values and changed a shape
        self.has_changed_values = False
        # By function and node, the rules that must not fire there again. It outlasts one call of the optimizer.
        self.history: dict[tuple[str, str], frozenset[Hashable]] = {}
        self.visits: dict[Hashable, Any] | None = None  # what each of its worklists has found in its last call
        self.attempts = 0  # how often it has asked to make an edit

    def allowance(self, wanted: int = 1) -> int:
        """How many of this many rewrites may go ahead."""
        self.check()
        self.attempts += 1
        return wanted if self.limit is None or self.depth else min(wanted, max(self.limit - self.total, 0))

    def add(self, rule: str, count: int, first: tuple[str, str], last: tuple[str, str]) -> None:
        if count and not self.depth:
            self.total += count
            self.counts[rule] += count
            self.first.setdefault(rule, first)
            self.last = (rule, *last)
