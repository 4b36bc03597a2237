"""A meta graph's collections, and the nodes that their entries name."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import protos, wire
from optihost.io.formats.protos import Message
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import split_name

INITIALIZERS = ("saved_model_main_op", "legacy_init_op", "serving_init_op", "table_initializer", "local_init_op")
ASSETS = ("saved_model_assets", "serving_assets", "asset_filepaths")
CONTEXTS = ("cond_context", "while_context")
VARIABLES = ("variables", "local_variables")

_MAX_DEPTH = 64
_MAX_NAME = 4096


def entries(meta: Message, key: str) -> Any:
    """A collection's list, which is empty if there is no such collection."""
    kind = meta.collection_def[key].WhichOneof("kind") if key in meta.collection_def else None
    return getattr(meta.collection_def[key], kind).value if kind else []


def nodes_of(entry: Any, graph: Graph) -> list[str]:
    """The nodes that an entry names.

    Any program can register its own message for a collection, so every string in an entry is taken to be a name.
    """
    if isinstance(entry, int | float):
        return []
    texts = [entry] if isinstance(entry, str) else _strings(entry if isinstance(entry, bytes) else entry.value, 0)
    return [name for name in dict.fromkeys(split_name(text)[0] for text in texts) if name in graph]


def _strings(data: Piece, depth: int) -> Iterator[str]:
    view = memoryview(data)
    if len(view) <= _MAX_NAME:
        with contextlib.suppress(UnicodeDecodeError):
            yield str(view, "utf-8")
    try:
        fields = list(wire.fields(view)) if depth < _MAX_DEPTH else []
    except DecodeError:
        return
    for tag, _, payload, end in fields:
        if tag & 7 == wire.LENGTH:
            yield from _strings(view[payload:end], depth + 1)


def nodes(meta: Message, graph: Graph, *keys: str) -> list[str]:
    return [name for key in keys for entry in entries(meta, key) for name in nodes_of(entry, graph)]


def keep(meta: Message, wanted: Callable[[str, Any], bool]) -> None:
    """Remove the entries that are not wanted, and the collections that this empties."""
    for key in sorted(meta.collection_def):
        if listed := entries(meta, key):
            protos.filter_list(listed, functools.partial(wanted, key))
            if not listed:
                del meta.collection_def[key]


def variables(meta: Message, *keys: str) -> list[Message]:
    """The VariableDefs in these collections."""
    return [each for key in keys for each in _parse(meta, key, "VariableDef")]


def assets(meta: Message) -> list[Message]:
    """The AssetFileDefs, wherever this version of TensorFlow kept them."""
    return [*meta.asset_file_def, *(each for key in ASSETS[:2] for each in _parse(meta, key, "AssetFileDef"))]


def _parse(meta: Message, key: str, name: str) -> list[Message]:
    packed = [getattr(entry, "value", entry) for entry in entries(meta, key)]
    try:
        return [protos.message_class(name).FromString(entry) for entry in packed if isinstance(entry, bytes)]
    except DecodeError:
        raise InputError(f"the collection {key!r} is corrupt") from None
