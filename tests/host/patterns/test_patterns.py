"""The pattern language: what each part matches and does not, and how rules are applied."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support import check
from support.rewrite_cases import expression

import optihost
from optihost import DType, EditError, Trait, shapes
from optihost.patterns import (
    attr,
    const,
    decline,
    element,
    literal,
    near,
    op,
    product_of,
    rest,
    rule,
    rules,
    scalar,
    sum_of,
    var,
)

x, a, b = var.x, var.a, var.b
INPUTS = "x: float32<2, 2>; a: float32<2, 2>; b: float32<2, 2>; i: int32<2>; h: float16<2>; "


def run(case, *plugins, outputs=("y",), **options):
    return optihost.optimize(
        optihost.Graph.parse(INPUTS + case), outputs=outputs, passes=[], plugins=plugins, **options
    )


def rewritten(case, *plugins):
    return expression(run(case, *plugins).graph["y"].output)


def swish(value):
    match = (x * op.Sigmoid(x)).match(value, shared=True)
    return match and SimpleNamespace(nodes=match.nodes, x=match["x"], beta=1.0, bias=None)


swished = element(swish, "Mul")
SWISH = "n = Neg(x); s = Sigmoid(n); m = Mul(s, n); y = Exp(m)"
TWICE = "n = Neg(x); e = Exp(n); s = Sin(n); y = Mul(e, s)"
GELU = product_of(0.5, x, 1 + op.Erf(x))
ERF = "e = Erf(x); p = AddV2(e, 1.0); "


@pytest.mark.parametrize(
    ("pattern", "matches", "misses"),
    [
        (x * 2, "y = Mul(2.0, x)", "y = Mul(x, 3.0)"),
        (x * 2, "y = Mul(i, 2)", "y = Mul(x, [2.0, 3.0])"),
        (x * 2.5, "y = Mul(x, 2.5)", "y = Mul(i, 2)"),
        (x * 1, "y = Mul(x, [1.0, 1.0])", "y = Mul(x, [[[1.0, 1.0]]])"),
        (x * 0.1, "y = Mul(h, float16[]{0.1})", "y = Mul(x, 0.1000001)"),
        (x * 1e-10, "y = Mul(x, 1e-10)", "y = Mul(h, float16[]{0.0})"),
        (x + -0.0, "y = AddV2(x, -0.0)", "y = AddV2(x, 0.0)"),
        (x + 0, "y = Add(x, -0.0)", "y = Sub(x, 0.0)"),
        (np.float32(2) - x, "y = Sub(2.0, x)", "y = Sub(x, 2.0)"),
        (x * near(0.70710678), "y = Mul(x, 0.7071)", "y = Mul(x, 0.707)"),
        (x * near(0.70710678), "y = Mul(h, float16[]{0.707})", "y = Mul(h, float16[]{0.7})"),
        (x * scalar.s.where(lambda s: s < 1), "y = Mul(x, 0.5)", "y = Mul(x, 1.5)"),
        (x ** (2 | literal(3)), "y = Pow(x, 3.0)", "y = Pow(x, 4.0)"),
        (op.Sum(x, -1), "y = Sum(x, [-1])", "y = Sum(x, [0])"),
        (op.Transpose(x, [1, 0]), "y = Transpose(x, [1, 0])", "y = Transpose(x, [0, 1])"),
        (op.Maximum(x, 0).either_way(), "y = Maximum(0.0, x)", "y = Maximum(1.0, x)"),
        (x > 0, "y = Less(0.0, x)", "y = Less(x, 0.0)"),
        (x @ a, "y = BatchMatMulV2(x, a)", "y = MatMul(x, a, transpose_b=true)"),
        (abs(-x) / a, "n = Neg(x); m = Abs(n); y = RealDiv(m, a)", "n = Neg(x); m = Abs(n); y = RealDiv(a, m)"),
        ((x - x).having(T=DType.int32), "y = Sub(i, i)", "y = Sub(x, x)"),
        (op(Trait.ACTIVATION)(x), "y = Relu6(x)", "y = Neg(x)"),
        (op.Exp(op.Abs(-x).optional()), "n = Neg(x); y = Exp(n)", "n = Abs(x); y = Exp(n)"),
        (op.Exp(op.Abs(-x).optional()), "n = Neg(x); m = Abs(n); y = Exp(m)", "y = Exp(x)"),
        (op.Exp((-x).through()), "n = Neg(x); m = Identity(n); k = Identity(m); y = Exp(k)", "m = Identity(x); y = Exp(m)"),
        (op.Exp((-x).through()), "n = Neg(x); y = Exp(n)", "n = Neg(x); m = Identity(n); z = Sin(m); y = Exp(m)"),
        (GELU, ERF + "m = Mul(x, 0.5); y = Mul(p, m)", ERF + "m = Mul(a, 0.5); y = Mul(p, m)"),
        (GELU, ERF + "m = Mul(p, x); y = Mul(m, 0.5)", ERF + "m = Mul(p, x); z = Sin(m); y = Mul(m, 0.5)"),
        (GELU, ERF + "m = Mul(0.5, p); y = Mul(x, m)", ERF + "m = Mul(0.5, p); k = Mul(m, a); y = Mul(x, k)"),
        (sum_of(-x, a, 1), "n = Neg(x); m = AddN(a, n); y = AddV2(1.0, m)", "n = Neg(x); y = AddV2(n, 1.0)"),
        (sum_of(-x, x, ...), "n = Neg(x); m = Add(a, n); y = AddN(b, m, x)", "n = Neg(x); y = AddN(b, n, a)"),
        (op.Exp(-x) * op.Sin(-x), TWICE, TWICE + "; z = Cos(n)"),
        (op.Exp(swished(x=-x, beta=1)), SWISH, SWISH + "; z = Sin(s)"),
        (op.Exp(swished(x=-x).shared()), SWISH + "; z = Sin(s)", SWISH.replace("Neg", "Abs")),
        (op.Exp(swished(bias=None) | swished(bias=b)), SWISH, SWISH.replace("Sigmoid", "Tanh")),
    ],
)  # fmt: skip
def test_a_pattern_matches_one_graph_and_not_the_other(pattern, matches, misses):
    for case, expected in ((matches, True), (misses, False)):
        graph = optihost.Graph.parse(INPUTS + case)
        assert (pattern.match(graph["y"]) is not None) == expected, case
        assert (graph["y"] in [match.root for match in pattern.find(graph)]) == expected, case


def test_captures():
    graph = optihost.Graph.parse(INPUTS + SWISH + "; p = Mul(a, 3.0); q = Mul(p, b); z = Mul(q, x); r = Sin(p)")
    match = op.Exp(swished(x=x, beta=attr.beta).named("layer")).match(graph["y"])
    assert (match["x"].name, match["beta"], match["layer"].beta) == ("n:0", 1.0, 1.0)
    assert [node.name for node in match.nodes] == ["y", "m", "s"]
    factors = product_of(scalar.s, rest.others)
    assert factors.match(graph["z"]) is None
    match = factors.match(graph["z"], shared=True)
    assert match["s"] == 3 and sorted(value.name for value in match["others"]) == ["a:0", "b:0", "x:0"]
    assert dict((op.Sin(var._) | op.Cos(const.c)).match(graph["r"])) == {"c": None}


def test_a_trait_matches_a_custom_op():
    vendor = optihost.CustomOp("Act", inputs=["x: float"], outputs=["y: float"], pure=True, traits=Trait.ACTIVATION)
    graph = optihost.Graph.parse("x = Placeholder(dtype=float32)\ny = Act(x)", [vendor])
    assert [match.root.name for match in op(Trait.ACTIVATION)(x).find(graph)] == ["y"]
    assert not op(Trait.POOL)(x).find(graph)


def test_operators_on_values_build_nodes():
    @rule(op.Sin(x), same_values=False)
    def formula(x):
        return abs(np.float32([1, 2]) - x) / 2 + (-x) @ x**2

    assert (
        rewritten("y = Sin(x)", formula) == "AddV2(RealDiv(Abs(Sub([1.0, 2.0], x)), 2.0), MatMul(Neg(x), Pow(x, 2.0)))"
    )
    graph = optihost.Graph.parse(INPUTS + "y = Sin(x)")
    with graph.builder(graph["y"]):
        assert (graph["x"].output > 1).node.op == "Greater"
    with pytest.raises(EditError, match=r"with graph\.builder"):
        graph["x"].output + 1


def test_explain_gives_the_reason_of_a_rule_and_leaves_the_graph():
    @rule(x * scalar.s)
    def double(x, s):
        result = x + x
        return result if s == 2 else decline("not two")

    graph = optihost.Graph.parse(INPUTS + "y = Mul(x, 3.0); z = Mul(x, 2.0); w = Mul(x, [[[2.0]]])")
    before = graph.to_bytes()
    assert (double.explain(graph["y"]), double.explain(graph["z"])) == ("not two", None)
    assert "may broadcast" in double.explain(graph["w"])
    assert graph.to_bytes() == before
    assert rewritten("y = Mul(x, 3.0)", double) == "Mul(x, 3.0)"


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        (op.Exp(op.Rleu(x)), "no op 'Rleu'. Did you mean 'Relu'"),
        (op.MatMul(x, a, transpose_c=False), "no attribute 'transpose_c'. Did you mean 'transpose_"),
        (op.Relu(x, a), r"Relu takes the inputs \(features\), and the pattern gives it 2"),
        (sum_of(x, op.Reshape(a)), r"\(tensor, shape\), and the pattern gives it 1"),
        (op.ConcatV2(x, a), r"\(values\.\.\., axis\)"),
    ],
)
def test_a_pattern_that_cannot_match_draws_a_warning(pattern, said):
    with pytest.warns(optihost.OptihostWarning, match=said):
        run("y = Sin(x)", rule(pattern)(lambda x: x))


def test_a_sound_pattern_draws_none():
    pattern = op.ConcatV2(x, ...) | op.AddN(x) | op("Pad", "PadV2")(x, a) | op.Relu(x, _kernel=None)
    with warnings.catch_warnings(action="error"):
        run("y = Sin(x)", rule(pattern)(lambda x: x))


@rule(x @ a, x @ b)
def joint_product(build, x, a, b):
    return build.node("Split", 1, x @ build.ConcatV2([a, b], 1), num_split=2).outputs


def test_several_roots_are_replaced_together():
    case = "p = MatMul(x, a); q = MatMul(x, b); m = Sub(p, q); r = MatMul(m, a); s = MatMul(m, b); y = Sub(r, s)"
    feeds = {name: np.float32([[1, 2], [3, 4]]) + index for index, name in enumerate("xab")}
    graph = check(optihost.Graph.parse(INPUTS + case), feeds, ["y", "r"], passes=[], plugins=[joint_product])
    assert graph.op_counts()["MatMul"] == graph.op_counts()["Split"] == 2
    # Fetching p takes no b, and must not come to.
    graph = check(optihost.Graph.parse(INPUTS + case), feeds, ["y", "p"], passes=[], plugins=[joint_product])
    assert (graph["p"].op, graph.op_counts()["Split"]) == ("MatMul", 1)


@pytest.mark.parametrize(
    "case",
    [
        "p = MatMul(x, a); q = MatMul(b, a); y = Sub(p, q)",
        "p = MatMul(x, a); t = Tanh(p); y = MatMul(x, t)",
        "f: bool<>; s = Switch(b, f); p = MatMul(x, a); q = MatMul(x, s); y = Merge(p, q)",
    ],
    ids=["nothing shared", "one needs the other", "one may not run"],
)
def test_several_roots_stay_apart(case):
    assert run(case, joint_product).graph.op_counts()["MatMul"] == 2


def test_roots_may_share_inner_nodes_and_a_replacement():
    @rule(op.Abs((-x).named("n")), op.Square(var._.named("n")), same_values=False)
    def both(build, x):
        return (build.Exp(x),) * 2

    assert rewritten("n = Neg(x); p = Abs(n); q = Square(n); y = Sub(p, q)", both) == "Sub(Exp(x), Exp(x))"
    with pytest.raises(TypeError, match="share a capture"):
        rule(-x, -a)(lambda x: x)


def repeated(*chosen):
    describe = lambda: optihost.Optimizer(name="repeated", phase=optihost.Phase.SIMPLIFY)  # noqa: E731
    return SimpleNamespace(optihost_optimize=rules(*chosen), optihost_describe=describe)


@pytest.mark.parametrize("serialize_each", [False, True])
@pytest.mark.parametrize(
    ("function", "same_values", "expected"),
    [
        (lambda build, x: build.Relu(x * 2), False, "Relu(Mul(Relu(Mul(x, 2.0)), 2.0))"),
        (lambda build, x: build.Snapshot(build.Relu(x)), True, "Snapshot(Relu(Snapshot(Relu(x))))"),
        (lambda root: -root.output, False, "Neg(Relu(Neg(Relu(x))))"),
    ],
)
def test_a_wrapping_rule_is_applied_once(function, same_values, expected, serialize_each):
    wrap = rule(op.Relu(x), same_values=same_values)(function)
    result = run("r = Relu(x); y = Relu(r)", repeated(wrap), serialize_each=serialize_each)
    assert expression(result.graph["y"].output) == expected and not result.report.notes


def test_rules_do_not_feed_each_other_or_scale_a_constant_twice():
    before = rule(op.Relu(x), same_values=False)(lambda build, x: abs(build.Relu(x)))
    after = rule(op.Relu(x), same_values=False)(lambda build, x: -build.Relu(x))
    assert rewritten("y = Relu(x)", repeated(before, after)) == "Abs(Neg(Relu(x)))"
    double = rule(x * const.c, same_values=False)(lambda x, c: x * (c * 2))
    assert rewritten("y = Mul(x, 1.0)", repeated(double)) == "Mul(x, 2.0)"


def test_a_shrinking_rule_meets_its_own_results():
    merge = rule(x * scalar.s * scalar.t, same_values=False)(lambda x, s, t: x * (s * t))
    assert rewritten("p = Mul(x, 2.0); q = Mul(p, 3.0); r = Mul(q, 5.0); y = Mul(r, 7.0)", merge) == "Mul(x, 210.0)"


def test_a_rule_that_changes_a_shape_is_not_believed():
    widen = rule(op.Sin(x))(lambda build, x: build.Tile(x, [1, 3]))
    seen = []
    with pytest.warns(optihost.OptihostWarning, match=r"changes the shape of 's' from \(2, 2\) to \(2, 6\)"):

        def look(graph, item):
            rules(widen)(graph, item, None)
            seen.append(graph["y"].output.shape)

        run("s = Sin(x); t = Sin(s); y = Exp(t)", look)
    assert seen == [(2, 18)]


def test_a_returned_graph_is_used():
    def cosine(graph):
        copy = graph.copy()
        copy.update(copy["y"], op="Cos")
        return copy

    assert rewritten("y = Sin(x)", cosine) == "Cos(x)"
    assert run("y = Sin(x)", lambda graph: graph.copy()).report.passes[0].status == "unchanged"
    with pytest.raises(optihost.OptimizerError, match="lost the preserved node"):
        run("y = Sin(x)", lambda: optihost.Graph())


def test_questions_about_shapes():
    graph = optihost.Graph.parse("x: float32<?, 3>; z: float32<?, 3>; u: float32; y = Neg(x)")
    first, second, unknown, negated = (graph[name].output for name in "xzuy")
    assert shapes.fits((1, 3), first) and shapes.fits(negated, first) and shapes.fits((), unknown)
    assert not (shapes.fits(second, first) or shapes.fits((1, 1, 3), first) or shapes.fits((1,), unknown))
    assert shapes.same(first, negated) and shapes.same(unknown, unknown) and not shapes.same(first, second)
    assert [shapes.axis(*given) for given in ((-1, 2), (2, 2), (0, None), ([0], 2))] == [1, None, None, None]
