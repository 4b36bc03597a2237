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
    parts = index if isinstance(index, tuple) else (index,)
    for position, part in enumerate(parts):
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
    _check_fit(value, parts)
    begin, end, strides = map(list, zip(*ranges, strict=True))
    fits = all(abs(each) < 2**31 for each in (*begin, *end, *strides) if isinstance(each, int))
    return build.StridedSlice(value, begin, end, strides, Index="int32" if fits else "int64", **masks)


def _check_fit(value: Value, parts: tuple[Any, ...]) -> None:
    """Refuse what TensorFlow would, as far as the shape is known."""
    taken = [part for part in parts if part is not None and part is not Ellipsis]
    gaps = [position for position, part in enumerate(parts) if part is Ellipsis]
    problem, shape = None, value.shape
    if len(gaps) > 1:
        problem = "`...` may stand only once"
    elif any(isinstance(part, slice) and isinstance(part.step, Integral) and not part.step for part in taken):
        problem = "a step cannot be 0"
    elif shape is not None and len(taken) > len(shape):
        problem = f"it has {len(shape)} axes, and not {len(taken)}"
    elif shape is not None:
        before = sum(part is not None for part in parts[: gaps[0]]) if gaps else len(taken)
        sizes = (*shape[:before], *shape[len(shape) - len(taken) + before :])
        for part, size in zip(taken, sizes, strict=True):
            if isinstance(part, Integral) and isinstance(size, int) and not -size <= int(part) < size:
                problem = f"an axis of size {size} has no position {part}"
    if problem:
        raise EditError(f"cannot slice {value.name!r}: {problem}")


def _bound(given: Any, default: int) -> Any:
    if given is None:
        return default
    if isinstance(given, Integral) and not isinstance(given, bool):
        return max(-(2**63), min(int(given), 2**63 - 2))
    if isinstance(given, Size) or (isinstance(given, Value) and given.dtype.is_integer and not given.fact.rank):
        return given
    raise EditError(
        f"a value is sliced by integers, slices, None and `...`, not by {given!r}. "
        "For a list of positions, write build.GatherV2(x, positions, axis)."
    )
