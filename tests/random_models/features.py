"""Feature preprocessing: one chain of small ops for each of many inputs, and then a join."""

import functools
import operator
import random

import tensorflow as tf

from random_models.kinds import CATEGORY, NUMBER, ROWS, SENTENCE, TOKENS, VOCABULARY, WORD, WORDS
from random_models.plans import PLAIN, Several, code, layer

v1 = tf.compat.v1
FEATURES = Several((NUMBER, CATEGORY, WORD))


def _bounds(draw):
    return sorted(draw.array(VOCABULARY - 1).tolist())


def _chains(draw, features, chain):
    """Most features get the same ops, with other constants. `chain` takes its ops from one generator, given second."""
    shared = draw.random()
    return [chain(x, random.Random(shared if draw.chance(0.85) else draw.random())) for x in features]


@layer(FEATURES, gives=ROWS, often=4)
def preprocessing_layers(draw, layers, features):
    width = draw.choice([1, 2, 4])

    def ids(x, ops):
        if x.dtype == "string":
            if ops.random() < 0.5:
                return layers.Hashing(VOCABULARY)(x)
            return layers.StringLookup(vocabulary=draw.sample(WORDS[:4], 3))(x)
        if x.dtype == "float32":
            return layers.Discretization(_bounds(draw))(x)
        return layers.IntegerLookup(vocabulary=draw.sample(range(9), 4))(x) if ops.random() < 0.3 else x

    def chain(x, ops):
        if x.dtype == "float32" and ops.random() < 0.5:
            x = layers.Normalization(mean=draw.random(), variance=draw.random() + 0.5)(x)
            return layers.Dense(width, ops.choice([None, "relu"]))(x)
        x = ids(x, ops)
        if ops.random() < 0.25:
            return layers.Dense(width)(layers.CategoryEncoding(VOCABULARY, ops.choice(["one_hot", "multi_hot"]))(x))
        terms = [layers.Embedding(VOCABULARY, width)(x) for _ in range(ops.choice([1, 1, 2, 3]))]
        return layers.Flatten()(layers.Add()(terms) if len(terms) > 1 else terms[0])

    return draw.choice([layers.Concatenate, layers.Concatenate, layers.Add])()(_chains(draw, features, chain))


@layer(WORD, gives=ROWS, often=0.4)
def large_vocabulary(draw, layers, x):
    """It is large enough to be loaded from the checkpoint."""
    words = [*(f"filler{number}" for number in range(700)), *WORDS[:4]]
    return layers.Flatten()(layers.Embedding(len(words) + 1, draw.width())(layers.StringLookup(vocabulary=words)(x)))


@layer(SENTENCE, gives=TOKENS, often=0.7)
def text_vectorization(draw, layers, x):
    return layers.TextVectorization(vocabulary=list(WORDS[:4]), output_sequence_length=draw.choice([3, 4]))(x)


@code(FEATURES, gives=(ROWS, ROWS), often=6)
def feature_chains(draw, features):
    """It gives all chains joined, and a result of only some of them."""
    width = draw.choice([1, 2, 4])

    def ids(x, ops):
        if x.dtype == tf.string and ops.random() < 0.5 and draw.has_variables:
            words = draw.sample(WORDS, 3)
            table = draw.keep(lambda: _table(words))
            return table.lookup(x)
        if x.dtype == tf.string:
            return tf.strings.to_hash_bucket_fast(x, VOCABULARY)
        if x.dtype.is_floating:
            return tf.raw_ops.Bucketize(input=x, boundaries=_bounds(draw))
        return ops.choice([lambda: x, lambda: x % VOCABULARY, lambda: tf.where(x < 0, tf.zeros_like(x), x)])()

    def number(x, ops):
        forms = [
            lambda x: (x - draw.weight(1)) / (draw.random() + 0.5),
            lambda x: tf.math.log1p(tf.abs(x)),
            lambda x: tf.clip_by_value(x, -draw.random(), draw.random()),
            lambda x: tf.where(x > draw.random(), x, draw.random()),
            lambda x: tf.add_n([x, tf.square(x), x * draw.weight()]),
            lambda x: tf.scatter_nd(at := tf.where(x), tf.gather_nd(x, at), tf.shape(x, tf.int64)),
        ]
        for _ in range(ops.randint(1, 3)):
            x = ops.choice(forms)(x)
        x = tf.reshape(x, [-1, 1]) if ops.random() < 0.3 or x.shape[-1] is None else x
        return x * draw.weight(width) if ops.random() < 0.5 else tf.nn.relu(draw.project(x, width) + draw.weight(width))

    def chain(x, ops):
        if x.dtype.is_floating and ops.random() < 0.7:
            return number(x, ops)
        x = ids(x, ops)
        if ops.random() < 0.2:
            return draw.project(tf.reshape(tf.one_hot(x, VOCABULARY), [-1, VOCABULARY]), width)
        terms = [tf.gather(draw.weight(VOCABULARY, width), x) for _ in range(ops.choice([1, 1, 2, 3]))]
        rows = tf.add_n(terms) if ops.random() < 0.5 else functools.reduce(operator.add, terms)
        return ops.choice([lambda: rows[:, 0], lambda: tf.reduce_sum(rows, 1), lambda: tf.reshape(rows, [-1, width])])()

    joins = [
        lambda chains: tf.concat(chains, 1),
        lambda chains: tf.concat(chains, -1),
        lambda chains: tf.reduce_max(tf.stack(chains, 1), 1),
        lambda chains: functools.reduce(operator.add, chains),
        tf.add_n,
    ]
    chains, some = _chains(draw, features, chain), slice(draw.choice([0, 1]), draw.choice([2, 5]))
    others = chains[some] if draw.chance() else _chains(draw, features[some], chain)
    if draw.chance(0.3):
        return draw.choice(joins)(chains[: len(chains) // 2]), draw.choice(joins)(chains)
    return draw.choice(joins)(chains), draw.choice(joins)(others)


def _table(words):
    numbers = tf.range(1, len(words) + 1, dtype=tf.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, numbers), 0)


@code(FEATURES, gives=ROWS, often=4, exporters=PLAIN[1:])
def feature_columns(draw, features):
    columns, width = v1.feature_column, draw.choice([2, 4])
    named = {x.op.name: x for x in features}

    def column(name, ops):
        dtype = named[name].dtype
        if dtype.is_floating and ops.random() < 0.5:
            return columns.numeric_column(name, normalizer_fn=ops.choice([None, tf.tanh]))
        if dtype.is_floating:
            ids = columns.bucketized_column(columns.numeric_column(name), _bounds(draw))
        elif dtype.is_integer:
            ids = columns.categorical_column_with_identity(name, VOCABULARY, ops.choice([None, 0]))
        elif ops.random() < 0.5:
            ids = columns.categorical_column_with_hash_bucket(name, VOCABULARY)
        else:
            ids = columns.categorical_column_with_vocabulary_list(name, WORDS[:3], num_oov_buckets=ops.choice([0, 2]))
        if ops.random() < 0.4:
            return columns.indicator_column(ids)
        seed = draw.getrandbits(16)
        start = lambda shape, **_: tf.random.stateless_normal(shape, [seed, 0])  # noqa: E731
        return columns.embedding_column(ids, width, ops.choice(["mean", "sum", "sqrtn"]), start)

    return columns.input_layer(named, _chains(draw, list(named)[:4], column))
