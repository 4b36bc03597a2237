"""`value[:, 1:3]`, as one StridedSlice."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

from optihost.errors import EditError
from optihost.ir.graph.handles import Value
from optihost.ops.facts import Size

if TYPE_CHECKING:
    from optihost.ir.graph.builder import Builder


def sliced(build: "Builder", value: Value, index: Any) -> Value:
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    ranges: list[tuple[Any, Any, Any]] = []
    for position, part in enumerate(index if isinstance(index, tuple) else (index,)):
        bit = 1 << position
        if part is Ellipsis or part is None:
            masks["new_axis_mask" if part is None else "ellipsis_mask"] |= bit
            ranges.append((0, 0, 1))
        elif isinstance(part, slice):
            masks["begin_mask"] |= bit * (part.start is None)
            masks["end_mask"] |= bit * (part.stop is None)
            ranges.append((_bound(part.start, 0), _bound(part.stop, 0), _bound(part.step, 1)))
        else:
            masks["shrink_axis_mask"] |= bit
            start = _bound(part, 0)
            ranges.append((start, start + 1 if isinstance(start, int) else build.AddV2(start, 1), 1))
    if not ranges:
        return value
    begin, end, strides = map(list, zip(*ranges, strict=True))
    fits = all(abs(each) < 2**31 for each in (*begin, *end, *strides) if isinstance(each, int))
    return build.StridedSlice(value, begin, end, strides, Index="int32" if fits else "int64", **masks)


def _bound(given: Any, default: int) -> Any:
    if given is None:
        return default
    if isinstance(given, Integral) and not isinstance(given, bool):
        return int(given)
    if isinstance(given, Size) or (isinstance(given, Value) and given.dtype.is_integer and not given.fact.rank):
        return given
    raise EditError(
        f"a value is sliced by integers, slices, None and `...`, not by {given!r}. "
        "For a list of positions, write build.GatherV2(x, positions, axis)."
    )
