"""The models that hold meta graphs: a .meta file, and a SavedModel's folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import files, outputs, protos, provenance, saved_folder, warmup_requests, wire
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Bundle, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.outputs import Holds
from optihost.io.formats.protos import Message
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.io.formats.tensors import Tensor
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface
from optihost.models import collections, key_order, meta_graph, warmup, weights
from optihost.models.base import GraphModel, Model, named_in, refuse, selection_of
from optihost.models.encoding import as_text
from optihost.models.extraction import choose_signature, extract, refuse_variables
from optihost.models.freezing import VARIABLE_OPS, Leftovers, dropped_tables, freeze
from optihost.models.meta_graph import MetaGraph, select_signatures
from optihost.models.pinning import has_input, pin
from optihost.models.restoring import with_saver
from optihost.models.serving import entry, keras_weights
from optihost.models.shape_guards import ShapeGuards, remove_guards
from optihost.models.signatures import Signature
from optihost.models.skimming import Skipped, skim
from optihost.models.surgery.cutting import cut, inner_names
from optihost.models.surgery.renaming import keys_of, refuse_unknown, rename_keys
from optihost.models.tables import table_initializers
from optihost.models.variables import CheckpointValues, with_assigned
from optihost.models.wording import counted, listed
from optihost.ops.custom import CustomOp
from optihost.pipeline.clock import Clock
from optihost.pipeline.options import Selection, Source
from optihost.pipeline.task import Task

_SavedModel = protos.message_class("SavedModel")
_META_GRAPHS_FIELD = 2
_PREFIX = "variables/variables"
_COSTLY_BYTES = 1_000_000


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
        self.parts = [_read_meta(data, source, custom_ops)]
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
            moves = task.pipeline.weights == "checkpoint" and isinstance(self, SavedModel)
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

    def _show_variables(self) -> None:
        refusal = (
            "" if isinstance(self, SavedModel) else "a .meta file has no checkpoint of its own. Write a SavedModel"
        )
        if not isinstance(self.checkpoint, Bundle | Revision):
            refusal = "the checkpoint is in a format that optihost only reads"
        for meta in self.parts:
            if self.checkpoint is not None:
                meta.graph._variable_source = CheckpointValues(meta, self.checkpoint, refusal)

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
        choose_signature(meta, selection.signatures)
        order = [selection.rename.get(key, key) for name in meta.signatures for key in orders[name]]
        _pin_and_cut(meta, task)
        by_key = {old: new for old, new in selection.rename.items() if old in keys_of([meta])}
        rename_keys(meta, by_key)
        meta.is_altered |= bool(by_key)
        if not freezes:
            refuse_variables(meta)
        model = GraphModel(extract(meta, self.checkpoint, task, order), self.original_bytes, self._with_assets)
        return model.rename({old: new for old, new in selection.rename.items() if old not in by_key})

    @property
    def _with_assets(self) -> "SavedModel | None":
        return self if isinstance(self, SavedModel) and self._read_from else self.origin

    def remaining(self, task: Task) -> Task:
        selection = selection_of(self.parts[0].named, signatures=task.selection.signatures)
        return task._replace(selection=selection)

    def copy(self) -> "MetaModel":
        """Its only meta graph as it is now, with no interface bound."""
        other = MetaModel(b"".join(self.only().pieces()), self.source, self.graph._custom_ops)
        other.checkpoint, other.origin, other.parts[0].named = self.checkpoint, self._with_assets, self.only().named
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

    def pieces(self) -> list[Piece]:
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
        self._read_from: saved_folder.Origin | None = saved_folder.Origin(
            self.folder, task is None or task.source.follow_links
        )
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
        self.parts = [_read_meta(meta, str(file), custom_ops, task) for meta in metas]
        self.skipped = [meta.skipped for meta in self.parts]
        self._read_from.leave_hidden(self._named_assets(self.parts))
        self._contents = dict(self._read_from.contents)
        # A fingerprint describes the original, and no loader needs one.
        for name in (*SAVED_FILES, "fingerprint.pb"):
            self._contents.pop(name, None)
        self.original_bytes = len(data) + self._checkpoint_bytes()

    @classmethod
    def around(cls, meta: MetaGraph, checkpoint: Revision | None) -> "SavedModel":
        """A SavedModel that has no folder yet, of a meta graph that is already prepared."""
        self = cls.__new__(cls)
        self.source, self.parts = "the model", [meta]
        self._read_from, self._contents = None, {}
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
            for asset in collections.assets(meta.proto):
                name = PureWindowsPath(asset.filename)  # which reads both kinds of separator
                if name.anchor or ".." in name.parts or "\0" in asset.filename:
                    raise InputError(
                        f"{self.source}: the asset name {asset.filename!r} leads outside the model's folder"
                    )
                if _asset_name(asset.filename) not in self._contents:
                    meta.notes.append(f"The model names the asset {asset.filename!r}, which is not in its folder.")
        spare, self._accepted = self._named_assets(self.parts), warmup.accepted(self.parts)
        for meta in self.parts if kept else ():
            if meta.signatures.keys().isdisjoint(kept):  # the whole meta graph goes
                used = dropped_tables.asset_files(meta, dropped_tables.uses(meta, meta.signatures))
                spare -= self._named_assets([meta]) - {_asset_name(name) for name in used}
        if task.pipeline.servable and task.output in (outputs.AS_READ, outputs.SAVED_MODEL):
            self.select(Selection(tags=task.selection.tags))
            is_needed = self._checkpoint_files() and not all(meta.signatures for meta in self.parts)
            checkpoint = Checkpoint.open(self.folder / _PREFIX) if is_needed else None
            self.parts = entry.make_servable(self.parts, checkpoint, task.selection)
            task = task.variant(tags=None)
        prepared = super().prepare(task)
        if kept and prepared is self:
            self._leave_assets(spare - self._named_assets(self.parts))
        return prepared

    @staticmethod
    def _named_assets(metas: Sequence[MetaGraph]) -> set[str]:
        return {_asset_name(each.filename) for meta in metas for each in collections.assets(meta.proto)}

    def _leave_assets(self, names: set[str]) -> None:
        """An asset may be a folder, and may lie in one that another asset names."""

        def is_among(name: str, assets: set[str]) -> bool:
            return any(f"{name}/".startswith(f"{asset}/") for asset in assets)

        kept = self._named_assets(self.parts)
        for name in list(self._contents):
            if is_among(name, names) and not is_among(name, kept):
                del self._contents[name]
        if names:
            self.parts[0].notes.append(f"Left out, as only dropped signatures used them: {listed(sorted(names))}")

    def asset_path(self, filename: str, scratch: Path) -> Path:
        """Where an asset is as it was read. What has been copied to memory is written under `scratch`."""
        asset = _asset_name(filename)
        contents = {name: each for name, each in self._contents.items() if f"{name}/".startswith(f"{asset}/")}
        held = {name: each for name, each in contents.items() if isinstance(each, Sequence)}
        for name, pieces in held.items():
            files.write(scratch / name, pieces)
        return ((scratch if held else self.folder) / asset).absolute()

    def _checkpoint_files(self) -> list[str]:
        return [name for name in self._contents if name.startswith(_PREFIX) and self._contents[name] is not None]

    def _checkpoint_bytes(self) -> int:
        contents = [self._contents[name] for name in self._checkpoint_files()]
        return sum(each.stat().st_size if isinstance(each, Path) else sum(map(len, each or ())) for each in contents)

    def _open_checkpoint(self, task: Task) -> None:
        restores = any(meta.proto.HasField("saver_def") and len(meta.graph.rows(*VARIABLE_OPS)) for meta in self.parts)
        if restores or self._checkpoint_files():
            self.checkpoint = Checkpoint.open(self.folder / _PREFIX)
            self.checkpoint.verify()
        if provenance.must_copy():
            self._copy_files()
        if self._read_from:  # a save between reading the graph and reading the weights would have mixed two models
            self._read_from.check_unchanged([*SAVED_FILES, *self._contents])

    def _copy_files(self) -> None:
        opened = self.checkpoint.opened if self.checkpoint else {}
        for name, content in self._contents.items():
            if isinstance(content, Path):
                with _named(str(self.folder / name)):
                    self._contents[name] = [opened.get(content) or content.read_bytes()]

    def _keep(self, leftovers: list[Leftovers]) -> None:
        """Leave in the checkpoint only what is still restored from it."""
        self._contents.pop("keras_metadata.pb", None)  # Keras would rebuild the layers from it, without their weights
        keys = {key for each in leftovers for key in each.keys}
        added = {OBJECT_GRAPH_KEY: Tensor(leftovers[0].object_graph)} if leftovers[0].object_graph else {}
        # The saver of a checkpoint in the older format could not read a bundle.
        if not keys or isinstance(self.checkpoint, Bundle):
            self._replace_checkpoint(Revision(self.checkpoint, keys, added) if keys or added else None)

    def _replace_checkpoint(self, checkpoint: Revision | None) -> None:
        for name in self._checkpoint_files():
            del self._contents[name]
        self.checkpoint = checkpoint
        self._contents |= {_PREFIX + end: data for end, data in checkpoint.files().items()} if checkpoint else {}

    def finish(self, task: Task) -> None:
        to_checkpoint = task.pipeline.weights == "checkpoint"
        self.parts[0].drop_idle_inputs()
        for guards in self._guards or map(ShapeGuards, self.parts):
            guards.add()
        self._follow_signatures()
        if self._read_from and self._read_from.strangers:
            strangers = listed(sorted(self._read_from.strangers), 20)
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
        if (content := self._contents.get(warmup_requests.FILE)) is None:
            return []
        data = files.read(content) if isinstance(content, Path) else b"".join(content)
        return warmup_requests.decode(data, f"{self.source}/{warmup_requests.FILE}")

    def set_warmup_requests(self, logs: Sequence[Message]) -> None:
        if logs:
            self._contents[warmup_requests.FILE] = warmup_requests.encode(logs)
        else:
            del self._contents[warmup_requests.FILE]

    def _follow_signatures(self) -> None:
        """Rewrite the warm-up requests if the signatures have changed, and leave out those that a guard would refuse."""
        if self._contents.get(warmup_requests.FILE) is None:
            return
        change = warmup.Change(self._accepted, warmup.accepted(self.parts), self._renamed)
        is_same = change.new == change.old and not change.renamed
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

    def pieces(self) -> list[Piece]:
        out: list[Piece] = [self._header]
        for meta in self.parts:
            pieces = meta.pieces()
            out += [wire.header(_META_GRAPHS_FIELD, sum(map(len, pieces))), *pieces]
        files.check_size(sum(map(len, out)), "the result")
        return out

    def size(self) -> int:
        return super().size() + self._checkpoint_bytes()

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
        saved_folder.write(folder, self._contents | {name: pieces}, self._read_from)


def _asset_name(filename: str) -> str:
    return f"assets/{PureWindowsPath(filename).as_posix()}"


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
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None


def _read_meta(data: Piece, source: str, custom_ops: Sequence[CustomOp], task: Task | None = None) -> MetaGraph:
    with _named(source):
        proto, graph = meta_graph.parse(data)
        if not len(graph):
            raise InputError("its meta graph has no graph")
        graph, skipped = skim(proto, graph, task) if task else (graph, Skipped())
        return MetaGraph(proto, Graph(graph, custom_ops), skipped)
