"""The editor: replaces nodes so that everything but the computation itself stays as it was.

A replacement keeps a preserved node's name, the other users of every value, the order that control edges gave, loop
frames, devices and colocation. Where it cannot, it refuses. The rules that need no new node are in kernels/editing.py.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from optihost.errors import EditError
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.closure import closure
from optihost.ir.analysis.effects import acts
from optihost.ir.graph import wiring
from optihost.ir.graph.wiring import Output
from optihost.ir.store.store import Store
from optihost.kernels import copying, dependencies, editing, links, single
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE

_MOST_CONTROL_USERS = 16
"""Dissolving a chain from its end moves its control users up one node at a time, which is quadratic without a limit."""


class Editor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._first_built = 0  # the first row that was added after the last replacement

    @property
    def first_new(self) -> int:
        """The first row that can have been built for the edit in hand."""
        return max(self.store.settled_rows, self._first_built)

    def end_edit(self) -> None:
        self._first_built = self.store.view.counts[c.NODE_COUNT]

    def is_fresh(self, node: int) -> bool:
        """Whether a node was built for this edit: it is new, and nothing uses it yet."""
        nodes = self.store.view.nodes
        unused = nodes[node, c.FIRST_USE] == NONE and not nodes[node, c.FLAGS] & (
            c.KEPT | c.ARGUMENT | c.RESULT | c.DEAD
        )
        return node >= self.store.settled_rows and unused

    def collect(self) -> None:
        """Remove the pure nodes that edits have left without users."""
        store = self.store
        while store.view.counts[c.WORK] != NONE:
            if store.bound(editing.collect, store.spare_controls)() == editing.NEEDS_EDGES:
                store.reserve(edges=len(store.view.edges))

    def discard(self, first_row: int, scopes: int) -> None:
        """Remove the nodes from `first_row` on that nothing has come to use, in the first so many scopes."""
        store = self.store
        for node in range(store.view.counts[c.NODE_COUNT] - 1, first_row - 1, -1):
            if self.is_fresh(node) and store.view.nodes[node, c.SCOPE] < scopes:
                store.bound(single.remove_node)(node)
        if store.view.counts[c.WORK] != NONE:
            self.collect()

    def replace(self, node: int, values: Sequence[tuple[int, Output]], effects: Sequence[int]) -> bool:
        """Let each (port, value) stand for that output of `node`, and `effects` for whatever else it did."""
        store = self.store
        flags = store.view.nodes[node, c.FLAGS]
        if flags & (c.DEAD | c.OPAQUE | c.ARGUMENT | c.RESULT) or store.view.nodes[node, c.FORWARD] != NONE:
            return False
        given = dict(values)
        for port, value in given.items():
            self._check(node, port, value)
        fetched = store.fetched_ports.get(node, frozenset())
        is_single = store.form_of(node).output_count == 1
        needed = {0} if is_single and store.view.nodes[node, c.USES] else set(wiring.data_uses(store, node))
        needed |= fetched
        is_pure = links.is_pure(store.view, node)
        if not needed <= given.keys() or (is_pure and not needed):
            return False
        if not is_pure:
            self._order_effects(node, [*(source for source, _ in given.values()), *effects])
            # The node's control users must run after all that replaces it.
            effects = [
                *effects,
                *(wiring.control_source(store, *given[port]) for port in sorted(given.keys() - needed)),
            ]
            calls = self._acting_calls([source for source, _ in given.values()])
            effects += [call for call in calls if not (is_single and given.get(0) == (call, 0))]  # that takes its place
        if len(needed) == 1 and fetched <= {0}:
            [port] = needed
            changed = self._replace_single(node, port, given[port], effects)
        elif fetched:
            changed = self._replace_fetched(
                node, [given.get(port) or given[min(needed)] for port in range(max(needed) + 1)], effects
            )
        else:
            changed = self._replace_several(node, {port: given[port] for port in sorted(needed)}, effects)
        self.collect()
        self.end_edit()
        return changed

    def _check(self, node: int, port: int, value: Output) -> None:
        store = self.store
        wiring.require_usable(store, value[0], node)
        old, new = store.form_of(node).output_type(port), store.form_of(value[0]).output_type(value[1])
        if old and new and old is not new:
            raise EditError(f"cannot replace {old} output {port} of {store.describe(node)} by a value of type {new}")

    def _acting_calls(self, results: list[int]) -> list[int]:
        """The new calls behind these nodes whose side effects may still be running when their results are there."""
        view = self.store.view
        new = self.built_for(results, self.first_new)
        return [row for row in new if links.traits_of(view, row) & c.CALLS and not links.is_pure(view, row)]

    def _order_effects(self, node: int, results: list[int]) -> None:
        """New nodes that touch state must depend on the old node's control inputs, as it did."""
        store = self.store
        before = wiring.controls(store, node)
        for new in self.built_for(results, self.first_new) if before else ():
            if not links.is_pure(store.view, new):
                wiring.set_list(store, new, c.CONTROL, [*wiring.controls(store, new), *before])
                wiring.rederive(store, new)

    def built_for(self, rows: Iterable[int], first_row: int, stops: Collection[int] = ()) -> Collection[int]:
        """Those of these nodes, and of the nodes that they read, that were added from `first_row` on, up to `stops`."""

        def is_new(row: int) -> bool:
            return row >= first_row and row not in stops

        return closure(filter(is_new, rows), lambda row: (each for each, _ in self.store.sources(row) if is_new(each)))

    def _replace_single(self, node: int, port: int, value: Output, effects: Sequence[int]) -> bool:
        store, (replacement, new_port) = self.store, value
        if replacement == node:
            return False
        if port != 0:
            wiring.move_uses(store, wiring.data_uses(store, node)[port], node, 0)
        # A fetched name without a port means all outputs, so a preserved node must not gain any.
        gains_outputs = store.form_of(replacement).output_count not in (1, store.form_of(node).output_count)
        may_absorb = not (gains_outputs and store.view.nodes[node, c.FLAGS] & c.KEPT)
        # The inputs of an Enter or an Exit are in another frame, where only another such node can depend on them.
        crossing = links.traits_of(store.view, node) & (c.ENTER | c.EXIT)
        is_tied = crossing and self._dependencies_to_keep(node)
        may_absorb = may_absorb and not (is_tied and not links.traits_of(store.view, replacement) & crossing)
        if new_port == 0 and may_absorb and self.is_fresh(replacement) and replacement not in effects:
            self._absorb(node, replacement, effects)
            return True
        if port == 0 and not effects and self._bypass(node, value) == editing.DONE:
            return True
        if is_tied or (store.form_of(node).op == "Identity" and store.sources(node) == [value] and not effects):
            return False
        dtype = store.form_of(node).output_type(port)
        form = store.form_row("Identity", {"T": dtype}) if dtype else wiring.identity_form(store, *value)
        self._become(node, form, [value], effects)
        self._bypass(node, value)
        return True

    def _replace_fetched(self, node: int, values: list[Output], effects: Sequence[int]) -> bool:
        """Several outputs under one preserved name take an IdentityN."""
        store = self.store
        if store.form_of(node).op == "IdentityN":
            return False
        types = tuple(store.form_of(source).output_type(port) for source, port in values)
        self._become(node, store.form_row("IdentityN", {"T": types}), values, effects)
        return True

    def _replace_several(self, node: int, values: dict[int, Output], effects: Sequence[int]) -> bool:
        """Each output gets an Identity with the control inputs, and the node stays as a NoOp for its control users."""
        store = self.store
        scope, name = store.view.nodes[node, c.SCOPE], store.name(node)
        uses, old = wiring.data_uses(store, node), self._dependencies_to_keep(node, values.values())
        old += [(effect, c.CONTROL) for effect in effects]
        if len(old) * len(values) > editing.MAX_CONTROLS:
            ready = wiring.add_node(store, f"{name}/ready", store.form_row("NoOp", {}), scope, [], node)
            self._set_controls(ready, old)
            old = [(ready, c.CONTROL)]
        stand_ins = []
        for index, (port, value) in enumerate(values.items()):
            stand_in = wiring.add_node(
                store, f"{name}/{index}", wiring.identity_form(store, *value), scope, [value], node
            )
            self._set_controls(stand_in, old)
            wiring.move_uses(store, uses[port], stand_in, 0)
            stand_ins.append(stand_in)
        self._become(node, store.form_row("NoOp", {}), [], [*effects, *stand_ins])
        editing.release(store.view, node)
        self.collect()
        for stand_in, value in zip(stand_ins, values.values(), strict=True):
            self._bypass(stand_in, value)
        return True

    def _bypass(self, node: int, value: Output) -> int:
        store = self.store
        while (verdict := store.bound(single.bypass_node, store.spare_controls)(node, *value)) == editing.NEEDS_EDGES:
            store.reserve(edges=len(store.view.edges))
        return verdict

    def _absorb(self, node: int, replacement: int, effects: Sequence[int]) -> None:
        """Turn `node` into the new `replacement`, which spares moving its users and keeps its name."""
        store = self.store
        nodes = store.view.nodes
        form, tensor, device = nodes[replacement, c.FORM], nodes[replacement, c.TENSOR], nodes[replacement, c.DEVICE]
        self._become(node, form, store.sources(replacement), [*wiring.controls(store, replacement), *effects])
        nodes = store.view.nodes
        nodes[node, c.TENSOR], nodes[node, c.DEVICE] = tensor, device or nodes[node, c.DEVICE]
        store.bound(single.remove_node)(replacement)

    def _become(self, node: int, form: int, inputs: Sequence[Output], after: Sequence[int]) -> None:
        old = self._dependencies_to_keep(node, inputs)
        self._set_form(node, form)
        wiring.set_inputs(self.store, node, inputs)
        self._set_controls(node, [*((source, c.CONTROL) for source in after), *old])

    def _set_form(self, node: int, form: int) -> None:
        store = self.store
        nodes = store.view.nodes
        same_count = store.forms[form].output_count == store.form_of(node).output_count
        if not same_count:
            nodes[node, c.HINTS] = c.EMPTY
        if not same_count or store.forms[form].op != store.form_of(node).op:
            nodes[node, c.REST] = c.EMPTY  # its full type and unknown fields described the old op
        nodes[node, c.FORM], nodes[node, c.TENSOR] = form, NONE

    def can_become(self, node: int, form: int) -> bool:
        store = self.store
        flags, old, new = store.view.nodes[node, c.FLAGS], store.form_of(node), store.forms[form]
        if flags & (c.DEAD | c.OPAQUE | c.ARGUMENT | c.RESULT) or old.outputs is None:
            return False
        is_alike = old.output_count == 1 and new.first_type is old.first_type
        for port in () if is_alike else {*wiring.data_uses(store, node), *store.fetched_ports.get(node, ())}:
            if new.outputs is not None and new.output_type(port) is not old.output_type(port):
                raise EditError(
                    f"{store.describe(node)} cannot become a {new.op}: its output {port} is in use as it is"
                )
        # A fetched name without a port means all outputs, so a preserved node must not gain any.
        return not (store.fetched_ports.get(node) and (new.output_count or 0) > (old.output_count or 0))

    def become(self, node: int, form: int, inputs: Sequence[Output], after: Sequence[int]) -> None:
        """Turn a node into another op with the same values and effects, once `can_become` has agreed."""
        store, controls = self.store, list(after)
        if store.view.nodes[node, c.FLAGS] & c.GUARDED:
            kept = set(inputs)
            dropped = [output for output in self._dependencies_to_keep(node, kept) if output not in kept]
            controls[:0] = [
                *self.controls_for(node, [output for output in dropped if output[1] >= 0]),
                *(source for source, port in dropped if port < 0),
            ]
        self._set_form(node, form)
        wiring.set_inputs(store, node, inputs)
        self._set_controls(node, [(source, c.CONTROL) for source in controls])
        self.end_edit()

    def controls_for(self, node: int, inputs: Sequence[Output]) -> list[int]:
        """The control inputs that stand for a node's own and for these of its inputs, as far as anyone could tell."""
        return list(dict.fromkeys([*wiring.controls(self.store, node), *self.controls_for_outputs(inputs)]))

    def controls_for_outputs(self, inputs: Iterable[Output]) -> list[int]:
        store, found = self.store, []
        for source, port in dict.fromkeys(inputs):
            view = store.view
            if not view.nodes[source, c.FLAGS] & c.GUARDED or links.is_fed(view, source, port):
                continue
            if links.first_wait(view, source) != NONE or acts(links.traits_of(view, source)):
                found.append(wiring.control_source(store, source, port))
        return found

    def _dependencies_to_keep(self, node: int, kept: Collection[Output] = ()) -> list[Output]:
        """What a node's replacement, which reads `kept`, has to depend on.

        Those are its inputs, but for the pure ones and reads that go with it. A control edge would make checks of those.
        """
        view = self.store.view
        if not view.nodes[node, c.FLAGS] & c.GUARDED:
            return []
        is_merge = links.traits_of(view, node) & c.MERGE  # it never needed all of its data inputs
        staying, going, lost, found = {row for row, _ in kept}, [node], Counter[int](), []
        may_grow = not self._has_control_users(node) and links.is_pure(view, node)
        gone, lost_controls = {node}, Counter[int]()
        for row in going:
            edge = links.first_wait(view, row)
            while edge != NONE:
                source, port = view.edges[edge, c.SOURCE], view.edges[edge, c.PORT]
                if dependencies.matters(view, edge) and not (is_merge and port >= 0):
                    found.append((source, port))
                    lost[source] += port >= 0
                    lost_controls[source] += port == c.CONTROL
                    is_last = 0 < lost[source] == view.nodes[source, c.USES] and source not in staying
                    if (
                        is_last
                        and may_grow
                        and source not in gone
                        and self._goes_when_unused(source, lost_controls[source])
                    ):
                        going.append(source)
                        gone.add(source)
                edge = links.next_wait(view, row, edge)
        return [output for output in found if output[0] not in gone]

    def _has_control_users(self, node: int) -> bool:
        view = self.store.view
        is_control_result = view.nodes[node, c.SCOPE] and view.nodes[node, c.FLAGS] & c.KEPT
        return bool(is_control_result or editing.count_uses(view, node, c.CONTROL, 1))

    def _goes_when_unused(self, node: int, lost_controls: int) -> bool:
        """`lost_controls` of its control users go too. Their edges made no check of it, as its value went the same way."""
        view = self.store.view
        if self.store.form_of(node).op == "ReadVariableOp":  # a control edge only says when its value is taken
            return bool(view.nodes[node, c.SCOPE] or not view.nodes[node, c.FLAGS] & c.KEPT)
        is_awaited = editing.count_uses(view, node, c.CONTROL, lost_controls + 1) > lost_controls
        return links.is_pure(view, node) and not view.nodes[node, c.FLAGS] & c.KEPT and not is_awaited

    def _set_controls(self, node: int, controls: list[Output]) -> None:
        """Set a node's control inputs to those of `controls` that its data inputs do not imply."""
        store = self.store
        if controls or store.view.nodes[node, c.FIRST_CONTROL] != NONE:
            view = store.view
            dependencies.begin_search(view)
            # TensorFlow may inline a call, and then only its control inputs hold all of it back.
            for source, port in () if links.traits_of(view, node) & c.CALLS else store.sources(node):
                dependencies.note(view, source, port)
            dependencies.search(view, dependencies.SEARCH_EDGES)
            needed = [output for output in dict.fromkeys(controls) if not dependencies.covers(view, *output)]
            wiring.set_list(store, node, c.CONTROL, [wiring.control_source(store, *output) for output in needed])
        wiring.rederive(store, node)

    def replace_all(self, rows: Array, replacements: Array, ports: Array) -> Array:
        """Bypass many nodes in a kernel. Returns which of them were replaced."""
        store = self.store
        verdicts, index = np.zeros(len(rows), np.int32), 0
        while (
            index := editing.bypass_all(store.tables, rows, replacements, ports, index, store.spare_controls, verdicts)
        ) < len(rows):
            store.reserve(edges=len(store.view.edges))
        done: Array = verdicts == editing.DONE
        if np.count_nonzero(done) == len(rows):
            self.collect()
            return done
        for index in np.flatnonzero(verdicts == editing.WRONG_TYPE)[:1].tolist():
            raise EditError(
                f"cannot replace {store.describe(rows[index])} by {store.name(replacements[index])!r}: it is of another type"
            )
        rest = np.flatnonzero((verdicts == editing.NEEDS_NODE) & (ports != c.ALL_PORTS))
        table = store.nodes[rows[rest]]
        is_identity = store.tables.forms[table[:, c.FORM], c.OP] == store.word("Identity")
        is_identity[is_identity] = (
            store.tables.edges[table[is_identity, c.FIRST_INPUT], c.SOURCE] == replacements[rest[is_identity]]
        )
        for index in rest[~is_identity].tolist():  # the others are already what would be left in their place
            node, replacement = int(rows[index]), int(replacements[index])
            value = self._current((replacement, int(ports[index])))
            if store.form_of(node).output_count == 1:
                done[index] = self._replace_single(node, 0, value, ())
        self.collect()
        return done

    def _current(self, value: Output) -> Output:
        nodes, (node, port) = self.store.view.nodes, value
        while nodes[node, c.FORWARD] != NONE:
            taken = nodes[node, c.FORWARD_PORT]
            node, port = nodes[node, c.FORWARD], port if taken == c.ALL_PORTS else taken
        return node, port

    def make_constants(self, rows: Array, forms: Array, tensors: Array) -> Array:
        """Turn many nodes into constants in a kernel, and those that need control inputs one by one."""
        store, done = self.store, np.zeros(len(rows), np.uint8)
        copying.make_constants(store.tables, rows, forms, tensors, done)
        for index in np.flatnonzero(done == 0).tolist():
            node = int(rows[index])
            if links.is_pure(store.view, node) and not store.view.nodes[node, c.FLAGS] & c.DEAD:
                name, scope = f"{store.name(node)[:200]}/Const", store.view.nodes[node, c.SCOPE]
                constant = wiring.add_node(store, name, int(forms[index]), scope, [], node)
                store.view.nodes[constant, c.TENSOR] = int(tensors[index])
                done[index] = self.replace(node, [(0, (constant, 0))], ())
                self.discard(constant, len(store.scope_names))
        self.collect()
        return done.view(bool)

    def delete_all(self, rows: Array) -> None:
        store = self.store
        edge = editing.delete_all(store.tables, rows) if len(rows) else NONE
        if edge != NONE:
            source, user = store.view.edges[edge, c.SOURCE], store.view.edges[edge, c.TARGET]
            raise EditError(f"cannot delete {store.describe(source)}, because {store.name(user)!r} uses it")
        self.collect()

    def dissolve_all(self, rows: Array) -> Array:
        store = self.store
        verdicts, index = np.zeros(len(rows), np.int32), 0
        while (index := editing.dissolve_all(store.tables, rows, index, store.spare_controls, verdicts)) < len(rows):
            store.reserve(edges=len(store.view.edges))
        self.collect()
        done: Array = verdicts == editing.DONE
        return done

    def dissolve_unless_check(self, node: int, can_raise: Callable[[int], bool]) -> list[int] | None:
        """Dissolve a node that the kernel took for a check, if it is none. Returns its inputs if it has gone."""
        store = self.store
        if (
            not links.is_pure(store.view, node)
            or store.view.nodes[node, c.USES]
            or store.view.nodes[node, c.FLAGS] & c.DEAD
        ):
            return None
        going = [node]
        dependencies.begin_search(store.view)
        for row in going:
            going += [source for source, _ in store.sources(row) if editing.loses_last_use(store.view, source)]
        if any(links.traits_of(store.view, row) & c.FALLIBLE and can_raise(row) for row in going):
            return None
        sources = [source for source, _ in store.sources(node)]
        while (
            verdict := store.bound(single.dissolve_node, store.spare_controls)(node, _MOST_CONTROL_USERS)
        ) == editing.NEEDS_EDGES:
            store.reserve(edges=len(store.view.edges))
        self.collect()
        return sources if verdict == editing.DONE else None
