"""Parts of ranking, vision and audio models."""

import tensorflow as tf

from random_models.kinds import IMAGE, ROWS, SEQUENCE, TOKENS, VOCABULARY
from random_models.plans import code, for_each, layer


@for_each(layer, SEQUENCE, IMAGE, often=0.3)
def grouped_convolution(draw, layers, x):
    groups, convolution = draw.choice([2, 4, 4]), layers.Conv1D if len(x.shape) == 3 else layers.Conv2D
    window = {"kernel_size": draw.choice([1, 3]), "strides": draw.choice([1, 1, 2]), "padding": "same"}
    return convolution(groups * draw.choice([1, 2]), groups=groups, **window)(layers.Dense(4)(x))


def _repeated(draw, x, axis, count):
    counts = [count if each == axis else 1 for each in range(x.shape.rank)]
    sizes = [count if each == axis else draw.size(x, each) for each in range(x.shape.rank)]
    return draw.choice(
        [lambda: tf.tile(x, counts), lambda: tf.repeat(x, count, axis), lambda: tf.broadcast_to(x, sizes)]
    )()


@code(ROWS, gives=ROWS, often=0.7)
def shared_context(draw, x):
    context = _repeated(draw, tf.reduce_sum(tf.tanh(x), 0, keepdims=True), 0, draw.size(x, 0))
    parts = [draw.choice([tf.tanh, tf.nn.softmax, tf.identity])(draw.project(context, draw.choice([3, 8]))), x]
    draw.shuffle(parts)
    return tf.nn.relu(draw.project(tf.concat(parts, 1), 3) + draw.weight(3))


@code(TOKENS, gives=ROWS, often=0.7)
def target_attention(draw, x):
    """Each example's first token is a query. The keys are its own, or the same for all."""
    table, ids = draw.weight(VOCABULARY, draw.choice([2, 32])), tf.concat([x[:, :1], x[:, -1:]] * 2, 1)
    if draw.chance(0.7):
        ids = _repeated(draw, tf.reduce_sum(ids, 0, keepdims=True) % VOCABULARY, 0, draw.size(x, 0))
    keys, queries = tf.gather(table, ids), _repeated(draw, tf.gather(table, x[:, 0])[:, None], 1, 4)
    pairs = tf.concat([queries, keys, draw.choice([tf.subtract, tf.add])(queries, keys), queries * keys], 2)
    scores = draw.project(tf.nn.relu(draw.project(pairs, 3) + draw.weight(3)), 1)
    return tf.matmul(tf.tanh(scores), keys, transpose_a=True)[:, 0, :2]


@code(IMAGE, gives=IMAGE, often=0.5)
def scaled_and_resized(draw, x):
    pixels = tf.cast(tf.where(x > 0, 255, 3), draw.choice([tf.uint8, tf.int16]))
    forms = [lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: (x - draw.array(x.shape[-1])) * 0.01]
    return tf.image.resize(draw.choice(forms)(tf.cast(pixels, tf.float32)), draw.choice([[2, 2], [3, 4], [9, 9]]))


@code(ROWS, gives=SEQUENCE, often=0.5)
def mel_features(draw, x):
    spectrum = tf.signal.stft(draw.project(x, 48), draw.choice([24, 32]), 8, 32)
    parts = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
    power = draw.choice([lambda: tf.abs(spectrum), lambda: tf.sqrt(parts)])() ** 2
    mel = tf.tensordot(power, tf.signal.linear_to_mel_weight_matrix(6, 17, 16_000, 60, 7800), 1)
    return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1.0))[..., : draw.choice([3, 6])]


@code(SEQUENCE, gives=ROWS, often=0.4)
def pooled_with_a_factor(draw, x):
    """A fixed length is worked into one number, which a new length would make wrong."""
    length = x.shape[1] or tf.cast(tf.maximum(tf.shape(x)[1], 1), x.dtype)
    forms = [lambda x: tf.reduce_sum(x, 1) * (0.7 / length), lambda x: tf.reduce_sum(x / (length + 3), 1)]
    return draw.choice(forms)(tf.tanh(x))
