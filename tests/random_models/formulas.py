"""Code without loops, as people write it in a layer of their own, in a tf.function or in graph mode."""

import tensorflow as tf

from random_models.kinds import (
    EXACT,
    IMAGE,
    INTEGERS,
    OTHER,
    RECORD,
    ROWS,
    SEQUENCE,
    TOKENS,
    TOO_LARGE,
    VOCABULARY,
)
from random_models.plans import CHECK, PLAIN, code, for_each

v1 = tf.compat.v1
ACTIVATIONS = (tf.identity, tf.nn.relu, tf.nn.relu6, tf.sigmoid, tf.tanh, tf.nn.elu, tf.nn.gelu, tf.nn.leaky_relu)


def _biased(draw, x):
    return draw.choice(ACTIVATIONS)(draw.choice([tf.nn.bias_add, tf.add])(x, draw.weight(x.shape[-1])))


@for_each(code, ROWS, SEQUENCE, often=1.5)
def product(draw, x):
    depth, width = x.shape[-1], draw.width()
    forms = [
        lambda: draw.project(x, width),
        lambda: tf.matmul(x, draw.weight(width, depth), transpose_b=True),
        lambda: tf.tensordot(x, draw.weight(depth, width), 1),
        lambda: tf.einsum("...i,ij->...j", x, draw.weight(depth, width)),
        lambda: tf.reshape(
            draw.project(tf.reshape(x, [-1, depth]), width),
            [*(draw.size(x, axis) for axis in range(x.shape.rank - 1)), width],
        ),
    ]
    return _biased(draw, draw.choice(forms)())


@for_each(code, ROWS, SEQUENCE, IMAGE)
def elementwise(draw, x):
    forms = [
        lambda x: x * draw.weight(x.shape[-1]) + draw.weight(x.shape[-1]),
        lambda x: (x - draw.choice([0.0, 0.5])) / draw.choice([1.0, 2.0, 3.0]),
        lambda x: tf.where(x > draw.weight(), x, draw.choice([tf.zeros_like, tf.negative, tf.sin])(x)),
        lambda x: tf.clip_by_value(x, -1.0, draw.choice([0.0, 6.0])),
        lambda x: draw.choice([tf.math.expm1, tf.math.log1p])(tf.tanh(x) * 1e-7) * 1e7,
        lambda x: tf.math.erfc(x),
        lambda x: tf.sqrt(tf.square(x) + 1.0),
        lambda x: tf.add_n([x, tf.tanh(x), x * draw.weight()]),
        lambda x: tf.math.divide_no_nan(x, tf.round(x)),
        lambda x: x % draw.choice([1.5, -2.0]),
        lambda x: draw.choice([tf.nn.softmax, tf.nn.log_softmax, tf.nn.l2_normalize])(x, draw.choice([1, -1])),
        lambda x: tf.cumsum(x, 1, exclusive=draw.chance(), reverse=draw.chance()),
        lambda x: tf.stop_gradient(x) + tf.zeros(tf.shape(x)),
    ]
    for _ in range(draw.randint(1, 3)):
        x = draw.choice(forms)(x)
    return x


@for_each(code, ROWS, SEQUENCE, often=0.7)
def standardized(draw, x):
    mean, variance = tf.nn.moments(x, [draw.choice([-1, -1, 1])], keepdims=True)
    scale, shift = draw.weight(x.shape[-1]), draw.weight(x.shape[-1])
    if draw.chance():
        return tf.nn.batch_normalization(x, mean, variance, shift, scale, 1e-3)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3) * scale + shift


@code(SEQUENCE, gives=ROWS, often=3)
def summary(draw, x):
    if draw.chance():
        x = _biased(draw, draw.project(x, draw.width()))
    forms = [
        lambda: x[:, draw.choice([0, -1])],
        lambda: x[:, -1:, :][:, 0],
        lambda: tf.gather(x, 0, axis=1),
        lambda: tf.reduce_sum(x, 1) / tf.cast(draw.size(x, 1), x.dtype),
        lambda: draw.choice([tf.reduce_mean, tf.reduce_max, tf.reduce_logsumexp])(x, 1),
        lambda: tf.reduce_sum(x * tf.nn.softmax(draw.project(x, 1), 1), 1),
        lambda: tf.einsum("bti,bti->bi", x, tf.tanh(x)),
    ]
    return draw.choice(forms)()


