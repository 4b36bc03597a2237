"""Builds a GraphDef from the readable text form, filling in the types and list lengths that it leaves out."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optihost.errors import suggest
from optihost.io.formats import attrs as attr_codec
from optihost.io.formats import protos
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.tokens import Line, Reference
from optihost.ops import signatures
from optihost.ops.custom import CustomOp
from optihost.ops.signatures import Argument, Run, Signature

PRODUCER = 1994
"""The GraphDef version that a parsed graph claims, unless a line names another: that of TensorFlow 2.18."""


@dataclass
class _Node:
    line: Line
    name: str
    op: str
    inputs: list[Any] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    device: str = ""
    outputs: list[Run] | None = None


@dataclass
class _Body:
    name: str = ""
    nodes: dict[str, _Node] = field(default_factory=dict)
    arguments: list[_Node] = field(default_factory=list)
    ends: _Node | None = None  # the `return` line
    attrs: dict[str, Any] = field(default_factory=dict)

    def add(self, node: _Node) -> _Node:
        if self.nodes.setdefault(node.name, node) is not node:
            node.line.fail(f"there already is a node named {node.name!r}")
        return node


def parse(text: str, constants: Mapping[str, Any] | None = None, custom_ops: Iterable[CustomOp] = ()) -> Message:
    """A GraphDef. `constants` become top-level Const nodes under their names."""
    top = body = _Body()
    for name, value in (constants or {}).items():
        tensor = Tensor(value)
        top.add(_Node(Line(), name, "Const", attrs={"value": tensor, "dtype": tensor.dtype}))
    functions: list[_Body] = []
    graph = protos.GraphDef()
    graph.versions.producer = PRODUCER
    for line in Line.all_in(text):
        if line.peek(1)[0] == "number" and line.take("producer"):
            if not 0 <= (version := line.integer()) < 2**31:
                line.fail(f"{version} is not a version")
            graph.versions.producer = version
        elif line.take("def"):
            functions.append(body := _read_header(line))
        elif line.take("return"):
            if body is top:
                line.fail("`return` stands outside a function")
            body.ends = _Node(line, "", "")
            while line.peek()[0] != "end":
                _read_part(line, body.ends)
                line.take(",")
            body = top
        else:
            body.add(_read_node(line))
        line.finish()
    known = {op.name: op._signature() for op in custom_ops}
    _Writer(graph, known, functions).write(top)
    return graph


def _read_header(line: Line) -> _Body:
    body = _Body(line.name())

    def argument() -> None:
        if line.take("..."):
            line.fail(f"the function {body.name!r} takes attributes from its calls, which were left out of the text")
        if line.peek(1)[1] == "=":
            body.attrs.update([line.keyword()])
            return
        name = line.name()
        line.need(":")
        body.arguments.append(body.add(_Node(line, name, "_Arg", attrs={"T": line.dtype()})))

    line.need("(")
    line.items(argument, ")")
    line.need(":")
    body.ends = _Node(line, "", "")
    return body


def _read_node(line: Line) -> _Node:
    name = line.name()
    if line.take(":"):
        node = _Node(line, name, "Placeholder", attrs={"dtype": line.dtype()})
        if line.peek()[1] == "<":
            node.attrs["shape"] = line.value()
    else:
        line.need("=")
        node = _Node(line, name, line.name())
        line.need("(")
        line.items(lambda: _read_part(line, node), ")")
    if line.take("@"):
        node.device = line.name()
    if node.op == "Const" and "value" in node.attrs and not node.inputs:
        node.inputs.append(node.attrs.pop("value"))
    if node.op == "Const" and len(node.inputs) == 1 and not isinstance(node.inputs[0], Reference):
        dtype = node.attrs.get("dtype")
        node.attrs["value"] = tensor = line.constant(node.inputs.pop(), dtype if isinstance(dtype, DType) else None)
        node.attrs["dtype"] = tensor.dtype
    return node


def _read_part(line: Line, node: _Node) -> None:
    if line.take("^"):
        node.controls.append(line.name())
    elif line.peek(1)[1] == "=":
        node.attrs.update([line.keyword()])
    else:
        node.inputs.append(line.operand())


class _Writer:
    def __init__(self, graph: Message, known: dict[str, Signature], functions: list[_Body]) -> None:
        self.graph, self.known = graph, known
        self.unwritten = {body.name: body for body in functions}

    def write(self, top: _Body) -> None:
        self._type_all(top, 0)
        self.graph.node.extend(self._node(top, node) for node in top.nodes.values())
        while self.unwritten:
            self._signature(next(iter(self.unwritten)), 0)

    def _signature(self, op: str, depth: int) -> Signature | None:
        if op in self.unwritten and depth < 50:
            self.known[op] = self._function(self.unwritten.pop(op), depth + 1)
        return self.known.get(op) or signatures.standard(op)

    def _function(self, body: _Body, depth: int) -> Signature:
        assert body.ends is not None
        self._type_all(body, depth)
        function = protos.FunctionDef()
        try:
            function.signature.name = body.name
            for node in body.arguments:
                function.signature.input_arg.add(name=node.name, type=int(node.attrs["T"]))
            for index, result in enumerate(body.ends.inputs):
                if not isinstance(result, Reference):
                    body.ends.line.fail("a function returns nodes' outputs, not literals")
                function.signature.output_arg.add(name=f"output_{index}", type=int(self._dtype(body, result)))
                function.ret[f"output_{index}"] = self._input(body, body.ends, result)
            for name in body.ends.controls:
                function.signature.control_output.append(name)
                function.control_ret[name] = name
            for name, value in body.attrs.items():
                function.attr[name].CopyFrom(attr_codec.encode(value, ""))
        except (TypeError, ValueError) as error:
            body.ends.line.fail(str(error))
        nodes = [node for node in body.nodes.values() if node.op != "_Arg"]
        function.node_def.extend(self._node(body, node) for node in nodes)
        # TensorFlow merges equal calls of a stateless function, and an unknown op may have state.
        function.signature.is_stateful = any(not (s := self._signature(n.op, depth)) or s.is_stateful for n in nodes)
        self.graph.library.function.append(function)
        return Signature._of(function.signature)

    def _type_all(self, body: _Body, depth: int) -> None:
        """Type each node after its inputs. A Merge needs only one of them, which is what lets a loop start."""
        users: dict[str, list[_Node]] = collections.defaultdict(list)
        missing = {}
        for node in body.nodes.values():
            sources = {given.node for given in node.inputs if isinstance(given, Reference)}
            missing[node.name] = min(len(sources), 1) if node.op.endswith("Merge") else len(sources)
            for source in sources:
                users[source].append(node)
        ready = [node for node in body.nodes.values() if not missing[node.name]]
        while ready:
            node = ready.pop()
            self._type(body, node, depth)
            for user in users[node.name]:
                missing[user.name] -= 1
                if missing[user.name] == 0:
                    ready.append(user)

    def _dtype(self, body: _Body, given: Any) -> DType:
        if isinstance(given, Reference) and given.node in body.nodes and isinstance(given.port, int):
            return _output(body.nodes[given.node], given.port)[1]
        return given.dtype if isinstance(given, Tensor) else DType.unknown

    def _type(self, body: _Body, node: _Node, depth: int) -> None:
        signature, attrs = self._signature(node.op, depth), node.attrs
        slots = _slots(signature, node) if signature else [None] * len(node.inputs)
        for argument, given in zip(slots, node.inputs, strict=True):
            if argument and argument.type_attr and (dtype := self._dtype(body, given)):
                attrs.setdefault(argument.type_attr, dtype)
        for index, (argument, given) in enumerate(zip(slots, node.inputs, strict=True)):
            if not isinstance(given, Reference):
                wanted = argument and (attrs.get(argument.type_attr) if argument.type_attr else argument.dtype)
                tensor = node.line.constant(given, wanted if isinstance(wanted, DType) and wanted else None)
                literal = _Node(
                    node.line, f"{node.name}/{index}", "Const", attrs={"value": tensor, "dtype": tensor.dtype}
                )
                self._type(body, body.add(literal), depth)
                node.inputs[index] = Reference(literal.name, 0)
                if argument and argument.type_attr:
                    attrs.setdefault(argument.type_attr, tensor.dtype)
        if signature is None:
            return
        for argument in signature.inputs:
            if argument.number_attr or argument.type_list_attr:
                types = [
                    self._dtype(body, given) for slot, given in zip(slots, node.inputs, strict=True) if slot is argument
                ]
                attrs.setdefault(
                    argument.number_attr or argument.type_list_attr, len(types) if argument.number_attr else types
                )
        callee = attrs.get("f") or attrs.get("then_branch") or attrs.get("branches")
        callee = callee[0] if isinstance(callee, list) else callee
        called = self._signature(callee.name, depth) if isinstance(callee, attr_codec.FunctionRef) else None
        if called and "Tout" in signature.attr_types:
            attrs.setdefault("Tout", [output.dtype for output in called.outputs])
        plain = {name: tuple(value) if isinstance(value, list) else value for name, value in attrs.items()}
        node.outputs = signatures.expand(signature.outputs, {**signature.defaults, **plain})

    def _input(self, body: _Body, user: _Node, given: Any) -> str:
        if not isinstance(given, Reference):
            user.line.fail("this node is in a cycle, or reads a node that does not exist")
        if given.node not in body.nodes:
            user.line.fail(f"there is no node {given.node!r}.{suggest(given.node, body.nodes)}")
        source = body.nodes[given.node]
        if isinstance(given.port, str) or not body.name or source.op == "_Arg":
            return f"{given.node}:{given.port}" if given.port else given.node
        if not (label := _output(source, given.port)[0]):
            user.line.fail(f"{given.node!r} has no known output {given.port}")
        return f"{given.node}:{label}"

    def _node(self, body: _Body, node: _Node) -> Message:
        inputs = [*(self._input(body, node, given) for given in node.inputs), *(f"^{name}" for name in node.controls)]
        signature = self.known.get(node.op) or signatures.standard(node.op)
        try:
            proto = protos.NodeDef(name=node.name, op=node.op, input=inputs, device=node.device)
            for name, value in node.attrs.items():
                proto.attr[name].CopyFrom(
                    attr_codec.encode(value, signature.attr_types.get(name, "") if signature else "")
                )
        except (TypeError, ValueError, AttributeError, OverflowError, KeyError) as error:
            node.line.fail(f"an attribute or a name is not valid: {error}")
        return proto


def _output(node: _Node, port: int) -> tuple[str, DType]:
    for run in node.outputs or ():
        if 0 <= port < run.length:
            return f"{run.label}:{run.first_index + port}", run.dtype
        port -= run.length
    return "", DType.unknown


def _slots(signature: Signature, node: _Node) -> list[Argument | None]:
    """The argument that each input belongs to. Lists share the inputs that the single arguments leave."""
    lists = [argument for argument in signature.inputs if argument.number_attr or argument.type_list_attr]
    stated = {}
    for argument in lists:
        given = node.attrs.get(argument.number_attr or argument.type_list_attr)
        if isinstance(given, int | list):
            stated[argument] = given if isinstance(given, int) else len(given)
    spare = len(node.inputs) - (len(signature.inputs) - len(lists)) - sum(stated.values())
    share = spare // max(len(lists) - len(stated), 1)
    lengths = [stated.get(argument, share) if argument in lists else 1 for argument in signature.inputs]
    if min(lengths, default=0) < 0 or sum(lengths) != len(node.inputs):
        names = ", ".join(argument.name for argument in signature.inputs)
        node.line.fail(f"{node.op} takes ({names}), which {len(node.inputs)} inputs do not fit")
    return [argument for argument, length in zip(signature.inputs, lengths, strict=True) for _ in range(length)]
