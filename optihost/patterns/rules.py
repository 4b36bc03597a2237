"""A rule is a pattern and a function that builds its replacement."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from optihost.errors import EditError
from optihost.ir.graph import wiring
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.replacing import note_refusal
from optihost.kernels.tables import TARGET
from optihost.patterns import supervision
from optihost.patterns.candidates import root_ops, root_parts
from optihost.patterns.matching import Captures, Search
from optihost.patterns.roots import can_replace, further_roots
from optihost.patterns.supervision import Declined as _Declined
from optihost.patterns.syntax import Pattern

if TYPE_CHECKING:
    from optihost.patterns.traces import Recorder

_CONTEXT = ("build", "root", "item", "options")
_QUIET = Search()


class Proposal(NamedTuple):
    """What a rule has built for one match, and not yet put in place."""

    build: Builder
    roots: tuple[Node, ...]
    results: Sequence[Any]
    found: Captures


def decline(reason: str) -> Any:
    """What a rule's function returns, in place of None, to have the summary and `explain` say why it does not fire."""
    return _Declined(reason)


class Rule:
    """What `rule` returns. Pass it to `rules`, or directly in the `plugins` of `optimize`."""

    def __init__(
        self,
        pattern: Pattern,
        function: Callable[..., Any],
        local: bool | Literal["shapes"],
        same_values: bool,
        others: Sequence[Pattern] = (),
    ) -> None:
        self.name = self.__name__ = function.__name__
        """The name of its function, which the reports use."""
        self.__doc__ = function.__doc__
        self.pattern = pattern
        """Its first pattern."""
        self._patterns = (pattern, *others)
        self._function, self._local, self._same_values = function, not others and local, same_values
        self._parameters = tuple(inspect.signature(function).parameters)
        names: set[str] = set()
        for each in self._patterns:
            root_parts(each)
            if each is not pattern and not names & each._names - {"_"}:
                raise TypeError(f"each pattern of rule {self.name!r} must share a capture with one before it")
            names |= each._names
        if unknown := set(self._parameters) - names - set(_CONTEXT):
            known = ", ".join([*sorted(names - {"_"}), *_CONTEXT])
            raise TypeError(
                f"rule {self.name!r} takes {min(unknown)!r}, which its pattern does not capture. It may take: {known}"
            )
        self._needs = set(self._parameters) - names

    @functools.cached_property
    def _root_ops(self) -> frozenset[str]:
        return root_ops(self.pattern)

    @functools.cached_property
    def _key(self) -> Hashable:
        """What stays the same for a rule that its plugin makes anew in each round."""
        return self.name, getattr(self._function, "__code__", None), self._root_ops

    def explain(self, node: Node, item: Any = None, options: Any = None) -> str | None:
        """Why the pattern does not match at a node, or the reason that the function gives to `decline`. Else None.

        The function is asked only if it needs no `item` or `options`, or is given them. The graph stays as it was.
        """
        search, context = Search(explains=True), {"item": item, "options": options}
        if any(value is None and name in self._needs for name, value in context.items()):
            matches = next(self._matches(node, search), None) is not None
        else:
            proposal = next(self._proposals(node, context, search, silent_too=True), None)
            if matches := proposal is not None:
                proposal.build.discard()
        return None if matches else max(search.misses or (), key=lambda miss: miss[0])[1]

    def _matches(self, node: Node, search: Search) -> Iterator[tuple[tuple[Node, ...], Captures]]:
        for first in self.pattern._match(Value(node, 0), None, {}, search, 0):
            if len(self._patterns) == 1:
                if search.is_private(first):
                    yield (node,), first
            else:
                for roots, found in further_roots(self._patterns, (node,), first, search):
                    if search.is_private(found, roots):
                        yield roots, found

    def _call(self, found: Captures, context: Captures, build: Builder, root: Node) -> Any:
        given = {**context, "build": build, "root": root, **found}
        if root.graph._counter.tallies is not None:
            return supervision.ask(self, root, map(given.get, self._parameters))
        return self._function(*map(given.get, self._parameters))

    def _first_result(self, node: Node, context: Captures, build: Builder) -> Any:
        """What the function returns for the first match that it does not decline, or None."""
        for _, found in self._matches(node, _QUIET):
            if (result := self._call(found, context, build, node)) is not None and type(result) is not _Declined:
                return result
        return None

    def _proposals(
        self,
        node: Node,
        context: Captures,
        search: Search = _QUIET,
        *,
        silent_too: bool = False,
        recorder: "Recorder | None" = None,
    ) -> Iterator[Proposal]:
        """What the function builds for each match. With `silent_too`, also where it declines and gives no reason."""
        graph = node.graph
        for roots, found in self._matches(node, search):
            uses = node.use_count
            with recorder.builder() if recorder else graph.builder(node) as build:
                result = recorder.call(found, context) if recorder else self._call(found, context, build, node)
            if type(result) is _Declined:
                search.miss(2**31, None, result.reason)
            elif result is None:
                if silent_too:
                    yield Proposal(build, roots, (), found)
            elif len(roots) == 1:
                if node.use_count > uses:
                    _read_a_copy(build, node)
                yield Proposal(build, roots, (_built(build, node, result),), found)
            else:
                if not isinstance(result, tuple | list) or len(result) != len(roots):
                    raise EditError(f"rule {self.name!r} must return one replacement for each of its patterns")
                results = [_built(build, root, each) for root, each in zip(roots, result, strict=True)]
                if can_replace(roots, [_values(each) for each in results], found, build._first_row):
                    yield Proposal(build, roots, results, found)
                else:
                    why = "and its partner cannot be computed together: one may not run, or needs the other"
                    search.miss(2**31, node, why)
                    note_refusal(node, self.name, f"the node {why}")
            build.discard()

    def _apply(self, proposal: Proposal) -> bool:
        """Put a proposal in place, if the editor agrees."""
        is_builtin = proposal.build.graph._counter.tallies is None
        return self._commit(proposal) if is_builtin else supervision.fire(self, proposal)

    def _commit(self, proposal: Proposal) -> bool:
        graph, first = proposal.build.graph, proposal.roots[0]
        if len(proposal.roots) == 1:
            return graph.replace(first, proposal.results[0], rule=self.name, same_values=self._same_values)
        edit = graph.edit(self.name, first, same_values=self._same_values)
        for root, result in sorted(zip(proposal.roots, proposal.results, strict=True), key=lambda p: -p[0].position):
            edit.replace(root, result)
        return edit.commit()