@code(IMAGE, gives=ROWS)
def frames(draw, x):
    """Axes are merged or split around a product, and then a part is kept."""
    batch, height, breadth = (draw.size(x, axis) for axis in range(3))
    depth, width = x.shape[-1], draw.width()
    inner = draw.choice([[batch * height, breadth, depth], [-1, breadth, depth], [-1, depth], [batch, -1, depth]])
    y = _biased(draw, draw.project(tf.reshape(x, inner), width))
    y = tf.reshape(y, draw.choice([[batch, -1, width], [batch, height * breadth, width]]))
    return y[:, draw.choice([0, -1])]


@code(SEQUENCE, gives=ROWS, often=0.7)
def one_at_a_time(draw, x):
    """The code of a model that was only ever meant for one example: it drops the batch, and puts it back."""
    if x.shape[0] != 1:
        return tf.map_fn(lambda example: tf.reduce_max(tf.nn.softmax(example, 0), 0), x)
    depth = x.shape[-1]
    y = draw.choice([lambda: x[0], lambda: tf.squeeze(x, 0), lambda: tf.reshape(x, [-1, depth])])()
    y = draw.choice([lambda: tf.nn.softmax(y, 0), lambda: tf.cumsum(y), lambda: tf.tanh(y)])()
    if draw.chance():
        return tf.reshape(draw.project(y, 2), [1, -1, 2])[:, -1]
    return tf.reduce_mean(y, 0, keepdims=True)


@for_each(code, SEQUENCE, IMAGE, often=0.7)
def mirrored(draw, x):
    """The input and its mirror image go through one product, joined along some axis."""
    axis, depth = draw.choice([0, 0, 1]), x.shape[-1]
    both = tf.concat([x, tf.reverse(x, [-2])], axis)
    y = draw.project(tf.reshape(both, [-1, depth]), depth)
    one, other = tf.split(tf.reshape(y, [draw.size(both, each) for each in range(x.shape.rank)]), 2, axis)
    return tf.maximum(one, other)


@code(SEQUENCE, gives=SEQUENCE)
def rearranged(draw, x):
    forms = [
        lambda x: tf.transpose(tf.tanh(tf.transpose(x, [1, 0, 2])), [1, 0, 2]),
        lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1],
        lambda x: tf.concat([x[:, 1:], x[:, :1]], 1),
        lambda x: tf.stack(tf.unstack(x, axis=2)[::-1], 2),
        lambda x: tf.tile(x, draw.choice([[1, 2, 1], [1, 1, 2]])),
        lambda x: x[:, :: draw.choice([2, -1])],
        lambda x: x + draw.weight(64, x.shape[-1])[: draw.size(x, 1)],
        lambda x: x * tf.cast(tf.range(draw.size(x, 1)), x.dtype)[:, None],
        lambda x: tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 2.0) @ x,
    ]
    for _ in range(draw.randint(1, 2)):
        x = draw.choice(forms)(x)
    return x


@code(IMAGE, gives=IMAGE, often=2)
def filtered(draw, x):
    size, depth, padding = draw.choice([1, 2, 3]), x.shape[-1], draw.choice(["SAME", "SAME", "VALID"])
    if draw.chance(0.3):
        x = tf.pad(x, [[0, 0], [1, 1], [draw.choice([0, 1]), 1], [0, 0]], draw.choice(["CONSTANT", "SYMMETRIC"]))
    forms = [
        lambda: tf.nn.conv2d(x, draw.weight(size, size, depth, draw.width()), draw.choice([1, 2]), padding),
        lambda: tf.nn.atrous_conv2d(x, draw.weight(size, size, depth, draw.width()), 2, padding),
        lambda: tf.nn.depthwise_conv2d(x, draw.weight(size, size, depth, 1), [1] * 4, padding),
    ]
    y = draw.choice(forms)()
    return _biased(draw, _batch_norm(draw, y, "NHWC") if draw.chance(0.4) else y)


def _batch_norm(draw, x, layout):
    scale, shift, mean, spread = (draw.weight(x.shape[layout.index("C")]) for _ in range(4))
    return v1.nn.fused_batch_norm(x, scale, shift, mean, abs(spread) + 0.5, data_format=layout, is_training=False)[0]


