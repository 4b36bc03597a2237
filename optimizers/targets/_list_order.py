"""Makes the loops that write tensor lists right for tf2onnx, which ignores a list's length and the index of a write.

It returns one row for each step, in the order of the steps. That is wrong for a loop that writes backwards, skips a
place or stops early. Such a loop is made to append its rows, and they are put in their places after it.
"""

from collections.abc import Iterator

import numpy as np

from optihost import Builder, DType, Edit, Graph, Item, Node, ShapeAttr, Trait, Value, ops_with, origin, readers
from optihost.composites import Loop

_GROWS = "resize_if_index_out_of_bounds"
_DOUBTFUL = "_may_be_out_of_order"
"""optihost does not convert a model whose write has this attribute."""


def order_lists(graph: Graph, item: Item) -> None:
    doubtful = [write for condition in graph.nodes("LoopCond") for write in _doubtful_v1_writes(condition)]
    for loop in graph.nodes(*ops_with(Trait.WHILE)):
        for port, write in list(_doubtful_writes(loop)):
            if item.trainable or not _can_append(loop, port, write):
                doubtful.append(write)
                continue
            with graph.rewrite("append_to_list", loop) as allowed, graph.trial() as trial:
                if allowed and _append(loop, port, write):
                    trial.keep()
                elif allowed:
                    doubtful.append(write)
    for write in doubtful:
        if not write.attrs.get(_DOUBTFUL):
            with graph.edit("mark_doubtful_write", at=write) as edit:
                edit.change(write, attrs={_DOUBTFUL: True})
    if doubtful:
        item.warn(
            f"tf2onnx gives wrong results unless a loop fills its list in order and to the end, and {doubtful[0].name!r} "
            "may not. Check the converted model with `optihost verify`."
        )


def _doubtful_v1_writes(condition: Node) -> list[Node]:
    loop = Loop.of(condition)
    right = [each.write for each in loop.collections if not each.keeps_last and _fills(loop, each.size)] if loop else []
    body = condition.graph.downstream([condition], lambda node: node.loop_depth >= condition.loop_depth)
    writes = (node for node in body if node.op in ("TensorArrayWriteV3", "TensorListSetItem"))
    return [node for node in writes if node.loop_depth == condition.loop_depth and node not in right]


def _doubtful_writes(loop: Node) -> Iterator[tuple[int, Node]]:
    """The writes to new lists that tf2onnx is not sure to get right, each with its list's place among the variables."""
    for port, result in enumerate(loop.call.callees[0].results if loop.call else ()):
        made, write, users = origin(loop.inputs[port]).node, origin(result).node, readers(Value(loop, port))
        if (made.op, write.op) != ("TensorListReserve", "TensorListSetItem") or not users:
            continue
        size, index = origin(made.inputs[1]), origin(write.inputs[1])
        if _counts_steps(loop, index):
            is_right = size.fact.ints == (0,) or _fills(Loop.of(loop), size)
        else:  # Keras keeps the last output in a list of one place
            is_right = (size.fact.ints, index.fact.ints) == ((1,), (0,)) and all(map(_takes_last_row, users))
        if not is_right:
            yield port, write


def _counts_steps(loop: Node, index: Value) -> bool:
    body = index.node.function
    if body is None or index not in body.arguments:
        return False
    port = body.arguments.index(index)
    step = origin(body.results[port]).node
    terms = {origin(each) if origin(each) == index else each.fact.ints for each in step.inputs}
    return loop.inputs[port].fact.ints == (0,) and step.has(Trait.ADD) and terms == {index, (1,)}


def _fills(loop: Loop | None, size: Value) -> bool:
    """Whether a loop is sure to take at least this many steps."""

    def reaches(limit: Value) -> bool:
        limit = loop.outside(limit) if loop else limit
        if limit == size or (limit.fact.elements == size.fact.elements and None not in (size.fact.elements or [None])):
            return True
        if limit.fact.ints and size.fact.ints:
            return limit.fact.ints >= size.fact.ints
        combine = {"Minimum": all, "Maximum": any}.get(limit.node.op)
        return combine is not None and limit.node.is_pure and combine(map(reaches, limit.node.inputs))

    return loop is not None and all(map(reaches, loop.limits))


