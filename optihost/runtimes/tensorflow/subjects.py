"""A model as TensorFlow loads it: a GraphDef, a .meta file with its checkpoint, or one meta graph of a SavedModel."""

import contextlib
import functools
import importlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import files, outputs
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.joining import join
from optihost.io.formats.protos import Message
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import split_name
from optihost.models.freezing import VARIABLE_OPS
from optihost.models.model import format_of, saved_file
from optihost.models.restoring import with_saver
from optihost.models.serving import keras_weights
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.survey import Reach, Survey, tensor_name


class Subject:
    def __init__(self, meta: Message, folder: Path | None = None, checkpoint: str | None = None) -> None:
        self.meta, self.folder, self.checkpoint = meta, folder, checkpoint
        self.tags = sorted(meta.meta_info_def.tags)
        self.signatures = {key: meta.signature_def[key] for key in sorted(meta.signature_def) if key[:2] != "__"}
        self.is_bare = folder is None and not (meta.HasField("saver_def") or meta.collection_def or self.signatures)
        self.survey = Survey(meta.graph_def)
        self.threads: int | None = None
        """Set before it is first run, this makes it run as in serving, and not exactly as it is written."""

    @property
    def assets(self) -> dict[str, str]:
        """The path that a SavedModel's loader feeds to each asset's tensor."""
        if self.folder is None:
            return {}
        module = importlib.import_module("tensorflow.python.saved_model.loader_impl")
        found = module.get_asset_tensors(str(self.folder), self.meta)
        return {tensor_name(name): os.fsdecode(path) for name, path in found.items()}

    @functools.cached_property
    def index(self) -> Graph | None:
        """Its graph as optihost reads it, if it does."""
        try:
            return Graph(self.meta.graph_def.SerializeToString())
        except InputError:
            return None

    def reached(self, reach: Reach, *ops: str) -> list[Node]:
        """The nodes of `index` with these ops that a run may reach."""
        if not set(ops) & set(reach.ops) or self.index is None:
            return []
        return [
            node
            for node in self.index.nodes(*ops)
            if (node.function.name in reach.functions if node.function else node.name in reach.top_level)
        ]

    def with_graph(self, graph: Graph) -> "Subject":
        """The same model around another graph. A SavedModel gets a temporary folder, with links to its other files."""
        meta = type(self.meta)()
        meta.CopyFrom(self.meta)
        meta.graph_def.ParseFromString(graph.to_bytes())
        if self.folder is None:
            return Subject(meta, checkpoint=self.checkpoint)
        folder = Path(tempfile.mkdtemp(prefix="optihost-"))
        other = Subject(meta, folder)
        weakref.finalize(other, shutil.rmtree, folder, ignore_errors=True)
        for name in ("variables", "assets"):
            (folder / name).symlink_to(self.folder.absolute() / name)
        messages = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
        saved = messages.SavedModel(saved_model_schema_version=1, meta_graphs=[meta])
        (folder / SAVED_FILES[0]).write_bytes(saved.SerializeToString())
        return other

    def repaired(self) -> "Subject":
        """An original as a session can run it. That changes nothing for `tf.saved_model.load`, which checks the repair."""
        saver, has_copies = self.meta.saver_def, any("/Initializer/" in name for name in self.survey.nodes)
        if self.folder and self.meta.object_graph_def.nodes and has_copies and self.index is not None:
            graph = self.index.copy()
            if keras_weights.save_originals(graph, saver.restore_op_name, saver.save_tensor_name):
                return self.with_graph(graph)
        return self

    def drop_shape_hints(self) -> None:
        for node in self.meta.graph_def.node:
            node.attr.pop("_output_shapes", None)

    @functools.cached_property
    def _imported(self) -> tuple[Any, Any, Any]:
        tf = runtime.tensorflow()
        graph, loader, saver = tf.Graph(), None, None
        prepare: Callable[[Any], Any] = (lambda graph_def: graph_def) if self.threads else runtime.plain_calls
        with runtime.refusals(), graph.as_default():
            if self.folder is None:
                tf.import_graph_def(prepare(self.meta.graph_def), name="")
            else:
                # This is what tf.compat.v1.saved_model.load is made of. Its parts let many sessions share one import.
                module = importlib.import_module("tensorflow.python.saved_model.loader_impl")
                loader = module.SavedModelLoader(str(self.folder))
                prepare(loader.get_meta_graph_def_from_tags(self.tags).graph_def)
                saver, _ = loader.load_graph(graph, self.tags)
        return graph, loader, saver

    @property
    def graph(self) -> Any:
        """The `tf.Graph`. Raises Refusal if TensorFlow will not import it."""
        return self._imported[0]

    def refusal(self) -> Refusal | None:
        """Why TensorFlow will not import it, if it will not."""
        try:
            _ = self.graph
        except Refusal as refusal:
            return refusal
        return None

    def tensor(self, name: str) -> Any:
        """The `tf.Tensor` of this name, or None."""
        node, port = split_name(name)
        found = self.graph.get_operation_by_name(node).outputs if node in self.survey.nodes else []
        return found[port or 0] if (port or 0) < len(found) else None

    @contextlib.contextmanager
    def session(self) -> Iterator[Any]:
        """A new session, with the variables and tables as they were saved."""
        graph, loader, saver = self._imported
        session = runtime.serving_session(graph, self.threads) if self.threads else runtime.session(graph)
        with contextlib.closing(session):
            with runtime.refusals():
                saved = self.meta.saver_def
                if loader is not None:
                    loader.restore_variables(session, saver)
                    loader.run_init_ops(session, self.tags)
                elif self.checkpoint and saved.restore_op_name:
                    session.run(saved.restore_op_name, {saved.filename_tensor_name: self.checkpoint})
                if loader is None and "table_initializer" in self.meta.collection_def:
                    session.run(list(self.meta.collection_def["table_initializer"].node_list.value))
            yield session


