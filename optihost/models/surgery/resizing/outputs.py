"""Finds an output that reads no input. What an exporter computes from a fixed shape alone, it stores as a constant."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from optihost.io.formats.dtypes import DType
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Value
from optihost.models.surgery.resizing.change import Misfit, sizes_of
from optihost.ops.traits import Trait


def refuse_stored_outputs(outputs: Iterable[Value], old_sizes: Mapping[int, bool]) -> None:
    """Raises Misfit for one that may have been made for an old size. Each size comes with whether it is of a batch."""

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

    for value in outputs:
        sizes = sizes_of(value) or ()
        has_old_size = any(size in (sizes[:1] if is_batch else sizes) for size, is_batch in old_sizes.items())
        may_be_table = value.dtype is not DType.string and not all(old_sizes.values())
        is_suspect = has_old_size or may_be_table
        if is_suspect and not any(
            each.is_fed or each.node.has(Trait.PLACEHOLDER) for each in closure([value], sources)
        ):
            raise Misfit(value.node, "gives an output that reads no input, and may have been made for the old size")
