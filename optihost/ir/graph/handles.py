"""`Node` and `Value`: read-only handles on rows of a graph. They are valid until the optimizer that got them returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from optihost.errors import EditError, InputError
from optihost.io.formats import protos
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array, Tensor, single_number
from optihost.ir.analysis import checks, effects
from optihost.ir.graph.operators import Operators
from optihost.ir.graph.variables import Variable
from optihost.ir.store import forms, writer
from optihost.ir.store.forms import Form
from optihost.kernels import editing, links
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.facts import Fact, Shape
from optihost.ops.traits import CAREFUL, Trait, satisfies

if TYPE_CHECKING:
    from optihost.ir.graph.calls import Call
    from optihost.ir.graph.functions import Function
    from optihost.ir.graph.graph import Graph

_new = object.__new__
_FEW_USES = 16


class Node:
    """A read-only handle on one node, in the graph or in a function's body. Change it through its `Graph`.

    It is valid until the optimizer that obtained it returns. Two handles on the same node are equal.
    """

    __slots__ = ("graph", "row")

    def __init__(self, graph: "Graph", row: int) -> None:
        self.graph = graph
        self.row = row
        if graph._rows_read is not None:
            graph._rows_read.append(row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.row == other.row and self.graph is other.graph

    def __hash__(self) -> int:
        return self.row

    def __repr__(self) -> str:
        self.graph._store.surveys += 1  # so that a rule which reads a name in this way is called for each match
        return f"<Node {self.name!r} {self.op}>"

    @property
    def _form(self) -> Form:
        return self.graph._store.form_of(self.row)

    def _cell(self, column: int) -> int:
        cell: int = self.graph._store.view.nodes[self.row, column]
        return cell

    @property
    def name(self) -> str:
        return self.graph._store.name(self.row)

    @property
    def op(self) -> str:
        store = self.graph._store
        form: Form = store.forms[store.view.nodes[self.row, c.FORM]]
        return form.op

    def has(self, *traits: Trait) -> bool:
        """Whether its op has all of these traits. `A | B` asks for either."""
        store = self.graph._store
        signature = store.forms[store.view.nodes[self.row, c.FORM]].signature
        return satisfies(signature.traits if signature else CAREFUL, traits)

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes as Python values, with defaults filled in. Builders and edits accept the same values.

        Each is a `str`, `int`, `float`, `bool`, `DType`, `Tensor`, `ShapeAttr` or `FunctionRef`, or a tuple of those. A
        Const's value is `tensor`, `_class` is `colocation`, and `_output_shapes` is left out because it can be wrong.
        """
        return self.graph._store.form_of(self.row).attrs

    @property
    def stored_attrs(self) -> Mapping[str, Message]:
        """The AttrValue messages behind `attrs`, without the defaults. Any edit accepts them as attribute values."""
        # The caller gets a copy, because a message can be changed, and other graphs share the form.
        stored: Mapping[str, Message] = forms.decode(self._form.proto.SerializeToString()).attr
        return stored

    @property
    def device(self) -> str:
        return self.graph._store.text(self._cell(c.DEVICE))

    @property
    def function(self) -> "Function | None":
        """The `Function` whose body it is in, or None at the top level."""
        scope = self._cell(c.SCOPE)
        return self.graph.functions[self.graph._store.scope_names[scope]] if scope else None

    @property
    def inputs(self) -> list["Value"]:
        graph, values = self.graph, []
        view = graph._store.view
        nodes, edges = view.nodes, view.edges
        first = nodes[self.row, c.FIRST_INPUT]
        for edge in range(first, first + nodes[self.row, c.INPUTS]):
            # Rules ask nothing more often, and the two constructors would take half of the time.
            node, value = _new(Node), _new(Value)
            node.graph, node.row = graph, edges[edge, c.SOURCE]
            value.node, value.port = node, edges[edge, c.PORT]
            values.append(value)
        if graph._rows_read is not None:
            graph._rows_read += [value.node.row for value in values]
        return values

    def _neighbours(self, head: int) -> list["Node"]:
        store = self.graph._store
        if store.view.nodes[self.row, head] == NONE:
            return []
        sources = (store.view.edges[edge, c.SOURCE] for edge in store.listed(self.row, head))
        return [Node(self.graph, source) for source in sources if source != NONE]

    @property
    def control_inputs(self) -> list["Node"]:
        return self._neighbours(c.FIRST_CONTROL)

    @property
    def colocation(self) -> list["Node"]:
        """The nodes that this one must share a device with."""
        return self._neighbours(c.FIRST_COLOCATION)

    @property
    def output(self) -> "Value":
        """The first output."""
        store = self.graph._store
        if store.form_of(self.row).output_count:
            return Value(self, 0)
        if outputs := self.outputs:
            return outputs[0]
        raise EditError(f"{store.describe(self.row)} has no known output")

    @property
    def outputs(self) -> list["Value"]:
        """All outputs. For an op without a signature, those that are in use."""
        store = self.graph._store
        count = store.form_of(self.row).output_count
        if count is not None:
            return [Value(self, port) for port in range(count)]
        used = {store.view.edges[edge, c.PORT] for edge in store.listed(self.row, c.FIRST_USE)}
        used = {port for port in used if port >= 0} | store.fetched_ports.get(self.row, set())
        if self._cell(c.SCOPE):
            return [Value(self, port) for port in sorted(used, key=lambda port: store.string(port - c.LABELLED))]
        return [Value(self, port) for port in sorted(used | {0})]

    def _users(self, wanted: int | None) -> list["Node"]:
        store = self.graph._store
        edges, nodes = store.view.edges, store.view.nodes
        rows, edge = [], nodes[self.row, c.FIRST_USE]
        if wanted is not None and wanted >= 0 and nodes[self.row, c.USES] > _FEW_USES:
            rows, edge = [edges[use, c.TARGET] for use in store.uses(self.row, wanted)], NONE
        while edge != NONE:
            port = edges[edge, c.PORT]
            if port == wanted or (wanted is None and port >= 0):
                rows.append(edges[edge, c.TARGET])
            edge = edges[edge, c.NEXT_USE]
        if len(rows) < 2:
            return [Node(self.graph, rows[0])] if rows else []
        return [Node(self.graph, row) for row in sorted(set(rows), key=lambda row: nodes[row, c.RANK])]

    @property
    def users(self) -> list["Node"]:
        """The nodes that read any of its outputs, in order."""
        return self._users(None)

    @property
    def control_users(self) -> list["Node"]:
        return self._users(c.CONTROL)

    @property
    def predecessors(self) -> list["Node"]:
        """The nodes that it depends on: those of its inputs, then its control inputs. One may come twice."""
        graph = self.graph
        return [*(Node(graph, source) for source, _ in graph._store.sources(self.row)), *self.control_inputs]

    @property
    def successors(self) -> list["Node"]:
        """The nodes that depend on it: its users, then its control users. One may come twice."""
        return [*self.users, *self.control_users]

    @property
    def use_count(self) -> int:
        """How many data edges leave this node, plus one if it is preserved."""
        nodes = self.graph._store.view.nodes
        count: int = nodes[self.row, c.USES] + (nodes[self.row, c.FLAGS] & c.KEPT != 0)
        return count

    @property
    def is_private(self) -> bool:
        """Whether it has one user and is not preserved, so that it goes away with that user."""
        if self.use_count == 1:
            return not self.is_preserved
        store = self.graph._store
        edges, user, edge = store.view.edges, NONE, store.view.nodes[self.row, c.FIRST_USE]
        while edge != NONE:
            if edges[edge, c.PORT] >= 0:
                if user not in (NONE, edges[edge, c.TARGET]):
                    return False
                user = edges[edge, c.TARGET]
            edge = edges[edge, c.NEXT_USE]
        return user != NONE and not self.is_preserved

    @property
    def tensor(self) -> Tensor | None:
        """What a Const stores, even if it is fed. `Value.constant` tells what may be relied on."""
        row = self._cell(c.TENSOR)
        if self.graph._tensors_read is not None:
            self.graph._tensors_read.append(self.row)
        return None if row == NONE else self.graph._store.tensor(row)

    @property
    def called_functions(self) -> tuple[str, ...]:
        """The functions that its op or its attributes name."""
        return self.graph._store.form_of(self.row).functions

    @property
    def call(self) -> "Call | None":
        """What a call, an If, a Case or a While runs. None for any other node, and one that does not fit its functions."""
        if not self.called_functions:
            return None
        from optihost.ir.graph.calls import Call

        return Call._of(self)

    @property
    def is_alive(self) -> bool:
        """Whether it has not been removed."""
        return not self.graph._store.view.nodes[self.row, c.FLAGS] & c.DEAD

    @property
    def is_preserved(self) -> bool:
        """Whether its name must stay: it is fed, fetched or preserved, or a function's control output."""
        return bool(self.graph._store.view.nodes[self.row, c.FLAGS] & c.KEPT)

    @property
    def is_opaque(self) -> bool:
        """Whether the editor refuses to replace it, and nothing may be concluded from its inputs about its value."""
        return bool(self.graph._store.view.nodes[self.row, c.FLAGS] & c.OPAQUE)

    @property
    def is_pure(self) -> bool:
        """Whether its outputs follow from its op, attributes and inputs, and it does nothing else."""
        return links.is_pure(self.graph._store.view, self.row)

    @property
    def is_movable(self) -> bool:
        """Whether it does the same under another name and in another function.

        That rules out opaque nodes, unknown ops, inputs, v1 variables, ops that communicate, and resources that are
        known by their node's name. See also `has_memory`.
        """
        form = self.graph._store.form_of(self.row)
        if self.is_opaque or form.traits & (c.ENTRY | c.COMMUNICATES | c.REFERENCE | c.UNKNOWN):
            return False
        return form.attrs.get("shared_name") != ""  # its resource may go by the node's name

    @property
    def has_effects(self) -> bool:
        """Whether anyone could tell that it ran, other than from its outputs. A call counts, whatever it calls."""
        return bool(effects.acts(links.traits_of(self.graph._store.view, self.row)))

    @property
    def is_stateful(self) -> bool:
        """Whether its signature says so, or it has none. TensorFlow runs such a node in a function even if it is unused."""
        return effects.is_stateful(self.graph._store, self.row)

    @property
    def has_memory(self) -> bool:
        """Whether its kernel may remember something from run to run, which all calls of its function then share."""
        return effects.has_memory(self.graph._store, self.row)

    @property
    def can_raise(self) -> bool:
        """Whether it raises for some inputs, as far as inference can tell. If it has control users, it is then a check."""
        return checks.can_raise(self.graph._store, self.graph._fact, self.row)

    @property
    def communicates(self) -> bool:
        """Whether it is a collective, replicated, send or receive op, whose device is part of what it means."""
        return bool(links.traits_of(self.graph._store.view, self.row) & c.COMMUNICATES)

    @property
    def gives_reference(self) -> bool:
        """Whether an output is a v1 variable's own memory, and not a value."""
        return bool(links.traits_of(self.graph._store.view, self.row) & c.REFERENCE)

    @property
    def is_guarded(self) -> bool:
        """Whether it or anything upstream has an effect, reads state, has a control input, or may not run.

        Any node of the same scope may start to use an unguarded node, if that makes no cycle and `loop_depth` agrees.
        """
        return bool(self.graph._store.view.nodes[self.row, c.FLAGS] & c.GUARDED)

    @property
    def position(self) -> int:
        """Its place in the topological order. Nodes that have been built since the order was last asked for come last."""
        self.graph._store.surveys += 1
        return self._cell(c.RANK)

    @property
    def loop_depth(self) -> int:
        """How many v1 loops its outputs are inside."""
        return self._cell(c.DEPTH)

    @property
    def placement(self) -> str:
        """The device that it asks for, itself or through colocation."""
        store = self.graph._store
        store.surveys += self._cell(c.FIRST_COLOCATION) != NONE
        return store.text(editing.device_of(store.view, self.row))

    def to_proto(self) -> Message:
        """A copy as a NodeDef."""
        if self.graph._store.view.nodes[self.row, c.FLAGS] & (c.ARGUMENT | c.RESULT):
            raise EditError(f"{self.name!r} stands for a function's argument or result, and has no NodeDef")
        return protos.NodeDef.FromString(writer.node_bytes(self.graph._store, self.row))


