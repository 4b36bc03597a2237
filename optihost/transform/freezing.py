"""TensorFlow's freeze_graph, with its arguments."""

from typing import Any

from google.protobuf.message import DecodeError

from optihost import api
from optihost.errors import InputError
from optihost.io import locations
from optihost.io.formats import files, protos, provenance
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.joining import join
from optihost.models import model as models
from optihost.models.freezing import VARIABLE_OPS
from optihost.models.restoring import with_saver
from optihost.runtimes.fetching import fetch_model


@provenance.tracked()
def run(
    *,
    input_graph: str,
    input_saver: str,
    input_checkpoint: str,
    output_node_names: str,
    clear_devices: bool,
    initializer_nodes: str,
    variable_names_whitelist: str,
    variable_names_denylist: str,
    input_meta_graph: str | None,
    input_saved_model_dir: str | None,
    saved_model_tags: str,
) -> api.Result:
    """Freeze, and remove what the outputs do not need. Like the old tool, this optimizes nothing."""
    source = input_saved_model_dir or input_meta_graph or input_graph
    checkpoint, allowed = None if input_saved_model_dir else input_checkpoint or None, _names(variable_names_whitelist)
    if not source:
        raise InputError("name the model with --input_graph, --input_meta_graph or --input_saved_model_dir")
    if not output_node_names:
        raise InputError("name the nodes to keep with --output_node_names")
    kept = _names(f"{variable_names_denylist},{initializer_nodes}")
    model: Any = source
    if input_saver or allowed:
        locations.note_model(source)
        with fetch_model(source) as local:
            graph = models.read(local).graph
        if allowed:
            kept += [node.name for node in graph.nodes(*VARIABLE_OPS, top_level=True) if node.name not in allowed]
        if input_saver:
            with locations.fetch_checkpoint(checkpoint) as prefix:
                meta = with_saver(graph, Checkpoint.open(prefix or ""), _read_saver(input_saver).restore_op_name)
            model = protos.message_class("MetaGraphDef").FromString(join(meta.pieces()))
    passes = ["clear_devices", "prune"] if clear_devices else ["prune"]
    tags = saved_model_tags if input_saved_model_dir else None
    chosen = {"outputs": output_node_names, "preserve": kept, "passes": passes, "checkpoint": checkpoint, "tags": tags}
    return api.optimize(model, freeze=True, as_graph=True, **chosen)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _read_saver(path: str) -> Any:
    try:
        return protos.message_class("SaverDef").FromString(bytes(files.binary_message(path, "SaverDef")[0]))
    except DecodeError:
        raise InputError(f"{path} is not a SaverDef") from None
