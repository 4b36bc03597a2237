"""The order of a signature's inputs and outputs. A signature has none, but the model that it was made from had one."""

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from optihost.io.formats import files, wire
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import split_name
from optihost.models.meta_graph import MetaGraph
from optihost.models.objects import positional_names
from optihost.models.signatures import Signature

_LAYERS_FIELD, _JSON_FIELD = 1, 5  # in keras_metadata.pb


def of_inputs(meta: MetaGraph, signature: Signature) -> list[str]:
    """As the function behind the signature takes them, or else the traced function that has most of their names."""
    objects, spelled = meta.proto.object_graph_def, {_plain(key): key for key in signature.inputs}
    traces = (map(_plain, positional_names(objects, name)) for name in sorted(objects.concrete_functions))
    matches = ([spelled[name] for name in dict.fromkeys(trace) if name in spelled] for trace in traces)
    return max([_handed_on(meta.graph, signature), *matches], key=len)


def _handed_on(graph: Graph, signature: Signature) -> list[str]:
    """A signature calls a wrapper with its inputs sorted by name, and that calls the model with them in its own order."""
    fed = {split_name(spec.name)[0]: key for key, spec in signature.inputs.items()}
    keys = {graph[name].output: key for name, key in fed.items() if name in graph}
    order: list[str] = []
    for _ in range(2):
        calls = (user.call for value in keys for user in value.users)
        call = next((each for each in calls if each and each.kind == "call"), None)
        if call is None:
            return []
        order = [keys[value] for value in call.arguments if value in keys]
        inside = zip(call.arguments, call.callees[0].arguments, strict=True)
        keys = {argument: keys[value] for value, argument in inside if value in keys}
    return list(dict.fromkeys(order))


def of_outputs(folder: Path) -> list[str]:
    """As a tf-keras model lists its output layers, after which its signature names them."""
    path = folder / "keras_metadata.pb"
    # The file is only a hint, so one that cannot be understood gives no order.
    with contextlib.suppress(DecodeError, ValueError, LookupError, TypeError):
        model = _first(files.read(path), _LAYERS_FIELD) if path.is_file() else b""
        layers = json.loads(_first(model, _JSON_FIELD))["config"]["output_layers"]
        return [str(layer[0]) for layer in layers] if isinstance(layers, list) else []
    return []


def arranged(keys: Iterable[str], order: Sequence[str]) -> list[str]:
    """First those that are in `order`. The others follow by name, with output_2 before output_10."""
    places = {key: place for place, key in enumerate(order)}

    def rank(key: str) -> tuple[int, str]:
        return places.get(key, len(order)), re.sub(r"\d+", lambda number: number[0].zfill(12), key)

    return sorted(keys, key=rank)


def _plain(name: str) -> str:
    """TensorFlow changes an argument's name a little when it makes a key of it."""
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def _first(message: wire.Piece, number: int) -> bytes:
    return next((bytes(message[start:end]) for tag, _, start, end in wire.fields(message) if tag >> 3 == number), b"")
