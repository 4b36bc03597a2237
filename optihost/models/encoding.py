"""A model's bytes in the formats that `io/formats/outputs.py` lists."""

from optihost.io.formats import files, protos
from optihost.io.formats.wire import Piece
from optihost.models.base import Model


def graph_def(model: Model) -> list[Piece]:
    return model.graph._pieces()


def graph_def_text(model: Model) -> list[Piece]:
    return as_text(graph_def(model), "GraphDef")


def meta_graph(model: Model) -> list[Piece]:
    return model.to_meta_graph().pieces()


def meta_graph_text(model: Model) -> list[Piece]:
    return as_text(meta_graph(model), "MetaGraphDef")


def as_text(pieces: list[Piece], message: str) -> list[Piece]:
    return [files.format_text(protos.message_class(message).FromString(b"".join(pieces)))]
