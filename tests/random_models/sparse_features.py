"""Wide codes of ids, and features that are parsed from examples."""

import tensorflow as tf

from random_models.kinds import EXAMPLE, ROWS, SENTENCE, TOKENS, VOCABULARY, WORDS
from random_models.plans import PLAIN, code, layer

_WIDE = 4096
"""So many columns, times eight, are worth looking up."""


@code(TOKENS, gives=ROWS, often=0.7)
def codes_times_a_matrix(draw, x):
    ids, sizes = x * draw.choice([1, 600, 700]), {"minlength": _WIDE, "maxlength": _WIDE, "axis": -1}
    forms = [
        lambda: tf.one_hot(ids[:, 0], _WIDE),
        lambda: draw.choice([tf.reduce_sum, tf.reduce_max])(tf.one_hot(ids, _WIDE), 1),
        lambda: tf.cast(tf.math.bincount(ids, binary_output=draw.chance(), **sizes), tf.float32),
    ]
    codes = tf.ensure_shape(draw.choice(forms)(), [None, _WIDE]) if draw.chance(0.1) else draw.choice(forms)()
    codes = codes * draw.weight(_WIDE) if draw.chance(0.3) else codes
    if draw.chance(0.3):
        return tf.matmul(tf.concat([tf.cast(x[:, :1], tf.float32), codes], 1), draw.weight(_WIDE + 1, 8))
    return tf.matmul(codes, draw.weight(_WIDE, 8))


@layer(SENTENCE, gives=ROWS, often=0.5)
def bag_of_words(draw, layers, x):
    vocabulary = [*WORDS[:3], "red green", *(f"w{i}" for i in range(_WIDE))]
    mode = draw.choice(["multi_hot", "count"])
    return layers.Dense(8)(layers.TextVectorization(vocabulary=vocabulary, output_mode=mode, ngrams=2)(x))


@code(EXAMPLE, gives=(ROWS, ROWS), often=1.5, exporters=PLAIN)
def parsed_features(draw, x):
    """It gives all features joined, and only the first two."""
    types = {f"number{i}": tf.float32 for i in range(8)} | {f"ids{i}": tf.int64 for i in range(6)}
    parsed = tf.io.parse_example(x, {name: tf.io.VarLenFeature(dtype) for name, dtype in types.items()})
    width, combiner, parts = draw.width(), draw.choice(["sum", "mean", "sqrtn"]), []
    for name in draw.sample(list(types), len(types)):
        feature = parsed[name]
        if types[name].is_floating:
            feature = tf.SparseTensor(feature.indices, feature.values, [feature.dense_shape[0], 1])
            parts.append(tf.sparse.to_dense(feature, draw.choice([0.0] * 9 + [1.0])) * draw.random())
        else:
            table = draw.weight(VOCABULARY + draw.choice([0, 2]), width)
            parts.append(tf.nn.safe_embedding_lookup_sparse(table, feature, combiner=combiner))
    return tf.concat(parts, 1), tf.concat(parts[:2], 1)
