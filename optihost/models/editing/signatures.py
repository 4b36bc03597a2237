"""Writes a changed signature for both loaders: a server runs top-level nodes, and `tf.saved_model.load` a function."""

import copy
from collections.abc import Mapping

from optihost.errors import InputError
from optihost.io.formats import protos
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.ir.graph.handles import Value
from optihost.ir.graph.model_editor import SignatureEditor
from optihost.models import objects
from optihost.models.freezing.handles import variable_of
from optihost.models.freezing.object_functions import ObjectFunctions
from optihost.models.freezing.saver import Saver
from optihost.models.meta_graph import MetaGraph
from optihost.models.serving.methods import add_object
from optihost.models.signatures import dims, set_shape
from optihost.ops.facts import Shape


def declare(meta: MetaGraph, name: str, signature: SignatureEditor, shapes: Mapping[Value, Shape]) -> None:
    """Rewrite the SignatureDef. A tensor that it had stays as it was declared, unless `shapes` has it."""
    definition = meta.proto.signature_def[name]
    old = copy.deepcopy(definition)
    if not all(info.name for info in (*old.inputs.values(), *old.outputs.values())):
        raise InputError(f"the signature {name!r} has a sparse or composite tensor, so it cannot be changed")
    for field in ("inputs", "outputs", "defaults"):
        definition.ClearField(field)
    for side, ends in zip(("inputs", "outputs"), signature._ends, strict=True):
        old_keys = {value: key for key, value in ends.original.items()}
        for key, value in ends.items():
            info = getattr(definition, side)[key]
            if value in old_keys and value not in shapes:
                info.CopyFrom(getattr(old, side)[old_keys[value]])
            else:
                info.name, info.dtype = value.name, int(value.dtype)
                set_shape(info.tensor_shape, shapes.get(value, value.declared_shape))
            if side == "inputs" and old_keys.get(value, "") in old.defaults:
                definition.defaults[key].CopyFrom(old.defaults[old_keys[value]])


def outline(
    meta: MetaGraph, checkpoint: Checkpoint | None, name: str, signature: SignatureEditor, passed: Mapping[Value, int]
) -> None:
    """Move a signature's top-level nodes into a new function, which both loaders then call.

    `passed` has the object for each tensor that a top-level call was given before the optimizer ran.
    """
    graph, definition = meta.graph, meta.proto.signature_def[name]
    if invalid := [key for key in signature.inputs if not key.isidentifier()]:
        raise InputError(f"cannot name an input {invalid[0]!r}: tf.saved_model.load needs a Python name")
    ids = _variable_objects(meta, checkpoint) | {value: each for value, each in passed.items() if value.node.is_alive}
    nodes = signature._nodes(frozenset(value.node for value in ids))
    for node in nodes:
        if not node.inputs and any(value.dtype is DType.resource for value in node.outputs):
            raise InputError(f"the signature {name!r} uses {node.name!r}, which tf.saved_model.load has no object for")
    # The loader lays the arguments and the results out by their sorted keys.
    taken, given = ([ends[key] for key in sorted(ends)] for ends in signature._ends)
    captured = [value for value in dict.fromkeys(each for node in nodes for each in node.inputs) if value in ids]
    shapes = [dims(definition.inputs[key].tensor_shape) for key in sorted(definition.inputs)]
    function = graph.functions.define(
        f"signature_{name}",
        nodes,
        [*taken, *captured],
        given,
        control_results=[node for node in nodes if node.is_stateful and not node.is_pure],
        shapes=[*map(ShapeAttr, shapes), *(ShapeAttr(None) for _ in captured)],
    )
    handles = {index: each.node for index, each in enumerate(captured, len(taken)) if each.node.op == "VarHandleOp"}
    function.update(variables={index: (node.attrs["dtype"], node.attrs["shape"]) for index, node in handles.items()})
    types = [value.dtype for value in given]
    call = graph.builder().node("StatefulPartitionedCall", [*taken, *captured], f=function.name, Tout=types)
    for key, value in zip(sorted(definition.outputs), call.outputs, strict=True):
        definition.outputs[key].name = value.name
    objects.drop_signatures(meta.objects, [name])
    specs = (_specs(infos) for infos in (definition.inputs, definition.outputs))
    add_object(meta.objects, name, function.name, next(specs), next(specs), [ids[value] for value in captured])


def _variable_objects(meta: MetaGraph, checkpoint: Checkpoint | None) -> dict[Value, int]:
    found = ObjectFunctions(meta, checkpoint, Saver(meta).origins).variables
    ids = {variable: index for index, variable in found.items()}
    handles = meta.graph.nodes("VarHandleOp", top_level=True)
    return {node.output: ids[variable_of(node)] for node in handles if variable_of(node) in ids}


def _specs(infos: Message) -> dict[str, Message]:
    spec = protos.message_class("TensorSpecProto")
    return {key: spec(dtype=infos[key].dtype, shape=infos[key].tensor_shape) for key in sorted(infos)}