def _built(build: Builder, root: Node, result: Any) -> Any:
    if isinstance(result, np.ndarray | np.generic):
        return build.constant(result, root.output.dtype or None)
    return result


def _values(result: Any) -> list[Value]:
    values = [result] if isinstance(result, Value) else result.outputs if isinstance(result, Node) else result
    return [value for value in values if value is not None]


def _read_a_copy(build: Builder, root: Node) -> None:
    """A replacement that is built on the root itself would come to read its own result."""
    store = build.graph._store
    copy = build.copy(root, root.inputs, after=root.control_inputs)
    for port, edges in wiring.data_uses(store, root.row).items():
        new = [edge for edge in edges if store.view.edges[edge, TARGET] >= build._first_row]
        wiring.move_uses(store, new, copy.row, port)


def rule(
    pattern: Pattern, *others: Pattern, local: bool | Literal["shapes"] = False, same_values: bool = True
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a `Rule`. Its parameters name captures, or `build`, `root` (the matched node), `item` and `options`.

    The function returns what replaces the root: a `Value`, an array, or for several outputs a `Node` or a list. It
    returns None to decline. `same_values=False` says that the replacement computes something else. `local=True`
    promises that the decision follows from what `Graph.alike` compares, so that it can be made once for a group.
    `local="shapes"` also promises that it does not read the elements of a float constant, so that layers which differ
    only in their weights are one group.

    With several patterns, each has a root of its own, and must share a `var` or a named node with an earlier one. The
    function returns a tuple with a replacement for each root. The rule does not fire if a root would then depend on one
    of the roots, or on a guarded value that it did not depend on before.

    A rule is tried again on its own result if that has fewer nodes than the match, or has as many and computes the same
    values. Any other rule, such as one that wraps the matched node in a new one, is applied only once at each place.

    You get a warning if a pattern has an unknown op, an unknown attribute or the wrong number of inputs. You also get
    one if a rule changes a known shape without `same_values=False`, and the shapes are then inferred again.
    """
    for each in (pattern, *others):
        if not isinstance(each, Pattern):
            raise TypeError("`rule` takes a pattern with its inputs, as in @rule(op.Relu(var.x))")
    return lambda function: Rule(pattern, function, local, same_values, others)