@code(IMAGE, gives=IMAGE, often=1.5)
def windows(draw, x):
    window = [1, draw.choice([1, 2, 3]), draw.choice([2, 3]), 1]
    strides, padding = [1, draw.choice([1, 2]), draw.choice([1, 3]), 1], draw.choice(["SAME", "VALID"])
    batch, height, breadth = (draw.size(x, axis) for axis in range(3))
    depth = x.shape[-1]
    forms = [
        lambda: draw.choice([tf.nn.max_pool2d, tf.nn.avg_pool2d])(x, window, strides, padding),
        lambda: tf.nn.max_pool_with_argmax(x, window, strides, padding)[0],
        lambda: tf.image.extract_patches(x, window, strides, [1] * 4, padding),
        lambda: tf.nn.dilation2d(x, draw.weight(2, 2, depth), strides, padding, "NHWC", [1] * 4),
        lambda: tf.image.resize(x, [3, 5], draw.choice(["bilinear", "nearest", "area", "bicubic"])),
        lambda: v1.image.resize_bilinear(x, [height * 2, breadth * 2], align_corners=draw.chance()),
        lambda: tf.reshape(tf.nn.softmax(tf.reshape(x, [batch, -1, depth]), 1), [batch, height, breadth, depth]),
    ]
    y = draw.choice(forms)()
    return y / tf.cast(tf.shape(y)[1] * tf.shape(y)[2], y.dtype) if draw.chance(0.3) else y


@code(IMAGE, gives=ROWS, often=0.6, traits=("half",))
def channels_first(draw, x):
    """An image of thousands of pixels, as a model for a GPU holds it."""
    x = tf.transpose(tf.tile(tf.sigmoid(x), [1, 16, 16, 1]), [0, 3, 1, 2])
    x = tf.cast(x, draw.choice([tf.float16, tf.float16, tf.float32]))
    if draw.chance(0.7):
        x = _batch_norm(draw, x, "NCHW")
    else:
        x = tf.nn.bias_add(x, tf.cast(draw.weight(x.shape[1]), x.dtype), "NCHW")
    return tf.cast(draw.choice([tf.reduce_mean, tf.reduce_mean, tf.reduce_max])(x, [2, 3]), tf.float32)


@code(ROWS, gives=ROWS, often=0.5, traits=("half",))
def half_noise(draw, x):
    x, sample = tf.cast(x, tf.float16), draw.choice([tf.random.stateless_normal, tf.random.stateless_uniform])
    return tf.cast(tf.tanh(x) + sample([x.shape[-1]], [draw.randrange(99), 1], dtype=x.dtype), tf.float32)


@code(RECORD, gives=(ROWS, EXACT), often=2, traits=("own_inputs",))
def id_and_measurements(draw, x):
    forms = [lambda: (x[:, :1], x[:, 1:]), lambda: tf.split(x, [1, 3], 1), lambda: tf.split(tf.abs(x), [1, 3], 1)]
    ids, measurements = draw.choice(forms)()
    return _biased(draw, draw.project(measurements, draw.width())), tf.cast(ids, draw.choice([tf.int32, tf.float32]))


