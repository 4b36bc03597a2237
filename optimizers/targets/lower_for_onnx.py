"""Write the ops that tf2onnx lacks or gets wrong with others. Erfc, which a GELU uses, becomes 1 - Erf.

Bucketize becomes a count of comparisons, and XlaDynamicUpdateSlice a choice between the tensor and the padded update.
Integer floor division, OneHot, MatrixDiag, ScatterNd, segment ops, and area and cubic resizing get exact formulas.
Loops and branches stay functional when tf2onnx loads them, and no two share a function or a new tensor list, because
tf2onnx rewrites those in place. A Case becomes nested Ifs. A loop that may not fill its tensor list in order and to the
end appends to it instead, and the rows are put in their places afterwards, because tf2onnx ignores the index of a write.

Before:
    x = Placeholder(dtype=float32)
    y = Erfc(x)
After:
    x = Placeholder(dtype=float32)
    erf = Erf(x)
    y = Sub(1.0, erf)
"""

from optihost import Graph, Item, Trait, ops_with
from optihost.patterns import rules

from ._branches import chain_cases, separate_functions
from ._faulty_ops import (
    axes_from_the_front,
    bias_of_first_channels,
    counted_segments,
    diagonal_matrix,
    empty_segments,
    floor_division,
    one_hot,
    scatter_into_zeros,
    signed_shift,
    truncated_floats,
    unlike_shapes,
    unsorted_segments,
    unused_begin,
    wide_integers,
)
from ._list_order import order_lists
from ._missing_ops import bucketize, erfc, expm1, inv, log1p, negative_zero, shapes_one_by_one, snapshot, update_slice
from ._resizing import resize_by_taps
from ._windows import image_patches

_apply_rules = rules(
    *(erfc, expm1, log1p, inv, snapshot, shapes_one_by_one, bucketize, update_slice, negative_zero, image_patches),
    *(floor_division, one_hot, bias_of_first_channels, diagonal_matrix, resize_by_taps, wide_integers, signed_shift),
    *(scatter_into_zeros, counted_segments, empty_segments, unsorted_segments, unused_begin, truncated_floats),
    *(axes_from_the_front, unlike_shapes),
)


def _keep_functional(graph: Graph) -> None:
    """tf2onnx runs Grappler first, which would turn these into Switch and Merge."""
    for node in graph.nodes(*ops_with(Trait.WHILE | Trait.CONDITIONAL)):
        if node.attrs.get("_lower_using_switch_merge"):
            with graph.edit("keep_functional", node) as edit:
                edit.change(node, attrs={"_lower_using_switch_merge": False})


def _separate_lists(graph: Graph) -> None:
    for made in graph.nodes("TensorListReserve"):
        uses = [(user, index) for user in made.users for index, value in enumerate(user.inputs) if value.node == made]
        for user, index in uses[1:] if made.is_pure else ():
            with graph.edit("separate_lists", made) as edit:
                copied = edit.build.copy(made, made.inputs, after=made.control_inputs, _grappler_do_not_dedup=True)
                edit.change(user, inputs=[*user.inputs[:index], copied.output, *user.inputs[index + 1 :]])


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    chain_cases(graph)
    separate_functions(graph)
    _keep_functional(graph)
    order_lists(graph, item)
    _separate_lists(graph)
