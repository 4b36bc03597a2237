"""Builds new nodes: `build.Transpose(x, [1, 0])`. Types, list lengths, names and placement are filled in."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optihost.errors import EditError, suggest
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph import guards, open_sizes, wiring
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.op_methods import OpMethods
from optihost.kernels import links, single
from optihost.kernels import tables as c
from optihost.kernels.tables import NONE
from optihost.ops.signatures import Argument, Signature

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph

_MOST_STEPS_TO_A_PIVOT = 8


class Builder(OpMethods):
    """Adds nodes beside an existing one: in its function and loop, on its device, and named after it.

    `build.AnyOp(*inputs, **attrs)` adds a node with that op and returns its first output. Type attributes and list
    lengths are filled in. Type stubs list TensorFlow's ops for `build.` and `op.`, so a code editor completes them and
    mypy catches `build.Tahn`. In typed code, write a custom op as `build.node("Name", ...)` and `op("Name")`.
    """

    def __init__(self, graph: "Graph", like: int, scope: int) -> None:
        self.graph = graph
        self._like, self._scope = like, scope
        self._first_row = graph._store.view.counts[c.NODE_COUNT]
        self._scopes = len(
            graph._store.scope_names
        )  # a later function may have nodes that run though nothing uses them

    def __enter__(self) -> "Builder":
        """Inside the block, Python's operators on values add their nodes with this builder."""
        self._outer, self.graph._open_builder = self.graph._open_builder, self
        return self

    def __exit__(self, *error: object) -> None:
        self.graph._open_builder = self._outer

    def node(self, op: str, /, *inputs: Any, name: str | None = None, after: Sequence[Node] = (), **attrs: Any) -> Node:
        """Add a node. An input that is not a `Value` becomes a constant, and a list argument is a list.

        An open `Size`, alone or in a shape, is read when the graph runs, from a nearby value that has it.

        `name` gets a suffix if it is taken. `after` are control inputs.
        """
        form, values, tensor = self._describe(op, inputs, attrs)
        node = self._add(form, values, name, after)
        self.graph._store.view.nodes[node.row, c.TENSOR] = tensor
        return node

    def _describe(self, op: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> tuple[int, list[Value], int]:
        """The form, the flat inputs and the tensor's row for a node."""
        store, profile = self.graph._store, self.graph._counter.profile
        op = profile._spelling(op) if profile else op
        if op == "Const":
            form, tensor = self._describe_constant(attrs["value"], attrs.get("dtype"))
            return form, [], tensor
        signature = store.signature(op)
        if signature is not None:
            values = self._bind(signature, inputs, attrs)
        elif self._scope:
            raise EditError(
                f"a function cannot name the outputs of the unknown op {op!r}. Declare it with optihost_ops."
            )
        else:
            values = [self._value(given, None) for given in inputs]
        try:
            return store.form_row(op, attrs), values, NONE
        except TypeError:
            for name, kind in signature.attr_types.items() if signature else ():
                if kind.startswith("list") and isinstance(attrs.get(name), int | float):
                    raise EditError(f"the {name} of {op} is a list, such as one number for each axis") from None
            raise

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None, after: Sequence[Node] = ()) -> Value:
        """Add a Const for an array, a number, a list, a `Tensor`, or another framework's tensor (over DLPack)."""
        form, tensor = self._describe_constant(value, dtype)
        node = self._add(form, (), name, after)
        self.graph._store.view.nodes[node.row, c.TENSOR] = tensor
        return Value(node, 0)

    def _describe_constant(self, value: Any, dtype: Any) -> tuple[int, int]:
        """The rows of a Const's form and of its tensor."""
        store, kind = self.graph._store, dtype if dtype is None or type(dtype) is DType else DType.of(dtype)
        tensor = value if isinstance(value, Tensor) and kind in (None, value.dtype) else Tensor(value, kind)
        return store.constant_form(tensor.dtype), store.tensor_row(tensor)

    def copy(
        self, node: Node, inputs: Sequence[Any], /, *, name: str | None = None, after: Sequence[Node] = (), **attrs: Any
    ) -> Node:
        """Add a node like `node`, which may be in another function, with other inputs and perhaps some other attributes.

        It keeps the original's device if that has one. List lengths and types are not inferred again.
        """
        store = self.graph._store
        original = store.form_of(node.row)
        types = [run.dtype for run in original.inputs or () for _ in range(run.length)]
        types = types if len(types) == len(inputs) and not attrs else [DType.unknown] * len(inputs)
        values = [self._value(given, dtype or None, inputs) for given, dtype in zip(inputs, types, strict=True)]
        form = store.changed_form(node._cell(c.FORM), original.op, attrs) if attrs else node._cell(c.FORM)
        copied = self._add(form, values, name, after)
        nodes = store.view.nodes
        nodes[copied.row, c.TENSOR] = nodes[node.row, c.TENSOR]
        nodes[copied.row, c.DEVICE] = nodes[node.row, c.DEVICE] or nodes[copied.row, c.DEVICE]
        nodes[copied.row, c.REST] = c.EMPTY if attrs else nodes[node.row, c.REST]
        return copied

    def discard(self) -> None:
        """Remove what was built and has found no use."""
        self.graph._editor.discard(self._first_row, self._scopes)

    def _add(self, form: int, inputs: Sequence[Value], name: str | None, after: Sequence[Node]) -> Node:
        store, like = self.graph._store, self._like
        if name is None:
            op = store.forms[form].op.lstrip("_")
            name = op if like == NONE else f"{self._prefix}/{op}"
        row = wiring.add_node(store, name, form, self._scope, [(value.node.row, value.port) for value in inputs], like)
        if not guards.allow_form(self.graph, form):
            self.graph._counter.disallowed.add(row)
        self.graph._counter.has_built |= bool(inputs)
        controls = [node.row for node in after]
        if not inputs and not controls and like != NONE and store.view.nodes[like, c.DEPTH]:
            controls = [self._frame_pivot]
        if controls:
            wiring.set_list(store, row, c.CONTROL, controls)
            store.bound(single.derive_node)(row)
        return Node(self.graph, row)

    @property
    def _prefix(self) -> str:
        # A result's node has a colon in its name, and names that rewrites keep extending must not grow without end.
        return self.graph._store.name(self._like).replace(":", "_")[:200]

    @functools.cached_property
    def _frame_pivot(self) -> int:
        """A node without inputs runs outside every v1 loop, unless a control edge from inside pulls it in."""
        store, like = self.graph._store, self._like
        sources = store.sources(like)
        if store.form_of(like).traits & (c.ENTER | c.MERGE):
            return like
        # A control edge from the node's own input would keep that running after a rewrite has made it needless.
        node = like
        for _ in range(_MOST_STEPS_TO_A_PIVOT):
            inputs = [source for source, _ in store.sources(node)]
            for each in (*(source for source in inputs if store.view.nodes[source, c.TENSOR] != NONE), node):
                if pivots := wiring.controls(store, each):
                    return pivots[0]
            if not inputs or not links.is_pure(store.view, node := inputs[0]) or store.form_of(node).traits & c.ROUTES:
                break
        return wiring.control_source(store, *sources[0])

    def _value(self, given: Any, dtype: DType | None, beside: Sequence[Any] = ()) -> Value:
        if isinstance(given, Value):
            return given
        if open_sizes.is_open(given):
            return open_sizes.operand(self, given, dtype, beside)
        return given.output if isinstance(given, Node) else self.constant(given, dtype)

    def _bind(self, signature: Signature, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[Value]:
        """The inputs as a flat list of values. Adds the attributes that follow from them."""
        if len(inputs) != len(signature.inputs):
            names = ", ".join(argument.name for argument in signature.inputs)
            raise EditError(f"{signature.name} takes {len(signature.inputs)} inputs ({names}), not {len(inputs)}")
        groups, values = [], []
        for argument, given in zip(signature.inputs, inputs, strict=True):
            groups.append(
                (argument, group := list(given) if argument.number_attr or argument.type_list_attr else [given])
            )
            for each in group if argument.type_attr and argument.type_attr not in attrs else ():
                if isinstance(each, Value) and (dtype := each.dtype):
                    attrs[argument.type_attr] = dtype
                    break
        for argument, group in groups:
            bound = [
                each if isinstance(each, Value) else self._bind_one(argument, each, attrs, inputs) for each in group
            ]
            if argument.number_attr:
                attrs[argument.number_attr] = len(bound)
            elif argument.type_list_attr:
                attrs.setdefault(argument.type_list_attr, tuple(value.dtype for value in bound))
            values += bound
        _require_attrs(signature, attrs)
        return values

    def _bind_one(self, argument: Argument, given: Any, attrs: dict[str, Any], beside: Sequence[Any]) -> Value:
        dtype = attrs.get(argument.type_attr) if argument.type_attr else argument.dtype
        dtype = getattr(dtype, "type", dtype) if hasattr(dtype, "WhichOneof") else dtype  # one of `stored_attrs`
        value = self._value(given, None if dtype is None or dtype is DType.unknown else DType.of(dtype), beside)
        if argument.type_attr and value.dtype:
            attrs.setdefault(argument.type_attr, value.dtype)
        return value


def _require_attrs(signature: Signature, attrs: Mapping[str, Any]) -> None:
    for name in signature.attr_types:
        if name not in attrs and name not in signature.defaults:
            raise EditError(f"{signature.name} needs the attribute {name!r}")
    for name in attrs:
        if name not in signature.attr_types and not name.startswith("_"):
            raise EditError(f"{signature.name} has no attribute {name!r}.{suggest(name, signature.attr_types)}")
