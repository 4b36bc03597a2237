"""optihost.testing: its assertions can fail, and the conformance check catches planted faults."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import optihost
from optihost import GraphDef, testing
from optihost.patterns import const, op, rule, var
from optihost.testing.hard_inputs import steering

EXAMPLE = """
    x = Placeholder(dtype=float32, shape=<?, 3>)
    a = Neg(x)
    b = Neg(a)
    y = Tanh(b)
"""
SCALED = """
    x = Placeholder(dtype=float32, shape=<?, 3>)
    w = Const(float32[3]{1.0, 2.0, 3.0})
    m = Mul(x, w)
    n = Neg(m)
    y = Tanh(n)
"""


@rule(op.Neg(op.Neg(var.x)))
def double_negation(x):
    return x


@rule(op.Neg(op.Mul(var.x, const.w)))
def negate_weights(build, x, w):
    return build.Mul(x, -w)


@rule(op.Neg(var.x))
def drop_negation(x):
    return x


def by_hand(forgets=None):
    """A bytes plugin that folds a Neg into a Mul's constant in place. It is right, but for what it forgets."""
    counter = itertools.count()

    def base(name):
        return name.lstrip("^").partition(":")[0]

    def fold(graph_buf, item):
        graph = GraphDef.FromString(graph_buf)
        nodes = {node.name: node for node in graph.node}
        for neg in [node for node in graph.node if node.op == "Neg"]:
            mul = nodes[base(neg.input[0])]
            weights = nodes[base(mul.input[1])]
            readers = [n for n in graph.node for name in n.input if base(name) in (mul.name, weights.name)]
            if forgets != "sharing" and len(readers) > 2:
                continue
            if forgets != "fetches" and {mul.name, weights.name} & set(item.fetch):
                continue
            if forgets != "feeds" and {mul.name, weights.name} & set(item.feed):
                continue
            negated = -optihost.Graph(graph_buf)[weights.name].tensor.numpy()
            weights.attr["value"].tensor.ClearField("float_val")
            weights.attr["value"].tensor.tensor_content = negated.tobytes()
            neg.op = "Identity"
            if forgets == "controls":
                del neg.input[1:]
            if forgets == "determinism":
                neg.attr["_note"].i = next(counter)
        if forgets == "functions":
            for node in (node for function in graph.library.function for node in function.node_def):
                node.op = "Identity" if node.op == "Neg" else node.op
        return graph.SerializeToString(deterministic=True)

    return fold


def test_build_makes_the_same_graph_as_the_text_form():
    built = testing.build(lambda op, x: op.Tanh(op.Neg(op.Neg(x))), x=(None, 3))
    testing.assert_graph(built, EXAMPLE)
    several = testing.build(lambda op, i: {"same": i, "twice": op.AddV2(i, i)}, i=np.zeros(2, np.int64))
    testing.assert_close([np.int64([1, 2]), np.int64([2, 4])], testing.run(several, {"i": [1, 2]}, ["same", "twice"]))


@pytest.mark.parametrize(
    ("old", "new"), [("2.0", "2.5"), ("Mul(x, w)", "Mul(w, x)"), ("y =", "z ="), ("Neg(m)", "Neg(m, ^w)"), ("?", "2")]
)
def test_assert_graph_sees_every_kind_of_difference(old, new):
    with pytest.raises(AssertionError, match="the graphs differ"):
        testing.assert_graph(SCALED, SCALED.replace(old, new))


def test_assert_ops():
    graph = testing.optimize(EXAMPLE, double_negation)
    testing.assert_ops(graph, Neg=0, Tanh=1)
    with pytest.raises(AssertionError, match="0 Neg, not 2"):
        testing.assert_ops(graph, Neg=2)
    with pytest.raises(optihost.InputError, match="Did you mean 'MatMul'"):
        testing.assert_ops(graph, Matmul=0)


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        (np.float32(0.0), np.float32(-0.0), "sign"),
        (np.float32([1, np.nan]), np.float32([1, 2]), r"element \[1\]"),
        (np.float32([1]), np.float64([1]), "float64"),
        (b"a", b"b", "differ"),
    ],
)
def test_assert_close_fails(expected, actual, message):
    testing.assert_close(expected, expected)
    with pytest.raises(AssertionError, match=message):
        testing.assert_close(expected, actual)


