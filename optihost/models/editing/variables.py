"""Adds, resizes and removes variables: in the graph, the saver, the collections, the object graph and the checkpoint."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from optihost.errors import InputError
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Tensor
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import forget_node_shapes, hold
from optihost.ir.graph.model_editor import IS_TRAINABLE, NEW_VARIABLE
from optihost.models import collections, objects
from optihost.models.editing.binding import open_reach, prune, rebind
from optihost.models.freezing.constants import Rewriter, overwrite
from optihost.models.freezing.handles import VARIABLE_OPS, Handles, Variable, Web, variable_nodes, variable_of
from optihost.models.freezing.object_functions import ObjectFunctions
from optihost.models.freezing.reach import Reach, scope_of
from optihost.models.freezing.saver import RESTORES, Saver, listed_tensors
from optihost.models.meta_graph import MetaGraph
from optihost.models.signatures import set_shape
from optihost.models.variables import with_assigned
from optihost.models.weights import loading, moving
from optihost.models.weights.loading import Weight

_HOLDER = "_added_variables"


def added(graph: Graph) -> dict[Node, tuple[str, bool]]:
    """The constants that stand for new variables, each with its name and whether it is trainable."""
    marked = (node for node in graph.nodes("Const") if NEW_VARIABLE in node.attrs)
    return {node: (node.attrs[NEW_VARIABLE], node.attrs[IS_TRAINABLE]) for node in marked}


def resized(graph: Graph) -> dict[str, Tensor]:
    source = graph._variable_source
    names = [name for name in source.names() if name in graph._assigned] if source and graph._assigned else []
    return {name: new for name in names if source and (new := graph._assigned[name]).shape != source.tensor(name).shape}


def add(meta: MetaGraph, checkpoint: Checkpoint | None, reads: Mapping[Node, tuple[str, bool]]) -> Revision:
    graph, keys = meta.graph, set(checkpoint.types if checkpoint else ())
    taken = keys | {variable_of(node)[1] for node in graph.nodes(*VARIABLE_OPS)}
    taken |= {node.variable.name for node in meta.objects.nodes} | graph._assigned.keys()
    numbers = (number for number in itertools.count() if loading.object_key(number, _HOLDER) not in keys)
    routes, weights = moving.find_routes(meta), dict[str, Weight]()
    for node, (name, is_trainable) in reads.items():
        assert node.tensor is not None
        if name not in weights:
            number = next(numbers)
            key = loading.object_key(number, _HOLDER) if meta.objects.nodes else name
            weights[name] = Weight(number, name, key, node.tensor, is_trainable and node.tensor.dtype.is_float)
        if name in taken or weights[name].tensor != node.tensor:
            raise InputError(f"cannot add the variable {name!r}: the model has, or has had, another of that name")
        if not routes.is_open(scope_of(node)):
            raise InputError(f"cannot add the variable {name!r}: the callers of {scope_of(node)} cannot all be changed")
    new = list(weights.values())
    ids = loading.add_objects(meta, new, _HOLDER) if meta.objects.nodes else {}
    moving.read_variables(meta, routes, {node: weights[name] for node, (name, _) in reads.items()}, new, ids)
    for node in reads:
        if node.function and not node.control_inputs:  # a write after the call has to wait for it
            node.function.add_control_result(node)
    records = loading.saved_records(meta, checkpoint, ids) if ids else {}
    for weight, index in ids.items():
        for listed in ("variables", "trainable_variables" if weight.is_trainable else "non_trainable_variables"):
            _append(meta.objects, listed, index)
    return _revised(meta, checkpoint, records, keys, {weight.key: weight.tensor for weight in new})


def _append(found: Message, attribute: str, index: int) -> None:
    """Add an object to a list of the root, such as `trainable_variables`, from which training takes its variables."""
    for child in found.nodes[0].children:
        listed = found.nodes[child.node_id]
        if child.local_name == attribute and listed.user_object.identifier == "trackable_list_wrapper":
            listed.children.add(node_id=index, local_name=str(len(listed.children)))


class _Uses:
    """Where some variables are used. Older releases of Keras 3 have a second copy of each, which counts too."""

    def __init__(self, meta: MetaGraph, checkpoint: Checkpoint | None, names: Collection[str]) -> None:
        self._meta, self.saver = meta, Saver(meta)
        self.functions = ObjectFunctions(meta, checkpoint, self.saver.origins)
        self.names: dict[Variable, str] = {("", name): name for name in names}
        self.names |= {copy: self.names[each] for copy, each in self.functions.copies.items() if each in self.names}
        self.nodes = [node for node in meta.graph.nodes(*VARIABLE_OPS) if variable_of(node) in self.names]
        self.objects = {
            index: self.names[each] for index, each in self.functions.variables.items() if each in self.names
        }

    def webs(self, reach: Reach) -> dict[Web, str]:
        webs = Handles(reach, variable_nodes(self._meta.graph), self.functions.bound, ()).webs
        return {web: self.names[each] for web in webs for each in web.variables if each in self.names}


def slots(meta: MetaGraph, checkpoint: Checkpoint | None, names: Collection[str]) -> list[str]:
    """The variables in which an optimizer keeps its state for these, such as Adam's moments."""
    listed = [slot for node in meta.objects.nodes for slot in node.slot_variables]
    if not (listed and names):
        return []
    uses = _Uses(meta, checkpoint, names)
    found = [slot.slot_variable_node_id for slot in listed if slot.original_variable_node_id in uses.objects]
    return [uses.functions.variables[index][1] for index in found if index in uses.functions.variables]


