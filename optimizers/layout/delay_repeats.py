"""Work on a value once, before a Tile or a BroadcastTo repeats it.

A ranking model repeats one user for all the candidates of a request. The repeat moves behind lookups, elementwise ops,
dense layers, convolutions, reductions, concats and reshapes, for as long as they treat each copy alike. A batched
product broadcasts by itself, so there it goes. A model that can still be trained stays as it is.

Before:
    x = Placeholder(dtype=float32, shape=<1, 2>)
    all = Tile(x, [100, 1])
    product = MatMul(all, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    y = Tanh(product)
After:
    x = Placeholder(dtype=float32, shape=<1, 2>)
    product = MatMul(x, float32[2, 2]{1.0, 2.0, 3.0, 4.0})
    once = Tanh(product)
    y = Tile(once, [100, 1])
"""

from collections.abc import Sequence

from optihost import Builder, Graph, Item, Node, Trait, Value, shapes

from ..reading.products import is_dense
from ..reading.repeats import REPEATING_OPS, TILED_TYPES, Repeat, only_reshapes, read_repeat, same_count

_Moved = tuple[Value, Sequence[int]]
"""What a node makes of the cores, and the axes along which that is to be repeated."""


def optihost_optimize(graph: Graph, item: Item) -> None:
    pending = [] if item.trainable else graph.nodes(*REPEATING_OPS)[::-1]
    while pending:
        node = pending.pop()
        repeat = read_repeat(node.output) if node.is_alive else None
        if repeat is None:
            continue
        for user in node.users:
            if user.is_alive and user.is_pure and len(user.outputs) == 1 and user.output.shape is not None:
                pending += _delay(user, repeat)


def _delay(node: Node, repeat: Repeat) -> list[Node]:
    """Returns the nodes of which one is the new repeat, since the editor may put it in the old node's place."""
    if node.op == "BatchMatMulV2" and repeat.is_broadcast and _broadcast_instead(node, repeat):
        return []
    with node.graph.edit("delay_repeat", node) as edit:
        moved = _on_cores(edit.build, node, repeat)
        if moved is None or moved[0].shape is None or moved[0].dtype not in TILED_TYPES:
            return []
        result = repeat.around(edit.build, *moved)
        if node.control_users:
            edit.move_control_users({node: _stand_in(edit.build, node, moved[0])})
        edit.replace(node, result)
    return [node, result.node] if edit.done else []


def _stand_in(build: Builder, node: Node, core: Value) -> Node:
    """A node that comes after all that this one came after, so that a control edge does not keep the copies alive."""
    repeats = [value.node for value in node.inputs if value.node.op in REPEATING_OPS]
    controls = [other for each in (node, *repeats) for other in each.control_inputs]
    controls += [build.Identity(each.inputs[1]).node for each in repeats if each.inputs[1].node.is_guarded]
    return build.node("Identity", core, after=controls) if controls else core.node


def _on_cores(build: Builder, node: Node, repeat: Repeat) -> _Moved | None:
    inputs, axes, rank = node.inputs, repeat.axes, len(repeat.value.shape or ())
    if node.has(Trait.ELEMENTWISE):
        # With no copies at all, the original would not meet the element that makes it raise.
        is_safe = not node.can_raise or all(value.dtype.is_float for value in inputs if value.dtype.name != "bool")
        return _side_by_side(build, node, repeat, inputs, may_broadcast=True) if is_safe else None
    if node.op == "ConcatV2":
        is_across = shapes.axis(inputs[-1], rank) not in (None, *axes)
        return _side_by_side(build, node, repeat, inputs[:-1], may_broadcast=False) if is_across else None
    if node.op == "GatherV2":
        return _looked_up(build, node, repeat)
    if inputs[0] != repeat.value or repeat.value in inputs[1:]:
        return None
    if only_reshapes(node.output):
        return _reshaped(build, node, repeat)
    mixed = _mixed_axes(node, rank)
    if mixed is None or not set(mixed).isdisjoint(axes):
        return None
    dropped = mixed if node.has(Trait.REDUCTION) and not node.attrs["keep_dims"] else ()
    places = [axis - sum(other < axis for other in dropped) for axis in axes]
    return build.copy(node, [repeat.core(build), *inputs[1:]]).output, places


