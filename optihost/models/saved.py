"""The models that hold meta graphs: a .meta file, and a SavedModel's folder."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import files, protos, provenance, saved_folder, warmup_requests, wire
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Bundle, Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.tensors import Tensor
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.models import collections, destinations, key_order, meta_graph, warmup, weights
from optihost.models.base import GraphModel, Model, as_text, refuse, save_meta
from optihost.models.extraction import choose_signature, extract
from optihost.models.freezing import VARIABLE_OPS, Leftovers, dropped_tables, freeze
from optihost.models.meta_graph import MetaGraph, select_signatures
from optihost.models.pinning import has_input, pin
from optihost.models.restoring import with_saver
from optihost.models.shape_guards import ShapeGuards, remove_guards
from optihost.models.signatures import Signature
from optihost.models.skimming import Skipped, skim
from optihost.models.surgery.cutting import cut, inner_names
from optihost.models.surgery.renaming import keys_of, refuse_unknown, rename_keys
from optihost.models.tables import table_initializers
from optihost.models.variables import CheckpointValues, with_assigned
from optihost.models.wording import counted, listed
from optihost.ops.custom import CustomOp
from optihost.pipeline.interface import Interface
from optihost.pipeline.options import Options

_SavedModel = protos.message_class("SavedModel")
_META_GRAPHS_FIELD = 2
_PREFIX = "variables/variables"
_COSTLY_BYTES = 1_000_000


class MetaModel(Model):
    """A .meta file. Its checkpoint is a separate thing, which goes on working with the result."""

    parts: list[MetaGraph]
    checkpoint: Checkpoint | None = None
    _guards: Sequence[ShapeGuards] = ()
    options = Options()
    """What it was prepared with, less the pins and renames, which have had their turn."""
    restored_keys: frozenset[str] | None = None
    """Once it is frozen, what it still needs of the checkpoint."""
    _renamed: Mapping[str, str] = {}

    def __init__(self, data: Piece, source: str, custom_ops: Sequence[CustomOp]) -> None:
        data = _binary(data, "MetaGraphDef", source)
        self.source, self.original_bytes = source, len(data)
        self.parts = [_read_meta(data, source, custom_ops)]

    @property
    def signatures(self) -> dict[str, Signature]:
        return self.parts[0].signatures

    def prepare(self, options: Options) -> Model:
        dropped = {meta: _dropped_uses(meta, options) for meta in self.parts} if options.freeze else {}
        self.select(options)
        self._open_checkpoint(options)
        if options.as_graph or not isinstance(self, SavedModel):
            options = dataclasses.replace(options, weights="graph")  # the result has no checkpoint of its own
        if options.as_graph:
            return self.to_graph(options)
        self._guards = [ShapeGuards(meta) for meta in self.parts]
        names = options.rename
        self.options = options = dataclasses.replace(pin(self.parts, options), rename={})
        if options.freeze:
            self._keep([freeze(meta, self.checkpoint, options, dropped[meta]) for meta in self.parts])
        self.rename(names)
        for meta in self.parts:
            meta.derive_interface(options, trainable=not options.freeze)
        self._show_variables()
        for guards in self._guards:
            guards.study()
        return self

    def _show_variables(self) -> None:
        refusal = (
            "" if isinstance(self, SavedModel) else "a .meta file has no checkpoint of its own. Write a SavedModel"
        )
        if not isinstance(self.checkpoint, Bundle | Revision):
            refusal = "the checkpoint is in a format that optihost only reads"
        for meta in self.parts:
            if self.checkpoint is not None:
                meta.graph._variable_source = CheckpointValues(meta, self.checkpoint, self.options, refusal)

    def rename(self, names: Mapping[str, str]) -> None:
        keys = keys_of(self.parts)
        refuse_unknown(sorted(names.keys() - keys), keys)
        self._renamed = names
        for meta in self.parts if names else ():
            rename_keys(meta, names)
            meta.is_altered = True

    def to_graph(self, options: Options) -> GraphModel:
        """One signature as a GraphDef. This uses up the model."""
        meta = self.only()
        remove_guards(meta.graph)
        orders = {name: key_order.of_inputs(meta, signature) for name, signature in meta.signatures.items()}
        choose_signature(meta, options)
        order = [options.rename.get(key, key) for name in meta.signatures for key in orders[name]]
        if inner_names(meta, options):
            options, meta.is_altered = _pin_and_cut(meta, options), True
        options = pin([meta], options)
        by_key = {old: new for old, new in options.rename.items() if old in keys_of([meta])}
        rename_keys(meta, by_key)
        meta.is_altered |= bool(by_key)
        model = GraphModel(extract(meta, self.checkpoint, options, order), self.original_bytes)
        return model.rename({old: new for old, new in options.rename.items() if old not in by_key})

    def copy(self) -> "MetaModel":
        """Its only meta graph as it is now, with no interface bound."""
        other = MetaModel(b"".join(self.only().pieces()), self.source, tuple(self.graph._store.custom_ops.values()))
        other.checkpoint = self.checkpoint
        return other

    def select(self, options: Options) -> None:
        if options.tags is not None:
            chosen = [meta for meta in self.parts if set(meta.tags) == set(options.tags)]
            if not chosen:
                asked = ",".join(options.tags)
                raise InputError(f"{self.source} has no meta graph with the tags {asked!r}. It has: {self._tag_sets()}")
            self.parts = chosen
        self.parts = select_signatures(self.parts, options.signatures)

    def _tag_sets(self) -> str:
        return "; ".join(",".join(meta.tags) or "(no tags)" for meta in self.parts)

    def only(self) -> MetaGraph:
        if len(self.parts) > 1:
            raise InputError(f"that format holds one meta graph. Choose with --tags from: {self._tag_sets()}")
        return self.parts[0]

    def _open_checkpoint(self, options: Options) -> None:
        if options.checkpoint:
            self.checkpoint = Checkpoint.open(options.checkpoint)
            self.original_bytes += self.checkpoint.size if options.freeze or options.as_saved_model else 0

    def _keep(self, leftovers: list[Leftovers]) -> None:
        self.restored_keys = frozenset(key for each in leftovers for key in each.keys)
        if self.restored_keys:
            self.parts[0].notes.append("Restore what was not frozen from the original checkpoint.")

    def pieces(self) -> list[Piece]:
        return self.parts[0].pieces()

    def save(self, path: str | os.PathLike[str]) -> None:
        save_meta(self.only(), path)


class CheckpointedGraph(MetaModel):
    """A GraphDef that comes with a checkpoint. Freezing is all that it can be for."""

    def __init__(self, graph: Graph, checkpoint: str | os.PathLike[str]) -> None:
        self.source, self.checkpoint = "the graph", Checkpoint.open(checkpoint)
        self.original_bytes = len(graph._store.source) + self.checkpoint.size
        self.parts = [MetaGraph(meta_graph.MetaGraphDef(), graph)]

    def prepare(self, options: Options) -> Model:
        refuse(options, "a GraphDef", "tags", "signatures")
        assert self.checkpoint is not None
        self.parts = [meta := with_saver(self.graph, self.checkpoint)]
        if fills := table_initializers(
            meta.graph, Interface(inputs=tuple(options.inputs), outputs=tuple(options.outputs))
        ):
            meta.proto.collection_def["table_initializer"].node_list.value[:] = fills
        is_graph = not options.as_saved_model
        return super().prepare(dataclasses.replace(options, freeze=True, as_graph=is_graph, checkpoint=None))


class SavedModel(MetaModel):
    is_folder = True
    _refreezing: Options | None = None
    """If its weights were moved to the checkpoint, the options that bring them back for a format that has none."""
    _accepted: Mapping[str, warmup.Accepted] = {}
    """The signatures that its warm-up requests were written for."""

    def __init__(self, file: Path, custom_ops: Sequence[CustomOp], purpose: Options | None = None) -> None:
        self.folder, self.source = file.parent, str(file.parent)
        # A model that is read for no purpose is only looked at, so its links lead nothing into a result.
        self._origin: saved_folder.Origin | None = saved_folder.Origin(
            self.folder, purpose is None or purpose.follow_links
        )
        data = _binary(files.read(file), "SavedModel", str(file))
        try:
            self._header, metas = meta_graph.split(data, _META_GRAPHS_FIELD)
            _SavedModel.FromString(self._header)
        except DecodeError:
            metas = []
        if not metas:
            raise InputError(
                f"{file} does not parse as a SavedModel: it is truncated, corrupt, or another kind of file"
            )
        self.parts = [_read_meta(meta, str(file), custom_ops, purpose) for meta in metas]
        self.skipped = [meta.skipped for meta in self.parts]
        self._origin.leave_hidden(self._named_assets(self.parts))
        self._contents = dict(self._origin.contents)
        # A fingerprint describes the original, and no loader needs one.
        for name in (*destinations.SAVED_FILES, "fingerprint.pb"):
            self._contents.pop(name, None)
        self.original_bytes = len(data) + self._checkpoint_bytes()

    @classmethod
    def around(cls, meta: MetaGraph, checkpoint: Revision | None, options: Options) -> "SavedModel":
        """A SavedModel that has no folder yet, of a meta graph that is already prepared."""
        self = cls.__new__(cls)
        self.source, self.parts, self.options = "the model", [meta], options
        self._origin, self._contents = None, {}
        self._header = _SavedModel(saved_model_schema_version=1).SerializeToString()
        self._replace_checkpoint(checkpoint)
        self._show_variables()
        return self

    def prepare(self, options: Options) -> Model:
        refuse(options, "a SavedModel, which has its own", "checkpoint")
        for meta in self.parts:
            for asset in collections.assets(meta.proto):
                name = PureWindowsPath(asset.filename)  # which reads both kinds of separator
                if name.anchor or ".." in name.parts or "\0" in asset.filename:
                    raise InputError(
                        f"{self.source}: the asset name {asset.filename!r} leads outside the model's folder"
                    )
                if _asset_name(asset.filename) not in self._contents:
                    meta.notes.append(f"The model names the asset {asset.filename!r}, which is not in its folder.")
        spare, self._accepted = self._named_assets(self.parts), warmup.accepted(self.parts)
        for meta in self.parts if options.signatures else ():
            if meta.signatures.keys().isdisjoint(options.signatures):  # the whole meta graph goes
                used = dropped_tables.asset_files(meta, dropped_tables.uses(meta, meta.signatures))
                spare -= self._named_assets([meta]) - {_asset_name(name) for name in used}
        prepared = super().prepare(options)
        if options.signatures and prepared is self:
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

    def _open_checkpoint(self, options: Options) -> None:
        restores = any(meta.proto.HasField("saver_def") and len(meta.graph.rows(*VARIABLE_OPS)) for meta in self.parts)
        if restores or self._checkpoint_files():
            self.checkpoint = Checkpoint.open(self.folder / _PREFIX)
            self.checkpoint.verify()
        if provenance.must_copy():
            self._copy_files()
        if self._origin:  # a save between reading the graph and reading the weights would have mixed two models
            self._origin.check_unchanged([*destinations.SAVED_FILES, *self._contents])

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

    def finish(self) -> None:
        options = self.options
        self.parts[0].drop_idle_inputs()
        for guards in self._guards or map(ShapeGuards, self.parts):
            guards.add()
        self._follow_signatures()
        if self._origin and self._origin.strangers:
            strangers = listed(sorted(self._origin.strangers), 20)
            self.parts[0].notes.append(f"Left behind, as no part of the new model: {strangers}")
        if self.checkpoint is not None and (revised := with_assigned(self.parts, self.checkpoint)):
            self._replace_checkpoint(revised)
            count = len({name for meta in self.parts for name in meta.graph._store.assigned})
            self.parts[0].notes.append(f"The checkpoint has new values for {counted(count, 'variable')}.")
        if not options.freeze:
            return
        for meta in self.parts if options.weights == "checkpoint" else ():
            meta.drop_idle_initializers(options)
        may_move = options.weights == "checkpoint" and isinstance(self.checkpoint, Revision | None)
        if may_move and (moved := weights.move_to_checkpoint(self.parts, self.checkpoint, options)):
            self._replace_checkpoint(moved)
            self._refreezing = dataclasses.replace(options, weights="graph")
        size = sum(each.stored_bytes for meta in self.parts for each in weights.large_constants(meta.graph).values())
        if size >= _COSTLY_BYTES:
            remedy = "--target serving keeps them in the checkpoint, so the model starts sooner in less memory"
            if options.weights == "checkpoint":
                remedy = "This model has no way to read them from the checkpoint"
            self.parts[0].notes.append(
                f"The graph holds {size / 1e6:,.1f} MB of constants, which TensorFlow copies many times as it loads. "
                f"{remedy}."
            )

    def _follow_signatures(self) -> None:
        """Rewrite the warm-up requests if the signatures have changed, and leave out those that a guard would refuse."""
        name, content = warmup_requests.FILE, self._contents.get(warmup_requests.FILE)
        if content is None:
            return
        change = warmup.Change(self._accepted, warmup.accepted(self.parts), self._renamed)
        is_same = change.new == change.old and not change.renamed
        data = files.read(content) if isinstance(content, Path) else b"".join(content)
        try:
            logs = warmup_requests.decode(data, str(self.folder / name))
        except InputError:
            if is_same:
                return  # a file that needs no change is passed on as it is
            raise
        kept = list(filter(change.follow, logs))
        if is_same and len(kept) == len(logs):
            return
        if kept:
            self._contents[name] = warmup_requests.encode(kept)
        else:
            del self._contents[name]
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

    def save(self, path: str | os.PathLike[str]) -> None:
        if destinations.is_meta(path):
            if self.graph._store.assigned:
                raise InputError(f"cannot write {path}: a .meta file would lose the variables' new values")
            alone = self.copy() if self._refreezing else self
            if self._refreezing:
                freeze(alone.parts[0], self.checkpoint, self._refreezing)
            return save_meta(alone.only(), path)
        folder, name = Path(path), destinations.SAVED_FILES[0]
        if folder.name in destinations.SAVED_FILES and not folder.is_dir():
            folder, name = folder.parent, folder.name
        pieces = as_text(self.pieces(), "SavedModel") if destinations.is_text(name) else self.pieces()
        saved_folder.write(folder, self._contents | {name: pieces}, self._origin)


def _asset_name(filename: str) -> str:
    return f"assets/{PureWindowsPath(filename).as_posix()}"


def _dropped_uses(meta: MetaGraph, options: Options) -> dropped_tables.Uses | None:
    keys = meta.signatures.keys() - set(options.signatures)
    return dropped_tables.uses(meta, keys) if options.signatures and keys else None


def _pin_and_cut(meta: MetaGraph, options: Options) -> Options:
    """The old inputs are pinned first, so that the new ones get their shapes. Returns the options that are left."""
    shapes = {name: each for name, each in options.input_shapes.items() if has_input(meta, name)}
    values = {name: each for name, each in options.input_values.items() if has_input(meta, name)}
    pin([meta], dataclasses.replace(options, input_shapes=shapes, input_values=values))
    return dataclasses.replace(
        cut(meta, options),
        input_shapes={name: each for name, each in options.input_shapes.items() if name not in shapes},
        input_values={name: each for name, each in options.input_values.items() if name not in values},
    )


@contextmanager
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None


def _binary(data: Piece, message: str, source: str) -> Piece:
    text = files.as_text(data, source)
    return (
        data if text is None else files.serialize(files.parse_text(text, protos.message_class(message), source), source)
    )


def _read_meta(data: Piece, source: str, custom_ops: Sequence[CustomOp], purpose: Options | None = None) -> MetaGraph:
    with _named(source):
        proto, graph = meta_graph.parse(data)
        if not len(graph):
            raise InputError("its meta graph has no graph")
        graph, skipped = skim(proto, graph, purpose) if purpose else (graph, Skipped())
        return MetaGraph(proto, Graph(graph, custom_ops), skipped)
