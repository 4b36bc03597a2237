"""Telling what kind of model a source holds, and reading it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.io.formats import files, outputs
from optihost.io.formats.outputs import Holds
from optihost.io.formats.saved_folder import SAVED_FILES
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface
from optihost.models.base import GraphModel, Plain
from optihost.models.base import Model as Model
from optihost.ops.custom import CustomOp
from optihost.pipeline.task import Task

# How each kind of file starts. A meta graph's info opens with a list of ops where a node would have its name.
_COMMENTS, _SIZE = rb"(?:\s|#[^\n]*\n)*", rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_GRAPH = re.compile(_COMMENTS + rb"(node|library|versions)\b|\x0a" + _SIZE + rb"\x0a" + _SIZE + rb"[\w.][^\x12]*\x12")
_META = re.compile(
    _COMMENTS + rb"(meta_info_def|graph_def)\b|\x0a" + _SIZE + rb"\x12" + _SIZE + rb"\x0a" + _SIZE + rb"\x0a"
)
_SAVED = re.compile(_COMMENTS + rb"(saved_model_schema_version|meta_graphs)\b|\x08\x01\x12" + _SIZE + rb"\x0a")


def load(source: Any, task: Task, custom_ops: Sequence[CustomOp] = ()) -> Model:
    return prepare(read(source, custom_ops, task), task)


def prepare(model: Model, task: Task) -> Model:
    """Select, pin and freeze a model, and make it the kind that the output format holds. This uses it up."""
    if task.output.holds is not Holds.SAVED_MODEL or model.format is outputs.SAVED_MODEL:
        return model.prepare(task)
    from optihost.models.wrapping import as_saved_model

    # The new names are for the keys of the signature, which does not exist yet.
    wrapped = as_saved_model(model.prepare(task.variant(rename={})), task)
    wrapped.rename(task.selection.rename)
    return wrapped


def read(source: Any, custom_ops: Sequence[CustomOp] = (), task: Task | None = None) -> Model:
    """A model as it is stored, but for what the task cannot need. Without a task, it is only there to be looked at."""
    if isinstance(source, Model):
        return source.copy()
    kind, checkpoint = format_of(source), task.source.checkpoint if task else None
    if kind is outputs.GRAPH:
        graph = Graph.load(source.to_bytes() if isinstance(source, Graph) else source, custom_ops)
        if not checkpoint:
            return GraphModel(Plain(graph, Interface()), graph._source_size)
    # A plain GraphDef is spared the import of all that freezing takes.
    from optihost.models.meta_model import CheckpointedGraph, MetaModel
    from optihost.models.saved import SavedModel

    if kind is outputs.SAVED_MODEL:
        return SavedModel(saved_file(Path(source)), custom_ops, task)
    if kind is outputs.GRAPH and checkpoint:
        return CheckpointedGraph(graph, checkpoint)
    return MetaModel(*files.binary_message(source, "MetaGraphDef"), custom_ops, checkpoint)


def format_of(source: Any) -> outputs.Format:
    """Whether it is a GraphDef, a meta graph or a SavedModel, by its content and else by its name."""
    if not isinstance(source, str | os.PathLike):
        return outputs.META if files.message_name(source) == "MetaGraphDef" else outputs.GRAPH
    path = Path(source)
    head, named = files.head(path, 4096), outputs.of_name(path)
    if os.path.isdir(path) or (named is outputs.SAVED_MODEL and not _GRAPH.match(head)):
        return outputs.SAVED_MODEL
    if named in (outputs.META, outputs.META_TEXT) or _META.match(head):
        return outputs.META
    if _SAVED.match(head):
        raise InputError(f"{path} holds a SavedModel. Name it saved_model.pb, in a folder with its variables.")
    return outputs.GRAPH


def saved_file(folder: Path) -> Path:
    """The saved_model.pb that a path is or holds."""
    if not folder.is_dir():
        return folder
    for name in SAVED_FILES:
        if os.path.lexists(folder / name):
            return folder / name
    inner = sorted(path.parent for name in SAVED_FILES for path in folder.glob(f"*/{name}"))
    hint = f" Did you mean {inner[-1]}?" if inner else ""
    raise InputError(f"{folder} is a folder, but not a SavedModel: it has no saved_model.pb.{hint}")
