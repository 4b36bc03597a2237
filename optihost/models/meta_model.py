"""The models whose checkpoint lies apart from them: a .meta file, and a GraphDef that comes with one."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from optihost.errors import InputError
from optihost.io.formats import outputs
from optihost.io.formats.checkpoint import Bundle, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.joining import join
from optihost.io.formats.outputs import Holds
from optihost.io.formats.scaling import Chunk
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface
from optihost.models import key_order, meta_graph
from optihost.models.base import GraphModel, Model, named_in, refuse, selection_of
from optihost.models.extraction import choose_signature, extract, refuse_variables
from optihost.models.freezing import Leftovers, dropped_tables, freeze
from optihost.models.joining import join_signatures
from optihost.models.meta_graph import MetaGraph, select_signatures
from optihost.models.pinning import has_input, pin
from optihost.models.restoring import with_saver
from optihost.models.shape_guards import ShapeGuards, remove_guards
from optihost.models.signatures import Signature
from optihost.models.skimming import Skipped, skim
from optihost.models.surgery.cutting import cut, inner_names
from optihost.models.surgery.renaming import keys_of, refuse_unknown, rename_keys
from optihost.models.tables import table_initializers
from optihost.models.variables import CheckpointValues
from optihost.ops.custom import CustomOp
from optihost.pipeline.options import Selection
from optihost.pipeline.task import Task

if TYPE_CHECKING:
    from optihost.models.saved import SavedModel


class MetaModel(Model):
    """A .meta file. Its checkpoint is a separate thing, which goes on working with the result."""

    format = outputs.META
    parts: list[MetaGraph]
    checkpoint: Checkpoint | None = None
    _guards: Sequence[ShapeGuards] = ()
    _must_freeze = False
    restored_keys: frozenset[str] | None = None
    """Once it is frozen, what it still needs of the checkpoint."""
    _renamed: Mapping[str, str] = {}

    def __init__(
        self, data: Piece, source: str, custom_ops: Sequence[CustomOp], checkpoint: str | os.PathLike[str] | None = None
    ) -> None:
        self.source, self.original_bytes = source, len(data)
        self.parts = [read_meta(data, source, custom_ops)]
        self.checkpoint = Checkpoint.open(checkpoint) if checkpoint else None

    @property
    def signatures(self) -> dict[str, Signature]:
        return self.parts[0].signatures

    def prepare(self, task: Task) -> Model:
        selection, freezes = task.selection, task.pipeline.freeze or self._must_freeze
        dropped = {meta: _dropped_uses(meta, selection.signatures) for meta in self.parts} if freezes else {}
        self.select(selection)
        self._open_checkpoint(task)
        for meta in self.parts:
            meta.named = named_in(selection)
        if self._becomes_graph(task.output):
            return self._to_graph(task, freezes)
        self._guards = [ShapeGuards(meta) for meta in self.parts]
        for guards in self._guards:
            guards.open_sizes(task)
        pin(self.parts, selection.input_shapes, selection.input_values)
        if freezes:
            moves = task.pipeline.weights == "checkpoint" and self.format is outputs.SAVED_MODEL
            self._keep([freeze(meta, self.checkpoint, task, dropped.get, to_checkpoint=moves) for meta in self.parts])
        self.rename(selection.rename)
        for meta in self.parts:
            meta.derive_interface(trainable=not freezes)
        self._show_variables()
        for guards in self._guards:
            guards.study()
        return self

    def _becomes_graph(self, output: outputs.Format) -> bool:
        return output.holds is Holds.GRAPH

    @property
    def checkpoint_refusal(self) -> str:
        """Why the result can have no new checkpoint, if it cannot."""
        if not isinstance(self.checkpoint, Bundle | Revision | None):
            return "the checkpoint is in a format that optihost only reads"
        has_own = self.format is outputs.SAVED_MODEL
        return "" if has_own else "a .meta file has no checkpoint of its own. Write a SavedModel"

    def _show_variables(self) -> None:
        for meta in self.parts:
            if self.checkpoint is not None:
                meta.graph._variable_source = CheckpointValues(meta, self.checkpoint, self.checkpoint_refusal)

    def rename(self, names: Mapping[str, str]) -> None:
        keys = keys_of(self.parts)
        refuse_unknown(sorted(names.keys() - keys), keys)
        self._renamed = names
        for meta in self.parts if names else ():
            rename_keys(meta, names)
            meta.is_altered = True

    def _to_graph(self, task: Task, freezes: bool) -> GraphModel:
        """One signature as a GraphDef."""
        meta, selection = self.only(), task.selection
        remove_guards(meta.graph)
        orders = {name: key_order.of_inputs(meta, signature) for name, signature in meta.signatures.items()}
        converter = task.output.converter
        choose_signature(meta, selection.signatures, converter is not None and converter.holds_signatures)
        orders = {name: [selection.rename.get(key, key) for key in orders[name]] for name in meta.signatures}
        _pin_and_cut(meta, task)
        by_key = {old: new for old, new in selection.rename.items() if old in keys_of([meta])}
        rename_keys(meta, by_key)
        meta.is_altered |= bool(by_key)
        if not freezes:
            refuse_variables(meta)
        joined = join_signatures(meta, orders) if len(orders) > 1 else {}
        order = list(joined) or [key for keys in orders.values() for key in keys]
        model = GraphModel(extract(meta, self.checkpoint, task, order), self.original_bytes, self._with_assets)
        model.parts[0].joined = joined
        return model.rename({old: new for old, new in selection.rename.items() if old not in by_key})

    @property
    def _with_assets(self) -> "SavedModel | None":
        return self.origin

    def remaining(self, task: Task) -> Task:
        selection = selection_of(self.parts[0].named, signatures=task.selection.signatures)
        return task._replace(selection=selection)

    def copy(self) -> "MetaModel":
        """Its only meta graph as it is now, with no interface bound."""
        other = MetaModel(join(self.only().pieces()), self.source, self.graph._custom_ops)
        other.checkpoint, other.origin, other.parts[0].named = self.checkpoint, self._with_assets, self.only().named
        return other

    def snapshot(self) -> Self:
        other = copy.copy(self)
        other.parts, other.breaks = [meta.copy() for meta in self.parts], ()
        other._guards = [guards.moved_to(meta) for guards, meta in zip(self._guards, other.parts, strict=False)]
        other._show_variables()
        return other

    def to_meta_graph(self) -> MetaGraph:
        return self.only()

    def select(self, selection: Selection) -> None:
        if selection.tags is not None:
            chosen = [meta for meta in self.parts if set(meta.tags) == set(selection.tags)]
            if not chosen:
                asked = ",".join(selection.tags)
                raise InputError(f"{self.source} has no meta graph with the tags {asked!r}. It has: {self._tag_sets()}")
            self.parts = chosen
        self.parts = select_signatures(self.parts, selection.signatures)

    def _tag_sets(self) -> str:
        return "; ".join(",".join(meta.tags) or "(no tags)" for meta in self.parts)

    def only(self) -> MetaGraph:
        if len(self.parts) > 1:
            raise InputError(f"that format holds one meta graph. Choose with --tags from: {self._tag_sets()}")
        return self.parts[0]

    def _open_checkpoint(self, task: Task) -> None:
        """It is open already, and counts as part of the original if the result takes values from it."""
        if self.checkpoint is not None and (task.needs_values or self._must_freeze):
            self.original_bytes += self.checkpoint.size

    def _keep(self, leftovers: list[Leftovers]) -> None:
        self.restored_keys = frozenset(key for each in leftovers for key in each.keys)
        if self.restored_keys:
            self.parts[0].notes.append("Restore what was not frozen from the original checkpoint.")

    def pieces(self) -> list[Chunk]:
        return self.parts[0].pieces()


class CheckpointedGraph(MetaModel):
    """A GraphDef that comes with a checkpoint. Freezing is all that it can be for."""

    _must_freeze = True

    def __init__(self, graph: Graph, checkpoint: str | os.PathLike[str]) -> None:
        self.source, self.checkpoint = "the graph", Checkpoint.open(checkpoint)
        self.original_bytes = graph._source_size
        self.parts = [MetaGraph(meta_graph.MetaGraphDef(), graph)]

    def prepare(self, task: Task) -> Model:
        refuse(task.selection, "a GraphDef", "tags", "signatures")
        assert self.checkpoint is not None
        self.parts = [meta := with_saver(self.graph, self.checkpoint)]
        ends = Interface(inputs=tuple(task.selection.inputs), outputs=tuple(task.selection.outputs))
        if fills := table_initializers(meta.graph, ends):
            meta.proto.collection_def["table_initializer"].node_list.value[:] = fills
        return super().prepare(task)

    def _becomes_graph(self, output: outputs.Format) -> bool:
        return output.holds is not Holds.SAVED_MODEL


def _dropped_uses(meta: MetaGraph, kept: Sequence[str]) -> dropped_tables.Uses | None:
    keys = meta.signatures.keys() - set(kept)
    return dropped_tables.uses(meta, keys) if kept and keys else None


def _pin_and_cut(meta: MetaGraph, task: Task) -> None:
    shapes, values = dict(task.selection.input_shapes), dict(task.selection.input_values)
    if inner_names(meta):
        # The old inputs are pinned first, so that the new ones get their shapes. The cut may then drop them.
        old = ({name: pins.pop(name) for name in list(pins) if has_input(meta, name)} for pins in (shapes, values))
        named = meta.named
        pin([meta], *old)
        meta.named, meta.is_altered = named, True
        cut(meta, task)
    pin([meta], shapes, values)


@contextmanager
def naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None


def read_meta(data: Piece, source: str, custom_ops: Sequence[CustomOp], task: Task | None = None) -> MetaGraph:
    with naming(source):
        proto, graph = meta_graph.parse(data)
        if not len(graph):
            raise InputError("its meta graph has no graph")
        graph, skipped = skim(proto, graph, task) if task else (graph, Skipped())
        return MetaGraph(proto, Graph(graph, custom_ops), skipped)
