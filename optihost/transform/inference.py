"""`optimize_for_inference`: cut at the inputs, drop numeric checks, run the default optimizers, fuse."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

from optihost import api
from optihost.errors import InputError, OptihostWarning, suggest
from optihost.io.formats import outputs as formats
from optihost.io.formats import provenance
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import split_name
from optihost.models import model as models
from optihost.pipeline.plan import Catalog
from optihost.pipeline.runner import Runner
from optihost.pipeline.task import Task
from optihost.transform.names import step

_LEARNING_PHASE = "keras_learning_phase"
_FUSIONS = ("fuse_resize_pad_and_conv", "fuse_resize_and_conv", "fuse_pad_and_conv")


def prepare(
    model: Any, inputs: Sequence[str], outputs: Sequence[str], types: Any, toco_compatible: bool, pins: Sequence[str]
) -> api.Result:
    target = "tflite" if toco_compatible else "portable"
    task, catalog = Task.of({"inputs": inputs, "outputs": outputs, "target": target}, formats.GRAPH), Catalog()
    fed = task.selection.inputs
    strip = step(catalog, "strip_unused_nodes", name=fed, type_for_name=_type_names(types, len(fed)))

    def make(source: Any, task: Task) -> api.Result:
        with provenance.reading(mapped=False):
            loaded = models.read(source)
        pinned = _pinned(loaded.graph, [pins] if isinstance(pins, str) else pins, fed)
        result = api.build(loaded, task.variant(input_values=pinned), script)
        result.report.notes.extend(f"{name} is now the constant {value}" for name, value in pinned.items())
        return result

    def script(runner: Runner) -> None:
        runner.run_steps([strip])
        runner.run_steps([step(catalog, "remove_nodes", op=["CheckNumerics", "CheckNumericsV2"])])
        task.plan.run(runner)
        if not toco_compatible:
            runner.run_steps([step(catalog, name) for name in _FUSIONS])

    return api.run(model, task, make)


def _type_names(types: Any, count: int) -> list[str]:
    if types is None:
        return []
    listed = list(types) if isinstance(types, list | tuple) else [types] * count
    if len(listed) != count:
        raise InputError(f"placeholder_type_enum has {len(listed)} types for {count} inputs")
    enums = [getattr(each, "as_datatype_enum", each) for each in listed]
    for enum in enums:
        if not isinstance(enum, numbers.Integral) or not 0 < int(enum) <= max(DType):
            raise InputError(f"placeholder_type_enum takes DataType numbers, such as 1 for float32, not {enum!r}")
    return [DType.of(int(enum)).name for enum in enums]


def _pinned(graph: Graph, pins: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """The value for each placeholder that becomes a constant. A name that no node has may be part of a flag's name."""
    fed = {split_name(name)[0] for name in inputs}
    placeholders = graph.nodes("Placeholder", "PlaceholderWithDefault", top_level=True)
    flags = [node.name for node in placeholders if node.output.dtype is DType.bool]
    pinned = {name: "false" for name in flags if _LEARNING_PHASE in name}
    for pin in filter(str.strip, pins):
        key, equals, value = (part.strip() for part in pin.partition("="))
        if not key or not equals:
            raise InputError(f"placeholder_to_const_names takes NAME=VALUE, not {pin!r}")
        matches = [node.name for node in placeholders if node.name == key] or [name for name in flags if key in name]
        if not matches:
            hint = suggest(key, (node.name for node in placeholders))
            warnings.warn(f"there is no placeholder {key!r} to make a constant.{hint}", OptihostWarning, stacklevel=2)
        pinned |= dict.fromkeys(matches, value)
    return {name: value for name, value in pinned.items() if name not in fed}
