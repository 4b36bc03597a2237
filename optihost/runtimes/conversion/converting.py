"""Converting an optimized graph to ONNX or TFLite, and refusing what would not come out right."""

import contextlib
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from optihost.errors import InputError, OptihostWarning
from optihost.hooks import Role
from optihost.io.formats.outputs import Converter
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import find_value, split_name
from optihost.models.base import GraphModel, Model, Plain
from optihost.models.extraction import RESTORE
from optihost.models.freezing import VARIABLE_OPS
from optihost.models.freezing.reach import Reach
from optihost.models.saved import SavedModel
from optihost.models.serving import jax
from optihost.models.wording import listed
from optihost.ops.targets import faults
from optihost.ops.targets.profiles import PROFILES
from optihost.pipeline.plugins import flag_for
from optihost.pipeline.task import Task
from optihost.runtimes.conversion import checks, obstacles, requesting, worker
from optihost.runtimes.conversion.requests import GraphRequest, SavedRequest

_FLEX = " Or add --tensorflow-ops, if your app links TFLite's Flex delegate."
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
    if obstacle := _mistake(reach, converter.target) or _lack(reach, converter.target, task):
        raise InputError(f"{cannot}: {obstacle}")
    if task.conversion.integer_ends and not (requesting.has_ranges(part.graph) or task.plan.chosen_for(Role.QUANTIZES)):
        raise InputError(
            f"--integer-ends is for a model in 8 bits. Add {flag_for(Role.QUANTIZES)} and --verify-inputs."
        )

    def attempt(candidate: Model) -> bytes:
        with tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True) as folder:
            request = requesting.make(candidate, model, Path(folder), task)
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
    raise InputError(f"{cannot}: {failure}. {_advice(part, reach, failure, task)}".rstrip())


def _reach(model: Model) -> Reach:
    return Reach(model.graph, model.main_outputs() or model.interface.outputs)


def _mistake(reach: Reach, target: str) -> str | None:
    """What the converter would get wrong without an error, if anything."""
    profile = PROFILES[target]
    wrong = {node: reason for node in reach.nodes(*faults.ops_of(target)) if (reason := profile.mistake(node))}
    for node, reason in wrong.items():
        return (
            f"{profile.reader} gets {node.op} wrong {reason} (node {node.name!r}). {obstacles.cut(reach, list(wrong))}"
        )
    return None


def _lack(reach: Reach, target: str, task: Task) -> str | None:
    """What the converter has no code for, as far as that is known without it."""
    profile = PROFILES[target]
    if task.conversion.tensorflow_ops or not (nodes := obstacles.lacking(reach, profile)):
        return None
    first = {node.op: node for node in reversed(nodes)}
    named = listed([f"{op} (node {first[op].name!r})" for op in dict.fromkeys(node.op for node in nodes)], 8)
    return f"{profile.reader} cannot convert {named}. {_way_out(reach, nodes, task)}"


def _way_out(reach: Reach, nodes: list[Node], task: Task) -> str:
    offers_flex = task.output.converter and "tensorflow_ops" in task.output.converter.options
    return obstacles.cut(reach, nodes) + (_FLEX if offers_flex and not task.conversion.tensorflow_ops else "")


def _advice(part: Plain, reach: Reach, failure: str, task: Task) -> str:
    shapes = {name: find_value(part.graph, name, "input").declared_shape for name in requesting.inputs_of(part)}
    unpinned = [part.keys.get(name, [name])[0] for name, shape in shapes.items() if shape is None or None in shape]
    if len(part.graph.rows(jax.OP)):
        return jax.NOT_CONVERTED
    if "--" in failure:
        return ""
    if named := re.search(r"(?:no builtin for|cannot convert) (.*)", failure):
        words = set(re.findall(r"\w+", named[1]))
        by_name = [each for each in reach.nodes(*part.graph.op_counts()) if f"node {each.name!r}" in failure]
        if nodes := by_name or reach.nodes(*words & part.graph.op_counts().keys()):
            return _way_out(reach, nodes, task)
    if unpinned and not named:
        return f"Try to pin every size of {listed(unpinned, 5)}, the batch included, with --input-shape."
    return "Cut the graph before or after that with --inputs or --outputs, or replace the op with a --plugin."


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