def test_check_compares_numbers():
    testing.assert_ops(testing.check(SCALED, negate_weights), Neg=0)
    with pytest.raises(AssertionError, match=r"FAILED +y"):
        testing.check(SCALED, drop_negation, {"x": np.ones((1, 3))})


def test_a_random_graph_is_not_equivalent_to_anything():
    text = "y = RandomUniform(int32[1]{4}, dtype=float32)"
    with pytest.raises(AssertionError, match="nothing was verified"):
        testing.assert_equivalent(text, text)


@pytest.mark.parametrize("optimizer", [negate_weights, by_hand()], ids=["rule", "bytes"])
def test_a_right_optimizer_conforms(optimizer):
    kinds = {line.partition(":")[0] for line in testing.check_conformance(optimizer, SCALED)}
    assert kinds >= {"preserved nodes", "control edges", "shared values", "function bodies", "determinism"}


@pytest.mark.parametrize(
    ("forgets", "kind"),
    [
        ("fetches", "preserved nodes"),
        ("feeds", "preserved nodes"),
        ("sharing", "shared values"),
        ("controls", "control edges"),
        ("functions", "function bodies"),
        ("determinism", "determinism"),
    ],
)
def test_each_planted_fault_is_caught_and_nothing_else_is_blamed(forgets, kind):
    testing.check(SCALED, by_hand(forgets))
    with pytest.raises(AssertionError, match=f"does not conform in: {kind}\n"):
        testing.check_conformance(by_hand(forgets), SCALED)


def test_dependence_on_the_hash_seed_is_caught(tmp_path):
    plugin = tmp_path / "numbering.py"
    plugin.write_text(
        "def optihost_optimize(graph):\n"
        "    for number, name in enumerate({node.name for node in graph.nodes('Neg', top_level=True)}):\n"
        "        graph.update(graph[name], attrs={'_number': number})\n"
    )
    with pytest.raises(AssertionError, match="other hash seeds"):
        testing.check_conformance(plugin, EXAMPLE, numbers=False)


def test_an_example_that_is_not_changed_proves_nothing():
    with pytest.raises(AssertionError, match="does not change it"):
        testing.check_conformance(double_negation, SCALED)


def test_a_built_in_is_checked_by_name():
    example = EXAMPLE.replace("b = Neg(a)", "b = Identity(a)")
    assert "determinism: it runs with other hash seeds (example 1)" in testing.check_conformance(
        "remove_identities", example
    )


