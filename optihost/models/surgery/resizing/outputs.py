"""Finds an output that has not followed. What an exporter computes from a fixed shape alone, it stores as a constant."""

import functools
from collections.abc import Iterable, Sequence

from optihost.io.formats.dtypes import DType
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Value
from optihost.models.surgery.resizing.change import Changes, Misfit, sizes_of
from optihost.ops.traits import Trait


def refuse_stored_outputs(outputs: Iterable[Value], changes: Changes) -> None:
    """Raises Misfit for one that may have been made for an old size. Call it once the sizes have changed."""

    @functools.cache
    def read_arguments(function: Function, port: int) -> list[int]:
        reached = closure([function.results[port]], sources)
        return [index for index, argument in enumerate(function.arguments) if argument in reached]

    def sources(value: Value) -> Sequence[Value]:
        node, call = value.node, value.node.call
        if not call or call.condition or any(each.name in node.graph.call_graph.recursive for each in call.callees):
            return node.inputs
        passed = [call.arguments[index] for each in call.callees for index in read_arguments(each, value.port)]
        return [*passed, *node.inputs[: call.skipped]]

    sizes = [(axis, *pair) for old, new in changes.values() for axis, pair in enumerate(zip(old, new, strict=True))]
    batches = {old for axis, old, new in sizes if axis == 0 and old != new}
    lengths = {old for axis, old, new in sizes if axis > 0 and old != new}
    for value in outputs:
        shape = sizes_of(value) or ()
        has_old_batch = bool(shape) and shape[0] in batches
        may_be_table = bool(lengths) and (value.dtype is not DType.string or not lengths.isdisjoint(shape))
        if has_old_batch or may_be_table:
            inputs = {each for each in closure([value], sources) if each.is_fed or each.node.has(Trait.PLACEHOLDER)}
            if not inputs:
                raise Misfit(value.node, "gives an output that reads no input, and may have been made for the old size")
            if has_old_batch and any(old[0] != new[0] for each, (old, new) in changes.items() if each in inputs):
                raise Misfit(value.node, "gives an output whose first axis keeps the old size")
