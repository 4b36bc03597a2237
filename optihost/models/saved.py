"""A SavedModel: meta graphs in a folder, with a checkpoint of their own."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import files, outputs, protos, saved_folder, warmup_requests, wire
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Bundle, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.joining import join
from optihost.io.formats.protos import Message
from optihost.io.formats.saved_folder import SAVED_FILES, asset_name
from optihost.io.formats.scaling import Chunk
from optihost.io.formats.tensors import Tensor
from optihost.models import meta_graph, warmup, weights
from optihost.models.base import Model, refuse
from optihost.models.contents import CHECKPOINT, Contents, named_assets
from optihost.models.encoding import as_text
from optihost.models.freezing import VARIABLE_OPS, Leftovers, dropped_tables, freeze
from optihost.models.meta_graph import MetaGraph
from optihost.models.meta_model import MetaModel, read_meta
from optihost.models.serving import entry, keras_weights
from optihost.models.shape_guards import ShapeGuards
from optihost.models.variables import with_assigned
from optihost.models.wording import counted, listed
from optihost.ops.custom import CustomOp
from optihost.pipeline.clock import Clock
from optihost.pipeline.options import Selection, Source
from optihost.pipeline.task import Task

_SavedModel = protos.message_class("SavedModel")
_META_GRAPHS_FIELD = 2
_COSTLY_BYTES = 1_000_000


class SavedModel(MetaModel):
    format = outputs.SAVED_MODEL
    _refreezing: Task | None = None
    """If its weights were moved to the checkpoint, the task that brings them back for a format that has none."""
    _accepted: Mapping[str, warmup.Accepted] = {}
    """The signatures that its warm-up requests were written for."""

    def __init__(self, file: Path, custom_ops: Sequence[CustomOp], task: Task | None = None) -> None:
        refuse(task.source if task else Source(), "a SavedModel, which has its own", "checkpoint")
        self.folder, self.source = file.parent, str(file.parent)
        # The links of a model that is only looked at lead nothing into a result.
        read_from = saved_folder.Origin(self.folder, task is None or task.source.follow_links)
        data, _ = files.binary_message(file, "SavedModel")
        try:
            self._header, metas = meta_graph.split(data, _META_GRAPHS_FIELD)
            _SavedModel.FromString(self._header)
        except DecodeError:
            metas = []
        if not metas:
            raise InputError(
                f"{file} does not parse as a SavedModel: it is truncated, corrupt, or another kind of file"
            )
        self.parts = [read_meta(meta, str(file), custom_ops, task) for meta in metas]
        self.skipped = [meta.skipped for meta in self.parts]
        self.contents = Contents(self.folder, read_from, named_assets(self.parts))
        self.original_bytes = len(data) + self.contents.checkpoint_bytes()

    @classmethod
    def around(cls, meta: MetaGraph, checkpoint: Revision | None) -> "SavedModel":
        """A SavedModel that has no folder yet, of a meta graph that is already prepared."""
        self = cls.__new__(cls)
        self.source, self.parts = "the model", [meta]
        self.contents = Contents(Path())
        self._header = _SavedModel(saved_model_schema_version=1).SerializeToString()
        self._replace_checkpoint(checkpoint)
        self._show_variables()
        self._guards = [ShapeGuards(meta)]
        self._guards[0].note_needs()
        return self

    def prepare(self, task: Task) -> Model:
        kept = task.selection.signatures
        for meta in self.parts:
            keras_weights.repair(meta)
            self.contents.check_assets(meta)
        spare, self._accepted = named_assets(self.parts), warmup.accepted(self.parts)
        for meta in self.parts if kept else ():
            if meta.signatures.keys().isdisjoint(kept):  # the whole meta graph goes
                used = dropped_tables.asset_files(meta, dropped_tables.uses(meta, meta.signatures))
                spare -= named_assets([meta]) - {asset_name(name) for name in used}
        if task.pipeline.servable and task.output in (outputs.AS_READ, outputs.SAVED_MODEL):
            self.select(Selection(tags=task.selection.tags))
            is_needed = self.contents.checkpoint_files() and not all(meta.signatures for meta in self.parts)
            checkpoint = Checkpoint.open(self.folder / CHECKPOINT) if is_needed else None
            self.parts = entry.make_servable(self.parts, checkpoint, task.selection)
            task = task.variant(tags=None)
        prepared = super().prepare(task)
        if kept and prepared is self and (left := spare - named_assets(self.parts)):
            self.contents.leave_assets(left, named_assets(self.parts))
            self.parts[0].notes.append(f"Left out, as only dropped signatures used them: {listed(sorted(left))}")
        return prepared

    @property
    def _with_assets(self) -> "SavedModel | None":
        return self if self.contents.read_from else self.origin

    def _open_checkpoint(self, task: Task) -> None:
        restores = any(meta.proto.HasField("saver_def") and len(meta.graph.rows(*VARIABLE_OPS)) for meta in self.parts)
        if restores or self.contents.checkpoint_files():
            self.checkpoint = Checkpoint.open(self.folder / CHECKPOINT)
            self.checkpoint.verify()
        self.contents.secure(self.checkpoint)

    def _keep(self, leftovers: list[Leftovers]) -> None:
        """Leave in the checkpoint only what is still restored from it."""
        self.contents.files.pop(
            "keras_metadata.pb", None
        )  # Keras would rebuild the layers from it, without their weights
        keys = {key for each in leftovers for key in each.keys}
        added = {OBJECT_GRAPH_KEY: Tensor(leftovers[0].object_graph)} if leftovers[0].object_graph else {}
        # The saver of a checkpoint in the older format could not read a bundle.
        if not keys or isinstance(self.checkpoint, Bundle):
            self._replace_checkpoint(Revision(self.checkpoint, keys, added) if keys or added else None)

    def _replace_checkpoint(self, checkpoint: Revision | None) -> None:
        self.checkpoint = checkpoint
        self.contents.replace_checkpoint(checkpoint)

    def revise_variables(self, checkpoint: Revision) -> None:
        """Take the checkpoint of a model that has gained, lost or resized variables."""
        self.contents.files.pop("keras_metadata.pb", None)  # Keras would rebuild the old layers from it
        self._replace_checkpoint(checkpoint)
        self._show_variables()

    def snapshot(self) -> Self:
        other = super().snapshot()
        other.contents = copy.copy(self.contents)
        other.contents.files = dict(self.contents.files)
        return other

    def finish(self, task: Task) -> None:
        to_checkpoint = task.pipeline.weights == "checkpoint"
        self.parts[0].drop_idle_inputs()
        for guards in self._guards or map(ShapeGuards, self.parts):
            guards.add()
        self._follow_signatures()
        if self.contents.read_from and self.contents.read_from.strangers:
            strangers = listed(sorted(self.contents.read_from.strangers), 20)
            self.parts[0].notes.append(f"Left behind, as no part of the new model: {strangers}")
        if self.checkpoint is not None and (revised := with_assigned(self.parts, self.checkpoint)):
            self._replace_checkpoint(revised)
            count = len({name for meta in self.parts for name in meta.graph._assigned})
            self.parts[0].notes.append(f"The checkpoint has new values for {counted(count, 'variable')}.")
        if not task.pipeline.freeze:
            return
        for meta in self.parts if to_checkpoint else ():
            meta.drop_idle_initializers()
        may_move = to_checkpoint and isinstance(self.checkpoint, Revision | None)
        if may_move and (moved := weights.move_to_checkpoint(self.parts, self.checkpoint)):
            self._replace_checkpoint(moved)
            self._refreezing = task._replace(clock=Clock())
        size = sum(each.stored_bytes for meta in self.parts for each in weights.large_constants(meta.graph).values())
        if size >= _COSTLY_BYTES:
            remedy = "--target serving keeps them in the checkpoint, so the model starts sooner in less memory"
            if to_checkpoint:
                remedy = "This model has no way to read them from the checkpoint"
            self.parts[0].notes.append(
                f"The graph holds {size / 1e6:,.1f} MB of constants, which TensorFlow copies many times as it loads. "
                f"{remedy}."
            )

    def warmup_requests(self) -> list[Message]:
        """Its PredictionLogs. Raises InputError if their file is corrupt."""
        if (content := self.contents.files.get(warmup_requests.FILE)) is None:
            return []
        data = files.read(content) if isinstance(content, Path) else join(content)
        return warmup_requests.decode(data, f"{self.source}/{warmup_requests.FILE}")

    def set_warmup_requests(self, logs: Sequence[Message]) -> None:
        if logs:
            self.contents.files[warmup_requests.FILE] = warmup_requests.encode(logs)
        else:
            del self.contents.files[warmup_requests.FILE]

    def _follow_signatures(self) -> None:
        """Rewrite the warm-up requests if the signatures have changed, and leave out those that a guard would refuse."""
        if self.contents.files.get(warmup_requests.FILE) is None:
            return
        moved = warmup.served(self.parts).moved_inputs
        change = warmup.Change(self._accepted, warmup.accepted(self.parts), self._renamed, moved)
        is_same = change.new == change.old and not change.renamed and not moved
        try:
            logs = self.warmup_requests()
        except InputError:
            if is_same:
                return  # a file that needs no change is passed on as it is
            raise
        kept = list(filter(change.follow, logs))
        if is_same and len(kept) == len(logs):
            return
        self.set_warmup_requests(kept)
        if lost := len(logs) - len(kept):
            self.parts[0].notes.append(f"Left out {counted(lost, 'warm-up request')} that the result would not take.")
        self._accepted, self._renamed = change.new, {}

    def pieces(self) -> list[Chunk]:
        out: list[Chunk] = [self._header]
        for meta in self.parts:
            pieces = meta.pieces()
            out += [wire.header(_META_GRAPHS_FIELD, sum(map(len, pieces))), *pieces]
        files.check_size(sum(map(len, out)), "the result")
        return out

    def size(self) -> int:
        return super().size() + self.contents.checkpoint_bytes()

    def to_meta_graph(self) -> MetaGraph:
        if self.graph._assigned:
            raise InputError("a .meta file would lose the variables' new values. Write a SavedModel.")
        if not self._refreezing:
            return self.only()
        freeze(alone := self.copy().only(), self.checkpoint, self._refreezing)
        return alone

    def save(self, path: str | os.PathLike[str]) -> None:
        folder, name = Path(path), SAVED_FILES[0]
        if folder.name in SAVED_FILES and not folder.is_dir():
            folder, name = folder.parent, folder.name
        pieces = as_text(self.pieces(), "SavedModel") if name != SAVED_FILES[0] else self.pieces()
        saved_folder.write(folder, self.contents.files | {name: pieces}, self.contents.read_from)
