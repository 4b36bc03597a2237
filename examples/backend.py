"""A back end: fuse layer norm, GELU and attention into its own ops, and put all that it runs into Engine ops."""

from optihost import CustomOp, Optimizer, Phase, Region, Trait, composites, ops_with
from optihost.patterns import rule, rules


# Each op's reference says what it computes in standard ops, for --verify and for its shapes.
def norm_reference(build, attrs, x, gamma, beta):
    centered = x - build.Mean(x, attrs["axes"], keep_dims=True)
    variance = build.Mean(centered * centered, attrs["axes"], keep_dims=True)
    return centered * build.Rsqrt(variance + attrs["epsilon"]) * gamma + beta


def attention_reference(build, attrs, query, key, value, bias):
    scores = build.BatchMatMulV2(query, key, adj_y=True) * attrs["scale"] + bias
    return build.BatchMatMulV2(build.Softmax(scores), value)


def fused(name, inputs, attrs, reference):
    return CustomOp(name, [f"{x}: T" for x in inputs], ["y: T"], ["T: type", *attrs], pure=True, reference=reference)


def optihost_ops():
    return [
        fused("MyLayerNorm", ["x", "gamma", "beta"], ["axes: list(int)", "epsilon: float"], norm_reference),
        fused("MyGelu", ["x"], [], lambda build, attrs, x: x * 0.5 * (build.Erf(x * 0.5**0.5) + 1.0)),
        fused("MyAttention", ["query", "key", "value", "bias"], ["scale: float"], attention_reference),
        Region.op("Engine"),
    ]


@rule(composites.LayerNorm.pattern().named("n"))
def layer_norm(build, n):
    return build.MyLayerNorm(n.x, n.gamma or 1.0, n.beta or 0.0, axes=n.axes, epsilon=n.epsilon)


@rule(composites.Gelu.pattern(approximate=False).named("g"))
def gelu(build, g):
    return build.MyGelu(g.x)


@rule(composites.Attention.pattern().named("a"))
def attention(build, a):
    if len(a.masks) > 1 or any(mask.kind != "add" or mask.after_softmax for mask in a.masks):
        return None
    operands = map(build.Transpose, (a.query, a.key, a.value), (a.query_axes, a.key_axes, a.value_axes))
    result = build.MyAttention(*operands, a.masks[0].value if a.masks else 0.0, scale=a.scale)
    return build.Transpose(result, [a.output_axes.index(axis) for axis in sorted(a.output_axes)])


def optihost_describe():
    return Optimizer(phase=Phase.FINISH)


def optihost_optimize(graph, item):
    rules(layer_norm, gelu, attention)(graph, item, None)
    supported = ops_with(Trait.LINEAR | Trait.ELEMENTWISE | Trait.REDUCTION | Trait.MOVES_DATA | Trait.MEASURES)
    for region in graph.partition({*supported, "Einsum", "BiasAdd", "MyLayerNorm", "MyGelu", "MyAttention"}):
        region.outline("engine", op="Engine")