def resize(meta: MetaGraph, checkpoint: Checkpoint | None, tensors: Mapping[str, Tensor]) -> Revision:
    graph, uses = meta.graph, _Uses(meta, checkpoint, tensors)
    for variable, name in uses.names.items():
        if uses.saver.origins[variable].slice:
            raise InputError(f"cannot resize the variable {name!r}: it is one part of a partitioned variable")
    top = [node.name for node in graph.nodes(top_level=True)]
    webs = uses.webs(Reach(graph, top, meta.interface.functions))
    restoring = set(graph.downstream(graph.nodes(*RESTORES, top_level=True)))
    for node in uses.nodes:
        tensor = tensors[uses.names[variable_of(node)]]
        for user in node.users:
            if "Apply" in user.op:
                raise InputError(f"cannot resize {node.name!r}: the training op {user.name!r} is built for its shape")
            if user.op in ("Assign", "AssignVariableOp") and user not in restoring:  # its initializer
                graph.update(user, inputs=[node.output, graph.builder(user).constant(tensor)])
        graph.update(node, attrs={"shape": ShapeAttr(tensor.shape)})
    for web, name in webs.items():
        shape = tensors[name].shape if {uses.names.get(each) for each in web.variables} == {name} else None
        for function, index in web.arguments:
            function.update(variables={index: (tensors[name].dtype, ShapeAttr(shape))})
    for index, name in uses.objects.items():
        set_shape(meta.objects.nodes[index].variable.shape, tensors[name].shape)
    _forget_shapes(meta, uses.nodes, {function.name for web in webs for function, _ in web.arguments})
    assert checkpoint is not None
    assigned = with_assigned([meta], checkpoint)
    return _revised(meta, assigned, uses.functions.records, checkpoint.types, {})


def _forget_shapes(meta: MetaGraph, variables: list[Node], takers: set[str]) -> None:
    """Any shape behind a resized variable may be another now. Only the model's own inputs are sure to be as they were."""
    graph, found = meta.graph, meta.objects
    behind = list(graph.downstream(variables))
    called = graph.call_graph.reachable([*takers, *(name for node in behind for name in node.called_functions)])
    entries = [
        *(child.node_id for root in found.nodes[:1] for child in root.children),
        *objects.signatures(found).values(),
    ]
    outer = {name for index in entries for name in objects.functions_of(found.nodes[index])}
    for function in (graph.functions[name] for name in called if not graph.functions[name].is_generic):
        behind += function.nodes()
        if function.name not in outer:
            function._forget_shapes()
    forget_node_shapes(behind)
    # A layer's own function would go on asking for inputs of the old width.
    described = (found.concrete_functions.keys() & called) - outer - set(objects.resource_functions(found))
    stale = {name for name in described if objects.argument_specs(found, graph, name) != []}
    objects.remove(found, functions=stale)