class Value(Operators):
    """One output of a node.

    In a rule's function, and inside `with graph.builder(node):`, Python's operators on values add nodes. These are the
    operators `+ - * / // % ** @`, the comparisons `< <= > >=`, `& | ~` for bools, `-x`, `abs(x)` and slices such as
    `x[:, 0]`. `==` adds no node: it compares the two handles.
    """

    __slots__ = ("node", "port")

    def __init__(self, node: Node, port: int) -> None:
        self.node = node
        self.port = port

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Value) or self.port != other.port:
            return False
        return self.node.row == other.node.row and self.node.graph is other.node.graph

    def __hash__(self) -> int:
        return hash((self.node.row, self.port))

    def __repr__(self) -> str:
        self.node.graph._store.surveys += 1
        return f"<Value {self.name!r} {self.dtype}>"

    @property
    def name(self) -> str:
        """Such as "x:0": the name of its `node`, and its `port`."""
        port = self.node.graph._store.text(self.port - c.LABELLED) if self.port >= c.LABELLED else self.port
        return f"{self.node.name}:{port}"

    @property
    def dtype(self) -> DType:
        node = self.node
        store = node.graph._store
        form: Form = store.forms[store.view.nodes[node.row, c.FORM]]
        return form.output_type(self.port) if self.port else form.first_type

    @property
    def fact(self) -> Fact:
        """All that inference knows about it."""
        return self.node.graph._fact(self.node.row, self.port)

    @property
    def shape(self) -> Shape:
        """Its inferred shape: numbers and symbolic `Size`s, or None for an unknown rank."""
        return self.node.graph._fact(self.node.row, self.port).shape

    @property
    def declared_shape(self) -> tuple[int | None, ...] | None:
        """The shape that a placeholder, a variable or an iterator promises in its attributes, else None."""
        return self.node.graph._store.declared_shape(self.node.row, self.port)

    @property
    def users(self) -> list[Node]:
        return self.node._users(self.port)

    @property
    def is_fed(self) -> bool:
        return links.is_fed(self.node.graph._store.view, self.node.row, self.port)

    @property
    def is_fetched(self) -> bool:
        return self.port in self.node.graph._store.fetched_ports.get(self.node.row, ())

    @property
    def tensor(self) -> Tensor | None:
        """The tensor that this value is in every run, if it comes from a Const that cannot be fed."""
        store, row = self.node.graph._store, self.node.row
        nodes = store.view.nodes
        if nodes[row, c.TENSOR] == NONE or nodes[row, c.FLAGS] & c.OPAQUE:
            return None
        tensor = store.tensor(nodes[row, c.TENSOR])
        if self.node.graph._tensors_read is not None:
            self.node.graph._tensors_read.append(row)
        is_plain = tensor.dtype is store.forms[nodes[row, c.FORM]].first_type and tensor.dtype not in HANDLES
        return tensor if is_plain and not tensor._spreads else None

    @property
    def number(self) -> Any:
        """The real number or bool that every element of a constant is, as a Python object, or None."""
        tensor = self.tensor
        return None if tensor is None else single_number(tensor)

    @property
    def variable(self) -> Variable | None:
        """The variable that this is a read of, or the handle of, if the model's checkpoint has a value for it."""
        graph = self.node.graph
        graph._store.surveys += graph._variable_source is not None
        name = graph._variable_source.behind(self) if graph._variable_source else None
        return None if name is None else Variable(graph, name)

    @property
    def constant(self) -> Array | None:
        """`tensor` as a read-only array."""
        tensor = self.tensor
        try:
            return None if tensor is None else tensor.numpy()
        except InputError:
            return None  # TensorFlow will refuse it too, and should get the chance