def _takes_last_row(stack: Node) -> bool:
    return stack.op == "TensorListStack" and all(
        user.op == "StridedSlice"
        and user.inputs[1].fact.ints == (-1,)
        and (user.attrs["shrink_axis_mask"], user.attrs["ellipsis_mask"], user.attrs["new_axis_mask"]) == (1, 0, 0)
        for user in readers(stack.output)
    )


def _can_append(loop: Node, port: int, write: Node) -> bool:
    """Whether nothing sees the list but the write, and the nodes that stack it after the loop."""
    body, final, dtype = write.function, Value(loop, port), write.inputs[2].dtype
    assert body is not None
    is_private = readers(body.arguments[port]) == [write] and readers(write.output) == [body.result_nodes[port]]
    is_stacked = not final.is_fetched and all(each.op == "TensorListStack" and each.is_pure for each in readers(final))
    is_number = dtype.is_float or dtype.is_integer or dtype is DType.bool
    return is_private and is_stacked and is_number and len(loop.graph.call_graph.family(body).calls) == 1


def _append(loop: Node, port: int, write: Node) -> bool:
    graph, made = loop.graph, origin(loop.inputs[port]).node
    (element_shape, size), sources = made.inputs, None
    edit = graph.edit("append_to_list", loop, same_values=False)
    if not _counts_steps(loop, origin(write.inputs[1])) and (sources := _note_sources(edit, loop, write, size)) is None:
        return False
    edit.change(write, attrs={_GROWS: True})
    build = graph.builder(loop)
    empty = build.copy(
        made, [element_shape, 0], after=made.control_inputs, _grappler_do_not_dedup=True, _is_repaired=True
    ).output
    edit.change(loop, inputs=[*loop.inputs[:port], empty, *loop.inputs[port + 1 :]])
    for stack in readers(Value(loop, port)):
        build = graph.builder(stack)
        rows = build.copy(stack, stack.inputs, num_elements=-1).output
        if sources is None:
            missing = build.Maximum(build.Sub(size, build.Slice(build.Shape(rows), [0], [1])), 0)
            whole = build.ConcatV2([rows, _zeros_like_rows(build, rows, missing)], 0)
        else:
            whole = build.GatherV2(build.ConcatV2([_zeros_like_rows(build, rows, [1]), rows], 0), sources, 0)
        edit.replace(stack, whole)
    return edit.commit()


def _note_sources(edit: Edit, loop: Node, write: Node, size: Value) -> Value | None:
    """Let a loop write its rows in order. Returns, for each place, the step that last wrote there, from 1, or else 0."""
    graph, body, build, last = loop.graph, write.function, loop.graph.builder(loop), len(loop.inputs)
    added = [
        ("steps", DType.int32, lambda _: build.constant(0)),
        ("sources", DType.int32, lambda _: build.Fill(build.Pack([size]), 0)),
    ]
    # tf2onnx takes a loop's variable to keep its shape, so this cannot follow a list that grows.
    if body is None or write.attrs[_GROWS] or not graph.change_signature(body, new_arguments=added):
        return None
    inside, (steps, sources), (held, index, element) = graph.builder(write), body.arguments[last:], write.inputs
    taken, is_written = inside.AddV2(steps, 1), inside.Equal(inside.Range(0, inside.Size(sources), 1), index)
    for node, value in zip(body.result_nodes[last:], (taken, inside.SelectV2(is_written, taken, sources)), strict=True):
        edit.change(node, inputs=[value])
    edit.change(write, inputs=[held, steps, element])
    declared = loop.attrs["output_shapes"][:last] or [ShapeAttr(None)] * last
    edit.change(loop, attrs={"output_shapes": [*declared, ShapeAttr(()), ShapeAttr((None,))]})
    return Value(loop, last + 1)


def _zeros_like_rows(build: Builder, rows: Value, count: Value | list[int]) -> Value:
    shape = build.ConcatV2([count, build.Slice(build.Shape(rows), [1], [-1])], 0)
    return build.Fill(shape, np.zeros((), rows.dtype.numpy))