def remove(meta: MetaGraph, checkpoint: Checkpoint | None, names: Collection[str]) -> Revision:
    assert checkpoint is not None
    graph, uses = meta.graph, _Uses(meta, checkpoint, names)
    gone, origins = uses.names.keys() & uses.saver.origins.keys(), uses.saver.origins
    held = {node.name for node in uses.nodes if node.function is None}

    def is_wanted(key: str, entry: Any) -> bool:
        return held.isdisjoint(collections.nodes_of(entry, graph))

    collections.keep(meta.proto, is_wanted)
    uses.saver.forget(gone)
    prune(meta, held)
    for web, name in uses.webs(open_reach(meta)).items():
        _drop_readers(web, name)
        if web.obstacle or not web.variables.keys() <= uses.names.keys():
            reason = web.obstacle or "a function takes it in the same place as one that stays"
            raise InputError(f"cannot remove the variable {name!r}: {reason}")
    reach = open_reach(meta)
    hold(graph, [*reach.roots, *map(graph.__getitem__, held)])
    Rewriter(reach, {}, meta.objects, may_copy=False).rewrite(list(uses.webs(reach)), uses.functions.bound)
    objects.remove(meta.objects, uses.objects)
    prune(meta)
    records = {index: each for index, each in uses.functions.records.items() if index not in uses.objects}
    keys = checkpoint.types.keys() - {place.key for variable in gone for place in origins[variable].places}
    keys |= {place.key for variable in origins.keys() - gone for place in origins[variable].places}
    return _revised(meta, checkpoint, records, keys & checkpoint.types.keys(), {})


def _drop_readers(web: Web, name: str) -> None:
    """Take out what is computed from a variable to no end. Raises InputError if its value still goes anywhere."""
    references = [node for nodes in web.variables.values() for node in nodes if node.gives_reference]
    reads = [*web.reads, *references]
    users = closure(reads, lambda node: (user for user in node.users if user not in web.writes))
    idle = [node for node in users if node not in reads]
    for node in (*idle, *reads):
        is_fetched = node.function is None and node.is_preserved
        feeds_a_write = node in idle and any(user in web.writes for user in node.users)
        if is_fetched or (node in idle and (node.op == "_Retval" or not node.is_pure or feeds_a_write)):
            user = next(iter(idle), node)
            place = f" in the function {user.function.name}" if user.function else ""
            raise InputError(f"cannot remove the variable {name!r}: {user.name!r}{place} still uses its value")
    for node in idle:
        overwrite(node, "NoOp", [], {})


def _revised(
    meta: MetaGraph,
    checkpoint: Checkpoint | None,
    records: dict[int, Message],
    kept: Collection[str],
    new: Mapping[str, Tensor],
) -> Revision:
    """The checkpoint for the object graph as it is now. The saver writes that graph too, from a constant of its own."""
    graph = meta.graph
    if meta.objects.nodes:
        objects.forget_classes(meta.objects)
        saved = Tensor(objects.checkpoint_graph(meta.objects, records))
        new = {**new, OBJECT_GRAPH_KEY: saved}
        for save in graph.nodes("SaveV2"):
            for entry, value in zip(listed_tensors(save), save.inputs[3:], strict=False):
                if entry.key == OBJECT_GRAPH_KEY:
                    constant = graph.builder(save).constant(saved)
                    graph.update(save, inputs=[constant if each == value else each for each in save.inputs])
    rebind(meta)
    return Revision(checkpoint, kept, new)
