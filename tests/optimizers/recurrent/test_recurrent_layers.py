"""Recurrent layers of each exporter give the same values for any batch and length, in the forms that they should get."""

import contextlib

import numpy as np
import pytest
from support import assert_same
from support.recurrent_models import DEPTH, UNITS, keras_model, v1_model

import optihost
from optihost.runtimes.tensorflow import runtime

LOOPS = {"While", "StatelessWhile", "LoopCond"}
SIZES = [(3, 7), (1, 1), (2, 4), (0, 3), (2, 0)]


def answers(data, outputs, feeds):
    """For each feed the outputs, or None if TensorFlow raises."""
    tf = runtime.tensorflow()
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(runtime.plain_calls(tf.compat.v1.GraphDef.FromString(data)), name="")
    found = []
    with runtime.quiet(), contextlib.closing(runtime.session(graph)) as session:
        for feed in feeds:
            try:
                found.append(session.run([f"{name}:0" for name in outputs], {f"{k}:0": v for k, v in feed.items()}))
            except tf.errors.OpError:
                found.append(None)
    return found


def sequences(sizes=SIZES):
    random = np.random.default_rng(1)
    return [{"x": random.normal(size=(*size, DEPTH)).astype("float32")} for size in sizes]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """The longer sequences then take several chunks, of which the last is short."""
    monkeypatch.setattr("optihost_optimizers.recurrent._chunks.CHUNK_BYTES", 7 * 4 * UNITS * 6)


def optimized(model, feeds=None, outputs=None, least=3, **options):
    """The ops of the result, which must give the model's answers wherever it has any, and must be a fixed point."""
    feeds, outputs = feeds or sequences(), outputs or model.outputs
    options = {"outputs": outputs, "target": "tensorflow"} | options
    result = optihost.optimize(model.frozen, **options)
    pairs = zip(answers(model.frozen, outputs, feeds), answers(result.to_bytes(), outputs, feeds), strict=True)
    compared = [(expected, actual) for expected, actual in pairs if expected is not None]
    assert len(compared) >= least
    for expected, actual in compared:
        assert actual is not None
        assert_same(expected, actual, 1e-5)
    assert optihost.optimize(result.to_bytes(), **options).graph.op_counts() == result.graph.op_counts()
    return result.graph


@pytest.mark.parametrize(
    ("package", "name", "masked", "kernels"),
    [
        ("keras", "lstm", True, 1),
        ("keras", "two lstms", True, 2),
        ("keras", "stacked cells", False, 2),
        ("tf_keras", "lstm", False, 1),
        ("tf_keras", "last lstm", True, 1),
        ("tf_keras", "split lstm", False, 1),
    ],
)
def test_an_lstm_becomes_the_block_kernel(package, name, masked, kernels):
    ops = optimized(keras_model(package, name, masked=masked)).op_counts()
    assert ops["BlockLSTMV2"] == kernels
    assert not ops.keys() & {"TensorListGetItem", "Sigmoid", "CudnnRNN", "CudnnRNNV3"}


@pytest.mark.parametrize(
    ("name", "masked", "kernels"), [("lstm", False, 1), ("peepholes", True, 1), ("stacked cells", True, 2)]
)
def test_so_does_a_v1_lstm(name, masked, kernels):
    ops = optimized(v1_model(name, masked=masked)).op_counts()
    assert ops["BlockLSTMV2"] == kernels
    assert not [op for op in ops if op == "LoopCond" or op.startswith("TensorArray")]


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_initial_states_may_broadcast_and_are_returned_when_there_is_no_step(name):
    model, random = keras_model("keras", name, started=True), np.random.default_rng(2)
    cases = [((3, 4), 3), ((3, 4), 1), ((1, 4), 3), ((2, 0), 2), ((0, 2), 0), ((3, 0), 1), ((1, 0), 3)]
    feeds = [sequences([size])[0] | {"start": random.normal(size=(rows, UNITS))} for size, rows in cases]
    ops = optimized(model, feeds, model.outputs[1:], least=7).op_counts()
    assert ("BlockLSTMV2" in ops) == (name == "lstm")


@pytest.mark.parametrize("name", ["last lstm", "last gru"])
def test_with_a_fixed_batch_no_step_gives_zeros(name):
    optimized(keras_model("keras", name, batch=2), sequences([(2, 0), (2, 3)]), least=2)


