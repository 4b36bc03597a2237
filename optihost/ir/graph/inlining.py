"""`Inliner`: puts a function's body in the place of a call, keeping all that the call's boundary stood for.

A call starts when all of its inputs are there, runs nothing if one is dead, and ends when all of its effects are done.
"""

import functools
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.analysis.calls import UNIT_MARKS, decode
from optihost.ir.graph import updates, wiring
from optihost.ir.graph.copying import copy_rows
from optihost.ir.graph.effects import Effects
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.kernels import copying, editing, inlining
from optihost.kernels import tables as c
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_FIRST_CPU = re.compile(r"(/job:localhost)?(/replica:0)?(/task:0)?(/(device:)?cpu:[0*])?", re.IGNORECASE)
_GRAPH_OPTIONS = 10  # the field of ConfigProto that says how a function is to be rewritten
_DEFAULT_OPTIONS = (b"", b"R\0")  # an option that was set and set back leaves an empty `rewrite_options`


class _Body:
    """What decides whether and how a function's nodes can be copied. Python looks only at those that are not pure."""

    def __init__(
        self, function: Function, order: Array, span: range, notable: list[Node], is_lean: bool, effects: Effects
    ) -> None:
        """`span` is its part of `order`. `notable` are not pure or have a device. If it `is_lean`, it has no unused node."""
        store, record = function.graph._store, function._record
        self.function, self.record, self.size, self.is_lean = function, record, len(span), is_lean
        self.start, self.end = span.start + len(record.arguments), span.stop - len(record.results)
        self.rows = order[self.start : self.end]
        self.impure = [node for node in notable if not node.is_pure]
        self.routers = [node for node in self.impure if store.form_of(node.row).traits & c.ROUTES]
        self.devices = {node.device for node in notable} - {""}
        prerequisites = function.control_results if record.header.control_ret else ()
        # A read that nothing uses need not run, even as a control result.
        listed = [n for n in prerequisites if n.has_effects or n.is_pure or n.control_inputs]
        self.effects = list(dict.fromkeys([*(n for n in self.impure if n.has_effects and n.is_stateful), *listed]))
        self.has_loose_effects = bool(self.impure) and not self._leads_to_results(effects.unlisted(function))
        self.is_movable = not function.is_unit and all(node.is_movable for node in self.impure)
        self.is_movable &= not any(n.op.endswith("NextIteration") for node in self.routers for n in node.control_inputs)
        # An effect in a branch or a loop can be reached only through the results that it leads to.
        self.is_movable &= not self.routers or self._leads_to_results(self.effects)
        self.is_plain = is_lean and not notable and not self.effects

    def _leads_to_results(self, nodes: Collection[Node]) -> bool:
        return not nodes or {node.row for node in nodes} <= set(self.needed(self.record.results).tolist())

    def needed(self, roots: Collection[int]) -> Array:
        """These rows and all that they depend on, in order."""
        store, found, distinct = self.function.graph._store, np.empty(self.size, np.int32), list(dict.fromkeys(roots))
        found[: len(distinct)] = distinct
        found = found[: copying.gather(store.tables, found, len(distinct))]
        return found[np.argsort(store.tables.nodes[found, c.RANK])]

    def fits(self, call: Node) -> bool:
        """Whether this call does nothing but run the body."""
        attrs, is_partitioned = call.attrs, call.op != self.function.name
        if attrs.get("config") or attrs.get("executor_type") or (self.has_loose_effects and is_partitioned):
            return False
        if self.effects and call.function and not call.is_stateful and any(node.is_stateful for node in self.effects):
            return False  # TensorFlow skips such a call if nothing uses it, but would not skip its nodes
        if self.devices and (call.device or call.colocation or not is_partitioned) and self.devices - {call.placement}:
            return False
        config = attrs.get("config_proto")
        # The call's own configuration may be all that lets a node run without the device that it asks for.
        return not config or (all(map(_FIRST_CPU.fullmatch, (*self.devices, call.placement))) and _is_plain(config))

    def last_effects(self, results: list[int]) -> list[int]:
        """The effects that neither a result nor another effect depends on."""
        if not self.effects:
            return []
        graph, effects, prerequisites, last = self.function.graph, {node.row for node in self.effects}, set(results), []
        for row in reversed(self.rows.tolist()):
            # TensorFlow may inline a call, and then a result is no proof that all of the call has run.
            is_call = Node(graph, row).called_functions
            if row in effects and (row not in prerequisites or is_call):
                last.append(row)
                prerequisites.add(row)
            if row in prerequisites and not is_call:
                prerequisites.update(
                    wiring.controls(graph._store, row), (source for source, _ in graph._store.sources(row))
                )
        return last[::-1]


