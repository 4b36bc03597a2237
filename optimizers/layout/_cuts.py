"""Reads what a Slice or StridedSlice takes, and turns slices that share a tensor out between them into one split."""

from typing import NamedTuple

from optihost import Graph, Node, Trait, Value

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class Cut(NamedTuple):
    """The elements from `start` up to `stop` along an axis, which is dropped if the cut `shrinks`."""

    axis: int
    start: int
    stop: int
    shrinks: bool = False


def cuts_of(node: Node) -> list[Cut] | None:
    """How a slice narrows the axes that it does not keep whole. None if it may fail, or does anything else."""
    shape = node.inputs[0].shape
    facts = [value.fact for value in node.inputs[1:]]
    vectors = [fact.elements for fact in facts if fact.rank == 1 and fact.elements is not None]
    if shape is None or len(vectors) != len(facts) or len(set(map(len, vectors))) != 1:
        return None
    cuts = []
    if node.op == "Slice":
        if len(vectors[0]) != len(shape):
            return None
        for axis, (size, start, length) in enumerate(zip(shape, *vectors, strict=True)):
            if start == 0 and length is not None and length in (-1, size):
                continue
            if not (isinstance(size, int) and isinstance(start, int) and isinstance(length, int)):
                return None
            cuts.append(Cut(axis, start, size if length == -1 else start + length))
            if not 0 <= start <= cuts[-1].stop <= size:
                return None
        return cuts
    count, axis = len(vectors[0]), 0
    no_begin, no_end, ellipsis, new_axis, shrink = (node.attrs[name] for name in _MASKS)
    if new_axis or ellipsis.bit_count() > 1 or not 0 <= ellipsis < 1 << count or count - bool(ellipsis) > len(shape):
        return None
    for index, (start, stop, step) in enumerate(zip(*vectors, strict=True)):
        if ellipsis >> index & 1:
            axis += len(shape) - count + 1
            continue
        size, is_open = shape[axis], bool(no_end >> index & 1)
        if step != 1:
            return None
        if shrink >> index & 1:
            if (
                not (isinstance(size, int) and isinstance(start, int) and -size <= start < size)
                or no_begin >> index & 1
            ):
                return None
            cuts.append(Cut(axis, start % size, start % size + 1, shrinks=True))
        elif not ((no_begin >> index & 1 or start == 0) and (is_open or (stop is not None and stop == size))):
            start, stop = 0 if no_begin >> index & 1 else start, size if is_open else stop
            if not (isinstance(size, int) and isinstance(start, int) and isinstance(stop, int)):
                return None
            kept = range(size)[start:stop]
            cuts += [Cut(axis, kept.start, max(kept.start, kept.stop))] if len(kept) < size else []
        axis += 1
    return cuts


def _controls(node: Node) -> frozenset[Node]:
    """What a slice depends on besides its tensor. Slices that differ in this may not run together."""
    return frozenset(
        other for each in (node, *(value.node for value in node.inputs[1:])) for other in each.control_inputs
    )


def _split(graph: Graph, whole: Value, pieces: dict[Node, Cut]) -> None:
    """If the slices cover an axis without gap or overlap, replace them."""
    cuts, first = sorted(set(pieces.values())), next(iter(pieces))
    axis, size = cuts[0].axis, (whole.shape or ())[cuts[0].axis]
    sizes = [cut.stop - cut.start for cut in cuts]
    if len(cuts) < 2 or 0 in sizes or [0, *(cut.stop for cut in cuts)] != [*(cut.start for cut in cuts), size]:
        return
    # The split needs constants of its own, and a preserved slice leaves an Identity behind.
    added = 1 if cuts[0].shrinks else 2 if len(set(sizes)) == 1 else 3
    if sum(not node.is_preserved for node in pieces) < max(added, 2):
        return
    with graph.edit("slices_to_split", first) as edit:
        build = edit.build
        if cuts[0].shrinks:
            split = build.node("Unpack", whole, num=len(cuts), axis=axis)
        elif len(set(sizes)) == 1:
            split = build.node("Split", axis, whole, num_split=len(cuts))
        else:
            split = build.node("SplitV", whole, sizes, axis, num_split=len(cuts))
        ports = dict(zip(cuts, split.outputs, strict=True))
        for node in sorted(pieces, key=pieces.__getitem__, reverse=True):
            edit.replace(node, ports[pieces[node]])


def merge_into_splits(graph: Graph, sliced: list[Value]) -> None:
    for whole in sliced:
        # Sizes are better read one by one, and not every type that can be sliced has a kernel for the splits.
        if whole.fact.elements is not None or not (whole.dtype.is_float or whole.dtype.name in ("int32", "int64")):
            continue
        groups: dict[object, dict[Node, Cut]] = {}
        for node in whole.users:
            is_slice = node.has(Trait.SLICE) and node.is_pure and node.inputs[0] == whole and node.use_count
            if (
                is_slice
                and all(value.tensor is not None for value in node.inputs[1:])
                and len(cuts := cuts_of(node) or []) == 1
            ):
                groups.setdefault((cuts[0].axis, cuts[0].shrinks, node.placement, _controls(node)), {})[node] = cuts[0]
        for pieces in groups.values():
            _split(graph, whole, pieces)
