"""Makes a meta graph of a GraphDef and a checkpoint, by finding the graph's saver or giving it one."""

import re
from collections import defaultdict

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Checkpoint
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import find_node
from optihost.models import objects
from optihost.models.freezing.handles import VARIABLE_OPS, variable_of
from optihost.models.freezing.reach import Reach
from optihost.models.freezing.saver import RESTORES, Origin, listed_tensors
from optihost.models.meta_graph import MetaGraph, MetaGraphDef

_PART = re.compile(r"(.+)/part_(\d+)")


def with_saver(graph: Graph, checkpoint: Checkpoint, restore_op: str | None = None) -> MetaGraph:
    """Unless its restore op is named, the saver is the first that fits the checkpoint, or else a new one."""
    candidates = [find_node(graph, restore_op, "restore op")] if restore_op else _restore_ops(graph)
    found = ((node, Reach(graph, [node.name]).nodes(*RESTORES)) for node in candidates)
    restore, readers = next(
        (each for each in found if each[1] and (restore_op or _fits(each[1], checkpoint))), None
    ) or _add_saver(graph, checkpoint)
    # In a TF2 graph, the restore op is a call that takes the path first.
    path = (readers[0] if readers[0].function is None else restore).inputs[0].name
    saver = {"restore_op_name": restore.name, "filename_tensor_name": path, "save_tensor_name": path}
    return MetaGraph(MetaGraphDef(saver_def=saver), graph)


def _restore_ops(graph: Graph) -> list[Node]:
    groups = [node for node in graph.nodes("NoOp", top_level=True) if node.name.endswith("restore_all")]
    calls = graph.nodes("StatefulPartitionedCall", top_level=True)
    return [*groups, *(node for node in calls if "traced_restore" in node.called_functions[0] and node.inputs)]


def _fits(readers: list[Node], checkpoint: Checkpoint) -> bool:
    return all(entry.key in checkpoint.types for node in readers for entry in listed_tensors(node))


def _add_saver(graph: Graph, checkpoint: Checkpoint) -> tuple[Node, list[Node]]:
    """Restore each variable from the tensor of its name. One that is missing is an error only if something needs it."""
    variables = list({variable_of(node): node for node in graph.nodes(*VARIABLE_OPS, top_level=True)}.values())
    origins, build = _origins(variables, checkpoint), graph.builder()
    columns = [[origins[node].key for node in variables], [origins[node].slice for node in variables]]
    keys, slices = (build.constant(each, DType.string) for each in columns)
    types = [node.attrs["dtype"] for node in variables]
    reader = build.node("RestoreV2", build.constant(b"", name="save/Const"), keys, slices, dtypes=types)
    writes = [
        build.node("AssignVariableOp" if node.op == "VarHandleOp" else "Assign", node.output, value)
        for node, value in zip(variables, reader.outputs, strict=True)
    ]
    return build.node("NoOp", name="save/restore_all", after=writes), [reader]


def _origins(variables: list[Node], checkpoint: Checkpoint) -> dict[Node, Origin]:
    keys = {key: key for key in checkpoint.types}
    if OBJECT_GRAPH_KEY in keys:  # its keys are paths through objects, but it also records the variables' names
        saved = objects.read_saved(checkpoint).nodes
        named = [each for node in saved for each in node.attributes]
        keys |= {each.full_name: each.checkpoint_key for each in named}
        wanted = {name for node in variables for name in (node.name, variable_of(node)[1])} - checkpoint.types.keys()
        for each in named:
            if each.full_name in wanted and keys[each.full_name] != each.checkpoint_key:
                raise InputError(
                    f"the checkpoint has several variables named {each.full_name!r}, so it is not known which is the "
                    "graph's. Start from a SavedModel or a .meta file."
                )
    origins = {node: Origin(keys.get(node.name) or keys.get(variable_of(node)[1], node.name)) for node in variables}
    parts: dict[str, dict[int, Node]] = defaultdict(dict)
    for node in variables:
        if origins[node].key not in checkpoint.types and (match := _PART.fullmatch(node.name)) and match[1] in keys:
            parts[keys[match[1]]][int(match[2])] = node
    for key, numbered in parts.items():
        origins |= _slices(key, checkpoint.types[key][1], [numbered[number] for number in sorted(numbered)])
    return origins


def _slices(key: str, whole: tuple[int, ...], parts: list[Node]) -> dict[Node, Origin]:
    """The parts of a partitioned variable, if laid end to end along one axis they make all of it."""
    shapes = [node.attrs["shape"].dims or () for node in parts]
    for axis in range(len(whole)):
        is_alike = all((*shape[:axis], whole[axis], *shape[axis + 1 :]) == whole for shape in shapes)
        lengths = [shape[axis] or 0 for shape in shapes] if is_alike else []
        if is_alike and sum(lengths) == whole[axis]:
            starts, size = np.cumsum([0, *lengths]), " ".join(map(str, whole))
            regions = (
                ":".join(f"{start},{length}" if each == axis else "-" for each in range(len(whole)))
                for start, length in zip(starts, lengths, strict=False)
            )
            return {node: Origin(key, f"{size} {region}") for node, region in zip(parts, regions, strict=True)}
    return {}
