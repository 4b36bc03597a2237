"""Write the forms that the TFLite converter turns into builtin ops.

An exact GELU in any spelling gets the one that Keras exports. AddN becomes AddV2, which can be quantized and delegated.
Softplus, Expm1 and Log1p get formulas that neither overflow nor lose their digits, as the converter's own do.
Image patches become lookups and a transpose. A FakeQuant of other than 8 bits becomes arithmetic.
Tensor lists and loops get the static shapes that follow from the inputs', so pin the batch with `--input-shape`.

Before:
    x = Placeholder(dtype=float32, shape=<1, 8>)
    scaled = RealDiv(x, 1.4142135)
    erf = Erf(scaled)
    gate = AddV2(erf, 1.0)
    gated = Mul(x, gate)
    y = Mul(gated, 0.5)
After:
    x = Placeholder(dtype=float32, shape=<1, 8>)
    half = Mul(x, 0.5)
    minus = Neg(x)
    scaled = Mul(minus, 0.70710677)
    gate = Erfc(scaled)
    y = Mul(half, gate)
"""

import functools

import numpy as np

from optihost import Array, Builder, Graph, Item, Node, ShapeAttr, Trait, Value, composites, ops_with
from optihost.patterns import const, op, rest, rule, rules, var

from ..reading.operands import is_real
from ._faulty_ops import last_update_wins, other_widths, softplus, suppression
from ._missing_ops import clip, exact_gelu, expm1, has_sound_erf, log1p, negative_zero
from ._tensor_lists import written_shape
from ._windows import image_patches

# The converter fails to narrow the shapes in a body that two loops share.


@rule(composites.Gelu.pattern(x=var.x.where(has_sound_erf), approximate=False).shared())
def gelu(build: Builder, root: Node, x: Value) -> Value | None:
    as_exported = (var.x * 0.5 * op.Erfc(-var.x * var._)).match(root, shared=True)
    return None if as_exported else exact_gelu(build, x)


@rule(op.AddN(rest.terms))
def pairwise_sum(build: Builder, terms: list[Value]) -> Value | None:
    return functools.reduce(build.AddV2, terms) if is_real(terms[0]) else None


def _is_open(declared: Array) -> bool:
    return declared.ndim != 1 or bool((declared < 0).any())


def _narrowed(declared: Array, shape: tuple[int, ...] | None) -> Array | None:
    """A static shape, if it agrees with a declared one. In that, -1 is any size and a scalar is any shape."""
    if shape is None or (declared.ndim and declared.shape != (len(shape),)):
        return None
    return np.array(shape, declared.dtype) if ((declared == -1) | (declared == shape)).all() else None


@rule(op("TensorListReserve", "EmptyTensorList")(const.declared.where(_is_open), var.count))
def static_elements(build: Builder, root: Node, declared: Array, count: Value) -> Node | None:
    shape = _narrowed(declared, written_shape(root.output))
    return None if shape is None else build.copy(root, [shape, count])


_takes_shape_last = op("TensorListFromTensor", "TensorListGather", "TensorListGetItem", "TensorListStack")


@rule(_takes_shape_last(rest.others, const.declared.where(_is_open)))
def static_reads(build: Builder, root: Node, others: list[Value], declared: Array) -> Node | None:
    content = (root.output if root.op == "TensorListFromTensor" else others[0]).fact.content
    shape = _narrowed(declared, None if content is None else content.static_shape)
    return None if shape is None else build.copy(root, [*others, shape])


_apply_rules = rules(
    gelu,
    pairwise_sum,
    clip,
    softplus,
    suppression,
    last_update_wins,
    expm1,
    log1p,
    negative_zero,
    image_patches,
    other_widths,
    static_elements,
    static_reads,
)


def _declare_loop_shapes(graph: Graph) -> None:
    for loop in graph.nodes(*ops_with(Trait.WHILE)):
        declared = loop.attrs["output_shapes"]
        if len(declared) == len(loop.outputs) and not loop.is_opaque:
            known = [value.fact.static_shape if is_real(value) else None for value in loop.outputs]
            shapes = tuple(old if new is None else ShapeAttr(new) for old, new in zip(declared, known, strict=True))
            if shapes != declared:
                with graph.edit("loop_shapes", loop) as edit:
                    edit.change(loop, attrs={"output_shapes": shapes})


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    _declare_loop_shapes(graph)