@code(INTEGERS, gives=INTEGERS, often=2)
def integer_arithmetic(draw, x):
    divisor = draw.choice([2, 3, -3])
    forms = [
        lambda: x // divisor,
        lambda: x % divisor,
        lambda: tf.truncatediv(x, divisor),
        lambda: tf.cast(tf.cast(x, tf.float32) / 2, tf.int32),
        lambda: tf.cast(tf.cast(x, tf.int64) * 2**33 // 2**32, tf.int32),
        lambda: tf.sign(x) * tf.minimum(tf.abs(x), 4),
        lambda: tf.argsort(x, stable=True),
    ]
    return draw.choice(forms)()


@code(INTEGERS, gives=SEQUENCE, often=2)
def one_hot(draw, x):
    codes = tf.one_hot(x, draw.choice([3, 5]))
    return draw.project(codes, draw.width()) if draw.chance() else codes


@code(TOKENS, gives=SEQUENCE, often=2)
def looked_up(draw, x):
    rows = draw.choice([tf.gather, tf.nn.embedding_lookup])(draw.weight(VOCABULARY, draw.width()), x)
    return rows * tf.cast(x > 0, rows.dtype)[..., None] if draw.chance() else rows


@code(TOKENS, gives=EXACT, often=0.3)
def hashed_ids(draw, x):
    """Products that overflow, and sums of them that no float holds."""
    dtype = draw.choice([tf.int32, tf.int64])
    mixed = tf.cast(x, dtype) * (dtype.max // 7 * 2 + 1) + 1
    return draw.choice([tf.reduce_sum, tf.reduce_prod, tf.reduce_max])(mixed, 1)


@code(ROWS, gives=OTHER)
def decision(draw, x):
    x = draw.project(x, 3) + draw.weight(3)
    forms = [
        lambda: tf.argmax(x, 1),
        lambda: tf.math.top_k(x, 2).indices,
        lambda: tf.sigmoid(x) > 0.5,
        lambda: tf.gather(tf.constant(["no", "maybe", "yes"]), tf.argmin(x, 1)),
    ]
    return draw.choice(forms)()


@for_each(code, ROWS, SEQUENCE, exporters=PLAIN, traits=("training",))
def tracked(draw, x):
    """A moving average follows the batch's mean. It takes that mean's place in inference, or is only there to be logged."""
    is_norm, axes, start = draw.chance(), list(range(x.shape.rank - 1)), draw.array(x.shape[-1])
    averages = [draw.keep(lambda value=value: tf.Variable(value, trainable=False)) for value in (start, abs(start) + 1)]
    moments, updates = tf.nn.moments(x, axes), []
    if draw.training:
        pairs = list(zip(averages, moments, strict=True))[: 2 if is_norm else 1]
        updates = [average.assign_sub((average - moment) * 0.1) for average, moment in pairs]
    with tf.control_dependencies(updates):
        if not is_norm:
            return x * tf.sigmoid(moments[0])
        y = tf.nn.batch_normalization(x, *(moments if draw.training else averages), None, None, 1e-3)
    return tf.nn.dropout(y, 0.3) if draw.training else y


def a_check(draw, x):
    """An op or a tensor that fails for a bad value in x."""
    is_float = x.dtype.is_floating
    low, high = (-TOO_LARGE, TOO_LARGE) if is_float else (0, VOCABULARY)
    is_fine = (x >= low) & (x < high)
    forms = [
        lambda: tf.debugging.Assert(tf.reduce_all(is_fine), [CHECK]),
        lambda: tf.debugging.Assert(tf.reduce_all(is_fine), [CHECK, x]),
        lambda: v1.debugging.assert_less(x, tf.cast(high, x.dtype), message=CHECK),
        lambda: v1.debugging.assert_equal(is_fine, True, message=CHECK),
        lambda: tf.debugging.check_numerics(1 / tf.cast(is_fine, tf.float32), CHECK),
        lambda: tf.gather([1.0], tf.cast(~is_fine, tf.int32), name=CHECK),
    ]
    return draw.choice(forms)()


def _after(check, x):
    with tf.control_dependencies([check]):
        return tf.identity(x)


@for_each(code, ROWS, SEQUENCE, TOKENS, often=1.5)
def checked(draw, x):
    """A check, and one of the ways in which a result comes to wait for it."""

    def guarded():
        return _after(a_check(draw, x), x)

    def sparse():
        where = tf.where(tf.not_equal(x, 0))
        parts = [where, tf.gather_nd(x, where), tf.shape(x, tf.int64)]
        which = draw.randrange(3)
        parts[which] = _after(a_check(draw, x), parts[which])
        dense = tf.sparse.to_dense(tf.SparseTensor(*parts))
        return tf.reshape(dense, tf.shape(x)) if draw.chance() else x + tf.zeros_like(dense)

    def in_a_loop():
        body = lambda i, kept, seen: (i + 1, kept, _after(a_check(draw, x), seen))  # noqa: E731
        _, kept, seen = tf.while_loop(lambda i, *_: i < 2, body, (0, x, 0.0))
        # TensorFlow drops a control edge from a node that is an input too.
        return _after(tf.identity(seen), kept)

    is_taken = draw.choice([tf.constant(True), tf.size(x) > 0])
    forms = [
        guarded,
        guarded,
        sparse,
        in_a_loop,
        lambda: x + tf.zeros_like(guarded()),
        lambda: tf.reshape(x, _after(a_check(draw, x), tf.shape(x))),
        lambda: x * _after(a_check(draw, x), tf.ones([], x.dtype)),
        lambda: _after(tf.identity(tf.cond(is_taken, guarded, lambda: x)), x),
        lambda: _after(tf.identity(tf.switch_case(tf.cast(is_taken, tf.int32), [lambda: x, guarded])), x),
        lambda: _after(tf.identity(tf.function(guarded, autograph=False)()), x),
    ]
    y = draw.choice(forms)()
    y.set_shape(x.shape)
    return y


@for_each(code, ROWS, SEQUENCE)
def branches(draw, x):
    weight = draw.weight(x.shape[-1], x.shape[-1])
    ways = [lambda: tf.tanh(x @ weight), lambda: x, lambda: x * 2.0, lambda: tf.ones_like(x)]
    draw.shuffle(ways)
    score = draw.choice([lambda: tf.reduce_sum(x), lambda: tf.cast(draw.size(x, 1), x.dtype) - 2.5, draw.weight])()
    if draw.chance(0.7):
        return tf.cond(score > 0, *ways[:2])
    return tf.switch_case(tf.cast(score, tf.int32), ways[:3])
