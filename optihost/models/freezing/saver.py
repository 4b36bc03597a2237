"""The saver: which tensor of the checkpoint it restores each variable from, and how to make it forget some."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.checkpoint import Checkpoint, Region
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import split_name
from optihost.models import collections
from optihost.models.freezing.constants import overwrite
from optihost.models.freezing.handles import VARIABLE_OPS, Variable, variable_of
from optihost.models.freezing.reach import Reach
from optihost.models.meta_graph import MetaGraph

RESTORES = ("RestoreV2", "RestoreSlice", "Restore")
_SAVES = {"SaveV2": 3, "SaveSlices": 3, "Save": 2}
"""How many inputs come before the tensors: a path, their names, and perhaps their slices."""
_IMPORTS = ("LookupTableImport", "LookupTableImportV2")


@dataclass(frozen=True)
class Origin:
    key: str
    slice: str = ""
    """As the saver's ops spell it: the whole shape, then "start,length" or "-" for each axis, joined by colons."""
    earlier: tuple["Origin", ...] = field(default=(), compare=False)
    """What the variable is restored from before this. In mixed precision, tf-keras saves each weight under two keys."""

    @property
    def places(self) -> tuple["Origin", ...]:
        return (self, *self.earlier)

    @property
    def region(self) -> Region | None:
        try:
            axes = [axis.split(",") if axis != "-" else ("0", "-1") for axis in self.slice.split()[-1].split(":")]
            return tuple((int(start), int(length)) for start, length in axes)
        except IndexError:
            return None
        except ValueError:
            raise InputError(f"the saver has the invalid slice {self.slice!r} for {self.key!r}") from None


