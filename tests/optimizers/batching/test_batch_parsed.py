"""Parsed features that are joined give the same values, and fail for the same requests."""

import numpy as np
import pytest
from support.saved_models import tf, weights

import optihost

NUMBERS, WORDS, IDS = ([f"{kind}{i}" for i in range(6)] for kind in ("number", "words", "ids"))


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        kind = "float_list" if name in NUMBERS else "bytes_list" if name in WORDS else "int64_list"
        getattr(message.features.feature[name], kind).value.extend(values)
    return message.SerializeToString()


def score(module, examples):
    types = dict.fromkeys(NUMBERS, tf.float32) | dict.fromkeys(WORDS, tf.string) | dict.fromkeys(IDS, tf.int64)
    parsed = tf.io.parse_example(examples, {name: tf.io.VarLenFeature(dtype) for name, dtype in types.items()})
    parts = []
    for i, x in enumerate(parsed[name] for name in NUMBERS):
        x = tf.squeeze(tf.sparse.to_dense(tf.SparseTensor(x.indices, x.values, [x.dense_shape[0], 1]), 0.5), 1)
        parts += [tf.where(tf.cast(tf.zeros_like(x) + 1, tf.bool), (x - i) / 3, x)[:, None]]
        parts += [tf.one_hot(tf.searchsorted(np.float32([0, 0.5, 2 + i]), x, side="right"), 4)]
    for i, (name, table) in enumerate(zip(WORDS, module.tables, strict=True)):
        ids = parsed[name].with_values(table.lookup(tf.strings.lower(parsed[name].values)))
        parts += [tf.nn.safe_embedding_lookup_sparse(tf.constant(weights(4 + i, 2)), ids, combiner="mean")]
    for i, name in enumerate(IDS):
        parts += [tf.nn.safe_embedding_lookup_sparse(tf.constant(weights(3 + i, 3)), parsed[name], combiner="sqrtn")]
    return {"all": tf.concat(parts, 1)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("parsed"), tf.Module()
    keys = [[f"w{k}" for k in range(2 + i)] for i in range(len(WORDS))]
    starts = [tf.lookup.KeyValueTensorInitializer(each, np.arange(len(each))[::-1]) for each in keys]
    module.tables = [tf.lookup.StaticVocabularyTable(each, 2) for each in starts]
    serve = tf.function(lambda examples: score(module, examples), [tf.TensorSpec([None], "string")], autograph=False)
    tf.saved_model.save(module, str(folder / "in"), signatures=serve)
    result = optihost.optimize(folder / "in", target="serving", settings={"batch_parsed.min_saving": -10})
    result.save(folder / "out")
    return result.graph.op_counts(), *(tf.saved_model.load(str(folder / name)) for name in ("in", "out"))


def answer(model, examples):
    return model.signatures["serving_default"](tf.constant(examples, tf.string))


def test_features_of_one_kind_are_joined(models):
    kinds = ("SparseToDense", "SparseSegmentMeanWithNumSegments", "SparseSegmentSqrtNWithNumSegments", "SparseReshape")
    assert [models[0].get(op, 0) for op in kinds] == [1, 1, 1, 0]


def test_missing_empty_and_negative_values(models):
    full = {name: [i - 1.5] for i, name in enumerate(NUMBERS)} | {name: ["W1", "new", "w5"] for name in WORDS}
    full = {name: [each.encode() if name in WORDS else each for each in values] for name, values in full.items()}
    hard = example(number1=[], number2=[np.nan], number3=[0.5], words2=[], words4=[b""], ids0=[-1], ids3=[5, -7, 5])
    for examples in ([example(**full), b"", hard, example(ids4=[6], number5=[np.inf])], [b""], [hard], []):
        expected, actual = (answer(model, examples) for model in models[1:])
        for key in expected:
            np.testing.assert_allclose(actual[key], expected[key], atol=1e-6)


@pytest.mark.parametrize("features", [{"number2": [1, 2]}, {"ids1": [4]}, {"ids1": [2**63 - 1]}])
def test_too_many_values_and_ids_outside_their_table_still_raise(models, features):
    for model in models[1:]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            answer(model, [example(**features), b""])
