"""Cuts one signature at its keys, or at tensors inside the functions that it calls, by giving it other ends."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, KeysView, Sequence

from optihost.errors import InputError, suggest
from optihost.hooks import Role
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import HANDLES
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.functions import Function
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import find_value, split_name
from optihost.models import signatures
from optihost.models.meta_graph import MetaGraph
from optihost.models.simplifying import simplify
from optihost.models.wording import listed
from optihost.ops.facts import known_sizes
from optihost.pipeline.task import Task

_MARK = "optihost_cut"
_READS = ("Const", "ReadVariableOp")


def inner_names(meta: MetaGraph) -> list[str]:
    """The inputs and outputs that only a cut can give. A node of the top level keeps its own meaning."""
    names = (*meta.named.inputs, *meta.named.outputs) if meta.signatures else ()
    return [name for name in names if split_name(name)[0] not in meta.graph]


def cut(meta: MetaGraph, task: Task) -> None:
    """Cut the one signature that is left. The names that become its keys leave `meta.named`."""
    graph, named, inner = meta.graph, meta.named, inner_names(meta)
    [(name, signature)] = meta.signatures.items()
    old = {key: spec.name for key, spec in (signature.inputs | signature.outputs).items()}
    cuts = [each.removesuffix(":0") for each in named.inputs if each in inner]
    ends = [each.removesuffix(":0") for each in named.outputs if each in inner]
    meta.named = rest = dataclasses.replace(
        named,
        inputs=tuple(each for each in named.inputs if each not in inner),
        outputs=tuple(each for each in named.outputs if each not in inner),
    )
    fetched = [spec.name for spec in signature.outputs.values()]
    written = {each.removesuffix(":0"): each for each in inner}
    values = _expose(meta, fetched, {key: each for key, each in written.items() if key not in old}, list(old), task)
    values |= {key: find_value(graph, tensor, "tensor") for key, tensor in old.items()}
    feeds = {key: find_value(graph, spec.name, "input") for key, spec in signature.inputs.items()}
    for key in (key for key in cuts if key not in feeds):
        feeds[key] = values[key] = _feed(values[key])
    fetches = {key: values[key] for key in (ends if named.outputs else signature.outputs)}
    roots = [*(value.node for value in fetches.values()), *(graph[split_name(each)[0]] for each in rest.outputs)]
    needed = graph.upstream(roots)
    if idle := [key for key in cuts if feeds[key].node not in needed and key not in signature.inputs]:
        raise InputError(f"no output depends on the input {idle[0]!r}")
    definition = meta.proto.signature_def[name]
    for infos, chosen in ((definition.inputs, feeds), (definition.outputs, fetches)):
        infos.clear()
        for key, value in chosen.items():
            if value.node in needed or key in cuts:
                infos[key].name, infos[key].dtype = value.name, int(value.dtype)
                signatures.set_shape(infos[key].tensor_shape, value.shape)


def _expose(
    meta: MetaGraph, fetched: list[str], names: dict[str, str], keys: list[str], task: Task
) -> dict[str, Value]:
    """Bring inner tensors to the top level, by marking each with a node and inlining the calls around it.

    `names` gives each new key as it was written, where ":0" says that it is no layer.
    """
    graph = meta.graph
    if not names:
        return {}
    top = graph.upstream(graph[split_name(name)[0]] for name in fetched)
    functions = graph.call_graph.reachable(name for node in top for name in node.called_functions)
    nodes = [*top, *(node for name in functions for node in graph.functions[name].nodes())]
    found = {name: _find(written, nodes, keys) for name, written in names.items()}
    meta.notes += [
        f"Cut at the tensor {v.name!r} for {n!r}." for n, v in found.items() if split_name(n)[0] != v.node.name
    ]
    marks = {name: f"{_MARK}_{index}_" for index, name in enumerate(names)}
    for name, value in found.items():
        graph.reroute(value, graph.builder(value.node).Identity(value, name=marks[name]), same_values=True)
    task = task.planned()
    simplify(meta, task, [*task.plan.all_for(Role.PRUNES), *task.plan.all_for(Role.INLINES, all=True)])
    exposed = {}
    for name, mark in marks.items():
        copies = [node for node in graph.nodes("Identity") if node.name.startswith(mark)]
        if not copies:
            raise InputError(f"cannot cut at {name!r}: the signature's outputs do not depend on it")
        if any(node.function or node.loop_depth for node in copies):
            raise InputError(f"cannot cut at {name!r}: it is inside a loop, a branch or a compiled function")
        if len(copies) > 1:
            raise InputError(f"cannot cut at {name!r}: its function is called {len(copies)} times")
        graph.update(copies[0], name=next(_free_names(graph, "cut")), same_values=True)
        exposed[name] = copies[0].output
    return exposed


def _free_names(graph: Graph, base: str) -> Iterator[str]:
    return (name for name in (f"{base}_{count}" for count in itertools.count()) if name not in graph)


def _find(name: str, nodes: Sequence[Node], keys: list[str]) -> Value:
    """The tensor with this name or that the layer of this name gives, or else the one whose name ends so."""
    base, port = split_name(name)
    values = [value for node in nodes if node.name == base for value in node.outputs if value.port == (port or 0)]
    if port is None:
        values += [value for layer in _layers(base, nodes) for value in _leaving(layer)]
    if not any(map(_is_tensor, values)):
        ending = [node for node in nodes if node.name.endswith(f"/{base}")]
        values = [value for node in ending for value in node.outputs if value.port == (port or 0)]
    values = list(filter(_is_tensor, values))
    if len(values) > 1:
        choices = listed(sorted({f"{value.node.name}:{value.port}" for value in values}), 8)
        raise InputError(f"{name!r} could be any of {len(values)} tensors: {choices}")
    if not values:
        scopes = {part for node in nodes for part in node.name.split("/")[:-1]}
        hint = suggest(base, [*keys, *sorted(scopes - {base}), *(node.name for node in nodes)])
        raise InputError(
            f"{name!r} is not in the graph, in a function that the signature calls, or among its keys.{hint}"
        )
    return values[0]


def _is_tensor(value: Value) -> bool:
    return bool(value.dtype) and value.dtype not in HANDLES


def _leaving(layer: set[Node]) -> list[Value]:
    given = [value for node in layer if node.op not in _READS for value in node.outputs]
    return [value for value in given if not layer.issuperset(value.users)]


def _layers(name: str, nodes: Sequence[Node]) -> list[set[Node]]:
    """The nodes of each scope that may be a call of the layer with this name."""
    parts = [re.escape(part) for part in name.split("/")]
    if _numbers_every_scope(nodes) and (found := _scopes("/".join(rf"{part}_\d+" for part in parts), nodes)):
        return found
    # A scope that is taken gets a number. So `dense_1` may be the second call of `dense`, and the layer be in `dense_1_1`.
    may_be_taken = re.search(r"_\d+$", name)
    return _scopes("/".join(parts) + (r"(_\d+)?" if may_be_taken else ""), nodes)


def _scopes(pattern: str, nodes: Sequence[Node]) -> list[set[Node]]:
    """The nodes under each scope that ends so. The scope of one op, which has that op's name, is no layer."""
    names, ending = {(node.function, node.name) for node in nodes}, re.compile(rf"(?:^|/){pattern}(?=/)")
    scopes: dict[tuple[Function | None, str], set[Node]] = {}
    for node in nodes:
        if (match := ending.search(node.name)) and (scope := (node.function, node.name[: match.end()])) not in names:
            scopes.setdefault(scope, set()).add(node)
    return list(scopes.values())


