"""Makes a function, or a graph of its own, of a region."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from optihost.errors import EditError
from optihost.io.formats.attrs import FunctionRef, ShapeAttr
from optihost.io.formats.protos import Message
from optihost.ir.graph import guards, wiring
from optihost.ir.graph.handles import Node
from optihost.kernels import tables as c
from optihost.ops.facts import known_sizes

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph
    from optihost.ir.graph.regions import Region


def outline(region: "Region", name: str, op: str | None, rule: str, attrs: Mapping[str, Any]) -> Node | None:
    graph, store = region.graph, region.graph._store
    impure, inputs = region._impure(), region._inputs()
    is_stateful = any(node.is_stateful for node in impure)
    op, function_attr = _holder(graph, op, is_stateful)
    signature = store.signature(op)
    assert signature is not None
    if not all(inputs.values()) or not all(map(can_move, impure)) or (is_stateful and not signature.is_stateful):
        return None
    if graph._counter.profile and not graph._counter.profile.allows(op):
        return None
    reads = [*inputs, *((node.row, c.CONTROL) for node in region.control_inputs)]
    if not all(guards.allow_reads(graph, row, reads, True) for row in dict.fromkeys(row for row, _ in region._outputs)):
        return None
    with graph.rewrite(rule, Node(graph, int(region._working[-1]))) as allowed:
        if not allowed:
            return None
        build = region.builder()
        places, controls = {output: index for index, output in enumerate(inputs)}, _must_run(region, impure)
        function = graph.functions._define(name, region._rows, list(inputs.values()), places, region._outputs, controls)
        described: dict[str, Any] = {
            signature.inputs[0].type_list_attr: tuple(inputs.values()),
            signature.outputs[0].type_list_attr: tuple(value.dtype for value in region.outputs),
            function_attr: FunctionRef(function.name),
        }
        call = build.node(op, region.inputs, name=function.name, **described, **attrs)
        graph._inference.carry_over(call.row, region._outputs)
        region._replace(call, (), rule, is_moved=True)
    return call


def can_move(node: Node) -> bool:
    """Whether a node that is not pure does the same in a function of its own."""
    return node.is_movable and not node.has_memory


def _holder(graph: "Graph", op: str | None, is_stateful: bool) -> tuple[str, str]:
    """The op of the new node, and its attribute for the function."""
    if op is None:
        return "StatefulPartitionedCall" if is_stateful else "PartitionedCall", "f"
    declared, signature = graph._store.custom_ops.get(op), graph.signature(op)
    if declared and declared.region and signature and signature.attr_types.get(declared.region) == "func":
        ends = [[bool(end.type_list_attr) for end in side] for side in (signature.inputs, signature.outputs)]
        if ends == [[True], [True]]:
            return op, declared.region
    raise EditError(f"{op!r} is not an op that holds a region. Declare optihost.Region.op({op!r}) in optihost_ops.")


def _must_run(region: "Region", impure: list[Node]) -> list[int]:
    """The nodes that touch state, and those that have control users outside."""
    leaving = region.graph._store.edges[region._leaving()]
    controls = leaving[leaving[:, c.PORT] == c.CONTROL, c.SOURCE].tolist()
    return [
        *(node.row for node in impure),
        *sorted(controls),
        *(row for row, ports in region._named.items() if not ports),
    ]


def as_graph(region: "Region") -> "Graph":
    graph, store = region.graph, region.graph._store
    result = type(graph)(custom_ops=store.custom_ops.values())
    build, inputs = result.builder(), region._inputs()
    names: dict[wiring.Output, str] = {}
    for index, (output, dtype) in enumerate(inputs.items()):
        dims = known_sizes(graph._value(*output).shape)
        names[output] = build.node("Placeholder", name=f"input_{index}", dtype=dtype, shape=ShapeAttr(dims)).name
    proto = result.to_proto()
    proto.versions.producer = graph.producer
    taken = {*names.values(), *(f"output_{index}" for index in range(len(region.outputs)))}
    own = {row: store.name(row) for row in region._rows.tolist()}
    for row in [row for row, name in own.items() if name in taken]:
        while own[row] in taken or store.find(own[row], store.view.nodes[row, c.SCOPE]) != c.NONE:
            own[row] += "_"

    def spelled(row: int, port: int) -> str:
        return f"{own[row]}:{port}" if row in own else names[row, port]

    for row in own:
        node = _add(proto, Node(graph, row).to_proto(), own[row])
        node.input.extend(spelled(*source) for source in store.sources(row))
        node.input.extend(f"^{own[other]}" for other in wiring.controls(store, row) if other in own)
    controls = [f"^{own[row]}" for row in dict.fromkeys(_must_run(region, region._impure()))]
    for index, value in enumerate(region.outputs):
        end = proto.node.add(
            name=f"output_{index}", op="Identity", input=[spelled(value.node.row, value.port), *controls]
        )
        end.attr["T"].type = int(value.dtype)
    if called := [name for node in region._impure() for name in node.called_functions]:
        proto.library.function.extend(graph.functions[name].to_proto() for name in graph.call_graph.reachable(called))
    return type(graph).load(proto, store.custom_ops.values())


def _add(proto: Message, node: Message, name: str) -> Message:
    node.name = name
    node.ClearField("input")
    node.attr.pop("_class", None)
    proto.node.append(node)
    return proto.node[-1]