def test_a_masked_step_may_hold_anything():
    [feed] = sequences([(3, 6)])
    feed["x"][:, 1::2] = [-1, np.nan, np.inf]
    feed["x"][0, :, 0] = -1
    optimized(keras_model("keras", "lstm", masked=True), [feed], least=1)


def body_ops(graph):
    """Those of the innermost loop."""
    bodies = [[node.op for node in loop.call.callees[0].nodes()] for loop in graph.nodes(*LOOPS)]
    [ops] = filter(LOOPS.isdisjoint, bodies)
    return ops


@pytest.mark.parametrize(
    ("package", "name", "masked"),
    [("tf_keras", "gru", False), ("keras", "last gru", True), ("keras", "simple", True), ("keras", "relu lstm", False)],
)
def test_other_cells_keep_one_product_in_their_loop(package, name, masked):
    graph = optimized(keras_model(package, name, masked=masked))
    ops = body_ops(graph)
    assert sum("MatMul" in op for op in ops) == 1
    assert "TensorListGetItem" not in ops
    assert ("TensorListSetItem" in ops) == (name in ("gru", "simple"))
    assert "BlockLSTMV2" not in graph.op_counts()


@pytest.mark.parametrize(
    ("model", "cells"),
    [
        (lambda: keras_model("keras", "old gru", masked=False), 1),
        (lambda: v1_model("gru", masked=True), 1),
        (lambda: v1_model("stacked grus", masked=False), 2),
    ],
)
def test_a_gru_that_resets_before_its_product_becomes_the_block_cell(model, cells):
    ops = body_ops(optimized(model()))
    assert ops.count("GRUBlockCell") == cells
    assert "Sigmoid" not in ops


@pytest.mark.parametrize("name", ["projection", "clipped"])
def test_the_block_kernel_takes_no_other_lstm(name):
    assert "BlockLSTMV2" not in optimized(v1_model(name, masked=False)).op_counts()


def test_a_short_fixed_loop_is_unrolled_unless_that_is_turned_off():
    model, feeds = keras_model("keras", "gru", batch=2, length=4), sequences([(2, 4)] * 3)
    assert not LOOPS & optimized(model, feeds).op_counts().keys()
    settings = {"streamline_loops": {"unroll": 0, "one_thread": False}}
    [loop] = optimized(model, feeds, settings=settings).nodes(*LOOPS)
    assert loop.attrs["_lower_using_switch_merge"]
    assert not loop.attrs["body"].attrs


@pytest.mark.parametrize(
    ("options", "keeps_cudnn"),
    [({"target": "portable"}, True), ({"target": "onnx"}, False), ({"device_type": "GPU"}, True)],
)
def test_other_targets_and_devices_keep_the_loop(options, keeps_cudnn):
    model = keras_model("tf_keras", "lstm", masked=False)
    options = {"outputs": model.outputs, "target": "tensorflow"} | options
    assert "TensorListGetItem" in optihost.optimize(model.frozen, **options).graph.op_counts()
    ops = optihost.optimize(model.unfrozen, **options).graph.op_counts()
    assert any(op.startswith("CudnnRNN") for op in ops) == keeps_cudnn


def test_a_saved_tf_keras_model_is_served_from_its_cpu_implementation(tmp_path):
    import tensorflow as tf
    import tf_keras

    module, layer = tf.Module(), tf_keras.layers.LSTM(32)
    module.serve = tf.function(lambda x: layer(x), input_signature=[tf.TensorSpec([None, None, DEPTH])])
    [feed] = sequences([(2, 3)])
    expected = module.serve(feed["x"])
    module.weights = layer.weights
    tf.saved_model.save(module, str(tmp_path / "in"), signatures=module.serve.get_concrete_function())
    result = optihost.optimize(tmp_path / "in", target="serving")
    result.save(tmp_path / "out")
    assert "BlockLSTMV2" in result.graph.op_counts()
    assert not {"TensorListGetItem", "CudnnRNN", "CudnnRNNV3"} & result.graph.op_counts().keys()
    [actual] = tf.saved_model.load(str(tmp_path / "out")).signatures["serving_default"](x=feed["x"]).values()
    assert_same([expected.numpy()], [actual.numpy()], 1e-5)
