"""Motifs at the edges of what kernels do: half types, high ranks, awaited ops, and windows of three dimensions."""

from random_graphs import formulas, layers
from random_graphs.values import BATCH, Raw, Rejected, Value

_RANKED = formulas.motifs(formulas.MOVEMENT, formulas.MOVEMENT, formulas.ARITHMETIC)

# Each raises for some of the integers -4 to 8. `x` has six elements, `i` is such an integer, and `v` is `[i]`.
_AWAITED = [
    ("StridedSlice", "x v v one", {"shrink_axis_mask": 1}),
    ("Slice", "x v one", {}),
    ("GatherV2", "x i zero", {}),
    ("TopKV2", "x i", {}),
    ("Tile", "x v", {}),
    ("Fill", "v i", {}),
    ("Range", "zero i step", {}),
    ("OneHot", "v i zero step", {}),
    ("FloorDiv", "step i", {}),
    ("Pow", "step i", {}),
    ("Reshape", "x v", {}),
    ("Sum", "x i", {}),
]


def _at_top(g):
    if g.parent:
        raise Rejected("its result goes straight to the outputs")


def high_rank(g):
    rank = g.one(6, 7, 7, 8)
    x = g.see(g.placeholder("float32", [g.one(1, 2, 2) for _ in range(rank)]))
    return g.one(*_RANKED)(g, x=x, t=x, m=x)


def high_rank_pads(g):
    x = g.see(g.placeholder("float32", [g.one(1, 2) for _ in range(g.one(6, 7, 8))]))
    for _ in range(2):
        x = g.Pad(x, [[int(g.chance(0.4)), 0] for _ in x.shape])
    return x


def awaited(g):
    """The judge knows a check by its name."""
    _at_top(g)
    index = g.placeholder("int32", (), "tame")
    operands = {"x": g.pick("float32", shape=(6,)), "i": index, "v": g.write("Pack", [index])}
    op, names, attrs = g.one(*_AWAITED)
    numbers = {"zero": 0, "step": 1, "one": [1]}
    inputs = [operands.get(name) or g.constant(numbers[name], "int32") for name in names.split()]
    check = g.write(op, inputs, name=g.fresh("awaited"), **attrs)
    relay = g.one(check, check, None) or g.one(g.write("NoOp", after=[check]), g.write("Identity", [check]))
    x = g.pick("float32", exact=True)
    g.draft.extra_outputs.append(x.seen_as(g.write("Identity", [x], after=[relay]), g))
    return []


def half_layer(g):
    """A long sum, or a large one that a bias brings back. Its terms are positive, so its error is relative."""
    _at_top(g)
    half, depth = Raw(g.one("float16", "bfloat16")), g.one(3, 600)

    def cast(value):
        return g.write("Cast", [value], DstT=half)

    def weights(shape, factor=1.0):
        return cast(g.constant(g.draft.arrays.uniform(0.9, 1.1, shape) * factor, "float32"))

    def ints(*values):
        return g.constant(values, "int32")

    kind, large = g.one("dense", "tensordot", "convolution"), 30_000 / depth if g.chance(0.5) else 1.0
    leading = {"dense": (2,), "tensordot": (2, 3), "convolution": (1, 2, 2)}[kind]
    source = g.placeholder("float32", (*leading, depth), "positive")
    g.pool.remove(source)
    x = cast(source)
    if kind == "convolution":
        y = g.write("Conv2D", [x, weights((1, 1, depth, 2), large)], strides=[1, 1, 1, 1], padding="VALID")
    else:
        y = g.write("MatMul", [g.write("Reshape", [x, ints(-1, depth)]), weights((depth, 2), large)])
        y = g.write("Reshape", [y, ints(*leading, 2)])
    if large > 1:
        y = g.write("BiasAdd", [y, weights((2,), -15_000.0)])
    y = g.write("Mul", [y, weights((2,), 2.0)]) if g.chance(0.7) else y
    g.draft.extra_outputs.append(Value(y, g, source.sample, loose=True))
    return []


def volume(g):
    """Conv3D and the 3-D pools have edge rules of their own, most of all where the stride is wider than the window."""
    x = g.pick("float32", shape=(g.one(1, BATCH), g.one(3, 4, 6), g.one(2, 3), g.one(2, 5), g.one(1, 2)))
    window, strides = [g.one(1, 1, 2, 3), g.one(1, 2), g.one(1, 2)], [1, g.one(1, 2, 3, 4), g.one(1, 2), g.one(1, 3), 1]
    if g.chance(0.6):
        halves = [[(size - 1) // 2, size // 2] for size in window]
        x = g.Pad(x, [[0, 0], *(g.one(half, half, [g.one(0, 1), g.one(0, 1)]) for half in halves), [0, 0]])
    attrs = {"strides": strides, "padding": g.one("VALID", "VALID", "SAME")}
    if g.chance(0.25):
        pooled = g.op(g.one("MaxPool3D", "AvgPool3D"), x, ksize=[1, *window, 1], **attrs)
        return [pooled, g.Shape(pooled)]
    result = g.Conv3D(x, g.weights((*window, x.shape[-1], 2)), **attrs)
    return [layers.tail(g, result), *([g.Shape(result)] if g.chance(0.3) else [])]


MOTIFS = [high_rank, high_rank, high_rank, high_rank_pads, awaited, awaited, half_layer, half_layer, volume, volume]
