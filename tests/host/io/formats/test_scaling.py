"""Large scaled weights are computed only as they are read or written, and must not differ from any others."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import optihost
from optihost import Graph, Tensor

LAYERS = """
x = Placeholder(dtype=float32, shape=<?, 1024>)
before = Mul(x, inner)
product = MatMul(before, weights)
y = Mul(product, outer)
"""


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).uniform(0.5, 2, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("view", "spread"),
    [
        ((8, 4), (1, 4)),
        ((700, 301), (700, 1)),
        ((3, 3, 300, 301), (1, 1, 1, 301)),
        ((2, 70_001), (2, 1)),
        ((1500, 1500), (1, 1500)),
    ],
)
def test_a_scaled_tensor_is_the_product(view, spread, dtype):
    array, first, second = floats(*view, dtype=dtype), floats(*spread, dtype=dtype), floats(view[-1], dtype=dtype)
    wanted = Tensor((array * first * second).ravel())
    scaled = Tensor(array.ravel()).scaled(first, view).scaled(second, view)
    written = []
    for tensor in (scaled, wanted):
        graph = Graph()
        graph.builder().constant(tensor, name="weights")
        written.append(graph.to_bytes())
    assert written[0] == written[1]
    assert (hash(scaled), scaled.stored_bytes) == (hash(wanted), wanted.stored_bytes)
    assert scaled == wanted


@pytest.mark.parametrize("rows", [4, 1000])
@pytest.mark.parametrize(("element", "factor"), [(1e30, 1e30), (1e-30, 1e-10), (np.nan, 1), (np.inf, 0)])
def test_no_element_may_leave_the_range(rows, element, factor):
    array = floats(rows, 200)
    assert Tensor(array.copy()).scaled(np.array(factor), array.shape) is not None
    array[-2, 7] = element
    assert Tensor(array).scaled(np.array(factor), array.shape) is None


@pytest.mark.parametrize("rows", [4, 1000])
@pytest.mark.parametrize("dtype", [np.float16, tf.bfloat16.as_numpy_dtype, np.int32, np.complex64])
def test_other_types_are_not_scaled(rows, dtype):
    assert Tensor(floats(rows, 200, dtype=dtype)).scaled(np.array(2.5), (rows, 200)) is None


def test_a_uniform_product_is_stored_as_one_value():
    assert Tensor(floats(1000, 200)).scaled(np.zeros(1), (1000, 200)).stored_bytes < 100


@pytest.mark.parametrize("name", ["model.pb", "saved"])
def test_folded_weights_take_no_memory_on_their_way_to_a_file(name, tmp_path):
    weights, inner, outer = floats(1024, 2048), floats(1024), floats(2048)
    data = Graph.parse(LAYERS, weights=weights, inner=inner, outer=outer).to_bytes()
    path, options = tmp_path / name, {"outputs": ["y"], "as_saved_model": name == "saved"}
    optihost.optimize(data, **options).save(path)  # what it imports is not to be counted
    tracemalloc.start()
    try:
        optihost.optimize(data, **options).save(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    if name == "model.pb":
        assert peak < weights.nbytes / 2
    nodes = optihost.optimize(path).to_proto(tf.compat.v1.GraphDef).node
    [stored] = (node for node in nodes if node.op == "Const")
    np.testing.assert_array_equal(tf.make_ndarray(stored.attr["value"].tensor), weights * outer * inner[:, None])
