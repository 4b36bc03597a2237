"""`ModelEditor`: the changes that an optimizer asks for in the model around a graph. `models/editing` makes them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, Protocol

from optihost.errors import EditError, suggest
from optihost.io.formats.dtypes import HANDLES
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.inlining import Inliner
from optihost.ir.graph.interface import Interface, keep, release
from optihost.ir.graph.variables import Variable
from optihost.ops.facts import Shape, known_sizes

NEW_VARIABLE, IS_TRAINABLE = "_new_variable", "_is_trainable"
"""The attributes of a Const that stands for a new variable until its optimizer returns. Edits carry them along."""


class Ends(MutableMapping[str, Value]):
    """A signature's inputs or outputs. A mistake raises in the line that makes it."""

    def __init__(self, values: Mapping[str, Value], role: str) -> None:
        self.original, self._values, self._role = dict(values), dict(values), role

    def __getitem__(self, key: str) -> Value:
        if key not in self._values:
            hint = suggest(key, self._values) or f" It has: {', '.join(self._values) or 'none'}."
            raise KeyError(f"the signature has no {self._role} {key!r}.{hint}")
        return self._values[key]

    def __setitem__(self, key: str, value: Value) -> None:
        what = f"the {self._role} {key!r}"
        if not isinstance(key, str) or not key:
            raise EditError(f"{what} needs a name that is text")
        if not isinstance(value, Value):
            raise EditError(f"{what} must be a Value, such as node.output, and not a {type(value).__name__}")
        if not value.node.is_alive:
            raise EditError(f"{what} is a node that an edit has used up. Put it in the signature before that edit")
        if value.node.function is not None:
            raise EditError(f"{what} is inside a function. Take it from the nodes that signature.inline() gives")
        if not value.dtype or value.dtype in HANDLES:
            raise EditError(f"{what} has the type {value.dtype}, which no request or answer can hold")
        if self._role == "input" and value.node.op != "Placeholder" and value not in self.original.values():
            raise EditError(f"{what} must be a placeholder: signature.build.Placeholder(dtype=..., shape=...)")
        keep(value.node)
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        self[key]
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class SignatureEditor:
    """One way to call the model. Change `inputs` and `outputs` as you would dicts."""

    inputs: MutableMapping[str, Value]
    """The placeholder for each key of a request. Before you take one out, give its users another value."""
    outputs: MutableMapping[str, Value]
    """The top-level value for each key of an answer."""
    build: Builder
    """Adds nodes at the top level, where the inputs and the outputs are."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
        self._graph, self.build = graph, graph.builder()
        self._ends = self.inputs, self.outputs = Ends(inputs, "input"), Ends(outputs, "output")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("inputs", "outputs") and name in vars(self):  # a whole new dict gets the same checks
            ends, given = getattr(self, name), dict(value)
            ends.clear()
            ends.update(given)
        else:
            super().__setattr__(name, value)

    def inline(self) -> list[Node]:
        """Copy the functions that it calls to the top level, so that an inner value can become an input or an output.

        Returns all of its nodes, in order. Loops, branches and functions with gradients of their own stay whole.
        """
        graph = self._graph
        while True:
            nodes, inliner = self._nodes(), Inliner(graph)
            # A function that makes calls may only become one that can be inlined once those are.
            calls = list(filter(inliner.can_inline, _plain_calls(nodes)))
            if len(inliner.inline_all(calls)) == len(calls):
                return nodes

    def _nodes(self, stops: frozenset[Node] = frozenset()) -> list[Node]:
        """What its outputs need, back to its inputs and the `stops`."""
        graph, ends = self._graph, stops | {value.node for value in self.inputs.values()}
        starts = [value.node for value in self.outputs.values() if value.node not in ends]
        needed = graph.upstream(starts, lambda node: node not in ends)
        return [node for node in graph.nodes(top_level=True) if node in needed]


def _plain_calls(nodes: list[Node]) -> Collection[Node]:
    """The calls among these nodes, and in their functions, of functions whose gradient follows from their nodes."""
    if not nodes:
        return []
    companions, recursive = nodes[0].graph.functions.companions(), nodes[0].graph.call_graph.recursive

    def body(node: Node) -> list[Node]:
        return node.call.callees[0].nodes() if node.call else []

    def is_plain(node: Node) -> bool:
        name = node.called_functions[0] if node.call and node.call.kind == "call" else None
        if name is None or name in recursive or companions[name]:
            return False
        return not any("_gradient_op_type" in each.attrs and not each.call for each in body(node))

    return closure(filter(is_plain, nodes), lambda node: filter(is_plain, body(node)))


class ModelEditor:
    """What `optihost_optimize` gets as `model`. The changes are made together, when the optimizer returns."""

    signatures: Mapping[str, SignatureEditor]
    """By name. A graph on its own has one, `serving_default`, whose keys are the names of its nodes."""

    def __init__(
        self, graph: Graph, signatures: Mapping[str, SignatureEditor], *, is_frozen: bool, refusal: str = ""
    ) -> None:
        """`refusal` says why the variables cannot change, if they cannot."""
        self.signatures = MappingProxyType(dict(signatures))
        self._graph, self._is_frozen, self._refusal = graph, is_frozen, refusal
        self._removed: dict[str, None] = {}

    def shapes(self, values: Iterable[Value]) -> dict[Value, Shape]:
        """Each value's shape, if the variables have the shapes that they declare. `Value.shape` does not rely on those.

        It goes through the whole graph, so ask for all values at once.
        """
        release(graph := self._graph.copy())  # nothing is inferred of a variable that a collection preserves
        with graph._trusting_variables():
            return {value: known_sizes(graph._value(value.node.row, value.port).shape) for value in values}

    def add_variable(self, name: str, value: Any, beside: Node | None = None, *, trainable: bool = True) -> Value:
        """A read of a new variable, beside a node or else at the top level. In a frozen model it is a constant.

        To read one variable in several functions, give the same name and value again.
        """
        if not re.fullmatch(r"[A-Za-z0-9.][A-Za-z0-9_.\-/]*", name):
            raise EditError(f"TensorFlow does not accept {name!r} as a variable's name")
        if not self._is_frozen:
            self._check("add", name)
        read = self._graph.builder(beside).constant(value, name=name)
        if not self._is_frozen:
            self._graph.update(read.node, attrs={NEW_VARIABLE: name, IS_TRAINABLE: trainable}, same_values=True)
        return read

    def resize_variable(self, variable: Variable, value: Any) -> None:
        """`Variable.assign` for a value of any shape. It is for you to make all of the variable's users fit."""
        self._check("resize", _name_of(variable))
        variable._assign(value, "resize_variable", any_shape=True)

    def remove_variable(self, variable: Variable) -> None:
        """Take a variable, and what writes it, out of the model. Nothing may use its value when the optimizer returns."""
        self._check("remove", _name_of(variable))
        self._removed[variable.name] = None

    def _check(self, verb: str, name: str) -> None:
        if self._refusal:
            raise EditError(f"cannot {verb} the variable {name!r}: {self._refusal}")


def _name_of(variable: Variable) -> str:
    if not isinstance(variable, Variable):
        raise EditError(f"it takes a Variable, such as value.variable or graph.variables[name], and not {variable!r}")
    return variable.name


class Changes(Protocol):
    """One optimizer's turn with a model."""

    editor: ModelEditor

    def commit(self) -> Interface | None:
        """Make all of the changes, and return the interface that is then bound. None if there were none.

        If it raises InputError or EditError, all but the graph is as it was.
        """
