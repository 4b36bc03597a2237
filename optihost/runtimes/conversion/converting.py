"""Converting an optimized graph to ONNX or TFLite, and refusing what would not come out right."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from optihost.errors import InputError, OptihostWarning
from optihost.hooks import Role
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.dtypes import DType
from optihost.io.formats.outputs import Converter
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Value
from optihost.ir.graph.interface import find_value, split_name
from optihost.models import key_order
from optihost.models.base import GraphModel, Model, Plain
from optihost.models.extraction import INITIALIZE, RESTORE
from optihost.models.freezing import VARIABLE_OPS
from optihost.models.freezing.reach import Reach
from optihost.models.saved import SavedModel
from optihost.models.serving import jax
from optihost.models.signatures import DEFAULT_KEY
from optihost.models.wording import listed
from optihost.ops.info import ops_with
from optihost.ops.targets import faults
from optihost.ops.targets.profiles import PROFILES
from optihost.ops.traits import Trait
from optihost.pipeline.task import Task
from optihost.runtimes.conversion import checks, worker
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest

_CUT = "Cut the graph before or after that with --inputs or --outputs, or replace the op with a --plugin."
_FLEX = "To keep TensorFlow's ops, write a .pb with --target tflite and convert it with tf.lite.OpsSet.SELECT_TF_OPS."
_MUTABLE_TABLES = ("LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableInsert")


def convert(
    model: GraphModel,
    task: Task,
    fallback: Callable[[], Model] | None,
    check: Callable[[GraphRequest | SavedRequest, Path], None],
) -> bytes:
    """The file that the output format's converter makes of a GraphDef, once its runtime has loaded that.

    `fallback` gives the model as its exporter wrote it, which is tried if the converter fails on the optimized one.
    `check` is given what went into the converter and the file that came out, and raises if they differ.
    """
    part, converter = model.parts[0], task.output.converter
    assert converter is not None
    state, cannot = _state(part, task.output.name, converter), f"cannot convert to {task.output.name}"
    reach = _reach(model)
    if converter.target == "onnx" and reach.nodes(jax.OP):
        raise InputError(f"{cannot}. {jax.NOT_CONVERTED}")
    if mistake := _mistake(reach, converter.target):
        raise InputError(f"{cannot}: {mistake}. {_CUT}")

    def attempt(candidate: Model) -> bytes:
        with tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True) as folder:
            request = _request(candidate, model, Path(folder), task)
            result = Path(folder, f"model{task.output.suffix}")
            has_state = worker.call(converter.convert, request, str(result), clock=task.clock)
            if state and not has_state:
                raise InputError(f"the converter drops the state in {listed(state, 5)}")
            check(request, result)
            return result.read_bytes()

    try:
        return attempt(model)
    except InputError as error:
        failure = str(error).rstrip(".")
    if fallback is not None:
        with contextlib.suppress(InputError):
            exported = fallback()
            # A SavedModel goes to the converter as it is, which would drop its checks.
            loses_checks = isinstance(exported, SavedModel) and checks.find(reach)
            if not loses_checks and not _mistake(_reach(exported), converter.target):
                content = attempt(exported)
                note = f"the model was converted as it was exported, because in its optimized form {failure}"
                warnings.warn(note, OptihostWarning, stacklevel=2)
                return content
    raise InputError(f"{cannot}: {failure}. {_advice(part, failure)}".rstrip())


def _reach(model: Model) -> Reach:
    return Reach(model.graph, model.main_outputs() or model.interface.outputs)


def _mistake(reach: Reach, target: str) -> str | None:
    """What the converter would get wrong without an error, if anything."""
    profile = PROFILES[target]
    for node in reach.nodes(*faults.ops_of(target)):
        if reason := profile.mistake(node):
            return f"{profile.reader} gets {node.op} wrong {reason} (node {node.name!r})"
    return None


def _advice(part: Plain, failure: str) -> str:
    shapes = {name: find_value(part.graph, name, "input").declared_shape for name in _inputs(part)}
    unpinned = [part.keys.get(name, [name])[0] for name, shape in shapes.items() if shape is None or None in shape]
    if len(part.graph.rows(jax.OP)):
        return jax.NOT_CONVERTED
    if "--" in failure:
        return ""
    if "no builtin" in failure:
        return f"{_CUT} {_FLEX}"
    if unpinned and "cannot convert" not in failure:
        return f"Try to pin every size of {listed(unpinned, 5)}, the batch included, with --input-shape."
    return _CUT


def _state(part: Plain, name: str, converter: Converter) -> list[str]:
    """The variables that the model writes. What the format has no place for is refused here."""
    reach = Reach(part.graph, [split_name(name)[0] for name in part.interface.outputs])
    variables = reach.nodes(*VARIABLE_OPS)
    if variables and RESTORE not in part.graph:
        names = listed([node.name for node in variables], 5)
        raise InputError(f"the variables {names} have no values. Give the SavedModel, or a --checkpoint.")
    held = [node for node in variables if converter.holds_variables and node.op == "VarHandleOp"]
    if lost := [node.name for node in (*variables, *reach.nodes(*_MUTABLE_TABLES)) if node not in held]:
        raise InputError(
            f"this model keeps state from call to call, in {listed(lost, 5)}, and {name} cannot hold that. "
            "Export it with the state as an input and an output, or serve it as a SavedModel."
        )
    return [node.name for node in held]


def _inputs(part: Plain) -> list[str]:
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


def _request(model: Model, result: GraphModel, folder: Path, task: Task) -> GraphRequest | SavedRequest:
    optimized, origin = result.parts[0], result.origin
    if isinstance(model, SavedModel):
        model.save(folder / "original")
        key = DEFAULT_KEY if DEFAULT_KEY in model.signatures else next(iter(model.signatures))
        taken = [key for name in _inputs(optimized) for key in optimized.keys.get(name, ())]
        fetched = [key for key, _ in _outputs(optimized, origin, task)]
        return SavedRequest(str(folder / "original"), list(model.parts[0].tags), key, taken, fetched, task.conversion)
    part = model.parts[0]
    assert isinstance(part, Plain)
    graph = part.graph.copy()
    inputs: dict[str, str] = {}
    for name in _inputs(part):
        *aliases, key = sorted(part.keys.get(name, [name]))
        value = _placeholder(graph, name)
        alias_inputs = {
            alias: graph.builder().Placeholder(dtype=value.dtype, shape=ShapeAttr(value.declared_shape))
            for alias in aliases
        }
        inputs |= {each: f"{fed.node.name}:0" for each, fed in (alias_inputs | {key: value}).items()}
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
    signature = part.signature or DEFAULT_KEY
    is_calibrated = bool(task.plan.chosen_for(Role.CALIBRATES))
    may_keep_state = any(node.attrs.get("_may_keep_state") for node in graph.call_graph.nodes)
    path = str(folder / "graph.pb")
    return GraphRequest(path, inputs, outputs, initializers, signature, is_calibrated, may_keep_state, task.conversion)


def _placeholder(graph: Graph, name: str) -> Value:
    """A converter takes only a plain placeholder as an input."""
    value = find_value(graph, name, "input")
    if value.node.op != "Placeholder":
        fresh = graph.builder().Placeholder(dtype=value.dtype, shape=ShapeAttr(value.declared_shape))
        graph.reroute(value, fresh)
        value = fresh
    return value
