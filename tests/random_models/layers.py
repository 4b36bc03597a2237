"""Stacks of Keras layers. Each is built by Keras 3 and by tf-keras."""

from random_models.kinds import IMAGE, ROWS, SEQUENCE, TOKENS, VOCABULARY
from random_models.plans import for_each, layer

ACTIVATIONS = (None, None, "relu", "relu", "sigmoid", "tanh", "gelu", "swish", "elu", "selu", "softplus", "softmax")


def _dense(draw, layers, width=None):
    return layers.Dense(width or draw.width(), draw.choice(ACTIVATIONS), use_bias=draw.chance(0.8))


def _finish(draw, layers, x):
    """What follows a linear layer."""
    choices = [
        lambda: layers.BatchNormalization(center=draw.chance(0.8), scale=draw.chance(0.8)),
        lambda: layers.BatchNormalization(),
        lambda: layers.LayerNormalization(),
        lambda: layers.Activation(draw.choice(ACTIVATIONS[2:])),
        lambda: layers.ReLU(draw.choice([None, 6.0, 1.0])),
        lambda: layers.LeakyReLU(draw.choice([0.1, 1.5])),
        lambda: layers.Rescaling(draw.choice([0.5, -2.0]), draw.choice([0.0, 1.0])),
    ]
    for _ in range(draw.choice([0, 0, 1, 1, 2])):
        x = draw.choice(choices)()(x)
    return x


@for_each(layer, ROWS, SEQUENCE)
def dense(draw, layers, x):
    return _finish(draw, layers, _dense(draw, layers)(x))


@for_each(layer, ROWS, SEQUENCE, IMAGE, often=0.6)
def residual(draw, layers, x):
    branch = _dense(draw, layers, x.shape[-1])
    y = branch(x)
    if draw.chance(0.4):
        y = _dense(draw, layers, x.shape[-1])(branch(y))
    merge = draw.choice([layers.Add, layers.Add, layers.Multiply, layers.Maximum, layers.Average, layers.Concatenate])
    return merge()([x, _finish(draw, layers, y)])


@for_each(layer, ROWS, SEQUENCE, IMAGE, often=0.5)
def norm(draw, layers, x):
    choices = [
        lambda: layers.LayerNormalization(draw.choice([-1, -1, 1]), center=draw.chance(0.8), scale=draw.chance(0.8)),
        lambda: layers.LayerNormalization(epsilon=draw.choice([1e-3, 1e-6])),
        lambda: layers.GroupNormalization(draw.choice([1, -1])),
        lambda: layers.UnitNormalization(),
        lambda: layers.Normalization(mean=draw.array(x.shape[-1]), variance=abs(draw.array(x.shape[-1])) + 0.5),
        lambda: layers.Softmax(draw.choice([-1, 1])),
    ]
    return draw.choice(choices)()(x)


@for_each(layer, ROWS, SEQUENCE, IMAGE, often=0.5, traits=("training",))
def regularized(draw, layers, x):
    noises = [layers.Dropout, layers.Dropout, layers.AlphaDropout, layers.GaussianNoise, layers.GaussianDropout]
    noises += {3: [layers.SpatialDropout1D], 4: [layers.SpatialDropout2D]}.get(len(x.shape), [])
    if draw.chance():
        x = layers.BatchNormalization()(_dense(draw, layers)(x))
    return draw.choice(noises)(draw.choice([0.2, 0.5]))(x)


@layer(ROWS, ROWS, gives=ROWS)
def towers(draw, layers, x, y):
    x, y = (_dense(draw, layers, 3)(each) for each in (x, y))
    merge = draw.choice([layers.Concatenate, layers.Subtract, layers.Add, lambda: layers.Dot(1, draw.chance())])
    return merge()([x, y])


@layer(ROWS, gives=SEQUENCE, often=0.4)
def repeated(draw, layers, x):
    return layers.RepeatVector(3)(x) if draw.chance() else layers.Reshape((2, 3))(_dense(draw, layers, 6)(x))


@layer(TOKENS, gives=SEQUENCE, often=2)
def embedding(draw, layers, x):
    return layers.Embedding(VOCABULARY, draw.width(), mask_zero=draw.chance())(x)


def _recurrent(draw, layers, x, sequences):
    options = {"return_sequences": sequences, "go_backwards": draw.chance(0.2)}
    cell = draw.choice([layers.LSTM, layers.LSTM, layers.GRU, layers.SimpleRNN])
    options |= {"use_bias": draw.chance(0.9), "activation": draw.choice(["tanh"] * 5 + ["softsign"])}
    if cell is layers.GRU:
        options["reset_after"] = draw.chance(0.7)
    if draw.chance(0.15):
        x = layers.Masking()(x)
    recurrent = cell(draw.width(), **options)
    if draw.chance(0.15):
        recurrent = layers.Bidirectional(recurrent, draw.choice(["concat", "sum"]))
    return recurrent(x)


