"""Telling what kind of model a source holds, and reading it."""

import contextlib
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
from optihost.models.base import GraphModel, Plain
from optihost.models.base import Model as Model
from optihost.ops.custom import CustomOp
from optihost.pipeline.interface import Interface
from optihost.pipeline.options import Source
from optihost.pipeline.task import Task

# How each kind of file starts. A meta graph's info opens with a list of ops where a node would have its name.
_COMMENTS, _SIZE = rb"(?:\s|#[^\n]*\n)*", rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_GRAPH = re.compile(_COMMENTS + rb"(node|library|versions)\b|\x0a" + _SIZE + rb"\x0a" + _SIZE + rb"[\w.][^\x12]*\x12")
_META = re.compile(
    _COMMENTS + rb"(meta_info_def|graph_def)\b|\x0a" + _SIZE + rb"\x12" + _SIZE + rb"\x0a" + _SIZE + rb"\x0a"
)
_SAVED = re.compile(_COMMENTS + rb"(saved_model_schema_version|meta_graphs)\b|\x08\x01\x12" + _SIZE + rb"\x0a")


def load(source: Any, task: Task, custom_ops: Sequence[CustomOp] = ()) -> Model:
    return prepare(read(source, custom_ops, task.source), task)


def prepare(model: Model, task: Task) -> Model:
    """Select, pin and freeze a model, and make it the kind that the output format holds. This uses it up."""
    if task.output.holds is not Holds.SAVED_MODEL or model.format is outputs.SAVED_MODEL:
        return model.prepare(task)
    from optihost.models.wrapping import as_saved_model

    # The new names are for the keys of the signature, which does not exist yet.
    wrapped = as_saved_model(model.prepare(task.variant(rename={})), task)
    wrapped.rename(task.selection.rename)
    return wrapped


def read(source: Any, custom_ops: Sequence[CustomOp] = (), reading: Source | None = None) -> Model:
    """A model just as it is stored, with no interface yet. Without `reading`, it is only there to be looked at."""
    if isinstance(source, Model):
        return source.copy()
    if model := _read_meta_graphs(source, custom_ops, reading):
        return model
    graph = Graph.load(source.to_bytes() if isinstance(source, Graph) else source, custom_ops)
    if reading is not None and reading.checkpoint:
        from optihost.models.saved import CheckpointedGraph

        return CheckpointedGraph(graph, reading.checkpoint)
    return GraphModel(Plain(graph, Interface()), len(graph._store.source))


def _read_meta_graphs(source: Any, custom_ops: Sequence[CustomOp], reading: Source | None) -> Model | None:
    """None for a GraphDef, which is spared the import of all that freezing takes."""
    is_message = getattr(getattr(source, "DESCRIPTOR", None), "name", "") == "MetaGraphDef"
    if not is_message and not isinstance(source, str | os.PathLike):
        return None
    if not is_message:
        path = Path(source)
        head, is_folder = _head(path), os.path.isdir(path)
        is_saved = is_folder or (path.name in SAVED_FILES and not _GRAPH.match(head))
        if not (is_saved or outputs.of_name(path) in (outputs.META, outputs.META_TEXT) or _META.match(head)):
            if _SAVED.match(head):
                raise InputError(f"{path} holds a SavedModel. Name it saved_model.pb, in a folder with its variables.")
            return None
    from optihost.models.saved import MetaModel, SavedModel

    checkpoint = reading.checkpoint if reading else None
    if is_message:
        return MetaModel(files.serialize(source, "the meta graph"), "the meta graph", custom_ops, checkpoint)
    if is_saved:
        return SavedModel(_saved_file(path) if is_folder else path, custom_ops, reading)
    return MetaModel(files.read(path), str(path), custom_ops, checkpoint)


def _saved_file(folder: Path) -> Path:
    for name in SAVED_FILES:
        if os.path.lexists(folder / name):
            return folder / name
    inner = sorted(path.parent for name in SAVED_FILES for path in folder.glob(f"*/{name}"))
    hint = f" Did you mean {inner[-1]}?" if inner else ""
    raise InputError(f"{folder} is a folder, but not a SavedModel: it has no saved_model.pb.{hint}")


def _head(path: Path) -> bytes:
    """A file's first bytes. A pipe can be read only once, and whoever reads the rest reports what else is wrong."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4096)
    return b""
