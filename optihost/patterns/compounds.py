"""Patterns for a number of nodes that is not fixed: sums and products in any grouping, and recognised subgraphs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from optihost.ir.graph.handles import Node, Value
from optihost.patterns.attributes import match_attrs
from optihost.patterns.matching import LATE, Captures, Search, with_node
from optihost.patterns.syntax import (
    Op,
    Operand,
    Pattern,
    Rest,
    Var,
    as_part,
    commutes,
    match_all,
    op,
    var,
)

_MAX_TERMS = 16
"""How far a long sum is taken apart for a pattern with a `rest`. The terms beyond stay added together."""


@dataclass(frozen=True, eq=False)
class Group(Pattern):
    """A tree of one associative op, with these terms as its leaves in any order."""

    joint: Op
    terms: tuple[Pattern, ...]
    others: Rest | None

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        node = value.node
        if self.joint._suits(value, user, search, depth) and _regroups(node):
            found = with_node(found, node, user is None or self._is_shared)
            pending = [(each, node) for each in node.inputs]
            for matched in self._share_out(pending, self.terms, [], found, search, depth + 1):
                if (accepted := self._accept(node, node, matched, search, depth + LATE)) is not None:
                    yield accepted

    def _share_out(
        self,
        pending: list[tuple[Value, Node]],
        terms: tuple[Pattern, ...],
        spare: list[Value],
        found: Captures,
        search: Search,
        depth: int,
    ) -> Iterator[Captures]:
        """Each way to take the `pending` operands apart and match them with `terms`. The `spare` ones have matched none."""
        if not pending or not terms:
            spare = spare + [value for value, _ in pending]
            if terms or (spare and self.others is None):
                search.miss(depth, None, f"there are {'fewer' if terms else 'more'} terms than in the pattern")
            elif (bound := search.bind(found, self.others.name if self.others else None, spare, depth)) is not None:
                yield bound
            return
        (value, user), *later = pending
        node, count = value.node, len(self.terms) - len(terms) + len(spare) + len(later)
        limit = len(self.terms) if self.others is None else _MAX_TERMS
        is_joint = node.op in self.joint.ops and node.is_pure and _regroups(node) and count + len(node.inputs) <= limit
        if is_joint:
            inputs = [(each, node) for each in node.inputs]
            inside = with_node(found, node, self._is_shared)
            yield from self._share_out(inputs + later, terms, spare, inside, search, depth)
        for index, term in enumerate(terms):
            for matched in term._match(value, user, found, search, depth):
                yield from self._share_out(later, terms[:index] + terms[index + 1 :], spare, matched, search, depth + 1)
        if self.others is not None:
            yield from self._share_out(later, terms, [*spare, value], found, search, depth)

    def _parts(self) -> Sequence[Any]:
        return (*self.terms, self.others)

    def _outline(self) -> Pattern:
        """The most telling term is some way down, or an AddN is in the way."""
        term = min(self.terms, key=lambda term: (isinstance(term, Var), type(term) is Var))
        if self.others is not None or len(self.terms) > 4:
            return self.joint
        pair = op(*self.joint.ops - {"AddN"})
        below = term
        for _ in self.terms[1:]:
            outline: Pattern = pair(below, var._)
            outline = outline | op.AddN(...) if "AddN" in self.joint.ops else outline
            below = term | outline
        return outline


def _regroups(node: Node) -> bool:
    return len(node.inputs) > 1 if node.op == "AddN" else commutes(node)


def _group(joint: Op, given: Sequence["Operand | Rest | EllipsisType"]) -> Pattern:
    parts = [as_part(each) for each in given]
    runs, terms = [part for part in parts if isinstance(part, Rest)], [p for p in parts if isinstance(p, Pattern)]
    if len(parts) < 2 or len(runs) > 1:
        raise TypeError("a sum or a product has at least two parts, of which at most one is a `rest`")
    return Group(joint, tuple(terms), runs[0] if runs else None)


def sum_of(*terms: "Operand | Rest | EllipsisType") -> Pattern:
    """Matches the sum of these in any order and grouping, by Add, AddV2 or AddN. A `rest` captures any further terms."""
    return _group(op("Add", "AddV2", "AddN")(...), terms)


def product_of(*factors: "Operand | Rest | EllipsisType") -> Pattern:
    """Matches the product of these in any order and grouping. A `rest` captures any further factors."""
    return _group(op.Mul(...), factors)


@dataclass(frozen=True, eq=False)
class Element(Pattern):
    recognise: Callable[[Value], Any]
    root: Op
    fields: Mapping[str, Any]

    def having(self, **attrs: Any) -> Pattern:
        return dataclasses.replace(self, fields={**self.fields, **attrs})

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        node = value.node
        if not self.root._covers(node) or node.is_opaque or (thing := self.recognise(value)) is None:
            search.miss(depth, node, f"is not what {getattr(self.recognise, '__qualname__', 'the element')} recognises")
            return
        found = with_node(found, node, user is None or self._is_shared)
        for inner in thing.nodes:
            found = found if inner == node else with_node(found, inner, self._is_shared)
        operands = {name: part for name, part in self.fields.items() if isinstance(part, Pattern)}
        settings = {name: wanted for name, wanted in self.fields.items() if name not in operands}
        values = [getattr(thing, name) for name in operands]
        if None in values:
            search.miss(depth, node, f"has no {list(operands)[values.index(None)]}")
        elif (
            bound := match_attrs(settings, lambda name: getattr(thing, name), node, found, search, depth)
        ) is not None:
            for matched in match_all(list(operands.values()), values, node, bound, search, depth + 1):
                if (accepted := self._accept(thing, node, matched, search, depth + LATE)) is not None:
                    yield accepted

    def _captured(self, subject: Any, node: Node) -> Any:
        return subject

    def _parts(self) -> Sequence[Any]:
        return (self.root, *self.fields.values())

    def _outline(self) -> Pattern:
        return self.root


def element(recognise: Callable[[Value], Any], *ops: Any) -> Callable[..., Pattern]:
    """Make a part for patterns from a function that recognises a subgraph at its last node, which has one of `ops`.

    The function returns None, or an object whose `nodes` are those of the subgraph. The result takes keywords for that
    object's fields: a pattern for a `Value`, and else a value, a predicate or an `attr`. `where` and `named` get the object.
    """
    return lambda **fields: Element(recognise, op(*ops)(...), fields)
