"""Type, shape and small-value inference over a whole store: through loops, branches and calls.

A replacement computes the same values, so what is known stays true while an optimizer edits, and only new nodes are
inferred, when asked about. The next optimizer, or an edit that changes values, starts a new sweep.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array
from optihost.ir.analysis import rules
from optihost.ir.analysis.calls import CallIndex, decode
from optihost.ir.analysis.contexts import Contexts
from optihost.ir.analysis.outcomes import Outcomes
from optihost.ir.store.settle import scope_rows, settle
from optihost.ir.store.store import Store
from optihost.kernels import memo
from optihost.kernels import tables as c
from optihost.kernels.order import is_back_edge
from optihost.kernels.tables import NONE
from optihost.ops.facts import TRACKED, Dim, Fact, Shape, Size, Symbol, common

OPEN_SIZES = "_optihost_open_sizes"
"""While a placeholder has this attribute, only the first and the last of its declared sizes are relied on."""

_HELD_TO_SHAPE = (
    *("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "IteratorGetNext", "IteratorGetNextSync"),
    *("Variable", "VariableV2"),
)
_VARIABLE_OPS = ("VarHandleOp", "ReadVariableOp", "ResourceGather")

MAX_CALL_DEPTH = 24
MAX_LOOP_ROUNDS = 8
_UNUSUAL = c.OPAQUE | c.MALFORMED | c.SEALED
_FEW_ROWS = 4  # they are interpreted sooner than a kernel is called


class Inference:
    def __init__(self, store: Store, external_functions: Callable[[], Mapping[str, Sequence[Shape]]]) -> None:
        """`external_functions` gives the shapes, if any, that unseen callers promise for each one's first arguments."""
        self._store, self._external_functions = store, external_functions
        self.trusts_variables = False
        """Take a resource variable to have the shape that it declares. No rewrite may rely on that: it can be assigned."""
        self._known = Outcomes()
        self._tensor_count = self._form_count = 0
        self._suspects: set[int] = set()  # the forms that may put other ops in doubt
        self._open_answers: dict[int, list[Fact]] = {}
        self._merge_questions: list[int] | None = []  # None once a Switch has had a known predicate
        self._sizes: dict[tuple[int, ...], Size] = {}
        self._swept = (NONE, NONE)  # the store's version and values_version
        self._trusted = False
        self._doubted = frozenset({"LookupTableFindV2"})
        # For one sweep:
        self._summaries: dict[tuple[str, tuple[Fact, ...]], list[Fact] | None] = {}
        self._contexts: dict[int, list[tuple[str, Sequence[Fact] | None]]] = {}
        self._loop_heads: dict[int, Fact] = {}
        self._active: list[str] = []
        self._budget = 0

    def expire(self) -> None:
        """Have the next question start from the graph as it is then, so that no answer depends on earlier optimizers."""
        self._trusted = False

    def fact(self, node: int, port: int) -> Fact:
        store = self._store
        if not self._trusted or self._swept[1] != store.values_version:
            self._refresh()
        known = self._known
        state, words = known.view.state, known.view.words
        if node >= len(state) or state[node, memo.INFERRED_FORM] != store.view.nodes[node, c.FORM]:
            self._catch_up(node)
        elif port < words[outcome := state[node, memo.OUTCOME]]:
            # Rules ask for nothing more often, so this is `output` without its calls.
            fact: Fact = known.facts[words[outcome + 1 + port]]
            if fact.dtype:
                return fact
        return self.output(node, port)

    @property
    def is_current(self) -> bool:
        """Whether `fact` would answer without a new sweep."""
        return self._trusted and self._swept[1] == self._store.values_version

    @property
    def numbering(self) -> Outcomes:
        """The numbers in `state` keep their meaning for as long as this is the same."""
        return self._known

    @property
    def state(self) -> Any:
        """A view of what has been inferred for each node."""
        return self._known.view.state

    def state_of_all(self) -> Array:
        """`state` for a kernel that adds nodes: it has a row for each spare one too."""
        if len(self._known.view.state) < len(self._store.view.nodes):
            self._known.cover(len(self._store.view.nodes), 0, 0)
        state: Array = self._known.tables.state
        return state

    def is_shared(self, node: int) -> bool:
        """Whether any other node with this one's form, tensor and inputs' facts would have its facts."""
        state, questions = self._known.view.state, self._known.view.questions
        if (question := state[node, memo.QUESTION]) == NONE:
            return bool(self._store.view.nodes[node, c.TENSOR] != NONE)
        return bool(questions[question, memo.ANSWER] == state[node, memo.OUTCOME])

    def carry_over(self, node: int, outputs: Sequence[tuple[int, int]]) -> None:
        """Give a new call the facts of the outputs that it stands for. Only a new sweep would look into it."""
        if self.is_current:
            facts = [self.fact(*output) for output in outputs]
            self._cover()
            self._assign(node, facts)
            self._known.view.state[node, memo.INFERRED_FORM] = self._store.view.nodes[node, c.FORM]

    def keys(self, rows: Array, *, ignores_floats: bool = False) -> list[bytes]:
        """For each row, a key that it shares with the nodes that are alike. Keys last as long as `decisions` does."""
        self._store.surveys += 1
        self._refresh()
        keys = np.empty((len(rows), memo.LIKENESS_COLUMNS), np.int32)
        memo.describe_nodes(self._store.tables, self._known.tables, rows, ignores_floats, keys)
        listed: list[bytes] = keys.view(f"V{4 * memo.LIKENESS_COLUMNS}").ravel().tolist()
        return listed

    @staticmethod
    def is_alone(key: bytes) -> bool:
        """Whether a key stands for one node, and says nothing about it."""
        return int.from_bytes(key[:4], sys.byteorder, signed=True) < 0

    @property
    def decisions(self) -> dict[Hashable, Any]:
        """A place to remember what has been decided for a key."""
        return self._known.decisions

    def alike(self, rows: Array) -> list[Array]:
        if not len(rows):
            return []
        self._refresh()
        rows = rows[self._store.nodes[rows, c.FLAGS] & (c.OPAQUE | c.DEAD) == 0]
        seen: dict[bytes, int] = {}
        numbers = np.array([seen.setdefault(key, len(seen)) for key in self.keys(rows)], np.int32)
        grouped, ends = rows[np.argsort(numbers, kind="stable")], np.bincount(numbers).cumsum().tolist()
        return [grouped[start:end] for start, end in pairwise([0, *ends])]

    def output(self, node: int, port: int) -> Fact:
        fact = self._known.fact(node, port)
        return fact if fact.dtype else Fact(self._store.form_of(node).output_type(port))

    def inputs(self, node: int) -> list[Fact]:
        return [self.output(source, port) for source, port in self._store.sources(node)]

    def _refresh(self) -> None:
        store = self._store
        self._trusted = True
        if self._swept == (store.version, store.values_version):
            return
        if store.settled_version != store.version:
            settle(store)
        self._cover()
        if (doubted := self._doubted_ops()) != self._doubted:
            self._doubted, self._known, self._tensor_count, self._form_count = doubted, Outcomes(), 0, 0
            self._open_answers.clear()
            self._merge_questions = []
            self._cover()
        self._summaries.clear()
        self._budget = 4 * len(store.order) + 20_000
        self._sweep_all()
        self._swept = (store.version, store.values_version)

    def _doubted_ops(self) -> frozenset[str]:
        """The ops about whose outputs nothing is known in this graph, because of some other node in it."""
        store = self._store
        ops = {store.forms[row].op for row in self._suspects if (store.nodes[store.order, c.FORM] == row).any()}
        # Only a dense table can have vectors for keys, and a table that comes from outside may be one.
        has_scalar_keys = ops - {"Assign"} and not any("Dense" in op for op in ops)
        doubted = ["Variable", "VariableV2"] if "Assign" in ops else []
        return frozenset(doubted if has_scalar_keys else [*doubted, "LookupTableFindV2"])

    def _cover(self) -> None:
        """Take in the nodes, forms and tensors that are new."""
        store, known = self._store, self._known
        count = store.view.counts[c.TENSOR_COUNT]
        known.cover(store.view.counts[c.NODE_COUNT], count, len(store.forms))
        for row in range(self._form_count, len(store.forms)):
            form = store.forms[row]
            if (form.op == "Assign" and not form.attrs.get("validate_shape")) or "HashTable" in form.op:
                self._suspects.add(row)
            if rules.only_broadcasts(store, form):
                outcome = known.number([Fact(form.first_type, ())])
                known.view.scalars[row] = known.view.words[outcome + 1]
        self._form_count = len(store.forms)
        if count > self._tensor_count:
            nodes = store.nodes
            fresh = nodes[(nodes[:, c.TENSOR] >= self._tensor_count) & (nodes[:, c.FLAGS] & c.DEAD == 0), c.TENSOR]
            inline = np.flatnonzero(store.tables.tensors[self._tensor_count : count, c.INLINE] != NONE)
            by_shape: dict[tuple[DType, tuple[int, ...]], int] = {}
            # A rule in bulk makes tensors ahead of the nodes that are to have them.
            waiting = filter(store._tensors.__contains__, range(self._tensor_count, count))
            for row in {*fresh.tolist(), *waiting, *(inline + self._tensor_count).tolist()}:
                tensor = store.tensor(row)
                if (kind := (tensor.dtype, tensor.shape)) not in by_shape or tensor.dtype in TRACKED:
                    by_shape[kind] = known.number([rules.constant(tensor)])
                known.view.constants[row] = by_shape[kind]
            self._tensor_count = count

    def _catch_up(self, node: int) -> None:
        """Infer a node that is new or has become another op, after those of its inputs that are too."""
        self._cover()
        store, state = self._store, self._known.view.state
        rows, seen, pending = [], set(), [(node, False)]
        while pending:
            row, is_ready = pending.pop()
            if is_ready:
                rows.append(row)
            elif row not in seen and state[row, memo.INFERRED_FORM] != store.view.nodes[row, c.FORM]:
                seen.add(row)
                pending += [(row, True), *((source, False) for source, _ in store.sources(row))]
        self._run(np.array(rows, np.int32), whole=False)

    def _sweep_all(self) -> None:
        """Sweep callers before callees, so that a body is inferred for what all of its calls have in common."""
        store = self._store
        if not store.functions:
            self._sweep("", None)
            return
        calls = store.derived(CallIndex)
        names = ["", *calls.order]
        contexts: dict[str, list[Sequence[Fact] | None]] = {name: [] for name in names}
        for name, shapes in self._external_functions().items():
            promised = zip(store.functions[name].signature.inputs, chain(shapes, repeat(None)), strict=False)
            contexts[name].append([Fact(each.dtype, shape) for each, shape in promised] if shapes else None)
        if calls.recursive:
            contexts = {name: [None] for name in names}
        for name in names:
            # Summaries overwrite a body's facts, but only callees are summarized from here on, and they come later.
            self._contexts = {}
            self._active = names if calls.recursive else [name]
            self._sweep(name, _join(contexts[name]))
            for seen in self._contexts.values():
                for callee, arguments in seen:
                    contexts[callee].append(arguments)
        self._active = []

    def _sweep(self, name: str, arguments: Sequence[Fact] | None) -> None:
        store = self._store
        scope = store.functions.get(name) if name else None
        for index, node in enumerate(scope.arguments if scope else ()):
            dtype = store.form_of(node).output_type(0)
            self._assign(node, [rules.conform(dtype, arguments[index] if arguments else None)])
        rows = scope_rows(store, scope.number if scope else 0)
        outer, self._loop_heads = self._loop_heads, {}
        for attempt in range(MAX_LOOP_ROUNDS + 1):
            self._run(rows, whole=True)
            if not self._widen_loops(give_up=attempt == MAX_LOOP_ROUNDS - 1):
                break
        self._loop_heads = outer

    def _run(self, rows: Array, whole: bool) -> None:
        store, known, index, tables = self._store, self._known, 0, None
        while True:
            if tables is not known.tables:
                tables = known.tables
                if len(rows) > _FEW_ROWS:
                    advance = memo.sweep._bound(len(store.order), store.tables, tables, rows)
                else:
                    advance = partial(memo.advance, store.view, known.view, rows.data)
            known.view.counts[memo.CURSOR] = index
            status, index, question = advance()
            if status == memo.SWEPT:
                return
            node = rows.item(index)
            if status == memo.MEMO_FULL:
                known.make_room(store.view.nodes[node, c.INPUTS])
                continue
            if status == memo.ASKS:
                self._answer(node, question)
                if store.form_of(node).traits & (c.SWITCH | c.MERGE):
                    self._follow_branch(node, question, whole)
            elif not whole:
                self._assign(node, self._restrict(node, []))
            elif store.form_of(node).traits & c.MERGE:
                self._enter_loop(node)
            else:
                self._assign(node, self._restrict(node, self._call(node)))
            index += 1

    def _answer(self, node: int, question: int) -> None:
        store, known = self._store, self._known
        facts = self._open_answers.get(question)
        if facts is None:
            form, flags = store.form_of(node), store.view.nodes[node, c.FLAGS]
            facts = []
            if form.op in self._doubted:
                pass
            elif form.op in _HELD_TO_SHAPE:
                facts = self._declared(node)
            elif self.trusts_variables and form.op in _VARIABLE_OPS and not flags & c.MALFORMED:
                facts = [_of_variable(form.op, form.attrs, self.inputs(node))]
            elif not flags & (c.MALFORMED | c.SEALED) and not form.traits & c.SPECIAL:
                inputs = known.inputs(question)
                facts = rules.infer(store, form, inputs if all(each[0] for each in inputs) else self.inputs(node))
            facts = self._restrict(node, facts)
        if self._assign(node, facts):
            self._open_answers[question], answer = facts, memo.PER_NODE
        else:
            answer = known.view.state[node, memo.OUTCOME]
        known.view.questions[question, memo.ANSWER] = answer
        known.view.state[node, memo.QUESTION] = question

    def _declared(self, node: int) -> list[Fact]:
        """What a source's attributes promise, as far as anything enforces it."""
        store = self._store
        form = store.form_of(node)
        types = rules.output_types(form)
        facts = [rules.conform(dtype, store.declared_shape(node, port)) for port, dtype in enumerate(types)]
        if form.attrs.get(OPEN_SIZES):
            facts = [Fact(x.dtype, x.shape and (x.shape[0], *[None] * (len(x.shape) - 2), x.shape[-1])) for x in facts]
        if form.op == "PlaceholderWithDefault":
            # A feed is held to the declared shape, but the default is not.
            facts = [common(fact, Fact(shape=default.shape)) for fact in facts for default in self.inputs(node)[:1]]
        return facts

    def _restrict(self, node: int, facts: list[Fact]) -> list[Fact]:
        """Take back what cannot be relied on because the node is opaque or fed."""
        store = self._store
        if not store.view.nodes[node, c.FLAGS] & c.OPAQUE:
            return facts
        if store.view.nodes[node, c.FED]:
            return self._declared(node)
        return [Fact(fact.dtype, fact.shape) for fact in facts]

    def _assign(self, node: int, facts: Sequence[Fact]) -> bool:
        """Set a node's outcome, with a symbol of its own for each unknown size. Returns whether there was one."""
        named, is_open = list(facts), False
        for port, fact in enumerate(facts):
            if fact.shape and None in fact.shape:
                shape = [self._size(node, port, axis) if dim is None else dim for axis, dim in enumerate(fact.shape)]
                named[port], is_open = fact._replace(shape=tuple(shape)), True
        outcome = self._known.number(named)
        self._known.view.state[node, memo.OUTCOME] = outcome
        return is_open

    def _size(self, node: int, port: int, axis: int) -> Size:
        key = (node, self._store.view.nodes[node, c.FORM], port, axis)
        if key not in self._sizes:
            self._sizes[key] = Size._fresh(f"{self._store.name(node)}{f':{port}' if port else ''}[{axis}]")
        return self._sizes[key]

    def _follow_branch(self, node: int, question: int, whole: bool) -> None:
        """A Merge gives only what its live inputs give, so a known predicate may tell its shape, and that the next one.

        Such an answer depends on more than its question. So from the first known predicate on, each Merge asks anew.
        """
        store, known, form = self._store, self._known, self._store.form_of(node)
        inputs = known.inputs(question)
        if form.traits & c.SWITCH and self._merge_questions is not None and inputs and inputs[-1].ints:
            known.tables.questions[self._merge_questions, memo.ANSWER], self._merge_questions = memo.UNANSWERED, None
        if form.op != "Merge" or len(set(inputs)) < 2 or store.view.nodes[node, c.FLAGS] & _UNUSUAL:
            return
        if self._merge_questions is not None:
            self._merge_questions.append(question)
            return
        known.view.questions[question, memo.ANSWER], known.view.state[node, memo.QUESTION] = memo.PER_NODE, NONE
        if whole and (live := [self.output(*each) for each in store.sources(node) if not self._is_dead(*each)]):
            self._assign(node, rules.infer(store, form, live))

    def _is_dead(self, node: int, port: int) -> bool:
        contexts = self._store.derived(Contexts)
        for predicate, output, branch in contexts.decisions(contexts.of(node, port)):
            if (fact := self.output(predicate, output)).shape == () and fact.ints == (1 - branch,):
                return True
        return False

    # v1 loops: assume that a loop's variable keeps the shape it enters with, and give up what the body contradicts.

    def _enter_loop(self, node: int) -> None:
        store, known = self._store, self._known
        sources = [output for output in store.sources(node) if not is_back_edge(store.view, output[0], node)]
        entering, joined = [self.output(*source) for source in sources], self._loop_heads.get(node)
        key = (node, store.view.nodes[node, c.FORM], store.view.nodes[node, c.FLAGS] & c.OPAQUE, joined, *entering)
        if store.view.nodes[node, c.FLAGS] & c.OPAQUE or key not in known.loop_heads:
            dtype, *others = rules.output_types(store.form_of(node)) or [DType.unknown]
            for _, shape, _, content in entering:
                fact = Fact(dtype, shape, None, content)
                joined = fact if joined is None else common(fact, joined)
            self._loop_heads[node] = head = rules.conform(dtype, joined)
            self._assign(node, self._restrict(node, [head, *[Fact(other, ()) for other in others]]))
            known.loop_heads[key] = head, known.view.state[node, memo.OUTCOME]
        else:
            self._loop_heads[node], known.view.state[node, memo.OUTCOME] = known.loop_heads[key]

    def _widen_loops(self, give_up: bool) -> bool:
        store, before = self._store, dict(self._loop_heads)
        for node in before:
            for source, port in store.sources(node):
                if is_back_edge(store.view, source, node):
                    self._loop_heads[node] = common(self._loop_heads[node], self.output(source, port))
        if self._loop_heads == before:
            return False
        if give_up:
            self._loop_heads = {node: Fact(fact.dtype) for node, fact in before.items()}
        return True

    # Functions

    def _call(self, node: int) -> list[Fact]:
        store = self._store
        form, inputs = store.form_of(node), self.inputs(node)
        is_plain = not store.view.nodes[node, c.FLAGS] & (c.MALFORMED | c.SEALED) and not form.traits & c.SPECIAL
        callees = decode(store, node) if is_plain else None
        results: Sequence[Fact] | None = None
        if callees and callees.kind == "while":
            results = self._iterate(callees.names[0], inputs)
            inputs = list(results or [])
        elif callees:
            is_decided = callees.skipped and inputs[0].shape == () and inputs[0].ints
            names = [callees.names[callees.branch(is_decided[0])]] if is_decided else callees.names
            inputs = inputs[callees.skipped :]
            results = _join([self._summary(name, inputs) for name in names])
        if len(self._active) == 1:
            self._contexts[node] = [
                (name, inputs if callees and len(inputs) == len(store.functions[name].arguments) else None)
                for name in form.functions
                if name in store.functions
            ]
        types = rules.output_types(form)
        if results is None or len(results) != len(types):
            return []
        return [rules.conform(dtype, fact) for dtype, fact in zip(types, results, strict=True)]

    def _iterate(self, body: str, variables: list[Fact]) -> list[Fact] | None:
        """What holds for a While's variables before every iteration."""
        for _ in range(MAX_LOOP_ROUNDS):
            results = self._summary(body, variables)
            if results is None or len(results) != len(variables):
                return None
            widened = [common(old, new) for old, new in zip(variables, results, strict=True)]
            if widened == variables:
                return variables
            variables = widened
        return None

    def _summary(self, name: str, arguments: Sequence[Fact]) -> list[Fact] | None:
        """What a function returns for these arguments. Sizes that arise inside it differ from call to call."""
        scope, key = self._store.functions.get(name), (name, tuple(arguments))
        if scope is None or len(scope.arguments) != len(arguments) or name in self._active:
            return None
        if key not in self._summaries:
            if len(self._active) > MAX_CALL_DEPTH or self._budget < 0:
                return None
            self._budget -= len(scope_rows(self._store, scope.number)) + 16
            self._active.append(name)
            self._sweep(name, arguments)
            self._active.pop()
            outside = {symbol for fact in arguments for symbol in _symbols(fact)}
            self._summaries[key] = [_confine(self.inputs(result)[0], outside) for result in scope.results]
        return self._summaries[key]


