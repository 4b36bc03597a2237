"""A model's bytes in the formats that `io/formats/outputs.py` lists."""

from optihost.io.formats import files, protos
from optihost.io.formats.joining import join
from optihost.io.formats.scaling import Chunk
from optihost.models.base import Model


def graph_def(model: Model) -> list[Chunk]:
    return model.graph._pieces()


def graph_def_text(model: Model) -> list[Chunk]:
    return as_text(graph_def(model), "GraphDef")


def meta_graph(model: Model) -> list[Chunk]:
    return model.to_meta_graph().pieces()


def meta_graph_text(model: Model) -> list[Chunk]:
    return as_text(meta_graph(model), "MetaGraphDef")


def as_text(pieces: list[Chunk], message: str) -> list[Chunk]:
    return [files.format_text(protos.message_class(message).FromString(join(pieces)))]
