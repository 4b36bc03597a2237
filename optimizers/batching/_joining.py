"""Puts wide chains in the place of the narrow ones."""

import numpy as np

from optihost import DType, Edit, Node, Value, shapes

from ..reading.operands import is_read_otherwise
from ._plan import Bundle, Part, row_shape
from ._wide import Wide

_MAX_SHAPE_USERS = 3
"""A shape with more users is shared by the chains, and listing them for each chain would take quadratic time."""


class Plan:
    """The bundles for one join, with all that is below them."""

    def __init__(self, roots: list[Bundle]) -> None:
        self.roots, seen = roots, set[Bundle]()
        self.bundles = [bundle for root in roots for bundle in root.tree(seen)]
        self.parts = [part for bundle in self.bundles for part in bundle.parts if part.operands]
        self.nodes = dict.fromkeys(node for bundle in self.bundles for node in bundle.reshapes)
        """The nodes that go."""
        self.nodes |= dict.fromkeys(value.node for part in self.parts for value in part.values)
        packed = (part for bundle in self.bundles for part in bundle.parts if not part.operands)
        self.sources = [value.node for part in packed for value in part.values]
        """The nodes that the wide chains read."""
        for part in self.parts:
            self.sources += [each.node for i, each in enumerate(part.values[0].node.inputs) if i not in part.operands]


def rewrite(edit: Edit, join: Node, plan: Plan) -> list[Node]:
    """Returns the new nodes that pack lanes, which are joins in their turn."""
    build = edit.build
    wide = Wide(build)
    places: dict[Value, tuple[Bundle | Part, int]] = {}
    holders: list[Bundle | Part] = [*plan.bundles, *plan.parts]
    for holder in holders:
        for index, value in enumerate(holder.values):
            if value.node in plan.nodes:
                places.setdefault(value, (holder, index))
    unpacked: dict[Bundle | Part, list[Value]] = {}

    def alone(value: Value) -> Value:
        if value not in places:
            return value
        holder, index = places[value]
        if holder not in unpacked:
            stacked = wide.stacked(holder) if isinstance(holder, Bundle) else wide.part(holder)
            unpacked[holder] = build.node("Unpack", stacked, num=len(holder.values)).outputs
        return unpacked[holder][index]

    users = dict.fromkeys(user for value in places for user in value.users if user not in plan.nodes)
    only_shapes = _shape_arithmetic(plan)
    for user in users:
        if user != join and user not in only_shapes:
            edit.change(user, inputs=[alone(each) for each in user.inputs])
    inputs = [alone(each) for each in _side_by_side(join, plan, wide, edit)]
    if join.op == "ConcatV2" and len(inputs) == 2:
        edit.forward(join, inputs[0])
    else:
        edit.change(join, inputs=inputs, attrs={"N": len(inputs) - (join.op == "ConcatV2")})
    replacements = {
        value.node: wide.replacements.get(part) or wide.part(part).node
        for part in plan.parts
        for value in part.values
        if value.node.control_users or value.node.is_preserved
    }
    for bundle in plan.bundles:
        for node in bundle.reshapes:
            if node.control_users or node.is_preserved:
                replacements[node] = build.Identity(wide.stacked(bundle)).node
    edit.move_control_users(replacements)
    edit.remove([*plan.nodes, *only_shapes])
    return wide.packs


def _shape_arithmetic(plan: Plan) -> set[Node]:
    """The nodes that only work out new shapes for the reshapes that go."""
    found: set[Node] = set()
    pending = [each.node for bundle in plan.bundles for node in bundle.reshapes for each in node.inputs[1:]]
    kept = set(plan.sources)
    for node in pending:
        if node in found or node in plan.nodes or node in kept or not node.inputs or not node.is_pure:
            continue
        if node.is_preserved or node.control_users or node.control_inputs or node.use_count > _MAX_SHAPE_USERS:
            continue
        if all(user in found or user in plan.nodes for user in node.users):
            found.add(node)
            pending += [each.node for each in node.inputs if node.op != "Shape"]
    return found


def _side_by_side(join: Node, plan: Plan, wide: Wide, edit: Edit) -> list[Value]:
    """A join's inputs, with one value for all lanes of a bundle wherever they can stand next to each other."""
    inputs, shape = join.inputs, join.output.shape or ()
    axis = shapes.axis(inputs[-1], len(shape)) if join.op == "ConcatV2" else None
    if not axis or any(size != 1 for size in shape[1:axis]) or len(set(inputs)) < len(inputs):
        return inputs
    slots = {value: slot for slot, value in enumerate(inputs)}
    bundles = [root for root in plan.roots if all(value in slots for value in root.values)]
    scattered = [each for each in bundles if slots[each.values[-1]] - slots[each.values[0]] >= len(each.values)]
    products = _products(join) if scattered else []
    bundles = [each for each in bundles if products or each not in scattered]
    bundle_of = {value: bundle for bundle in bundles for value in bundle.values}
    pieces = list(dict.fromkeys(bundle_of.get(value, value) for value in inputs[:-1]))
    if products:
        order = [value for each in pieces for value in (each.values if isinstance(each, Bundle) else [each])]
        _reorder_weights(join, products, order, edit)
    joined = []
    for piece in pieces:
        if isinstance(piece, Bundle):
            rest = list(row_shape(piece.values[0]) or ())
            rest[axis - 1] *= len(piece.values)
            joined.append(wide.by_rows(piece, rest))
        else:
            joined.append(piece)
    return [*joined, inputs[-1]]


def _products(join: Node) -> list[Node]:
    """The users of a concatenated matrix, if its columns may come in any order once their weights do."""
    if join.is_preserved or join.output.dtype not in (DType.float32, DType.float64):
        return []
    widths = [(each.shape or (None,))[-1] for each in join.inputs[:-1]]
    if not all(isinstance(width, int) for width in widths):
        return []
    for user in join.users:
        if user.op != "MatMul" or not user.is_pure or user.attrs["transpose_a"] or user.inputs[0] != join.output:
            return []
        weights, width = user.inputs[1], (join.output.shape or ())[-1]
        if weights.constant is None or weights.constant.ndim != 2 or weights.node.use_count > 1:
            return []
        if weights.constant.shape[user.attrs["transpose_b"]] != width or weights.node.control_inputs:
            return []
        if is_read_otherwise(weights):
            return []
    return join.users


def _reorder_weights(join: Node, products: list[Node], order: list[Value], edit: Edit) -> None:
    columns, start = {}, 0
    for value in join.inputs[:-1]:
        width = (value.shape or ())[1]
        assert isinstance(width, int)
        columns[value], start = np.arange(start, start + width), start + width
    permutation = np.concatenate([columns[value] for value in order])
    for product in products:
        weights = np.take(np.asarray(product.inputs[1].constant), permutation, int(product.attrs["transpose_b"]))
        edit.change(product, inputs=[join.output, edit.build.constant(weights)])
