"""Extreme integers, branches and empty tensors have TensorFlow's answers in an ONNX file."""

import keras
import numpy as np
import pytest
from support.saved_models import spec, tf

import optihost
from optihost import Graph, InputError, runtimes

pytest.importorskip("tf2onnx")
pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

IDS = [0, 0, 2, 2, 2, 3]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same(function, specs, requests, **options):
    """Returns the file's ops. Naming an optimizer keeps a refused model from being tried a second time."""
    traced = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(tf.Module(), "model", traced)
    optihost.optimize("model", target="onnx", convert=True, verify=False, enable="prune", **options).save("out.onnx")
    program = runtimes.load_converted("out.onnx")
    for request in requests:
        got = program.run(None, request)
        for index, wanted in enumerate(function(**{key: tf.constant(each) for key, each in request.items()})):
            np.testing.assert_array_equal(got[f"output_{index}"], wanted.numpy(), f"output {index}", strict=True)
    return {node.op_type for node in onnx.load("out.onnx").graph.node}


def extremes(dtype, *shapes):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    return [{"x": random.integers(limits.min, limits.max, shape, dtype) | 1} for shape in shapes]


@pytest.mark.parametrize(("dtype", "opset"), [("int64", 18), ("int32", 11), ("int64", 13), ("int32", 21)])
def test_reductions_of_integers_wrap_and_keep_every_digit(dtype, opset):
    def reduced(x):
        reductions = (tf.reduce_sum, tf.reduce_mean, tf.reduce_prod)
        return [reduce(x, *how) for reduce in reductions for how in ([], [1], [[0, -1], True])]

    shapes = (2, 3, 5), (1, 1, 1), (3, 64, 2), (0, 3, 2), (2, 0, 2)
    assert_same(reduced, [spec(None, None, None, dtype=dtype)], extremes(dtype, *shapes), opset=opset)


@pytest.mark.parametrize(("dtype", "opset"), [("int64", 18), ("int32", 18), ("int64", 11)])
def test_other_ops_on_integers_keep_every_digit(dtype, opset):
    def computed(x):
        y = x[::-1] - 2
        found = [
            tf.math.segment_sum(x, IDS),
            tf.math.unsorted_segment_prod(x, IDS, 5),
            tf.cumsum(x),
            tf.add_n([x, y, x]),
        ]
        found += [x**5, x ** (y[0] % 70), tf.maximum(x, x + 1), tf.minimum(x, y)]
        found += [
            tf.raw_ops.ClipByValue(t=x[0], clip_value_min=low, clip_value_max=high)
            for low, high in [(y[0], y[1]), (y[2, 0], y[3, 0])]
        ]
        return found + ([tf.einsum("...j->...", x), tf.einsum("ij,kj->i", x, y)] if opset > 11 else [])

    assert_same(computed, [spec(6, None, dtype=dtype)], extremes(dtype, (6, 4), (6, 1)), opset=opset)


def test_the_axes_of_an_exact_sum_may_be_fed():
    requests = [each | {"axes": np.int32([-1, 0])} for each in extremes("int64", (2, 3, 4))]
    specs = [spec(None, None, None, dtype="int64"), spec(2, dtype="int32")]
    assert_same(lambda x, axes: [tf.reduce_sum(x, axes), tf.reduce_prod(x, axes)], specs, requests)


def test_masks_and_sizes_keep_their_plain_reductions():
    def counted(x):
        return [tf.reduce_sum(tf.cast(x > 0, tf.int32), 1), tf.reduce_prod(tf.shape(x)[1:])]

    found = assert_same(counted, [spec(None, None, None, dtype="int64")], extremes("int64", (2, 3, 4)))
    assert not {"CumSum", "Loop"} & found


def test_integers_are_not_pooled_padded_or_shifted_in_a_type_that_cannot_hold_them():
    def moved(x):
        unsigned, margins = tf.cast(x, tf.uint64), [[0, 0], [1, 0], [0, 1], [0, 0]]
        padded = [tf.pad(unsigned, margins), tf.pad(tf.cast(x, tf.uint32), margins, "REFLECT")]
        return [*padded, tf.bitwise.right_shift(tf.cast(x, tf.int8), 3), tf.nn.max_pool2d(x, 2, 2, "SAME")]

    assert_same(moved, [spec(None, 3, 4, 1, dtype="int32")], extremes("int32", (2, 3, 4, 1)))


def test_crossed_limits_give_the_lower_one():
    def clipped(x):
        return [tf.raw_ops.ClipByValue(t=x, clip_value_min=low, clip_value_max=2.0) for low in (9.0, x[0], 1.0)]

    assert_same(clipped, [spec(None)], [{"x": np.float32([5, 0, 20])}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x: int64<*>; a: int32<?>; y = Sum(x, a)", "fixed number of axes"),
        (
            'x: int64<1, 2, 2, 1>; y = MaxPool(x, ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding="VALID")',
            "2\\*\\*24",
        ),
    ],
)
def test_integers_with_no_exact_form_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        optihost.optimize(Graph.parse(text), outputs="y", target="onnx", convert=True, verify=False)


