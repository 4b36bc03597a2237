"""Codes times a matrix give the same values and the same errors as a sum of rows, in each exporter's spelling."""

import numpy as np
import pytest
from support import tf_run
from support.saved_models import tf, v1, weights

import optihost

SIZE = 64
OPTIONS = {"target": "tensorflow", "settings": {"look_up_codes.min_weights": 0}}
WORDS = [f"w{i}" for i in range(SIZE - 1)]


def rules_of(result):
    return {rule for record in result.report.passes for rule in record.rewrites}


def answer(graph, **feeds):
    try:
        return tf_run(graph, {f"{name}:0": value for name, value in feeds.items()}, ["y:0"])
    except tf.errors.InvalidArgumentError:
        return None


def built(function, shape):
    with tf.Graph().as_default() as graph:
        tf.identity(function(v1.placeholder("int64", shape, "x")), "y")
    original = graph.as_graph_def().SerializeToString()
    return original, optihost.optimize(original, outputs=["y"], **OPTIONS)


def counts(x, **more):
    return tf.math.bincount(x, minlength=SIZE, maxlength=SIZE, dtype="float32", axis=-1, **more)


SPELLINGS = {
    "one_hot": lambda x: tf.one_hot(x[:, 0], SIZE),
    "summed": lambda x: tf.reduce_sum(tf.one_hot(x, SIZE), 1),
    "counts": counts,
    "multi_hot": lambda x: counts(x, binary_output=True),
    "scaled": lambda x: weights(SIZE) * counts(x),
    "joined": lambda x: tf.concat([tf.sin(tf.cast(x[:, 0, None], "float32")), counts(x), tf.one_hot(x[:, 0], SIZE)], 1),
}


@pytest.mark.parametrize(("name", "length"), [*((name, None) for name in SPELLINGS), ("multi_hot", 3)])
def test_hard_ids_give_the_same_answer_or_error(name, length):
    width = 2 * SIZE + 1 if name == "joined" else SIZE
    original, result = built(lambda x: SPELLINGS[name](x) @ weights(width, 4), [None, length])
    assert "sum_of_rows" in rules_of(result)
    requests = [[[3, 3, 5], [SIZE, 0, SIZE - 1], [2**62, 3, 3]], [[-1, 2, 2]], [[1, -(2**63), 0]] * 2, np.zeros((0, 3))]
    requests += [] if length else [np.zeros((2, 0)), np.arange(200).reshape(2, 100) % 70]
    for x in (np.array(each, np.int64) for each in requests):
        expected, actual = answer(original, x=x), answer(result.to_bytes(), x=x)
        assert (expected is None) == (actual is None), x
        if expected is not None:
            np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: counts(x) @ np.where(np.eye(SIZE, 4), np.inf, 1).astype("float32"),
        lambda x: (counts(x) * 1e30) @ (weights(SIZE, 4) * 1e30),
        lambda x: counts(x, weights=tf.cast(x, "float32")) @ weights(SIZE, 4),
        lambda x: tf.one_hot(x[:, 0], SIZE, off_value=0.5) @ weights(SIZE, 4),
        lambda x: tf.reduce_max(tf.one_hot(x, SIZE), 1) @ weights(SIZE, 4),
        lambda x: tf.reduce_sum(tf.one_hot(x, SIZE), 0) @ weights(SIZE, 4),
    ],
)
def test_other_products_stay(function):
    assert "sum_of_rows" not in rules_of(built(function, [None, None])[1])


@pytest.mark.parametrize(("library", "mode"), [("keras", "tf_idf"), ("tf_keras", "multi_hot")])
def test_text_vectorization(tmp_path, library, mode):
    layers, module = pytest.importorskip(library).layers, tf.Module()
    more = {"idf_weights": np.linspace(1, 3, len(WORDS)), "ngrams": 2} if mode == "tf_idf" else {}
    module.layer = layers.TextVectorization(vocabulary=WORDS, output_mode=mode, **more)
    module.serve = tf.function(lambda x: module.layer(x) @ weights(SIZE, 4), [tf.TensorSpec([None], "string")])
    tf.saved_model.save(module, str(tmp_path / "in"), signatures=module.serve)
    result = optihost.optimize(tmp_path / "in", **OPTIONS | {"target": "serving"})
    result.save(tmp_path / "out")
    assert "sum_of_rows" in rules_of(result)
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    for texts in (["", "W1, w1 new", "", "w62 w3", ""], [""], [" ".join(WORDS * 2), "w7"]):
        [actual] = loaded.signatures["serving_default"](tf.constant(texts)).values()
        np.testing.assert_allclose(actual, module.serve(tf.constant(texts)), atol=1e-4)
    assert "sum_of_rows" not in rules_of(optihost.optimize(tmp_path / "out", **OPTIONS | {"target": "serving"}))
