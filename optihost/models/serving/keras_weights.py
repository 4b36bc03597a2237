"""Repairs what `tf.saved_model.save` makes of a Keras 3 model, which a server answers with "Could not find variable".

Keras hands the saver a copy of each weight. So a server restores the copies, and the signatures read the weights
themselves, which nothing has filled. Only `tf.saved_model.load` runs such a model, because it does not use that saver.
"""

from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import split_name
from optihost.models import collections
from optihost.models.meta_graph import MetaGraph
from optihost.models.wording import counted


def repair(meta: MetaGraph) -> None:
    saver = meta.proto.saver_def
    if meta.objects.nodes and (copies := save_originals(meta.graph, saver.restore_op_name, saver.save_tensor_name)):
        collections.keep(meta.proto, lambda _, entry: copies.isdisjoint(collections.nodes_of(entry, meta.graph)))
        meta.notes.append(
            f"Repaired the saver, which left {counted(len(copies), 'variable')} of Keras 3 without a value in a server."
        )


def save_originals(graph: Graph, restore_op: str, save_op: str) -> set[str]:
    """Have a saver's two calls take each weight in place of its copy. Returns the names of the copies."""
    calls = [graph[name] for name, _ in map(split_name, (restore_op, save_op)) if name in graph]
    if len(calls) != 2 or not all(each.call for each in calls):
        return set()
    restored = dict.fromkeys(calls[0].inputs)
    copies: dict[Value, Value] = {}
    for value in restored:
        if (original := _copied_from(value, calls)) is not None and original not in restored:
            copies.setdefault(original, value)
    originals = {copy: original for original, copy in copies.items()}
    for call in calls if originals else ():
        graph.update(call, inputs=[originals.get(value, value) for value in call.inputs])
    return {copy.node.name for copy in originals}


def _copied_from(handle: Value, saver: list[Node]) -> Value | None:
    """The variable whose value this one starts with, unless some function other than the saver's is given this one."""
    if handle.node.op != "VarHandleOp" or any(user.call and user not in saver for user in handle.users):
        return None
    writes = [user for user in handle.users if user.op == "AssignVariableOp"]
    if len(writes) != 1:
        return None
    source = writes[0].inputs[1]
    while source.node.op in ("Identity", "ReadVariableOp"):
        source = source.node.inputs[0]
    return source if source.node.op == "VarHandleOp" else None