def serving(found: list[Subject]) -> Subject:
    """Of a model's meta graphs, the one that a server would load."""
    return next((each for each in found if each.tags == ["serve"]), found[0])


def load(source: Any, task: Task | None = None, checkpoint: str | None = None) -> list[Subject]:
    """One subject for each meta graph that the task's tags select. `checkpoint` is for a .meta that has none."""
    tags, named = (task.selection.tags, task.source.checkpoint) if task else (None, None)
    v1 = runtime.tensorflow().compat.v1
    if (kind := format_of(source)) is outputs.SAVED_MODEL:
        file = saved_file(Path(source))
        messages = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
        found = [Subject(meta, file.parent) for meta in _read(file, messages.SavedModel()).meta_graphs]
        chosen = [each for each in found if tags is None or set(each.tags) == set(tags)]
        if not chosen:
            known = "; ".join(",".join(each.tags) or "(none)" for each in found)
            raise InputError(f"{file} has no meta graph with the tags {list(tags or ())}. It has: {known}")
        return chosen
    meta = v1.MetaGraphDef()
    if kind is outputs.GRAPH:
        _read(source.to_bytes() if isinstance(source, Graph) else source, meta.graph_def)
        has_variables = any(node.op in VARIABLE_OPS for node in meta.graph_def.node)
        if not (named and has_variables) or checkpoint:
            return [Subject(meta)]
        restorable = with_saver(Graph(meta.graph_def.SerializeToString()), Checkpoint.open(named))
        source = v1.MetaGraphDef.FromString(join(restorable.pieces()))
    _read(source, meta)
    if isinstance(source, str | os.PathLike):
        beside = os.fspath(source).rpartition(".meta")[0]
        checkpoint = beside if Path(f"{beside}.index").is_file() or Path(beside).is_file() else checkpoint
    if named:
        checkpoint = os.fspath(named).removesuffix(".index")
        if Path(checkpoint).is_dir():
            checkpoint = v1.train.latest_checkpoint(checkpoint) or checkpoint
    return [Subject(meta, checkpoint=checkpoint)]


def _read(source: Any, message: Message) -> Message:
    data, name = files.binary_message(source, message.DESCRIPTOR.name)
    with contextlib.suppress(DecodeError):
        message.ParseFromString(bytes(data))
        if message.DESCRIPTOR.name != "GraphDef" or message.node:
            return message
        if message.HasField("versions"):
            raise InputError(f"{name} has no nodes to run")
    raise InputError(f"{name} is not a {message.DESCRIPTOR.name}, or is cut short")