def _of_variable(op: str, attrs: Mapping[str, Any], inputs: Sequence[Fact]) -> Fact:
    dtype = attrs["dtype"] if isinstance(attrs.get("dtype"), DType) else DType.unknown
    if op == "VarHandleOp":
        return Fact(DType.resource, (), None, Fact(dtype, getattr(attrs.get("shape"), "dims", None)))
    shape = inputs[0].content.shape if inputs[0].content else None
    if op == "ResourceGather":
        indices = None if attrs["batch_dims"] else inputs[1].shape
        shape = None if shape is None or indices is None else (*indices, *shape[1:])
    return Fact(dtype, shape)


def _join(cases: Sequence[Sequence[Fact] | None]) -> Sequence[Fact] | None:
    """What several lists of facts have in common, position by position."""
    joined = cases[0] if cases else None
    for case in cases[1:]:
        if joined is None or case is None or len(case) != len(joined):
            return None
        joined = [common(one, other) for one, other in zip(joined, case, strict=True)]
    return joined


def _symbols(fact: Fact) -> set[Symbol]:
    dims = (*(fact.shape or ()), *(fact.elements or ()))
    own = {symbol for dim in dims if isinstance(dim, Size) for symbol, _ in dim._powers}
    return own | _symbols(fact.content) if fact.content else own


def _confine(fact: Fact, allowed: set[Symbol]) -> Fact:
    def keep(dims: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
        if dims is None:
            return None
        return tuple([None if isinstance(d, Size) and any(s not in allowed for s, _ in d._powers) else d for d in dims])

    return Fact(fact.dtype, keep(fact.shape), keep(fact.elements), fact.content and _confine(fact.content, allowed))
