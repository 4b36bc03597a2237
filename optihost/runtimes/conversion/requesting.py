"""Writes a model down as a converter takes it: with plain inputs, named outputs and its checks tied to them."""

import dataclasses
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from optihost.errors import InputError, OptihostWarning
from optihost.hooks import Role
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Value
from optihost.ir.graph.interface import find_value, split_name
from optihost.models import key_order
from optihost.models.base import GraphModel, Model, Plain
from optihost.models.extraction import INITIALIZE, RESTORE
from optihost.models.freezing.reach import Reach
from optihost.models.saved import SavedModel
from optihost.models.signatures import DEFAULT_KEY
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait
from optihost.pipeline.task import Task
from optihost.runtimes.conversion import checks
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest

_NARROW = (DType.float16, DType.int8, DType.uint8, DType.qint8, DType.quint8)


def inputs_of(part: Plain) -> list[str]:
    """What was named as an input, and any other placeholder that an output needs."""
    reach = Reach(part.graph, [split_name(name)[0] for name in part.interface.outputs])
    needed = [node.name for node in reach.nodes(*ops_with(Trait.PLACEHOLDER))]
    names = dict.fromkeys(name.removesuffix(":0") for name in (*part.interface.inputs, *needed))
    return [name for name in names if name not in part.assets]


def _outputs(part: Plain, origin: SavedModel | None, task: Task) -> list[tuple[str, str]]:
    """The key and the tensor of each output, in order."""
    names = [name.removesuffix(":0") for name in part.interface.outputs if part.graph[split_name(name)[0]].outputs]
    by_key = {part.keys[name][0]: name for name in names if name in part.keys}
    layers = key_order.of_outputs(origin.folder) if origin else []
    old_keys = {new: old for old, new in task.selection.rename.items()}
    current = {old_keys.get(key, key): key for key in by_key}
    keys = [current[key] for key in key_order.arranged(current, layers)]
    return [*((key, by_key[key]) for key in keys), *((name, name) for name in names if name not in part.keys)]


def make(model: Model, result: GraphModel, folder: Path, task: Task) -> GraphRequest | SavedRequest:
    """Write `model` into the folder. It is `result`, or the same model as it was exported."""
    optimized, origin = result.parts[0], result.origin
    if isinstance(model, SavedModel):
        model.save(folder / "original")
        main = DEFAULT_KEY if DEFAULT_KEY in model.signatures else next(iter(model.signatures))
        taken = {key: name for name in inputs_of(optimized) for key in optimized.keys.get(name, ())}
        path, tags = str(folder / "original"), list(model.parts[0].tags)
        saved, *others = (
            SavedRequest(path, tags, signature, list(inputs), list(outputs), task.conversion)
            for signature, inputs, outputs in _signatures(
                optimized, main, taken, dict(_outputs(optimized, origin, task))
            )
        )
        return dataclasses.replace(saved, others=tuple(others))
    part = model.parts[0]
    assert isinstance(part, Plain)
    graph = part.graph.copy()
    inputs: dict[str, str] = {}
    for name in inputs_of(part):
        value, by_signature = _placeholder(graph, name), dict[str | None, list[str]]()
        for key in sorted(part.keys.get(name, [name])):
            by_signature.setdefault(part.joined[key][0] if key in part.joined else None, []).append(key)
        for *aliases, key in by_signature.values():
            for alias in aliases:
                unread = graph.builder().Placeholder(dtype=value.dtype, shape=ShapeAttr(value.declared_shape))
                inputs[alias] = f"{unread.node.name}:0"
            inputs[key] = f"{value.node.name}:0"
            if aliases:
                message = f"the inputs {', '.join(aliases)} and {key} are one tensor, so the result reads only {key}"
                warnings.warn(message, OptihostWarning, stacklevel=2)
    fed = set(inputs.values())
    for node in graph.nodes("PlaceholderWithDefault", top_level=True):
        if f"{node.name}:0" not in fed:
            graph.update(node, op="Identity", attrs={"T": node.output.dtype}, keep_attrs=False)
    for name, file in part.assets.items():
        if origin is None:
            raise InputError(f"the asset {file!r} is not at hand. Give the SavedModel")
        attrs = {"dtype": DType.string, "value": Tensor(os.fsencode(origin.contents.asset_path(file, folder)))}
        graph.update(graph[name], op="Const", inputs=[], attrs=attrs, keep_attrs=False)
    ends = _outputs(part, origin, task)
    values = checks.guard(graph, [find_value(graph, name, "output") for _, name in ends])
    has_own_names = task.output.converter and task.output.converter.has_own_names
    outputs = {
        name if key in inputs and not has_own_names else key: f"{value.node.name}:{value.port}"
        for (key, name), value in zip(ends, values, strict=True)
    }
    if not outputs:
        raise InputError("it has no outputs")
    graph.save(folder / "graph.pb")
    initializers = [
        name
        for name in dict.fromkeys([RESTORE, INITIALIZE, *task.selection.preserve])
        if name in graph and not graph[name].outputs
    ]
    first, *more = (
        GraphRequest(str(folder / "graph.pb"), fed_tensors, fetched, initializers, signature, options=task.conversion)
        for signature, fed_tensors, fetched in _signatures(part, part.signature or DEFAULT_KEY, inputs, outputs)
    )
    return dataclasses.replace(
        first,
        others=tuple(more),
        has_ranges=model is result and has_ranges(graph),
        small_weights=frozenset(_small_weights(graph)),
        may_keep_state=any(node.attrs.get("_may_keep_state") for node in graph.call_graph.nodes),
        will_be_quantized=bool(task.plan.chosen_for(Role.QUANTIZES)),
    )


def has_ranges(graph: Graph) -> bool:
    return any(op.startswith(("FakeQuant", "QuantizeAndDequantize")) for op in graph.op_counts())


def _small_weights(graph: Graph) -> Iterator[int]:
    for node in graph.nodes("Cast", "Dequantize"):
        stored = node.inputs[0].tensor
        if stored is not None and node.output.dtype is DType.float32 and stored.dtype in _NARROW:
            yield math.prod(stored.shape)


def _signatures(
    part: Plain, main: str, inputs: dict[str, str], outputs: dict[str, str]
) -> Iterator[tuple[str, dict[str, str], dict[str, str]]]:
    """Each signature with its own inputs and outputs, by its own keys."""

    def own(tensors: dict[str, str], signature: str) -> dict[str, str]:
        origins = ((*part.joined.get(key, (signature, key)), tensor) for key, tensor in tensors.items())
        return {key: tensor for owner, key, tensor in origins if owner == signature}

    for signature in dict.fromkeys(name for name, _ in part.joined.values()) or [main]:
        yield signature, own(inputs, signature), own(outputs, signature)


def _placeholder(graph: Graph, name: str) -> Value:
    """A converter takes only a plain placeholder as an input."""
    value = find_value(graph, name, "input")
    if value.node.op != "Placeholder":
        fresh = graph.builder().Placeholder(dtype=value.dtype, shape=ShapeAttr(value.declared_shape))
        graph.reroute(value, fresh)
        value = fresh
    return value
