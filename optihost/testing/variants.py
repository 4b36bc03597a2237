"""Variants of an example graph, each with one thing in it that a careless optimizer forgets."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from optihost.io.formats import protos
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.protos import Message
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import find_value, split_name

_PREFIX = "conformance"
GUARD = f"{_PREFIX}/ok"
"""A bool placeholder that an Assert reads. Whatever depended on that Assert must still do so."""

_COPIES = 4
_MAX_NODES = 16


@dataclass(frozen=True)
class Variant:
    kind: str
    description: str
    data: bytes
    inputs: list[str]
    outputs: list[str]
    aliases: dict[str, str] = field(default_factory=dict)
    """For each new input, the tensor of the example whose value suits it."""


def touched(before: Graph, after: Graph) -> list[Node]:
    """The top-level nodes that the optimizer removed or changed, then those that they read."""
    changed = [
        n for n in before.nodes(top_level=True) if n.name not in after or after[n.name].to_proto() != n.to_proto()
    ]
    read = [value.node for node in changed for value in node.inputs]
    return list(dict.fromkeys([*changed, *read]))[:_MAX_NODES]


def derive(example: Graph, nodes: list[Node], inputs: list[str], outputs: list[str]) -> Iterator[Variant]:
    """`inputs` and `outputs` are the example's own, and `nodes` those that the variants should be about."""
    fed = {split_name(name)[0] for name in inputs}
    data = example.to_bytes()
    for node in nodes:
        if node.name in fed or node.loop_depth or node.gives_reference:
            continue
        label = f"{node.op} {node.name!r}"
        for value in node.outputs[:2]:
            if value.dtype in HANDLES:
                continue
            yield Variant("preserved nodes", f"{label} is fetched too", data, inputs, [*outputs, value.name])
            if node.users:
                aliases = {value.name: value.name}
                yield Variant("preserved nodes", f"{label} is fed", data, [*inputs, value.name], outputs, aliases)
            graph = example.copy()
            user = graph.builder().node("Identity", find_value(graph, value.name, ""), name=f"{_PREFIX}/user")
            yield Variant("shared values", f"{label} has another user", graph.to_bytes(), inputs, [*outputs, user.name])
        if node.op != "Merge":  # which may run before its control inputs have
            yield from _guarded(example, node.name, label, inputs, outputs)
    if function := _in_function(example, inputs, outputs):
        yield function


def _guarded(example: Graph, name: str, label: str, inputs: list[str], outputs: list[str]) -> Iterator[Variant]:
    graph = example.copy()
    build, node = graph.builder(), graph[name]
    flag = build.node("Placeholder", name=GUARD, dtype=DType.bool, shape=()).output
    guard = build.node("Assert", flag, [flag], name=f"{_PREFIX}/assert")
    graph.update(node, control_inputs=[*node.control_inputs, guard])
    yield Variant("control edges", f"{label} depends on an Assert", graph.to_bytes(), [*inputs, GUARD], outputs)
    dependent = build.constant(1.0, name=f"{_PREFIX}/dependent", after=[node]).node
    description = f"{label} depends on an Assert, and another node depends on it"
    yield Variant("control edges", description, graph.to_bytes(), [*inputs, GUARD], [*outputs, dependent.name])


def _in_function(example: Graph, inputs: list[str], outputs: list[str]) -> Variant | None:
    """The example twice, with the same names: at the top level, and in the body of a function that is called there."""
    arguments = [find_value(example, name, "input") for name in inputs]
    results = [find_value(example, name, "output") for name in outputs if example[split_name(name)[0]].outputs]
    body = [n for n in example.nodes(top_level=True) if not (n.op == "Placeholder" and n.output in arguments)]
    if any(n.loop_depth or n.gives_reference or n.op == "Placeholder" or not example.signature(n.op) for n in body):
        return None
    proto = protos.FunctionDef()
    proto.signature.name = f"{_PREFIX}_body"
    proto.signature.is_stateful = not all(node.is_pure for node in body)
    names = {value: f"{_PREFIX}_in{index}" for index, value in enumerate(arguments)}
    for value, name in names.items():
        proto.signature.input_arg.add(name=name, type=int(value.dtype))
    # In a function, an input names the producer's output argument and a place in it.
    names = {v: f"{node.name}:{node._form.output_label(v.port)}" for node in body for v in node.outputs} | names
    for node in body:
        copy = proto.node_def.add()
        copy.CopyFrom(node.to_proto())
        copy.attr.pop("_class", None)
        controls = [f"^{other.name}" for other in node.control_inputs if other in body]
        copy.input[:] = [*(names[value] for value in node.inputs), *controls]
    for index, value in enumerate(results):
        proto.signature.output_arg.add(name=f"out{index}", type=int(value.dtype))
        proto.ret[f"out{index}"] = names[value]
    graph = example.copy()
    call = graph.builder().node(
        "StatefulPartitionedCall" if proto.signature.is_stateful else "PartitionedCall",
        [find_value(graph, name, "input") for name in inputs],
        name=f"{_PREFIX}/call",
        f=graph.functions.add(proto).name,
        Tout=[value.dtype for value in results],
    )
    description = "the example is also a function's body"
    return Variant("function bodies", description, graph.to_bytes(), inputs, [*outputs, call.name])


def repeated(example: Graph, inputs: list[str], outputs: list[str]) -> Variant:
    """Several copies side by side, so that an optimizer has an order to choose and names to keep apart."""
    proto = example.to_proto()
    prefixes = [f"copy{number}/" for number in range(1, _COPIES)]
    for prefix in prefixes:
        proto.node.extend(_prefixed(node, prefix) for node in example.to_proto().node)
    aliases = {prefix + name: name for prefix in prefixes for name in inputs}
    fetched = [prefix + name for prefix in ("", *prefixes) for name in outputs]
    description = f"there are {_COPIES} copies of the example"
    return Variant("several matches", description, proto.SerializeToString(), [*inputs, *aliases], fetched, aliases)


def _prefixed(node: Message, prefix: str) -> Message:
    node.name = prefix + node.name
    node.input[:] = [f"^{prefix}{name[1:]}" if name.startswith("^") else prefix + name for name in node.input]
    node.attr.pop("_class", None)
    if "frame_name" in node.attr:
        node.attr["frame_name"].s = prefix.encode() + node.attr["frame_name"].s
    return node