def choose(index, x):
    return tf.switch_case(index, [lambda: x + 1, lambda: x * 3, lambda: x[:1], lambda: -x])


def twice(index, x):
    return [
        *tf.cond(index > 0, lambda: [x * 3] * 2, lambda: [x, x]),
        *tf.cond(index > 1, lambda: [x, -x], lambda: [-x] * 2),
    ]


def shared(index, x):
    inner = tf.function(lambda y: tf.cond(y[0] > 2, lambda: y * tf.cast(tf.size(y), y.dtype), lambda: y - 1))
    chosen = tf.function(
        lambda i, y: tf.cond(i > 0, lambda: inner(y), lambda: y * 2), [spec(dtype="int32"), spec(None)]
    )
    return [chosen(index, x), chosen(index - 1, x[1:]), chosen(index, tf.stack([x[2], x[0]]))]


def cases(index, x):
    nested = tf.switch_case(index, [lambda: choose(index + 1, x), lambda: choose(index * 2, x * 5)])
    looped = tf.while_loop(
        lambda i, _: i < index, lambda i, y: (i + 1, y + tf.reduce_sum(choose(i, y))), (index * 0, x)
    )[1]
    return [choose(index, x), nested, looped, tf.switch_case(index, [lambda: x * 7])]


@pytest.mark.parametrize("function", [twice, shared, cases])
def test_branches_of_every_kind_convert(function):
    requests = [{"index": np.int32(index), "x": np.float32([1, 4, 9])} for index in range(-1, 6)]
    assert_same(function, [spec(dtype="int32"), spec(None)], requests)


def test_a_gather_with_batch_axes_may_count_from_the_end():
    def gathered(x, ids):
        ways = (-1, -1), (1, -1), (1, -2), (-1, 1), (-2, 0), (-2, -1), (2, -1)
        return [tf.raw_ops.GatherV2(params=x, indices=ids, axis=axis, batch_dims=batch) for batch, axis in ways]

    request = {"x": np.arange(24, dtype="float32").reshape(2, 3, 4), "ids": np.int32([[1, 0, 1], [0, 0, 1]])}
    assert_same(gathered, [spec(None, 3, 4), spec(None, 3, dtype="int32")], [request])
    graph = Graph.parse("x: float32<2, 3>; i: int32<*>; y = GatherV2(x, i, 1, batch_dims=-1)")
    with pytest.raises(InputError, match="counts from the end"):
        optihost.optimize(graph, outputs="y", target="onnx", convert=True, verify=False)


def test_shapes_that_never_broadcast_are_unequal():
    def compared(x):
        return [x == x[:, :2], x != x[0, :2], x == x[:, :1]]

    assert_same(compared, [spec(None, 3)], [{"x": np.float32([[1, 1, 2]])}])


def test_an_einsum_takes_empty_operands():
    def products(x):
        equations = ["abc,adc->adb", "abc,abc->a", "abc,dec->baed", "abc,abc->", "abc,dbc->da", "...c,...c->..."]
        return [*(tf.einsum(each, x, x + 1) for each in equations), tf.einsum("...bc,...dc->...bd", x, x[None, :1])]

    shapes = (2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)
    requests = [{"x": np.arange(np.prod(each), dtype="float32").reshape(each)} for each in shapes]
    assert_same(products, [spec(None, None, None)], requests)


def test_masked_attention_takes_an_empty_request():
    x = keras.Input((None,), dtype="int32", name="x")
    rows = keras.layers.Embedding(9, 8, mask_zero=True)(x)
    model = keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(rows, rows, use_causal_mask=True))
    model.export("model", verbose=False)
    optihost.optimize("model", target="onnx", convert=True, verify=False).save("out.onnx")
    program, ids = runtimes.load_converted("out.onnx"), np.int32([[3, 1, 0], [2, 0, 0]])
    np.testing.assert_allclose(program.run(None, {"x": ids})["output_0"], model(ids), atol=1e-5)
    for empty in ids[:0], ids[:, :0]:
        assert program.run(None, {"x": empty})["output_0"].shape == (*empty.shape, 8)


def test_an_einsum_tells_capitals_from_small_letters():
    request = {"x": np.arange(9.0).reshape(3, 3)}
    assert_same(
        lambda x: [tf.einsum("aA,Aa->aA", x, x + 1), tf.einsum("bB->b", x)], [spec(3, 3, dtype="float64")], [request]
    )


@pytest.mark.parametrize("op", ["MatMul(x, x, transpose_b=true)", "BatchMatMulV2(x, x, adj_y=true)"])
def test_an_operand_of_unknown_rank_is_transposed(op):
    graph, x = Graph.parse(f"x: float32<*>; y = {op}"), np.float32([[1, 2], [3, 4]])
    optihost.optimize(graph, outputs="y", target="onnx", convert=True, verify=False).save("out.onnx")
    np.testing.assert_array_equal(runtimes.load_converted("out.onnx").run(None, {"x": x})["y"], x @ x.T)