@functools.lru_cache(maxsize=16)
def _is_plain(config: str) -> bool:
    from google.protobuf import empty_pb2, message, unknown_fields

    try:
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(config.encode(errors="surrogateescape")))
    except message.DecodeError:
        return False
    options = (fields[at].data for at in range(len(fields)) if fields[at].field_number == _GRAPH_OPTIONS)
    return all(each in _DEFAULT_OPTIONS for each in options)


class Inliner:
    """Inlines any number of calls, without having the graph sorted in between. Make no other edit meanwhile.

    It is quickest with callers first, because a function that has had a call inlined into it must be read again.
    """

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph
        self._read()

    def _read(self) -> None:
        graph = self._graph
        self._effects, self._bodies, self._changed = graph.effects, dict[int, _Body](), set[int]()
        store, self._order = graph._store, graph.order
        flags, scopes = store.nodes[self._order, c.FLAGS], store.nodes[self._order, c.SCOPE]
        is_inside = (scopes != 0) & (flags & (c.ARGUMENT | c.RESULT) == 0)
        is_notable = (store.tables.forms[store.nodes[self._order, c.FORM], c.TRAITS] & c.PURE == 0) | (
            flags & c.OPAQUE != 0
        )
        is_notable = is_inside & (is_notable | (store.nodes[self._order, c.DEVICE] != c.EMPTY))
        self._notable: dict[int, list[int]] = {}
        for row, scope in zip(self._order[is_notable].tolist(), scopes[is_notable].tolist(), strict=True):
            self._notable.setdefault(scope, []).append(row)
        is_used = graph.reachable(self._order[flags & c.RESULT != 0])[self._order]
        self._wasteful = set(scopes[(scopes != 0) & ~is_used].tolist())
        self._starts = np.searchsorted(scopes, np.arange(len(store.scope_names) + 1)).tolist()
        self._accepted: dict[Node, _Body] = {}
        routers = graph.nodes(*ops_with(Trait.SWITCH | Trait.ENTER))
        self._routed = {node._cell(c.SCOPE) for node in routers}
        self._frames = {node.attrs.get("frame_name") for node in routers}

    def _body(self, node: Node) -> _Body | None:
        store, cells = self._graph._store, self._graph._store.view.nodes
        callees = None if cells[node.row, c.FLAGS] & (c.DEAD | c.OPAQUE) else decode(store, node.row)
        if callees is None or callees.kind != "call" or any(map(store.form_of(node.row).attrs.get, UNIT_MARKS)):
            return None
        function, caller = Function(self._graph, callees.names[0]), node.function
        if caller and (caller.is_unit or caller == function):
            return None
        if (scope := function.scope) in self._changed:
            self._read()
        if scope not in self._bodies:
            span, is_lean = range(self._starts[scope], self._starts[scope + 1]), scope not in self._wasteful
            notable = [Node(self._graph, row) for row in self._notable.get(scope, ())]
            self._bodies[scope] = _Body(function, self._order, span, notable, is_lean, self._effects)
        body = self._bodies[scope]
        if body.is_movable and body.fits(node):
            self._accepted[node] = body
        return self._accepted.get(node)

    def can_inline(self, call: Node) -> bool:
        """Whether this is a plain call that does nothing but run a body, whose nodes mean the same outside of it."""
        return self._body(call) is not None

    def inline(self, call: Node, *, rule: str = "inline_call") -> list[Node] | None:
        """Replace a call by a copy of its function. Returns the new nodes that name functions, or None if it did not.

        A copy does not share what its original remembers between runs: see `Node.has_memory`.
        """
        body = self._accepted.pop(call, None)
        if body is None or body.record.number in self._changed:
            body = self._body(call)
            self._accepted.pop(call, None)
        if body is None:
            return None
        with self._graph.rewrite(rule, call) as allowed:
            return self._inline(call, body) if allowed else None

    def inline_all(self, calls: Sequence[Node], *, rule: str = "inline_call") -> list[Node]:
        """`inline` each of these distinct calls in turn, the simple ones in compiled batches. Returns those that stay."""
        for call in calls:
            if call not in self._accepted:
                self._body(call)
        left, batch = list[Node](), list[tuple[Node, _Body]]()
        for call in calls:
            body = self._accepted.get(call)
            if body and body.is_plain and body.record.number not in self._changed:
                batch.append((call, self._accepted.pop(call)))
                self._changed.add(call._cell(c.SCOPE))
            else:
                left += self._inline_batch(batch, rule)
                left += [call] if self.inline(call, rule=rule) is None else []
                batch = []
        return left + self._inline_batch(batch, rule)

    def _inline_batch(self, batch: list[tuple[Node, _Body]], rule: str) -> list[Node]:
        if not batch:
            return []
        graph, store = self._graph, self._graph._store
        allowed = graph._counter.allowance(len(batch))
        listed, all_ends = [], list[int]()
        for call, body in batch[:allowed]:
            arguments, results = body.record.arguments, body.record.results
            listed.append((call.row, body.start, body.end, len(all_ends), len(arguments), len(results)))
            all_ends += arguments + results
        table, ends, done = np.array(listed, np.int32), np.array(all_ends, np.int32), 0
        substitutions = np.zeros((len(ends) + 1, copying.SUBSTITUTION_COLUMNS), np.int32)
        is_used, text = np.empty(len(ends), np.uint8), np.empty(4096, np.uint8)
        while done < allowed:
            rest = table[done:]
            status, count, room = inlining.inline_calls(
                store.tables, rest, self._order, ends, substitutions, is_used, text
            )
            graph._count(rule, rest[:count, inlining.CALL])
            graph._editor.collect()
            done += count
            if status == inlining.NEEDS_ROOM:
                rows = int((rest[count:, inlining.BODY_END] - rest[count:, inlining.BODY_START]).sum())
                store.reserve(nodes=rows, strings=rows, edges=max(room, rows), pool=room)
                text = np.empty(max(room, len(text)), np.uint8)
            elif status == inlining.NOT_PLAIN:
                with graph.rewrite(rule, batch[done][0]):
                    self._inline(*batch[done])
                done += 1
        return [call for call, _ in batch[allowed:]]

    def _inline(self, call: Node, body: _Body) -> list[Node]:
        graph, store, record = self._graph, self._graph._store, body.record
        scope = call._cell(c.SCOPE)
        wanted = {*wiring.data_uses(store, call.row), *store.fetched_ports.get(call.row, ())}
        # Results are dead or alive together where the body has branches, and effects may hide behind any of them.
        ports = range(len(record.results)) if body.routers else sorted(wanted)
        results = {port: store.sources(record.results[port])[0] for port in ports}
        rows, arguments = body.rows, list(record.arguments)
        if not body.is_lean or len(results) < len(record.results):
            needed = body.needed([*(row for row, _ in results.values()), *(node.row for node in body.effects)])
            is_argument = store.tables.nodes[needed, c.FLAGS] & c.ARGUMENT != 0
            rows, arguments = needed[~is_argument], needed[is_argument].tolist()
        gate = self._gate(call)
        may_be_dead = bool(gate) and scope in self._routed
        holds_back = may_be_dead or bool(gate and (call.control_inputs or body.routers))
        given = dict(zip(record.arguments, store.sources(call.row), strict=True))
        substitutes, gated = {}, set()
        for row in arguments:
            argument, substitutes[row, 0] = Node(graph, row), given[row]
            if holds_back or argument.control_users:
                build, value = graph.builder(call), graph._value(*given[row])
                copy = build.node("Identity", value, name=argument.name, after=gate, T=argument.output.dtype).row
                substitutes[row, 0], substitutes[row, c.CONTROL] = (copy, 0), (copy, c.CONTROL)
                substitutes[row, c.COLOCATION] = (copy, c.COLOCATION)
                gated.add(copy)
        gates, gates_all = [node.row for node in gate], may_be_dead or bool(body.routers)
        copies = copy_rows(store, rows, scope, call.row, substitutes, gates, gates_all, gated)
        self._changed.add(scope)
        if body.routers:
            self._routed.add(scope)
            self._rename_frames([Node(graph, copies[node.row]) for node in body.routers if node.row in copies])
        effects = [] if body.routers else body.last_effects([row for row, _ in results.values()])
        ends = {
            port: graph._value(*(substitutes.get(old) or (copies[old[0]], old[1]))) for port, old in results.items()
        }
        self._close(call, ends, [*(Node(graph, copies[row]) for row in effects), *gate])
        return [Node(graph, copies[node.row]) for node in body.impure if node.row in copies and node.called_functions]

    def _gate(self, call: Node) -> list[Node]:
        """One node that runs once the call could start, or none if nobody could tell an earlier start."""
        graph = self._graph
        controls = [Node(graph, row) for row in graph._editor.controls_for(call.row, graph._store.sources(call.row))]
        return (
            controls
            if len(controls) < 2
            else [graph.builder(call).node("NoOp", name=f"{call.name}/start", after=controls)]
        )

    def _rename_frames(self, routers: list[Node]) -> None:
        """TensorFlow tells loops apart by the names of their frames."""
        renamed: dict[str, str] = {}
        for node in routers:
            if (name := node.attrs.get("frame_name")) is not None:
                if name not in renamed:
                    number = len(self._frames)
                    while f"{name}_{number}" in self._frames:
                        number += 1
                    renamed[name] = f"{name}_{number}"
                    self._frames.add(renamed[name])
                updates.set_form(self._graph._store, node.row, node.op, {"frame_name": renamed[name]})

    def _close(self, call: Node, results: dict[int, Value], after: list[Node]) -> None:
        """Turn the call into a node that hands the results on once all else is done, and bypass that if possible."""
        store = self._graph._store
        is_free = not after and not any(value.node.is_guarded for value in results.values())
        if is_free and not (call.is_preserved or call.placement or call.control_users):
            for port, uses in wiring.data_uses(store, call.row).items():
                wiring.move_uses(store, uses, results[port].node.row, results[port].port)
            editing.disconnect(store.view, call.row)
            editing.regroup(store.view, call.row, c.NONE)
            store.version += 1
            self._graph._editor.collect()
            return
        first, form = min(results, default=0), self._graph._store.form_of(call.row)
        ports = [port if port in results else first for port in range(max(results, default=-1) + 1)]
        inputs, types = [results[port] for port in ports], [form.output_type(port) for port in ports]
        attrs: dict[str, object] = {"T": types if len(types) > 1 else types[0]} if types else {}
        if len(inputs) != len(results):
            attrs["_output_shapes"] = None
        op = ("NoOp", "Identity", "IdentityN")[min(len(inputs), 2)]
        graph = self._graph
        graph.update(call, op=op, inputs=inputs, control_inputs=after, attrs=attrs, keep_attrs=False, same_values=True)
        if not call.is_preserved and (len(results) == 1 or (results and is_free)):
            graph.replace(call, inputs)
