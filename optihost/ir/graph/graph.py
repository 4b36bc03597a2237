"""`Graph`: what an in-place optimizer is given."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from optihost.errors import EditError, InputError, suggest
from optihost.io.formats import files, protos, provenance
from optihost.io.formats.joining import join
from optihost.io.formats.protos import Message
from optihost.io.formats.scaling import Chunk
from optihost.io.formats.tensors import Array, Tensor
from optihost.io.formats.wire import Piece
from optihost.ir.analysis import rules
from optihost.ir.analysis.closure import closure
from optihost.ir.analysis.inference import Inference
from optihost.ir.graph import batches, replacing, updates, wiring
from optihost.ir.graph.branches import Branches
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.calls import CallGraph, Family
from optihost.ir.graph.counter import RewriteCounter
from optihost.ir.graph.edit import Edit
from optihost.ir.graph.editor import Editor
from optihost.ir.graph.effects import Effects
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.library import Library
from optihost.ir.graph.partition import Partition, Supported
from optihost.ir.graph.references import with_shape_rule
from optihost.ir.graph.replacing import Become, Replace, Replacement
from optihost.ir.graph.signatures import NewArgument, SignatureChange, Typed
from optihost.ir.graph.trial import Trial
from optihost.ir.graph.variables import Variable, VariableSource
from optihost.ir.graph.worklist import T, worklist
from optihost.ir.store import reader, writer
from optihost.ir.store.forms import Form
from optihost.ir.store.journal import Journal
from optihost.ir.store.op_index import op_index
from optihost.ir.store.settle import settle
from optihost.ir.store.store import Store
from optihost.kernels import order
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE, Tables
from optihost.ops.custom import CustomOp
from optihost.ops.facts import Fact
from optihost.ops.signatures import Signature

if TYPE_CHECKING:
    from optihost.ir.graph.cost import Cost


@dataclass(frozen=True)
class Stamp:
    """Two are equal if the graph was not edited between them."""

    store: weakref.ref[Store]
    """Rows keep their meaning for as long as this is the same."""
    version: int
    rows: int = field(compare=False)


class Graph:
    """A GraphDef with its function library, indexed for reading and editing. Use it from one thread at a time.

    It is made from the bytes of a binary GraphDef, which are not copied. `len(graph)` and iteration include the nodes
    in function bodies, while `graph[name]` and `name in graph` look only at the top level. Each node has a number, its
    row. Methods that work on many nodes at once take and return NumPy arrays of rows, or boolean masks.

    The direct edits are `update`, `reroute`, `delete` and `drop_controls`: they take your word that the change is
    right. All others are safe edits. A safe edit takes care of preserved names, control edges, devices and loops, and
    is made whole or not at all, so you only have to be right about the values. `rule` is the name under which the
    report counts an edit. If `same_values` is false, the shapes downstream are inferred again.
    """

    _open_builder: Builder | None = None
    _variable_source: VariableSource | None = None

    def __init__(self, data: Piece = b"", custom_ops: Iterable[CustomOp] = ()) -> None:
        """Index a binary GraphDef. The bytes are kept, not copied."""
        self._preserved_functions: frozenset[str] = frozenset()
        self._argument_shapes: Mapping[str, Sequence[tuple[int | None, ...] | None]] = {}
        self._counter = RewriteCounter()
        self._provenance = provenance.current()
        declared = tuple(custom_ops)
        self._use(reader.read(data, [with_shape_rule(op, declared) for op in declared]))

    def _use(self, store: Store) -> None:
        self._store = store
        self._editor, self._journal = Editor(store), Journal(store)
        # What the present turn of a worklist has read:
        self._rows_read: list[int] | None = None
        self._facts_read: list[tuple[int, int, Fact]] | None = None
        self._tensors_read: list[int] | None = None  # by their nodes, while a try of a rule is recorded
        self.__dict__.pop("_inference", None)

    @classmethod
    @provenance.tracked()
    def load(cls, model: Any, custom_ops: Iterable[CustomOp] = ()) -> "Graph":
        """Read a binary or text GraphDef from a path, from bytes, or from a message of TensorFlow's class or ours."""
        if isinstance(model, str | os.PathLike):
            provenance.current().note([Path(model)])
        with provenance.reading(mapped=False):
            data, source = files.binary_message(model, "GraphDef")
        try:
            return cls(data, custom_ops)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    @classmethod
    def parse(cls, text: str, /, custom_ops: Iterable[CustomOp] = (), **constants: Any) -> "Graph":
        """Read the text form that `optihost inspect --text` prints. Each keyword adds a Const of that name."""
        from optihost.ir.graph.parse import parse

        custom_ops = tuple(custom_ops)
        return cls(files.serialize(parse(text, constants, custom_ops), "the graph"), custom_ops)

    def to_text(self) -> str:
        """The readable text form, one node to a line. It leaves out the elements of large constants."""
        from optihost.ir.graph.text import lines

        return "\n".join(lines(self))

    def copy(self) -> "Graph":
        """An independent graph. The two share their weights, which no edit ever overwrites."""
        settle(self._store)
        copied = Graph.__new__(Graph)
        copied._preserved_functions, copied._counter = self._preserved_functions, RewriteCounter()
        copied._argument_shapes, copied._provenance = self._argument_shapes, self._provenance
        copied._use(self._store.copy())
        return copied

    def to_bytes(self) -> bytes:
        return join(self._pieces())

    def _pieces(self, *, keep: bool = False) -> list[Chunk]:
        """Its bytes, in parts that point into the source. With `keep`, they are remembered until the next edit."""
        settle(self._store)
        return list(self._store.derived(writer.pieces)) if keep else writer.pieces(self._store)

    def to_proto(self) -> Message:
        return protos.GraphDef.FromString(self.to_bytes())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GraphDef: text for a suffix such as .pbtxt, else binary. A failure leaves the file as it was."""
        is_text = Path(path).suffix.lower() in files.TEXT_SUFFIXES
        with provenance.applied(self._provenance):
            files.write(Path(path), [files.format_text(self.to_proto())] if is_text else self._pieces())

    # For the rest of the host, which knows nothing of the store

    @property
    def _stamp(self) -> Stamp:
        return Stamp(weakref.ref(self._store), self._store.version, len(self._store.nodes))

    @property
    def _custom_ops(self) -> tuple[CustomOp, ...]:
        return tuple(self._store.custom_ops.values())

    @property
    def _assigned(self) -> Mapping[str, Tensor]:
        """The new values that optimizers have given to variables."""
        return self._store.assigned

    @property
    def _source_size(self) -> int:
        return len(self._store.source)

    def _forms(self) -> list[Form]:
        """Each op with its attributes that some node has."""
        return [self._store.forms[form] for form in op_index(self._store).forms_in_use]

    def _ops(self) -> KeysView[str]:
        return op_index(self._store).op_counts.keys()

    def _has_form(self, test: Callable[[Form], bool]) -> Array:
        """A mask over rows: those whose op and attributes pass a test."""
        return np.array([test(form) for form in self._store.forms], bool).take(self._store.nodes[:, c.FORM])

    def _devices(self) -> list[str]:
        """Each device that some node names."""
        rows = self.rows()
        return [
            self._store.text(row) for row in np.flatnonzero(np.bincount(self._store.nodes[rows, c.DEVICE])).tolist()
        ]

    def _sources(self, row: int) -> list[tuple[int, int]]:
        """The row and the port of each input of a row, which may be a function's result."""
        return self._store.sources(row)

    # Reading

    def __len__(self) -> int:
        """The number of nodes, those in function bodies included."""
        settle(self._store)
        return len(self._store.order) - self._store.derived(_count_ends)

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} nodes and {len(self.functions)} functions>"

    def __contains__(self, name: str) -> bool:
        return self._store.find(name) != NONE

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes())

    def __getitem__(self, name: str) -> Node:
        """The top-level node with this name."""
        return self._node(name, 0)

    def _node(self, name: str, scope: int) -> Node:
        row = self._store.find(name, scope)
        if row == NONE:
            raise KeyError(f"there is no node {name!r}.{suggest(name, self._store.names(scope))}")
        return Node(self, row)

    def node(self, row: int) -> Node:
        """The handle for a row of the node table."""
        return Node(self, int(row))

    def _value(self, row: int, port: int) -> Value:
        return Value(Node(self, row), port)

    def _fact(self, row: int, port: int) -> Fact:
        fact = self._inference.fact(row, port)
        if self._facts_read is not None:
            self._facts_read.append((row, port, fact))
        return fact

    def worklist(self, name: Hashable, nodes: Sequence[T]) -> Iterator[T]:
        """The nodes for a loop, less those where it made no edit in the last round and all that it read is unchanged.

        `name` tells an optimizer's loops apart. The loop's body must reach all that it reads from its own node.
        """
        return worklist(self, name, nodes)

    def nodes(self, *ops: str, top_level: bool = False) -> list[Node]:
        """The nodes with these ops, or all, in topological order: the top level first, then each function's body."""
        rows = self.rows(*ops)
        if top_level:
            rows = rows[self._store.nodes[rows, c.SCOPE] == 0]
        return [Node(self, row) for row in rows.tolist()]

    def rows(self, *ops: str) -> Array:
        """`nodes` as an int32 array of rows, for NumPy or a kernel."""
        return op_index(self._store).rows(ops)

    @property
    def order(self) -> Array:
        """The rows of all nodes in topological order, with those of each function's arguments and results."""
        settle(self._store)
        return self._store.order

    @property
    def tables(self) -> Tables:
        """The index, for a kernel. Do not write to it, and ask for it again after an edit."""
        settle(self._store)
        return self._store.tables

    def op_counts(self) -> dict[str, int]:
        """How many nodes each op has, most frequent first."""
        return dict(sorted(op_index(self._store).op_counts.items(), key=lambda entry: (-entry[1], entry[0])))

    @property
    def functions(self) -> Library:
        """The function `Library`."""
        self._store.surveys += 1
        return Library(self)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The variables that the model's checkpoint has values for, by name."""
        self._store.surveys += 1
        return {name: Variable(self, name) for name in self._variable_source.names()} if self._variable_source else {}

    @property
    def producer(self) -> int:
        """The GraphDef version of the TensorFlow that wrote it."""
        return self._store.producer

    def signature(self, op: str) -> Signature | None:
        """The signature of a function of the library, one of TensorFlow's ops, or a declared custom op."""
        return self._store.signature(op)

    def reachable(self, roots: Array, *, past_feeds: bool = True) -> Array:
        """A mask over rows: `roots` and all that they depend on.

        If `past_feeds` is false, the search stops at fed tensors.
        """
        count = len(self._store.nodes)
        reached = np.zeros(count, np.uint8)
        order.reach(self.tables, self._rows(roots), past_feeds, reached, np.empty(count, np.int32))
        return reached.view(bool)

    def upstream(self, nodes: Iterable[Node], where: Callable[[Node], object] | None = None) -> KeysView[Node]:
        """These nodes and all that they depend on, nearest first. With `where`, only by way of the nodes that it accepts."""
        return closure(nodes, lambda node: filter(where, node.predecessors))

    def downstream(self, nodes: Iterable[Node], where: Callable[[Node], object] | None = None) -> KeysView[Node]:
        """These nodes and all that depend on them, nearest first. With `where`, only by way of the nodes that it accepts."""
        return closure(nodes, lambda node: filter(where, node.successors))

    @property
    def call_graph(self) -> CallGraph:
        """The `CallGraph`: which function calls which."""
        return CallGraph(self)

    @property
    def effects(self) -> Effects:
        """The `Effects`: what each node and function does besides computing."""
        return Effects(self._store, self._can_raise)

    def cost(
        self, outputs: Iterable[str] | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None, batch: int = 1
    ) -> "Cost":
        """The `Cost` of computing these outputs: by default those that are fetched, or else everything.

        `shapes` are those of inputs, by name. Any other input has `batch` for an unknown first size.
        """
        from optihost.ir.graph.cost import Cost, running_nodes

        given = {self[name.removesuffix(":0")].row: shape for name, shape in (shapes or {}).items()}
        return Cost(self, running_nodes(self, outputs), given, batch)

    @property
    def branches(self) -> Branches:
        """The `Branches`: when each node runs, in a graph with Switch and Merge."""
        return Branches(self._store, self._can_raise)

    def partition(self, supported: Supported, *, min_size: int = 1) -> Partition:
        """A `Partition`: the largest regions of supported nodes that can each become one node. The report shows it.

        `supported` is op names, a `Trait`, or a function of a node, which may return text to say why it refuses.
        """
        return Partition(self, supported, min_size)

    @functools.cached_property
    def _inference(self) -> Inference:
        graph = weakref.proxy(self)  # a cycle would keep the weights in memory until the next garbage collection
        return Inference(
            self._store, lambda: {name: graph._argument_shapes.get(name, ()) for name in graph.functions.external()}
        )

    @contextlib.contextmanager
    def _trusting_variables(self) -> Iterator[None]:
        """Within the block, shapes are inferred as if each resource variable had the shape that it declares."""
        self.__dict__.pop("_inference", None)
        self._inference.trusts_variables = True
        try:
            yield
        finally:
            self.__dict__.pop("_inference", None)

    def alike(self, rows: Array) -> list[Array]:
        """Split rows into groups that agree in op, attributes, inputs' facts, constant inputs and their own facts.

        What those alone decide can be decided for one node of each group, and applied to all with `replace_all`.
        Opaque nodes are left out.
        """
        return self._inference.alike(self._rows(rows))

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> list[Array] | None:
        """What a pure node computes for these inputs. None if its op has no evaluator, or TensorFlow would raise."""
        return rules.evaluate(self._store, self._store.form_of(node.row), inputs) if node.is_pure else None

    def evaluate_all(self, node: Node, cases: Sequence[Sequence[Array]]) -> list[list[Array] | None]:
        """`evaluate` for each of many lists of inputs. An elementwise op computes its small cases all at once."""
        if not node.is_pure:
            return [None] * len(cases)
        return rules.evaluate_all(self._store, self._store.form_of(node.row), cases)

    # Editing

    def builder(self, beside: Node | Function | None = None) -> Builder:
        """A builder of nodes beside a node, in a function, or at the top level."""
        if isinstance(beside, Node):
            return Builder(self, beside.row, beside._cell(c.SCOPE))
        return Builder(self, NONE, 0 if beside is None else beside.scope)

    def edit(self, rule: str, at: Node, *, same_values: bool = True, keeps_needs: bool = True) -> Edit:
        """`with graph.edit("name", at=node) as edit:` gives an `Edit`, for changes that are only right together.

        With `keeps_needs=False`, an output may come to need further inputs. That is for a reader that is always given
        all.
        """
        return Edit(self, rule, at, same_values, keeps_needs)

    def rewrite(self, rule: str, node: Node) -> contextlib.AbstractContextManager[bool]:
        """Count all edits in the block as one rewrite, for edits that must see each other's results.

        Make them only if the block is given True: `bisect` holds a rewrite back by giving False.
        """
        return self._rewrite(rule, self._place(node.row))

    @contextlib.contextmanager
    def _rewrite(self, rule: str, place: tuple[str, str]) -> Iterator[bool]:
        counter, version = self._counter, self._store.version
        allowed = bool(counter.allowance())
        counter.depth += 1
        try:
            yield allowed
        finally:
            counter.depth -= 1
        counter.add(rule, self._store.version != version, place, place)

    def replace(
        self,
        node: Node,
        by: Replacement,
        *,
        effects: Sequence[Node] = (),
        rule: str = "replace",
        same_values: bool = True,
    ) -> bool:
        """Let other values stand for a node's outputs, and remove what is then unused. False if that is not safe.

        `by` is one value, or one for each output (None for an unused one), or a node for all of its outputs. `effects`
        are nodes that take over the node's side effects: whatever depended on it then depends on them.
        """
        return replacing.commit(Replace.of(node, by, effects), rule, same_values)

    def _can_raise(self, row: int) -> bool:
        return Node(self, row).can_raise

    def become(
        self,
        node: Node,
        op: str,
        inputs: Sequence[Any] = (),
        /,
        *,
        after: Sequence[Node] = (),
        rule: str = "become",
        same_values: bool = True,
        **attrs: Any,
    ) -> bool:
        """Turn a node into another op, given as to `Builder.node`. False if that is not safe.

        It keeps its name, users, placement and control inputs, and still depends on the inputs that it loses.
        """
        if not node.is_alive or node.is_opaque:
            return False
        build = self.builder(node)
        changed = replacing.commit(Become.of(build, node, op, inputs, after, attrs), rule, same_values)
        build.discard()
        return changed

    def change_signature(
        self,
        functions: Function | Family,
        *,
        drop_arguments: Collection[int] = (),
        drop_results: Collection[int] = (),
        argument_types: Mapping[int, Typed] | None = None,
        result_types: Mapping[int, Typed] | None = None,
        new_arguments: Sequence[NewArgument] = (),
        external: bool = False,
        rule: str = "change_signature",
    ) -> bool:
        """Change the signature of a function, of the others in its `Family`, and every call of them.

        False if that is not safe.

        - `drop_arguments` and `drop_results` are positions, which must be unused. The calls still depend on dropped
          inputs.
        - `argument_types` and `result_types` map a position to a dtype and a `ShapeAttr`, or None to keep the shape.
          You must retype the nodes in between.
        - `new_arguments` lists `(name, dtype, given)`, where `given(call)` returns the value that a `Call` should pass.
          A loop passes it on unchanged.
        - `external=True` promises that you will update any callers outside the graph.
        """
        family = functions if isinstance(functions, Family) else self.call_graph.family(functions)
        dropped = frozenset(drop_arguments), frozenset(drop_results)
        change = SignatureChange(family, *dropped, argument_types or {}, result_types or {}, new_arguments)
        if not (family.is_internal or external) or (idle := change.plan()) is None:
            return False
        first = family.functions[0]
        with self._rewrite(
            rule, self._place(family.calls[0].node.row) if family.calls else (first.name, "")
        ) as allowed:
            if allowed:
                change.apply(idle)
        return allowed

    def trial(self) -> Trial:
        """`with graph.trial() as trial:` rolls the block's edits back, unless it calls `trial.keep()` and does not raise.

        A trial copies the graph's tables, so try many edits in one.
        """
        return Trial(self)

    def replace_all(self, rows: Array, by: Array, ports: Array | int = 0, *, rule: str = "replace") -> Array:
        """`replace` for many pure nodes at once, compiled: output `ports[i]` of `by[i]` stands for the first of `rows[i]`.

        To merge equal nodes, pass `kernels.ALL_PORTS` as `ports`. Returns a mask of the rows that were replaced.
        """
        return batches.replace_all(self, self._rows(rows), by, ports, rule)

    def run_kernel(
        self, kernel: Callable[..., Any], *arguments: Any, rule: str = "replace", same_values: bool = True
    ) -> int:
        """Call `kernel(tables, batch, *arguments)`, and make the replacements that it asks for. Returns how many were made.

        The kernel sees the graph as it was before any of them, and may be called twice. Each goes through the guards of
        `replace`, in order, and is left out if an earlier one has removed a node that it names.
        """
        from optihost.ir.graph.requests import run_kernel

        return run_kernel(self, kernel, arguments, rule, same_values)

    def replace_by_constants(self, rows: Array, tensors: Sequence[Tensor], *, rule: str = "replace") -> Array:
        """`replace` the first output of each of many pure nodes by a constant, compiled. Returns which were replaced."""
        return batches.replace_by_constants(self, self._rows(rows), tensors, rule)

    def dissolve(self, rows: Array, *, rule: str = "dissolve") -> Array:
        """Remove pure nodes whose values nobody uses. Returns which rows were removed.

        Their control users get control edges from what the nodes themselves depended on.
        """
        return batches.dissolve(self, self._rows(rows), rule)

    def delete(self, nodes: Array | Collection[Node], *, rule: str = "delete") -> None:
        """Delete nodes or rows of any kind. Raises EditError if one is preserved, or is used by a node that stays."""
        rows = self._rows(nodes if isinstance(nodes, np.ndarray) else np.array([node.row for node in nodes]))
        batches.delete(self, rows, rule)

    def drop_controls(self, edges: Array, *, rule: str = "drop_control", guarded: bool = False) -> None:
        """Remove control edges, by their rows in the edge table. The caller knows that they order nothing.

        If `guarded`, those stay without which a side effect would not run, or a node would leave its v1 loop.
        """
        batches.drop_controls(self, edges, rule, guarded)

    def update(
        self,
        node: Node,
        *,
        name: str | None = None,
        op: str | None = None,
        inputs: Sequence[Value] | None = None,
        control_inputs: Sequence[Node] | None = None,
        attrs: Mapping[str, Any] | None = None,
        keep_attrs: bool = True,
        tensor: Any = None,
        device: str | None = None,
        colocation: Sequence[Node] | None = None,
        rule: str = "update",
        same_values: bool = False,
    ) -> None:
        """Change the parts of a node that you give, directly.

        `attrs` are merged into the node's own, and None removes one. Unless `keep_attrs`, its own are removed first.
        """
        store, row = self._store, node.row
        if not node.is_alive:
            raise EditError(f"{store.describe(row)} has been removed")
        if not self._counter.allowance():
            return
        before = updates.state(store, row)
        if name is not None:
            updates.rename(store, row, name)
        if not keep_attrs:
            attrs = {**dict.fromkeys(node.stored_attrs), "value": None, **(attrs or {})}
        if op is not None or attrs:
            updates.set_form(store, row, op or node.op, attrs or {})
        if tensor is not None:
            updates.set_tensor(store, row, tensor if isinstance(tensor, Tensor) else Tensor(tensor))
        if inputs is not None:
            wiring.set_inputs(store, row, [(value.node.row, value.port) for value in inputs])
        for port, others in ((c.CONTROL, control_inputs), (c.COLOCATION, colocation)):
            if others is not None:
                wiring.set_list(store, row, port, [other.row for other in others])
        if device is not None:
            string = store.intern(device.encode(), c.TEXT_KIND)
            store.view.nodes[row, c.DEVICE] = string
        updates.forget_released(store)
        after = updates.state(store, row)
        if after != before:
            wiring.rederive(store, row)
            self._counter.has_built |= inputs is not None and node.op != "Identity"
            if not same_values and after.computation != before.computation:
                updates.void_hints(store, row)
            self._count(rule, [row])

    def reroute(self, old: Value, new: Value, *, rule: str = "reroute", same_values: bool = False) -> None:
        """Give the users of `old` the value `new`, which may itself be built from `old`. This inserts a node after one."""
        if self._counter.allowance() and updates.reroute(
            self._store, (old.node.row, old.port), (new.node.row, new.port)
        ):
            if not same_values:
                updates.void_hints(self._store, new.node.row)
            self._count(rule, [old.node.row])

    def _rows(self, rows: Any) -> Array:
        checked = np.array(rows, np.int32).reshape(-1)
        if np.count_nonzero(checked.view(np.uint32) >= self._store.view.counts[c.NODE_COUNT]):  # or negative
            raise EditError("these are not all rows of the node table")
        return checked

    def _place(self, row: int) -> tuple[str, str]:
        store = self._store
        return store.scope_names[store.view.nodes[row, c.SCOPE]], store.name(row)

    def _count(self, rule: str, rows: Sequence[int] | Array) -> None:
        if len(rows):
            self._store.version += 1
            if not self._counter.depth:
                first = self._place(rows[0])
                self._counter.add(rule, len(rows), first, first if len(rows) == 1 else self._place(rows[-1]))


def _count_ends(store: Store) -> int:
    return sum(len(scope.arguments) + len(scope.results) for scope in store.functions.values())
