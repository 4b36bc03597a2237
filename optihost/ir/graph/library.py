"""`Library`: a graph's functions, and the edits that add and remove them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from optihost.errors import EditError
from optihost.io.formats import protos
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array
from optihost.ir.analysis.calls import call_index
from optihost.ir.graph import comparison, wiring
from optihost.ir.graph.copying import copy_rows, rim
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.ir.store import reader
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Scope
from optihost.kernels import editing
from optihost.kernels import tables as c
from optihost.ops.signatures import Signature

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


class Library(Mapping[str, Function]):
    """A graph's functions, as a mapping from names to `Function` handles."""

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph

    def __getitem__(self, name: str) -> Function:
        if name not in self._graph._store.functions:
            raise KeyError(name)
        return Function(self._graph, name)

    def __contains__(self, name: object) -> bool:
        return name in self._graph._store.functions

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._graph._store.functions))

    def __len__(self) -> int:
        return len(self._graph._store.functions)

    def add(self, function_def: Message) -> Function:
        """Add a FunctionDef, of optihost's class or TensorFlow's. Its name gets a suffix if it is taken."""
        store = self._graph._store
        proto = protos.FunctionDef.FromString(function_def.SerializeToString())
        proto.signature.name = self._free_name(proto.signature.name)
        reader.add_functions(store, [proto])
        store.values_version += 1
        settle(store)
        return self[proto.signature.name]

    def _free_name(self, base: str) -> str:
        store, name = self._graph._store, base
        while store.signature(name) is not None:
            store.name_counts[c.NONE, base] = count = store.name_counts.get((c.NONE, base), 0) + 1
            name = f"{base}_{count}"
        return name

    def define(
        self,
        name: str,
        nodes: Collection[Node],
        arguments: Sequence[Value],
        results: Sequence[Value],
        *,
        aliases: Mapping[Value, Value] | None = None,
        control_results: Iterable[Node] = (),
        shapes: Sequence[ShapeAttr] = (),
    ) -> Function:
        """Add a function whose body is a copy of some nodes, made in one compiled batch. A taken name gets a suffix.

        All that they read from other nodes is among `arguments`, or is a key of `aliases`, whose value is. Control edges
        from other nodes are left out. `shapes` declares those of the arguments, which converters need.
        """
        store, rows = self._graph._store, np.array([node.row for node in nodes], np.int32)
        if (store.tables.nodes[rows, c.FLAGS] & (c.DEAD | c.ARGUMENT | c.RESULT)).any():
            raise EditError("a removed node, and a function's arguments and results, cannot be copied")
        places = {value: index for index, value in enumerate(arguments)}
        places |= {alias: places[value] for alias, value in (aliases or {}).items() if value in places}
        inside, controls = set(nodes), list(control_results)
        read = [self._graph._value(*each) for each in store.edges[rim(store, rows, leaving=False), :2].tolist()]
        for value in (*read, *results):
            if value.port >= 0 and value not in places and value.node not in inside:
                raise EditError(f"function {name!r} needs {value.name!r}, which is not among its nodes or arguments")
        if not inside.issuperset(controls) or not all(value.dtype for value in (*arguments, *results)):
            raise EditError(f"function {name!r} has an end of unknown type, or a control result that is not in it")
        function = self._define(
            name,
            rows[np.argsort(store.tables.nodes[rows, c.RANK])],
            [value.dtype for value in arguments],
            {(value.node.row, value.port): index for value, index in places.items()},
            [(value.node.row, value.port) for value in results],
            [node.row for node in controls],
        )
        if shapes:
            function.update(attrs={"_input_shapes": list(shapes)})
        return function

    def _define(
        self,
        name: str,
        rows: Array,
        types: Sequence[DType],
        places: Mapping[wiring.Output, int],
        results: Sequence[wiring.Output],
        controls: Sequence[int],
    ) -> Function:
        """`places` has the position of the argument for each outside value. Unlike `add`, this does not sort the graph."""
        store, header = self._graph._store, protos.FunctionDef()
        name = self._free_name(re.sub(r"^(?![A-Za-z])", "f", re.sub(r"[^A-Za-z0-9_]", "_", name)))
        forms = (store.forms[form] for form in np.bincount(store.tables.nodes[rows, c.FORM]).nonzero()[0].tolist())
        header.signature.name = name
        header.signature.is_stateful = any(not form.signature or form.signature.is_stateful for form in forms)
        store.functions[name] = Scope(len(store.scope_names), header, Signature._of(header.signature))
        store.scope_names.append(name)
        function = self[name]
        arguments = [function._add_argument(header, f"{name}_{index}", dtype) for index, dtype in enumerate(types)]
        substitutes = {output: (arguments[index], 0) for output, index in places.items()}
        copies = copy_rows(store, rows, function.scope, c.NONE, substitutes)
        returned = []
        for index, (row, port) in enumerate(results):
            value = (copies[row], port) if row in copies else substitutes[row, port]
            returned.append(
                function._add_result(header, f"output_{index}", value, store.form_of(row).output_type(port))
            )
        function._set(header, changes_values=False, arguments=tuple(arguments), results=tuple(returned))
        if controls:
            function.add_control_result(*(Node(self._graph, copies[row]) for row in controls))
        return function

    def redirect(self, names: Mapping[str, str], *, rule: str = "redirect_function") -> list[str]:
        """Have the nodes that name each key name its value, which does the same. Returns the keys that none names now."""
        graph, calls, done = self._graph, self._graph.call_graph, []
        for old, new in names.items():
            nodes = calls.callers(old)
            with graph._rewrite(rule, graph._place(nodes[0].row) if nodes else (old, "")) as allowed:
                for node in nodes if allowed else ():
                    attrs = {name: comparison.renamed(value, {old: new}) for name, value in node.attrs.items()}
                    attrs = {name: value for name, value in attrs.items() if value != node.attrs[name]}
                    graph.update(node, op=new if node.op == old else None, attrs=attrs)
                done += [old] * allowed
        return done

    def remove(self, names: Collection[str], *, rule: str = "remove_function") -> None:
        """Remove functions that nothing calls any more, and the gradient entries that are theirs."""
        store, names = self._graph._store, set(names)
        if not names or not self._graph._counter.allowance():
            return
        if protected := names & self._graph._preserved_functions:
            raise EditError(f"function {min(protected)!r} must be preserved")
        nodes = store.nodes
        inside = np.isin(nodes[:, c.SCOPE], [store.functions[name].number for name in names])
        editing.delete_all(store.tables, np.flatnonzero(inside & (nodes[:, c.FLAGS] & c.DEAD == 0)).astype(np.int32))
        self._graph._editor.collect()
        for name in names:
            del store.functions[name]
        store.decoded_calls.clear()
        protos.filter_list(store.library.gradient, lambda entry: entry.function_name not in names)
        store.version += 1
        self._graph._counter.add(rule, 1, (min(names), ""), (min(names), ""))

    def remove_gradients(self, *, registered_only: bool = False) -> None:
        """Forget which functions are the gradients of ops and, unless `registered_only`, of other functions."""
        store = self._graph._store
        before = store.library.ByteSize()
        store.library.ClearField("registered_gradients")
        if not registered_only:
            store.library.ClearField("gradient")
        store.version += store.library.ByteSize() != before

    def equal(self, names: Iterable[str], *, ignoring: Collection[str] = ()) -> dict[str, str]:
        """For each of these functions, the first of them that differs from it only in names. Callees come first.

        The names are its own, those of its nodes and arguments, and those of callees that are themselves equal.
        `ignoring` are attributes, of functions or of nodes, that may differ too.
        """
        return comparison.first_equals(self._graph, names, ignoring)

    def calls(self) -> dict[str, list[str]]:
        """For each function, and "" for the top level, the functions of the library that its nodes name."""
        return {name: list(callees) for name, callees in call_index(self._graph._store).callees.items()}

    def companions(self) -> dict[str, list[str]]:
        """For each function, those that TensorFlow may use with it or in its place though no node names them.

        These are gradients, forward and backward halves, and other implementations of the same interface.
        The entry for "" lists the functions that are always needed.
        """
        store = self._graph._store
        found: dict[str, list[str]] = {name: [] for name in ("", *store.functions)}
        found[""] += sorted(self._graph._preserved_functions)
        found[""] += [entry.gradient_func for entry in store.library.registered_gradients]
        for entry in store.library.gradient:
            found.get(entry.function_name, found[""]).append(entry.gradient_func)
        interfaces: dict[bytes, list[str]] = {}
        for name, record in store.functions.items():
            attrs = record.header.attr
            halves = (key for key in ("forward_function_name", "backward_function_name") if key in attrs)
            found[name] += [attrs[key].s.decode(errors="replace") for key in halves]
            found[name] += [attrs[key].func.name for key in sorted(attrs) if attrs[key].HasField("func")]
            if "api_implements" in attrs:
                interfaces.setdefault(attrs["api_implements"].s, []).append(name)
        for group in interfaces.values():
            for name in group:
                found[name] += [other for other in group if other != name]
        return {name: [other for other in others if other in store.functions] for name, others in found.items()}

    def external(self) -> set[str]:
        """The functions that may be called in ways that the graph does not show. Their signatures must stay."""
        return self._external(self.companions())

    @staticmethod
    def _external(companions: Mapping[str, list[str]]) -> set[str]:
        tied = {name for name, others in companions.items() if name and others}
        return tied.union(*companions.values())
