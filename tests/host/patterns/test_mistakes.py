"""What a newcomer writes in a rule either works, or gets a message that says what to write."""

import numpy as np
import pytest
from support import check

import optihost
from optihost import DType, Graph, InputError, OptihostWarning, OptimizerError, VerificationError
from optihost.patterns import op, rule, rules, var

x = var.x
GRAPH = "x = Placeholder(dtype=float32, shape=<?, ?, 4>)\nr = Relu(x)\ny = Neg(r)"
X = np.arange(-8, 16, dtype="float32").reshape(2, 3, 4)


def run(plugin, text=GRAPH, **options):
    return optihost.optimize(Graph.parse(text), outputs="y", passes=[], plugins=[plugin], **options)


def for_relu(function):
    return rule(op.Relu(x), same_values=False)(function)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x if x > 0 else None, "only known when the graph runs.*SelectV2"),
        (lambda x: max(x, 0.0), "only known when the graph runs"),
        (lambda x: x if (x > 0) & (x < 6) else None, "only known when the graph runs"),
        (lambda x: True, "returned True. Return what replaces the node"),
        (lambda x: False, "returned False.*None to leave it"),
        (lambda x: 0.0, r"returned the number 0.0.*build.Fill\(x.shape, 0.0\)"),
        (lambda x: "too small", r"decline\('too small'\)"),
        (lambda x: (x, x), "returned 2 values, and a Relu has 1"),
        (lambda x: op.Relu6(x), "take `build` as a parameter"),
        (lambda x: np.transpose(x), "not an array.*const.w"),
        (lambda x: x.numpy(), "const.w"),
        (lambda build, x: build.AddN(x), "is one value, not a list"),
        (lambda x: np.abs(x), "const.w"),
        (lambda x: x.op, "Write x.node.op"),
        (lambda root: root * 2, "node.output"),
        (lambda x: x if x.shape[0] > 1 else None, "That size is open"),
        (lambda build, x: build.Reshape(x, (None, 4)), "write -1"),
        (lambda build, x: build.MaxPool(x, ksize=2, strides=2, padding="SAME"), "ksize of MaxPool is a list"),
        (lambda x: x[[0, 1]], "GatherV2"),
        (lambda x: x[x > 0], "sliced by integers"),
        (lambda x: x[..., ...], "only once"),
        (lambda x: x[::0], "step cannot be 0"),
        (lambda x: x[0, 0, 0, 0, 0], "axes, and not 5"),
        (lambda x: x[None, ..., -99], "has no position -99"),
        (lambda build, x: build.Shape(x) / 2, "is an integer, which has no `/`"),
        (lambda x: x @ np.ones(4, np.float32), "needs matrices"),
    ],
)
def test_a_mistake_in_a_rules_function(function, said):
    with pytest.raises(OptimizerError, match=said):
        run(for_relu(function))


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        (op.Conv2D(x, var.w, strides=1), r"write strides=\[1, 1, 1, 1\]"),
        (op.MaxPool(x, ksize=(2, 3)), r"write ksize=\[1, 2, 3, 1\]"),
        (op.Conv3D(x, var.w, strides=2), r"write strides=\[1, 2, 2, 2, 1\]"),
        (op.Squeeze(x, squeeze_dims=1), r"write squeeze_dims=\[1\]"),
        (op.Conv2D(x, var.w, padding="same"), r"Write padding='SAME'\.$"),
        (op.Conv2D(x, var.w, padding=b"SAME"), r"Write padding='SAME'\.$"),
        (op.Conv2D(x, var.w, data_format="channels_last"), "data_format='NHWC' or data_format='NCHW'"),
        (op.Exp(x, T="float16"), "Write T=optihost.DType.float16"),
        (op.MatMul(x, var.w, transpose_a="false"), "of type bool"),
        (op.LeakyRelu(x, alpha=var.alpha), "alpha=attr.alpha"),
    ],
)
def test_an_attribute_that_no_node_has(pattern, said):
    with pytest.warns(OptihostWarning, match=said):
        run(rule(pattern)(lambda x: x))