def _mixed_axes(node: Node, rank: int) -> Sequence[int] | None:
    """The axes of a node's first input along which it does not treat every place alike and by itself."""
    if (
        node.op in ("Softmax", "LogSoftmax")
        or is_dense(node)
        or (node.op == "BiasAdd" and node.attrs["data_format"] == "NHWC")
    ):
        return [rank - 1]
    if node.has(Trait.CONVOLUTION):
        return range(1, rank) if node.attrs["data_format"].startswith("N") else None
    if node.has(Trait.REDUCTION) and (given := node.inputs[1].fact.ints) is not None:
        return sorted({axis % rank for axis in given})
    return None


def _side_by_side(
    build: Builder, node: Node, repeat: Repeat, operands: Sequence[Value], *, may_broadcast: bool
) -> _Moved | None:
    """Each operand must be repeated in the same way, or be broadcast along those axes."""
    shape, others = repeat.value.shape or (), [read_repeat(value) for value in operands]
    for value, other in zip(operands, others, strict=True):
        if value.shape is None or len(value.shape) > len(shape):
            return None
        own = (1,) * (len(shape) - len(value.shape)) + value.shape
        sizes, wanted = (tuple(each[axis] for axis in repeat.axes) for each in (own, shape))
        is_alike = other and other[1:] == repeat[1:] and len(value.shape) == len(shape) and shapes.same(sizes, wanted)
        if not (is_alike or (other is None and may_broadcast and set(sizes) == {1})):
            return None
    cores = [other.core(build) if other else value for value, other in zip(operands, others, strict=True)]
    return build.copy(node, [*cores, *node.inputs[len(cores) :]]).output, repeat.axes


def _looked_up(build: Builder, node: Node, repeat: Repeat) -> _Moved | None:
    table, indices, axis = node.inputs
    rows = (table.shape or (0,))[0]
    if indices != repeat.value or table == indices or node.attrs["batch_dims"] or axis.fact.ints != (0,):
        return None
    if not isinstance(rows, int) or not rows:
        return None
    core = repeat.core(build)
    for count in (repeat.copies(build, each) for each in repeat.axes):
        # With no copies, a bad index is never looked up. So it is then made 0.
        if isinstance(count, Value):
            is_any = build.Sign(count)
            core = build.Mul(core, is_any if is_any.dtype is core.dtype else build.Cast(is_any, DstT=core.dtype))
        elif count < 1:
            return None
    return build.copy(node, [table, core, axis]).output, repeat.axes


def _reshaped(build: Builder, node: Node, repeat: Repeat) -> _Moved | None:
    """Each repeated axis must come through whole, with as many elements before it and after it."""
    before, after, places = repeat.value.shape or (), node.output.shape or (), list[int]()
    for axis in repeat.axes:
        sides = slice(axis), slice(axis, axis + 1), slice(axis + 1, None)
        for place in range(places[-1] + 1 if places else 0, len(after)):
            new_sides = after[:place], after[place : place + 1], after[place + 1 :]
            if all(same_count(before[side], new) for side, new in zip(sides, new_sides, strict=True)):
                places.append(place)
                break
    own = dict(zip(places, repeat.sizes, strict=False))
    sizes = [size if isinstance(size, int) else -1 for size in (own.get(*each) for each in enumerate(after))]
    if len(places) < len(repeat.axes) or sizes.count(-1) > 1 or 0 in sizes:
        return None
    return build.Reshape(repeat.source, sizes), places


def _broadcast_instead(node: Node, repeat: Repeat) -> bool:
    """Give a batched product the core, where its other operand has the sizes that the core is repeated to."""
    side, shape = node.inputs.index(repeat.value), repeat.value.shape or ()
    other = node.inputs[1 - side]
    if other == repeat.value or read_repeat(other) or other.shape is None or len(other.shape) != len(shape):
        return False
    if not all(axis < len(shape) - 2 and shapes.same((shape[axis],), (other.shape[axis],)) for axis in repeat.axes):
        return False
    with node.graph.edit("broadcast_product", node) as edit:
        core = repeat.core(edit.build)
        if side and set((core.shape or ())[:-2]) == {1}:
            core = edit.build.Squeeze(core, squeeze_dims=list(range(len(shape) - 2)))  # one product then does them all
        edit.change(node, inputs=[other, core] if side else [core, other])
    return edit.done