class Saver:
    def __init__(self, meta: MetaGraph) -> None:
        self._meta, self._graph = meta, meta.graph
        self.origins: dict[Variable, Origin] = {}
        """The variables that are restored by nothing but plain assignments of a saved tensor, in a fixed order."""
        self._assignments: dict[Node, Variable] = {}
        self._others: list[Node] = []
        self.tables: dict[Node, tuple[Node, list[Origin]]] = {}
        """For each node that restores a mutable table: that table, and where its keys and values are saved."""
        if self.names():
            self._read_restore(Reach(self._graph, self._meta.present([meta.proto.saver_def.restore_op_name])))
        else:
            self._read_collections()

    def names(self) -> list[str]:
        saver = self._meta.proto.saver_def
        return self._meta.present([saver.restore_op_name, saver.save_tensor_name, saver.filename_tensor_name])

    def _read_collections(self) -> None:
        """Without a saver, a loader makes one that goes by the variables' names."""
        for each in collections.variables(self._meta.proto, "variables"):
            name, part = split_name(each.variable_name)[0], each.save_slice_info_def
            if name in self._graph and self._graph[name].op in VARIABLE_OPS:
                axes = ":".join(f"{a},{b}" for a, b in zip(part.var_offset, part.var_shape, strict=False))
                self.origins[variable_of(self._graph[name])] = Origin(part.full_name or name, axes)

    def _read_restore(self, reach: Reach) -> None:
        passed: dict[Value, Value | None] = {}
        for call in reach.calls.values():
            for function in call.functions:
                for argument, given in zip(function.arguments, call.arguments, strict=True):
                    passed[argument] = given if call.kind == "call" and argument not in passed else None

        def trace(value: Value) -> Value:
            for _ in range(64):
                source = value.node.inputs[:1] if value.node.op == "Identity" else [passed.get(value)]
                if not source or source[0] is None:
                    break
                value = source[0]
            return value

        listed = {node: listed_tensors(node) for node in reach.nodes(*RESTORES)}
        doubtful: set[Variable] = set()
        latest: dict[Variable, Node] = {}
        for node in reach.effects():
            if node.op in VARIABLE_OPS + RESTORES:
                continue
            sources = [trace(value) for value in node.inputs]
            variables = [variable_of(value.node) for value in sources if value.node.op in VARIABLE_OPS]
            is_plain = node.op in ("Assign", "AssignVariableOp") and len(sources) == 2 and len(variables) == 1
            is_last = is_plain and (variables[0] not in latest or latest[variables[0]] in node.control_inputs)
            if is_last and sources[1].port < len(listed.get(sources[1].node, ())):
                [variable] = variables
                earlier = self.origins[variable].places if variable in latest else ()
                self.origins[variable] = replace(listed[sources[1].node][sources[1].port], earlier=earlier)
                self._assignments[node], latest[variable] = variable, node
            else:
                doubtful.update(variables)
                self._others.append(node)
                if node.op in _IMPORTS and all(each.port < len(listed.get(each.node, ())) for each in sources[1:]):
                    self.tables[node] = sources[0].node, [listed[each.node][each.port] for each in sources[1:]]
        self.origins = {variable: origin for variable, origin in self.origins.items() if variable not in doubtful}

    def is_needed(self, gone: Collection[Variable]) -> bool:
        """Whether it would still restore anything without these variables."""
        return bool(self._others) or any(variable not in gone for variable in self._assignments.values())

    def forget(self, gone: Collection[Variable]) -> None:
        """Stop saving and restoring these variables."""
        forgotten = {place for variable in gone for place in self.origins[variable].places}
        forgotten -= {place for variable in self.origins.keys() - gone for place in self.origins[variable].places}
        self._forget([node for node, variable in self._assignments.items() if variable in gone], forgotten)

    def forget_tables(self, imports: Collection[Node]) -> set[str]:
        """Stop saving and restoring the tables that these nodes restore. Returns their keys in the checkpoint."""
        forgotten = {place for node in imports for place in self.tables[node][1]}
        self._forget(imports, forgotten)
        return {place.key for place in forgotten}

    def _forget(self, writes: Collection[Node], forgotten: set[Origin]) -> None:
        graph = self._graph
        reach = Reach(graph, self.names())
        restores, saves = reach.nodes("RestoreV2"), reach.nodes(*_SAVES)
        for node in writes:
            restored = node.inputs[1:]
            overwrite(node, "NoOp", [], {})
            for value in restored:
                _drop_chain(value)
        for node in restores:
            entries, outputs = listed_tensors(node), node.outputs
            kept = [port for port, entry in enumerate(entries) if entry not in forgotten or outputs[port].users]
            if entries and not kept:
                overwrite(node, "NoOp", [], {})
            elif len(kept) < len(entries):
                for new, old in enumerate(kept):
                    graph.reroute(outputs[old], Value(node, new), same_values=True)
                relist(node, [entries[port] for port in kept], [], [outputs[port].dtype for port in kept])
        for node in saves:
            entries, tensors = listed_tensors(node), node.inputs[_SAVES[node.op] :]
            if len(entries) == len(tensors) and not forgotten.isdisjoint(entries):
                kept = [index for index, entry in enumerate(entries) if entry not in forgotten]
                # A shard has to write something, or merging the shards would fail.
                remaining = [tensors[index] for index in kept] or [graph.builder(node).constant(False)]
                listed = [entries[index] for index in kept] or [Origin(f"_FROZEN/{node.name}")]
                relist(node, listed, remaining, [value.dtype for value in remaining])
                for value in tensors:
                    _drop_chain(value)

    def embed(self, checkpoint: Checkpoint) -> str:
        """Have the restore op take its values from constants. Returns its name."""
        graph, saver = self._graph, self._meta.proto.saver_def
        for node in Reach(graph, [saver.restore_op_name]).nodes(*RESTORES):
            entries, build = listed_tensors(node), graph.builder(node)
            if len(entries) != len(node.outputs):
                raise InputError("this model's state can only be restored from a checkpoint. Write a SavedModel.")
            for entry, value in zip(entries, node.outputs, strict=True):
                if value.users:
                    graph.reroute(
                        value, build.constant(checkpoint.read(entry.key, entry.region), value.dtype), same_values=True
                    )
            overwrite(node, "NoOp", [], {})
        for name in self._meta.present([saver.filename_tensor_name]):
            overwrite(graph[split_name(name)[0]], "Const", [], {"dtype": DType.string}, b"")
        return split_name(saver.restore_op_name)[0]


def listed_tensors(node: Node) -> list[Origin]:
    """What an op saves or restores, if constants say so."""
    lists = list(_strings(node.inputs[1 : 2 if node.op in ("Save", "Restore") else 3]))
    if not lists or any(texts is None or len(texts) != len(lists[0] or ()) for texts in lists):
        return []
    return [Origin(texts[0], "".join(texts[1:])) for texts in zip(*(texts or () for texts in lists), strict=True)]


def _strings(values: list[Value]) -> Iterator[list[str] | None]:
    for value in values:
        array = value.constant if value.dtype is DType.string else None
        yield None if array is None else [text.decode(errors="surrogateescape") for text in array.ravel().tolist()]


def relist(node: Node, entries: list[Origin], tensors: list[Value], types: list[DType]) -> None:
    """Have an op save or restore other tensors."""
    build = node.graph.builder(node)
    columns = [[entry.key for entry in entries], [entry.slice for entry in entries]][: 1 if node.op == "Save" else 2]
    lists = [build.constant(np.array([t.encode(errors="surrogateescape") for t in each], object)) for each in columns]
    attrs = {"dtypes" if node.op.endswith("V2") else "T": types}
    node.graph.update(node, inputs=[node.inputs[0], *lists, *tensors], attrs=attrs, same_values=True)


def _drop_chain(value: Value) -> None:
    """Cut off the copies of a tensor that nothing uses any more."""
    while value.node.op == "Identity" and not value.users and value.node.inputs:
        node, value = value.node, value.node.inputs[0]
        overwrite(node, "NoOp", [], {})
