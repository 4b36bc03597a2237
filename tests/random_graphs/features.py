"""Motifs of ranking models and recurrent layers: parallel chains, feature columns, and loops over sequences."""

from random_graphs.values import BATCH, Raw, Rejected, Value, text


def _ids(g, x, size):
    """Indices into a table of this size. Bucketize's are known to fit, and the others are not."""
    if g.chance(0.6):
        boundaries = sorted(g.draft.arrays.normal(size=size - 1).round(2).tolist())
        ids = g.Bucketize(x, boundaries=boundaries)
    else:
        ids = g.Sub(g.Cast(g.Greater(x, 0.5), DstT=Raw("int32")), g.constant(g.one(0, 0, 2 - size), "int32"))
    return g.SelectV2(g.Less(ids, 0), g.AddV2(ids, size), ids) if g.chance(0.3) else ids


def _chain(g, x, kind, width):
    match kind:
        case "scaled":
            return g.Abs(g.Mul(g.Sub(x, g.weights(g.one((), (1, 1), x.shape[1:]))), g.weights(())))
        case "embedded":
            size = g.one(2, 3, 5)
            rows = g.GatherV2(g.weights((size, width)), _ids(g, x, size), 0)
            return g.Reshape(rows, [-1, x.shape[1] * width])
    return g.Neg(g.BiasAdd(g.MatMul(g.Abs(x), g.weights((x.shape[1], width))), g.weights((width,))))


def parallel_chains(g):
    kinds = [(g.one("scaled", "embedded", "dense"), g.one(1, 2), g.one(1, 2)) for _ in range(g.one(1, 1, 2))]
    ends = []
    for kind, depth, width in (g.one(*kinds) for _ in range(5 * len(kinds) + 1)):
        is_new = g.chance(0.7)
        x = (
            g.see(g.placeholder("float32", (BATCH, depth)))
            if is_new
            else g.pick("float32", shape=(BATCH, depth), exact=True)
        )
        ends.append(_chain(g, x, kind, width))
    if len({each.shape for each in ends}) == 1 and g.chance(0.3):
        return g.Pack(ends, axis=g.one(0, 1))
    joined = g.ConcatV2(ends, g.one(1, -1))
    return g.MatMul(joined, g.weights((joined.shape[1], 2))) if g.chance(0.4) else joined