@pytest.mark.filterwarnings("error")
def test_attributes_that_are_right():
    run(
        rule(op.Conv2D(x, var.w, strides=(1, 2, 2, 1), padding="SAME", T=DType.float32, explicit_paddings=[]))(
            lambda x: x
        )
    )
    fired = [run(rule(op.Relu(x, T=kind))(lambda x: x)).report.rules[0].fired for kind in (np.float32, np.int32)]
    assert fired == [1, 0]


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda: rules([for_relu(lambda x: x)]), r"rules\(first, second\)"),
        (lambda: rules(run), "'run' is not a rule.*@rule"),
        (lambda: rule(run), r"@rule\(op.Relu\(var.x\)\)"),
        (lambda: rule(op.Relu), "a pattern with its inputs"),
        (lambda: op.Relu(var), "var.x"),
        (lambda: op.Relu(x) or op.Relu6(x), r"p \| q"),
        (lambda: for_relu(lambda builder, x: x), "It may take: x, build"),
    ],
)
def test_a_mistake_in_writing_a_rule(write, said):
    with pytest.raises(TypeError, match=said):
        write()


@pytest.mark.parametrize(
    ("last", "said"),
    [("optihost_optimize = mine", "= rules"), ("optihost_optimize = [mine]", "= rules"), ("", r"= rules\(mine\)")],
)
def test_a_rule_that_is_not_made_a_hook(last, said, tmp_path):
    (tmp_path / "p.py").write_text(f"from optihost.patterns import *\nmine = rule(op.Relu(var.x))(lambda x: x)\n{last}")
    with pytest.raises(InputError, match=said):
        run(tmp_path / "p.py")


def test_a_live_model_is_sent_to_export():
    keras, tf = pytest.importorskip("keras"), pytest.importorskip("tensorflow")
    for model in keras.Sequential(), tf.Module(), tf.function(abs):
        with pytest.raises(InputError, match=r"optihost\.export\(model"):
            optihost.optimize(model)


def test_a_failed_verification_points_to_bisect():
    pytest.importorskip("tensorflow")
    with pytest.raises(VerificationError, match="optihost bisect"):
        run(for_relu(lambda build, x: build.Tanh(x)), verify=True)


def halves(build, x):
    left, right = build.Split(2, x, num_split=2)
    return left - right + build.Split(2, x, num_split=2)[1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (halves, X[..., :2]),
        (lambda build, x: build.ConcatV2(build.Split(2, x, num_split=2), 0), np.concatenate(np.split(X, 2, 2))),
        (lambda build, x: build.TopKV2(x, 2)[..., 0], X[..., 3]),
        (lambda x: x[-1], X[-1]),
        (lambda x: x[:, None, 1:, ::-2], X[:, None, 1:, ::-2]),
        (lambda x: x[..., np.int64(1) : 2**40], X[..., 1:]),
        (lambda x: x[:, : x.shape[0]], X[:, :2]),
        (lambda build, x: x[:, build.Shape(x)[0] - 1], X[:, 1]),
        (lambda build, x: build.Reshape(x, (*x.shape[:2], 2, 2)), X.reshape(2, 3, 2, 2)),
        (lambda build, x: build.Reshape(x, [2 * x.shape[0] * x.shape[1], 2]), X.reshape(12, 2)),
        (lambda build, x: build.Reshape(x, [build.Shape(x)[0], -1]), X.reshape(2, 12)),
        (lambda build, root: build.Fill(root.output.shape, 1.0), np.ones_like(X)),
        (lambda build, x: build.Pad(x, [[0, x.shape[1]], [0, 0], [0, 0]]), np.pad(X, [[0, 3], [0, 0], [0, 0]])),
        (lambda x: x * x.shape[1], X * 3),
    ],
)
def test_what_simply_works(function, expected):
    from optihost import testing

    [actual] = testing.run(run(for_relu(function)).graph, {"x": X}, ["y"])
    np.testing.assert_array_equal(actual, -expected, strict=True)


def test_a_split_replaces_all_outputs_of_another():
    @rule(op.SplitV(x, [2, 2], var.axis))
    def even(build, x, axis):
        return build.Split(axis, x, num_split=2)

    graph = Graph.parse(
        "x = Placeholder(dtype=float32)\ns = SplitV(x, n, 2, num_split=2)\ny = Sub(s:0, s:1)", n=np.int32([2, 2])
    )
    assert check(graph, {"x": X}, ["y"], passes=[], plugins=[even]).op_counts()["Split"] == 1


def test_a_size_that_nothing_at_hand_has():
    text = "x = Placeholder(dtype=float32, shape=<?>)\nu = Unique(x)\ny = Neg(u)"
    with pytest.raises(OptimizerError, match=r"is open, and nothing.*build\.Shape"):
        run(rule(op.Unique(x))(lambda build, root: build.Fill(root.output.shape, 0.0)), text)