def _numbers_every_scope(nodes: Sequence[Node]) -> bool:
    """Older releases of Keras 3 put the ops of `dense` in `dense_1`, and those of `dense_1` in `dense_1_2`.

    That shows in the variables, which keep their layers' names.
    """
    layers = {node.name.split("/")[-2] for node in nodes if node.op == "VarHandleOp" and "/" in node.name}
    scopes = {part for node in nodes if node.function for part in node.name.split("/")[:-1]}
    numbered = {match[1] for scope in scopes if (match := re.fullmatch(r"(.+)_\d+", scope))}
    return layers <= numbered and not layers <= scopes


def _feed(value: Value) -> Value:
    """Put a placeholder of the inferred shape in a tensor's place."""
    graph = value.node.graph
    with graph._trusting_variables():
        fresh = graph.builder().Placeholder(dtype=value.dtype, shape=ShapeAttr(known_sizes(value.shape)))
    graph.reroute(value, fresh, same_values=True)
    # A function depends on all of its reads and loops before it returns, which would keep what has just been cut off.
    replaced = graph.upstream([value.node])
    for node in {user for source in replaced for user in source.control_users if user not in replaced}:
        control_inputs = [
            other for other in node.control_inputs if other not in replaced or _is_still_used(other, replaced)
        ]
        graph.update(node, control_inputs=control_inputs, same_values=True)
    return fresh


def _is_still_used(node: Node, replaced: KeysView[Node]) -> bool:
    """Whether its value reaches anything beyond the cut."""
    return any(user not in replaced for user in closure([node], lambda each: each.users if each in replaced else ()))