def feature_column(g):
    x = g.pick("float32", shape=(BATCH, g.one(1, 1, 3)), exact=True)
    places, shape = g.Where(g.Greater(x, 0.0)), g.Shape(x, out_type=Raw("int64"))
    ids = g.Cast(g.Bucketize(g.GatherNd(x, places), boundaries=[0.5, 1.5]), DstT=Raw("int64"))
    if g.chance(0.4):
        made = g.SparseToDense(places, shape, ids, g.constant(-1, "int64"))
    else:
        places, ids, empty, _ = g.SparseFillEmptyRows(places, ids, shape, g.constant(0, "int64"))
        unique, order = g.Unique(ids)
        rows = g.StridedSlice(places, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
        combiner = g.one("SparseSegmentSum", "SparseSegmentMean")
        combined = g.op(combiner, g.GatherV2(g.weights((3, 2)), unique, 0), order, rows)
        made = g.Select(g.Tile(g.Reshape(empty, [-1, 1]), [1, 2]), g.ZerosLike(combined), combined)
    g.inner.clear()  # the sizes of the sparse values are not those of their samples
    return made


_CELLS = {
    "lstm": """
        both = ConcatV2(now, h, 1); product = MatMul(both, {joined}); gates = Split(1, product, num_split=4)
        i = Sigmoid(gates); f = Sigmoid(gates:1); g = Tanh(gates:2); o = Sigmoid(gates:3); kept = Mul(f, c)
        added = Mul(i, g); new_c = AddV2(kept, added); squashed = Tanh(new_c); new_h = Mul(o, squashed)""",
    "gru": """
        p = MatMul(now, {kernel}); q = MatMul(h, {recurrent}); ps = Split(1, p, num_split=3); qs = Split(1, q, num_split=3)
        zs = AddV2(ps, qs); z = Sigmoid(zs); rs = AddV2(ps:1, qs:1); r = Sigmoid(rs); reset = Mul(r, qs:2)
        sum = AddV2(ps:2, reset); new = Tanh(sum); old = Mul(z, h); share = Sub(1.0, z); fresh = Mul(share, new)
        new_h = AddV2(old, fresh); new_c = Identity(c)""",
    "plain": "p = MatMul(now, {square}); sum = AddV2(p, h); new_h = Tanh(sum); new_c = Neg(c)",
    "stateless": "p = MatMul(now, {square}); new_h = Tanh(p); new_c = Identity(c)",
}
_LOOP = """
def {name}_more(t: int32, n: int32, xs: float32, masks: bool, h: float32, c: float32, list: variant):
    r = Less(t, n)
    return r
def {name}_step(t: int32, n: int32, xs: float32, masks: bool, h: float32, c: float32, list: variant):
    now = GatherV2(xs, t, 0); mask = GatherV2(masks, t, 0); {cell}
    next_h = {keep_h}; next_c = {keep_c}; later = AddV2(t, 1); longer = TensorListSetItem(list, t, next_h)
    return later, n, xs, masks, next_h, next_c, longer
"""


def recurrent_layer(g):
    """The loop is written as text, so its results get their samples from values of the same shapes."""
    if g is not g.draft.top:
        raise Rejected("its input is a placeholder")
    depth, units, name = g.one(1, 2), g.one(1, 2, 3), g.fresh("layer").replace("/", "_").replace(".", "_")
    xs = g.placeholder("float32", (g.one(1, 3, 3, 12), BATCH, depth), "tame")
    start = g.Tanh(g.MatMul(g.GatherV2(xs, g.constant(0, "int32"), 0), g.weights((depth, units))))
    masks = g.Greater(
        g.StridedSlice(xs, [0, 0, 0], [0, 0, 1], [1, 1, 1], begin_mask=3, end_mask=3), g.constant(0.0, "float32")
    )
    sizes = {"joined": (depth + units, 4 * units), "kernel": (depth, 3 * units), "recurrent": (units, 3 * units)}
    weights = {
        k: text(g.draft.arrays.normal(size=v).astype("float32"))
        for k, v in (sizes | {"square": (depth, units)}).items()
    }
    kind = g.one("lstm", *_CELLS)
    keep = "SelectV2(mask, new_{0}, {0})" if kind != "stateless" and g.chance(0.5) else "Identity(new_{0})"
    cell = _CELLS[kind].strip().format(**weights).replace("\n        ", "; ")
    body = _LOOP.format(name=name, cell=cell, keep_h=keep.format("h"), keep_c=keep.format("c"))
    g.draft.functions += body.replace("; ", "\n    ").splitlines()
    length, any_shape = g.GatherV2(g.Shape(xs), g.constant(0, "int32"), 0), g.constant(-1, "int32")
    attrs = {"element_dtype": Raw("float32")}
    empty = g.write("TensorListReserve", [any_shape, length], **attrs)
    inputs = [g.constant(0, "int32"), length, xs, masks, start, start, empty]
    after = [g.last_effect] if g.accident(0.3) else []
    loop = g.write("StatelessWhile", inputs, after, cond=Raw(f"&{name}_more"), body=Raw(f"&{name}_step"))
    g.draft.calls.add(loop)
    stacked = g.write("TensorListStack", [f"{loop}:6", any_shape], **attrs)
    made = [Value(stacked, g, g.Pack([start] * xs.shape[0]).sample, loose=True)]
    return made + ([Value(f"{loop}:4", g, start.sample, loose=True)] if kind != "stateless" and g.chance(0.5) else [])


MOTIFS = [parallel_chains, feature_column, recurrent_layer]