def test_the_fixtures_import_nothing_heavy_and_skip_without_tensorflow(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert not {'numpy', 'numba', 'google.protobuf', 'tensorflow'} & set(sys.modules)\n"
        "    sys.modules['tensorflow'] = None\n"
        "def test_graph(optihost_graph):\n"
        "    assert len(optihost_graph(lambda op, x: op.Neg(x), x=(2,))) == len(optihost_graph('y = Neg(1.0)')) == 2\n"
        "def test_numbers(optihost_check, optihost_run, optihost_conformance):\n"
        "    assert False\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "optihost.testing.fixtures"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed, 1 skipped" in done.stdout, done.stdout


X = "x = Placeholder(dtype=float32, shape=<2, 3>)\n"
PAIR = "a = Placeholder(dtype=int32, shape=<2, 3>)\nb = Placeholder(dtype=int32, shape=<2, 3>)\n"
WRONG_RULES = {
    "capped": (op.Relu(var.x), lambda build, x: build.Relu6(x), X + "y = Relu(x)", "hard values", "6.0, not 7.0"),
    "hidden NaN": (op.Exp(op.Log(var.x)), lambda x: x, X + "l = Log(x)\ny = Exp(l)", "hard values", "-1.0, not nan"),
    "lost digits": (op.Expm1(var.x), lambda build, x: build.Exp(x) - 1, X + "y = Expm1(x)", "hard values", "is 0.0"),
    "sign of zero": (var.x + 0.0, lambda x: x, X + "y = AddV2(x, 0.0)", "hard values", "-0.0, not 0.0"),
    "overflow": (
        op.Less(var.a, var.b),
        lambda build, a, b: build.Greater(b - a, 0),
        PAIR + "y = Less(a, b)",
        "hard values",
        r"int32\[\]{-?214748364",
    ),
    "broadcast": (
        op.Sub(var.a + var.b, var.b, T=optihost.DType.int32),
        lambda a: a,
        PAIR + "s = AddV2(a, b)\ny = Sub(s, b)",
        "other shapes",
        r"is int32\[\], not int32\[",
    ),
    "negative scale": (
        op.Abs(var.x * const.c, T=optihost.DType.float32),
        lambda build, x, c: build.Abs(x) * c,
        X + "p = Mul(x, 2.0)\ny = Abs(p)",
        "other constants",
        "is negated",
    ),
    "complex": (
        op.Square(var.a - var.b, T=lambda dtype: dtype.name in ("float32", "complex64")),
        lambda build, a, b: build.SquaredDifference(a, b),
        PAIR.replace("int32", "float32") + "d = Sub(a, b)\ny = Square(d)",
        "other types",
        "float32 is complex64",
    ),
    "attribute": (
        op.Max(op.Neg(var.x), var.axis, T=optihost.DType.float32),
        lambda build, x, axis: -build.Min(x, axis),
        X + "n = Neg(x)\ny = Max(n, 1)",
        "other attributes",
        "keep_dims=True",
    ),
    "axis": (
        op.ReverseV2(op.ReverseV2(var.x, ...), ...),
        lambda x: x,
        X + "r = ReverseV2(x, [1])\ny = ReverseV2(r, [1])",
        "other constants",
        r"is \[0\]",
    ),
    "inner type": (
        op.Cast(op.Cast(var.x, SrcT=optihost.DType.float32), DstT=optihost.DType.float32),
        lambda x: x,
        X + "c = Cast(x, DstT=float64)\ny = Cast(c, DstT=float32)",
        "other types",
        "float64 is float16",
    ),
    "check": (op.CheckNumerics(var.x), lambda x: x, X + 'y = CheckNumerics(x, message="m")', "hard values", "raises"),
    "gradient": (
        op.StopGradient(var.x),
        lambda x: x,
        X + "s = StopGradient(x)\ny = Exp(s)",
        "gradients",
        "did not exist",
    ),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_rule_with_another_meaning_gets_a_small_counterexample(name):
    pattern, function, example, kind, shown = WRONG_RULES[name]
    testing.check(example, rule(pattern)(function))
    with pytest.raises(AssertionError, match=f"(?s)does not conform in: {kind}\n.*{shown}"):
        testing.check_conformance(rule(pattern)(function), example)


@pytest.mark.parametrize(
    ("name", "excuse"),
    [("sign of zero", {"fast_math": True}), ("lost digits", {"tolerance": 1e-3}), ("gradient", {"gradients": False})],
)
def test_a_difference_that_is_meant_conforms(name, excuse):
    pattern, function, example, *_ = WRONG_RULES[name]
    assert testing.check_conformance(rule(pattern)(function), example, **excuse)


def test_an_input_that_decides_a_size_keeps_its_value():
    example = X + "n = Placeholder(dtype=int32, shape=<2>)\nt = Tile(x, n)\na = Neg(t)\nb = Neg(a)\ny = Exp(b)"
    assert steering(testing.parse(example)) == {"n:0"}
    assert testing.check_conformance(double_negation, example, feeds={"n": np.int32([1, 2])})