@layer(SEQUENCE, gives=SEQUENCE, often=0.5, traits=("loop",))
def recurrent_steps(draw, layers, x):
    return _recurrent(draw, layers, x, True)


@layer(SEQUENCE, gives=ROWS, often=0.8, traits=("loop",))
def recurrent_summary(draw, layers, x):
    return _recurrent(draw, layers, x, False)


@layer(SEQUENCE, gives=SEQUENCE, often=0.7)
def attention(draw, layers, x):
    if draw.chance(0.3):
        y = draw.choice([layers.Attention, layers.AdditiveAttention])()([x, x])
    else:
        y = layers.MultiHeadAttention(draw.choice([1, 2]), draw.choice([2, 3]))(x, x, use_causal_mask=draw.chance(0.4))
    return layers.LayerNormalization()(layers.Add()([x, y])) if draw.chance() else y


def _window(draw):
    strides, dilation = draw.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    padding = draw.choice(["same", "same", "valid"])
    return {"kernel_size": draw.choice([1, 2, 3]), "strides": strides, "dilation_rate": dilation, "padding": padding}


@layer(SEQUENCE, gives=SEQUENCE)
def convolution_1d(draw, layers, x):
    window = _window(draw) | ({"padding": "causal"} if draw.chance(0.3) else {})
    return _finish(draw, layers, layers.Conv1D(draw.width(), activation=draw.choice(ACTIVATIONS), **window)(x))


@layer(SEQUENCE, gives=ROWS)
def pooled_sequence(draw, layers, x):
    if draw.chance(0.3):
        x = draw.choice([layers.MaxPooling1D, layers.AveragePooling1D])(2, padding="same")(x)
    return draw.choice([layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D])()(x)


@layer(SEQUENCE, gives=ROWS, often=0.4, traits=("static",))
def flattened_sequence(draw, layers, x):
    return layers.Flatten()(layers.Permute((2, 1))(x) if draw.chance() else x)


@layer(IMAGE, gives=IMAGE, often=3)
def convolution(draw, layers, x):
    if draw.chance(0.25):
        x = layers.ZeroPadding2D(draw.choice([1, ((0, 1), (0, 1)), (2, 0)]))(x)
    options = _window(draw) | {"use_bias": draw.chance(0.7), "activation": draw.choice([None, *ACTIVATIONS[:6]])}
    choices = [
        lambda: layers.Conv2D(draw.width(), **options),
        lambda: layers.Conv2D(draw.width(), **options),
        lambda: layers.DepthwiseConv2D(depth_multiplier=draw.choice([1, 2]), **options),
        lambda: layers.SeparableConv2D(draw.width(), **options),
        lambda: layers.Conv2DTranspose(draw.width(), **options | {"dilation_rate": 1}),
    ]
    return _finish(draw, layers, draw.choice(choices)()(x))


@layer(IMAGE, gives=IMAGE)
def resampled(draw, layers, x):
    window = draw.choice([2, 3]), draw.choice([1, 2]), draw.choice(["same", "valid"])
    choices = [
        lambda: layers.MaxPooling2D(*window),
        lambda: layers.AveragePooling2D(*window),
        lambda: layers.UpSampling2D(2, interpolation=draw.choice(["nearest", "bilinear"])),
        lambda: layers.Resizing(3, 5, draw.choice(["nearest", "bilinear", "area"])),
        lambda: layers.Cropping2D(((1, 0), (0, 1))),
    ]
    return draw.choice(choices)()(x)


@layer(IMAGE, gives=IMAGE, often=0.5)
def squeeze_and_excite(draw, layers, x):
    means = layers.Reshape((1, 1, x.shape[-1]))(layers.GlobalAveragePooling2D()(x))
    return layers.Multiply()([x, layers.Conv2D(x.shape[-1], 1, activation="sigmoid")(means)])


@layer(IMAGE, gives=ROWS)
def pooled_image(draw, layers, x):
    return draw.choice([layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D, layers.Flatten])()(x)


@layer(IMAGE, gives=SEQUENCE, often=0.5)
def patches(draw, layers, x):
    return layers.Reshape((-1 if draw.chance() else x.shape[1] * x.shape[2], x.shape[3]))(x)
