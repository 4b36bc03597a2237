"""Motifs in which only a part of what is computed is kept."""

from random_graphs.values import Rejected, is_dynamic


def _row_wise(g, x):
    match g.one("dense", "flat", "norm", "gate", "softmax", "turn"):
        case "dense" if not is_dynamic(x.shape[-1]):
            return g.BatchMatMulV2(x, g.weights((x.shape[-1], 3)))
        case "flat" if not any(map(is_dynamic, x.shape[1:])):
            flat = g.MatMul(g.Reshape(x, [-1, x.shape[-1]]), g.weights((x.shape[-1], 2)))
            return g.Reshape(flat, [-1, *x.shape[1:-1], 2])
        case "norm":
            return g.Sub(x, g.Mean(x, g.one(-1, -1, 1), keep_dims=True))
        case "gate":
            return g.Mul(x, g.Sigmoid(x))
        case "softmax":
            return g.Softmax(x)
    return g.Transpose(x, g.one([0, 2, 1], [1, 0, 2]))


def kept_rows(g):
    x = g.pick("float32", ranks=(3,), where=lambda value: value.size)
    if not x.size:
        raise Rejected("there is nothing to keep")
    for _ in range(g.one(1, 2, 4)):
        x = _row_wise(g, x)
    index = g.one(0, 0, -1, 1)
    if g.chance(0.3):
        kept = g.GatherV2(x, g.one(0, [1]), g.one(1, 1, 2))
    else:
        masks = {"begin_mask": 1, "end_mask": g.one(1, 1, 3), "shrink_axis_mask": g.one(0, 2, 2)}
        kept = g.StridedSlice(x, [0, index], [0, index + 1], [1, 1], **masks)
    kept.loose = True
    return kept


def lifted_matrix(g):
    x = g.pick("float32", ranks=(3,))
    matrix = g.pick("float32", shape=(2, x.shape[-1]))
    return g.BatchMatMulV2(x, g.Pack([matrix]), adj_y=True)


MOTIFS = [kept_rows, kept_rows, lifted_matrix]
