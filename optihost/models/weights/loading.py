"""Makes new variables known to both loaders: the saver restores them for serving, and the object graph for Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optihost.io.formats import protos
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import find_node, find_value
from optihost.models import collections, objects
from optihost.models.freezing.reach import Reach, scope_of
from optihost.models.freezing.saver import Origin, listed_tensors, relist
from optihost.models.meta_graph import MetaGraph
from optihost.models.signatures import set_shape
from optihost.models.weights.passing import Routes

_HOLDER = "_frozen_weights"
_VALUE = "VARIABLE_VALUE"
_BUNDLE_FORMAT = 2


@dataclass(frozen=True, eq=False)
class Weight:
    number: int
    name: str
    """The variable's."""
    key: str
    """What the checkpoint has it under."""
    tensor: Tensor
    is_trainable: bool = False


def object_key(number: int, holder_name: str = _HOLDER) -> str:
    return f"{holder_name}/{number}/.ATTRIBUTES/{_VALUE}"


def add_objects(meta: MetaGraph, weights: Sequence[Weight], holder_name: str = _HOLDER) -> dict[Weight, int]:
    """Add a variable to the object graph for each weight, under one child of the root. Returns their ids."""
    nodes, ids = meta.objects.nodes, {}
    holder = next((child.node_id for child in nodes[0].children if child.local_name == holder_name), len(nodes))
    if holder == len(nodes):
        nodes.add(user_object=objects.PLAIN_OBJECT)
        nodes[0].children.add(node_id=holder, local_name=holder_name)
    # A function refers to its variables only weakly, and may outlive the model that `tf.saved_model.load` gave.
    for node in nodes:
        if objects.functions_of(node) and all(child.node_id != holder for child in node.children):
            node.children.add(node_id=holder, local_name=holder_name)
    for weight in weights:
        ids[weight] = len(nodes)
        nodes[holder].children.add(node_id=len(nodes), local_name=str(weight.number))
        variable = nodes.add(variable={"dtype": int(weight.tensor.dtype), "name": weight.name}).variable
        variable.trainable = weight.is_trainable
        set_shape(variable.shape, weight.tensor.shape)
    return ids


def saved_records(meta: MetaGraph, old: Checkpoint | None, ids: Mapping[Weight, int]) -> dict[int, Message]:
    """What the checkpoint holds of each object, the new weights included."""
    records = objects.match_checkpoint(meta.objects, objects.read_saved(old)) if old else {}
    record = protos.message_class("TrackableObjectGraph.TrackableObject")
    for weight, index in ids.items():
        records[index] = record(attributes=[{"name": _VALUE, "full_name": weight.name, "checkpoint_key": weight.key}])
    return records


def compact_objects(meta: MetaGraph, old: Checkpoint | None, ids: Mapping[Weight, int]) -> bytes:
    """Drop the objects that freezing has emptied. Returns the checkpoint's object graph for the rest."""
    records = saved_records(meta, old, ids)
    renumbered = objects.compact(meta.objects)
    kept = {renumbered[index]: each for index, each in records.items() if index in renumbered}
    return objects.checkpoint_graph(meta.objects, kept)


def find_save(meta: MetaGraph, routes: Routes) -> Node | None:
    """An op of the saver that can write more tensors."""
    saves = Reach(meta.graph, meta.present([meta.proto.saver_def.save_tensor_name])).nodes("SaveV2")
    return next((node for node in saves if listed_tensors(node) and routes.is_open(scope_of(node))), None)


def add_to_saver(
    meta: MetaGraph,
    variables: Mapping[Weight, Value],
    save: Node | None,
    handles: Mapping[str, Mapping[Weight, Value]],
) -> None:
    """Have the variables restored and saved. `save` is what `find_save` gave."""
    graph, saver = meta.graph, meta.proto.saver_def
    build, has_saver = graph.builder(), bool(meta.present([saver.restore_op_name]))
    # Without a saver, a loader makes one for the variables in the collection. One of ours would stop that.
    is_implicit = not has_saver and bool(collections.entries(meta.proto, "variables"))
    if has_saver:
        path = find_value(graph, saver.filename_tensor_name, "saver's path")
    else:
        path = build.PlaceholderWithDefault(build.constant(b"model", name="save/default"), **_PATH)
    keys = build.constant([weight.key for weight in variables], DType.string, name="save/keys")
    slices = build.constant([""] * len(variables), DType.string, name="save/slices")
    types = [weight.tensor.dtype for weight in variables]
    restored = build.node("RestoreV2", path, keys, slices, dtypes=types, name="save/RestoreV2").outputs
    assignments = [
        build.node("AssignVariableOp", handle, value, name=f"{weight.name}/Assign")
        for (weight, handle), value in zip(variables.items(), restored, strict=True)
    ]
    reads = [] if has_saver and meta.objects.nodes else _read_all(variables, None)
    if not meta.objects.nodes:
        _add_to_collection(meta, variables, assignments, reads)
    if save is not None:
        tensors = [*save.inputs[3:], *_read_all(handles[scope_of(save)], save)]
        entries = [*listed_tensors(save), *(Origin(weight.key) for weight in variables)]
        relist(save, entries, tensors, [value.dtype for value in tensors])
    if has_saver:
        restore = find_node(graph, saver.restore_op_name, "saver's restore op")
        graph.update(restore, control_inputs=[*restore.control_inputs, *assignments], same_values=True)
    elif not is_implicit:
        saved = build.node("SaveV2", path, keys, slices, reads, name="save/SaveV2")
        saver.filename_tensor_name, saver.version = path.name, _BUNDLE_FORMAT
        saver.save_tensor_name = build.Identity(path, name="save/control_dependency", after=[saved]).name
        saver.restore_op_name = build.node("NoOp", name="save/restore_all", after=assignments).name


_PATH = {"name": "save/filename", "shape": ShapeAttr(())}


def _read_all(handles: Mapping[Weight, Value], beside: Node | None) -> list[Value]:
    build = next(iter(handles.values())).node.graph.builder(beside and beside.function)
    return [
        build.ReadVariableOp(handle, dtype=weight.tensor.dtype, name=f"{weight.name}/saved")
        for weight, handle in handles.items()
    ]


def _add_to_collection(
    meta: MetaGraph, handles: Mapping[Weight, Value], assignments: list[Node], reads: list[Value]
) -> None:
    """`tf.saved_model.load` gives a TF1 model variables of its own only if they are listed here."""
    definition = protos.message_class("VariableDef")
    for (weight, handle), assignment, read in zip(handles.items(), assignments, reads, strict=True):
        names = {"variable_name": handle.name, "initializer_name": assignment.name, "snapshot_name": read.name}
        entry = definition(**names, is_resource=True, trainable=weight.is_trainable).SerializeToString()
        for key in ("variables", "trainable_variables") if weight.is_trainable else ("variables",):
            meta.proto.collection_def[key].bytes_list.value.append(entry)
