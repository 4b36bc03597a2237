"""Feature columns, from dense inputs and from parsed examples, give the same values in far fewer ops."""

import numpy as np
import pytest
from support import assert_same, check, tf_run

import optihost

WORDS = ["", "a", "b", "c", "unknown"]
BATCHES = (6, 1, 0)


def columns(tf):
    kinds, made = tf.feature_column, []
    for i in range(3):
        hashed = kinds.categorical_column_with_hash_bucket(f"hashed{i}", 7 + i)
        made += [kinds.embedding_column(hashed, 2, combiner=["mean", "sum", "sqrtn"][i])]
    for i in range(8):
        made += [kinds.numeric_column(f"number{i}", normalizer_fn=lambda x, i=i: (x - (i + 1)) / (2 * i + 3))]
    listed = kinds.categorical_column_with_vocabulary_list("listed", WORDS[1:4])
    spilled = kinds.categorical_column_with_vocabulary_list("spilled", WORDS[1:3], num_oov_buckets=2)
    several = kinds.categorical_column_with_hash_bucket("several", 5)
    embedded = [kinds.embedding_column(each, width) for each, width in ((listed, 1), (spilled, 3), (several, 3))]
    return [*made, *embedded, kinds.indicator_column(listed)]


def requests(names, batch):
    random = np.random.default_rng(batch)
    words = {name: random.choice(WORDS, (batch, 3 if name == "several" else 1)) for name in names}
    return {
        name: random.normal(size=(batch, 1)).astype("float32") if "number" in name else words[name] for name in names
    }


def example(tf, row):
    message = tf.train.Example()
    for name, values in row.items():
        if "number" in name:
            message.features.feature[name].float_list.value.extend(values)
        else:
            message.features.feature[name].bytes_list.value.extend(each.encode() for each in values if each)
    return message.SerializeToString()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The names of the features, the original's signatures, the result's, and the result's ops for each."""
    import tensorflow as tf
    import tf_keras

    folder, module, made = tmp_path_factory.mktemp("columns"), tf.Module(), columns(tf)
    module.layer, described = tf_keras.layers.DenseFeatures(made), tf.feature_column.make_parse_example_spec(made)
    specs = {k: tf.TensorSpec([None, 3 if k == "several" else 1], each.dtype, k) for k, each in described.items()}
    parsed = tf.function(
        lambda examples: {"y": module.layer(tf.io.parse_example(examples, described))}, autograph=False
    )
    signatures = {
        "dense": tf.function(lambda **features: {"y": module.layer(features)}, autograph=False).get_concrete_function(
            **specs
        ),
        "parsed": parsed.get_concrete_function(tf.TensorSpec([None], tf.string)),
    }
    tf.saved_model.save(module, str(folder / "in"), signatures)
    result = optihost.optimize(folder / "in", target="serving")
    result.save(folder / "out")
    return list(specs), signatures, tf.saved_model.load(str(folder / "out")), result.graph.op_counts()


@pytest.mark.parametrize("batch", BATCHES)
def test_the_values_are_the_same(served, batch):
    import tensorflow as tf

    names, original, loaded, _ = served
    dense = {
        name: tf.constant(value, tf.float32 if "number" in name else tf.string)
        for name, value in requests(names, batch).items()
    }
    rows = [example(tf, {name: value[row] for name, value in requests(names, batch).items()}) for row in range(batch)]
    for key, inputs in (("dense", dense), ("parsed", {"examples": tf.constant(rows, tf.string)})):
        assert_same([original[key](**inputs)["y"].numpy()], [loaded.signatures[key](**inputs)["y"].numpy()], 1e-6)


def test_no_row_is_filled_and_the_numbers_are_batched(served):
    counts = served[-1]
    assert not {"SparseFillEmptyRows", "Unique"} & counts.keys()
    assert counts["SparseToDense"] == 1  # a parsed feature has no dense form
    # All six parsed columns stay sparse, and so does the one dense column that has several values to a row.
    assert sum(count for op, count in counts.items() if op.endswith("WithNumSegments")) == 6 + 1
    assert counts["Sub"] == 2


DENSE_AGAIN = """
    x = Placeholder(dtype=int64, shape=<?, 3>)
    small = Less(x, int64[]{5})
    fine = All(small, [0, 1])
    check = Assert(fine, x)
    present = Greater(x, int64[]{0})
    places = Where(present)
    values = GatherNd(x, places)
    shape = Shape(x, out_type=int64)
    y = SparseToDense(places, shape, values, int64[]{-1})
"""


def test_the_places_of_numbers_are_no_mask():
    check(DENSE_AGAIN.replace("Where(present)", "Where(x)"), {"x": np.int64([[0, 2, -1]])}, target="tensorflow")


def test_a_check_that_only_the_dense_shape_waits_for_still_raises():
    import tensorflow as tf

    text = DENSE_AGAIN.replace("Shape(x,", "Shape(x, ^check,")
    graph = check(text, {"x": np.int64([[0, 2, 1]])}, target="tensorflow")
    assert "SparseToDense" not in graph.op_counts()
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_run(graph, {"x": np.int64([[9, 0, 1]])}, ["y"])
