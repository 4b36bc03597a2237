import numpy as np
import pytest
import tensorflow as tf
from support import check, lines, tf_run

import optihost
from optihost import Graph

X = "x = Placeholder(dtype=float32, shape=<?, 3>)\n"
FEED = {"x": np.float32([[1, -2, 3], [4, 5, 6]])}
WEIGHTS = np.random.default_rng(0).normal(size=(3, 2000)).astype(np.float32)


def fold(text, feeds=FEED, outputs=("y",), settings=None, **constants):
    graph = Graph.parse(X + "\n".join(lines(text)), **constants)
    return check(graph, feeds, outputs, passes=["fold_constants", "prune"], settings=settings or {})


def test_a_chain_becomes_one_constant():
    assert lines(fold("a = Sqrt(16.0)\nb = Sub(a, 1.0)\ny = Mul(x, b)"))[1:] == [
        "b = Const(float32[]{3.0})",
        "y = Mul(x, b)",
    ]


def test_a_fetched_result_keeps_its_name_and_several_outputs_fold():
    graph = fold("s = Split(0, float32[2]{1, 2}, num_split=2)\ny = Sub(s:1, s)", outputs=["y", "s:1"])
    assert graph["y"].op == "Const" and "Split" not in graph.op_counts()


def test_known_sizes_fold_while_the_batch_does_not():
    graph = fold("s = Shape(x)\nu = Unpack(s, num=2)\nr = Rank(x)\nn = Mul(u:1, r)\ny = AddV2(u, n)")
    assert lines(graph)[1:] == ["s = Shape(x)", "u = Unpack(s, num=2)", "n = Const(int32[]{6})", "y = AddV2(u, n)"]


def test_one_known_output_of_several_folds():
    graph = fold("s = Shape(x)\nu = Unpack(s, num=2)\ny = Sub(u, u:1)")
    assert graph["y"].inputs[1].constant == 3


def test_it_folds_inside_functions():
    graph = fold("y = f(x)\ndef f(a: float32):\n b = Neg(2.0)\n c = Mul(a, b)\n return c")
    assert "b = Const(float32[]{-2.0})" in lines(graph)


def test_a_fed_constant_is_unknown():
    graph = fold("k = Const(2.0)\nn = Neg(k)\ny = Mul(x, n)", FEED | {"k": np.float32(5)})
    assert graph["n"].op == "Neg"


def test_what_would_raise_is_left_to_raise():
    result = optihost.optimize(Graph.parse("y = FloorDiv(1, 0)"))
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_run(result, {}, ["y"])


def test_a_recipe_for_a_large_tensor_stays_unless_the_limit_is_raised():
    text = "r = Range(0, 5000, 1)\nx2 = Cast(x, DstT=int32)\na = Abs(x2)\ny = GatherV2(r, a, 0)"
    assert fold(text)["r"].op == "Range"
    assert fold(text, settings={"fold_constants.max_growth": 30_000})["r"].op == "Const"


def test_a_small_result_of_a_large_recipe_folds():
    assert lines(fold("r = Range(0, 5000, 1)\ny = Sum(r, 0)"))[-1] == "y = Const(int32[]{12497500})"


def test_many_small_growths_do_not_add_up():
    text = "".join(f"r{i} = Range({i}, {i + 200}, 1)\ng{i} = Mul(r{i}, n)\n" for i in range(30))
    graph = fold(f"n = Size(x)\n{text}y = AddN({', '.join(f'g{i}' for i in range(30))})")
    assert graph.op_counts()["Range"] == 30


def test_weights_are_transposed_only_if_the_original_goes():
    assert (
        "Transpose" not in fold("t = Transpose(w, [1, 0])\ny = MatMul(x, t, transpose_b=true)", w=WEIGHTS).op_counts()
    )
    text = "t = Transpose(w, [1, 0])\na = MatMul(x, w)\ny = MatMul(a, t)"
    assert "Transpose" in fold(text, w=WEIGHTS).op_counts()


def test_slices_that_together_free_a_weight_fold():
    text = """
        left = Slice(w, [0, 0], [3, 1000])
        right = Slice(w, [0, 1000], [3, 1000])
        a = MatMul(x, left)
        b = MatMul(x, right)
        y = Sub(a, b)
    """
    assert "Slice" not in fold(text, w=WEIGHTS).op_counts()


def test_narrow_weights_stay_narrow():
    assert (
        "Cast" in fold("wide = Cast(w, DstT=float32)\ny = MatMul(x, wide)", w=(WEIGHTS * 9).astype(np.int8)).op_counts()
    )


def test_a_uniform_result_is_stored_as_one_value():
    graph = fold("ones = Fill([3, 1000], 1.0)\ny = MatMul(x, ones)")
    assert graph["ones"].op == "Const" and len(graph.to_bytes()) < 400


@pytest.mark.parametrize(("target", "stays"), [("portable", False), ("tflite", True)])
def test_converters_keep_the_marks_of_quantization_aware_training(target, stays):
    graph = Graph.parse(X + "q = FakeQuantWithMinMaxArgs(w)\ny = MatMul(x, q)", w=WEIGHTS)
    assert ("FakeQuantWithMinMaxArgs" in check(graph, FEED, target=target, tolerance=1e-6).op_counts()) == stays
