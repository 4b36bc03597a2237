"""Ten kinds of model that teams serve, spelled as they usually write them, with random weights.

Each function saves a SavedModel at a path, and returns one request.
"""

import base64
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

Inputs = dict[str, Any]


class _Store(tf.Module):
    """Seeded variables and tables, tracked for saving."""

    def __init__(self) -> None:
        super().__init__()
        self.random, self.kept = np.random.default_rng(0), []

    def keep(self, thing: Any) -> Any:
        self.kept.append(thing)
        return thing

    def draw(self, *shape: int, scale: float | None = None) -> Any:
        return self.random.normal(0, scale or np.prod(shape[:-1]) ** -0.5, shape).astype("float32")

    def weight(self, *shape: int, scale: float | None = None) -> Any:
        return self.keep(tf.Variable(self.draw(*shape, scale=scale)))

    def dense(self, *sizes: int, last: Any = tf.identity) -> Callable[[Any], Any]:
        pairs = [(self.weight(a, b), self.weight(b, scale=0.1)) for a, b in itertools.pairwise(sizes)]

        def apply(x: Any) -> Any:
            for index, (kernel, bias) in enumerate(pairs):
                x = (last if index == len(pairs) - 1 else tf.nn.relu)(tf.nn.bias_add(tf.matmul(x, kernel), bias))
            return x

        return apply

    def network(self, model: Any) -> Any:
        self.keep([getattr(weight, "_value", weight) for weight in _lively(model).weights])
        return model

    def save(self, path: Path, function: Any, *specs: Any, **others: Any) -> None:
        self.serve = tf.function(function, input_signature=specs, autograph=False)
        tf.saved_model.save(self, str(path), {"serving_default": self.serve.get_concrete_function(), **others})


def _lively(model: Any) -> Any:
    """Give every vector of a Keras model values of its own, so that no fold is trivial."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1 and weight.dtype == "float32":
            centre = 1.0 if "gamma" in weight.name or "moving_variance" in weight.name else 0.0
            weight.assign(centre + random.uniform(-0.2, 0.2, weight.shape))
    return model


def export(keras: Any, model: Any, path: Path) -> None:
    if keras.__name__ == "keras":
        model.export(str(path), verbose=False)
    else:
        model.save(path)


def _uniform(low: float, high: float, *shape: int) -> Any:
    return np.random.default_rng(2).uniform(low, high, shape).astype("float32")


def transformed(keras: Any, path: Path) -> Inputs:
    """tf.Examples through tf.Transform's kind of graph: z-scores, quantile buckets, and vocabularies on lists."""
    store, random, size = _Store(), np.random.default_rng(1), 2000
    numbers, lists = [f"n{k}" for k in range(24)], [f"l{k}" for k in range(16)]
    (vocabularies := path.with_suffix(".vocabularies")).mkdir(exist_ok=True)
    tables, embeddings, index = [], [store.weight(size + 10, 16, scale=0.3) for _ in lists], tf.lookup.TextFileIndex
    for key in lists:
        (file := vocabularies / key).write_text("\n".join(f"w{k}" for k in random.permutation(size)))
        lines = tf.lookup.TextFileInitializer(str(file), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
        tables.append(store.keep(tf.lookup.StaticVocabularyTable(lines, 10)))
    means, variances = random.normal(size=24).astype("float32"), random.uniform(0.5, 2, 24).astype("float32")
    bounds = np.sort(random.uniform(0, 4, [24, 9]).astype("float32"))
    head = store.dense(24 * 11 + 16 * 16, 128, 64, 1, last=tf.sigmoid)

    def score(examples: Any) -> Inputs:
        features = {key: tf.io.VarLenFeature(tf.string if key in lists else tf.float32) for key in numbers + lists}
        parsed, scores, codes, bags = tf.io.parse_example(examples, features), [], [], []
        for k, key in enumerate(numbers):
            x = parsed[key]
            x = tf.squeeze(tf.sparse.to_dense(tf.SparseTensor(x.indices, x.values, [x.dense_shape[0], 1]), 0.0), 1)
            deviation = tf.sqrt(tf.constant(variances[k]))
            varies = tf.cast(tf.zeros_like(x) + tf.cast(deviation != 0, tf.float32), tf.bool)
            scores.append(tf.where(varies, (x - means[k]) / deviation, x - means[k])[:, None])
            codes.append(tf.one_hot(tf.searchsorted(bounds[k], x, side="right"), 10))
        for key, table, embedding in zip(lists, tables, embeddings, strict=True):
            ids = parsed[key].with_values(table.lookup(tf.strings.lower(parsed[key].values)))
            bags.append(tf.nn.safe_embedding_lookup_sparse(embedding, ids, combiner="mean"))
        return {"score": head(tf.concat(scores + codes + bags, 1))}

    def example() -> bytes:
        made = tf.train.Example()
        for key in numbers:
            if random.random() < 0.9:
                made.features.feature[key].float_list.value.append(random.uniform(0.5, 4))
        for key in lists:
            words = random.integers(0, size + 200, random.integers(0, 7))
            made.features.feature[key].bytes_list.value.extend(b"W%d" % k for k in words)
        made.features.feature["source"].bytes_list.value.append(
            b"log"
        )  # it comes last, and NumPy would drop a final NUL
        return bytes(made.SerializeToString(deterministic=True))

    store.save(path, score, tf.TensorSpec([None], tf.string, "examples"))
    return {"examples": np.array([example() for _ in range(16)], "S")}


def retrieval(keras: Any, path: Path) -> Inputs:
    """A query tower and a brute-force top 100 of 200,000 items, with three signatures."""
    store, count = _Store(), 200_000
    users, items = store.weight(20_000, 32, scale=0.3), store.weight(count, 32, scale=0.3)
    titles, tower = store.keep(tf.Variable([f"item{k}" for k in range(count)])), store.dense(64, 128, 32)
    specs = [tf.TensorSpec([None], tf.string, "user"), tf.TensorSpec([None, 32], tf.float32, "context")]

    def embed(user: Any, context: Any) -> Any:
        own = tf.gather(users, tf.strings.to_hash_bucket_fast(user, 20_000))
        return tf.math.l2_normalize(tower(tf.concat([own, context], 1)), 1)

    def retrieve(user: Any, context: Any) -> Inputs:
        values, found = tf.math.top_k(tf.matmul(embed(user, context), items, transpose_b=True), 100)
        return {"scores": values, "titles": tf.gather(titles, found)}

    query = tf.function(embed, autograph=False).get_concrete_function(*specs)
    item = tf.function(lambda ids: tf.gather(items, ids), autograph=False)
    store.save(path, retrieve, *specs, query=query, item=item.get_concrete_function(tf.TensorSpec([None], tf.int32)))
    return {"user": np.array([b"u7"]), "context": _uniform(-1, 1, 1, 32)}


def interest(keras: Any, path: Path) -> Inputs:
    """Attention over a history, cross layers and a mixture of experts. One user is tiled over all the candidates."""
    store, steps, width = _Store(), 50, 32
    items, attend, size = store.weight(50_000, width, scale=0.3), store.dense(4 * width, 80, 40, 1), 192 + 2 * width
    crosses = [store.dense(size, 64, size) for _ in range(2)]
    experts = [store.dense(size, 64, 32, last=tf.nn.relu) for _ in range(8)]
    tasks = [(store.dense(size, 8, last=tf.nn.softmax), store.dense(32, 16, 1, last=tf.sigmoid)) for _ in range(3)]

    def rank(user: Any, history: Any, candidates: Any) -> Inputs:
        count, query = tf.shape(candidates)[0], tf.gather(items, candidates)
        history = tf.tile(history, [count, 1])
        keys, queries = tf.gather(items, history), tf.tile(query[:, None], [1, steps, 1])
        pairs = tf.reshape(tf.concat([queries, keys, queries - keys, queries * keys], 2), [-1, 4 * width])
        scores = tf.reshape(attend(pairs), [-1, steps])
        pooled = (tf.nn.softmax(tf.where(history > 0, scores, -1e9))[:, None] @ keys)[:, 0]
        x = start = tf.concat([tf.tile(user, [count, 1]), pooled, query], 1)
        for cross in crosses:
            x = start * cross(x) + x
        opinions = tf.stack([expert(x) for expert in experts], 1)
        mixed = (tower(tf.reduce_sum(gate(x)[:, :, None] * opinions, 1)) for gate, tower in tasks)
        return {f"task_{k}": each for k, each in enumerate(mixed)}

    specs = ([1, 192], tf.float32, "user"), ([1, steps], tf.int32, "history"), ([None], tf.int32, "candidates")
    store.save(path, rank, *itertools.starmap(tf.TensorSpec, specs))
    ids = store.random.integers(1, 50_000, steps + 200, np.int32)
    return {"user": _uniform(-1, 1, 1, 192), "history": ids[None, :steps], "candidates": ids[steps:]}


def detector(keras: Any, path: Path) -> Inputs:
    """Base64 JPEGs through map_fn, a small SSD of 80 classes, box decoding and a combined NMS."""
    layers, store, image, maps = keras.layers, _Store(), keras.Input([256, 256, 3]), []

    def activated(x: Any) -> Any:
        return layers.ReLU(6)(layers.BatchNormalization()(x))

    x = activated(layers.Conv2D(16, 3, 2, "same", use_bias=False)(image))
    for width in (32, 64, 96, 128):
        x = activated(layers.DepthwiseConv2D(3, 2, "same", use_bias=False, depthwise_initializer="he_normal")(x))
        maps.append(x := activated(layers.Conv2D(width, 1, use_bias=False, kernel_initializer="he_normal")(x)))
    heads = [
        layers.Concatenate(1)([layers.Reshape([-1, size])(layers.Conv2D(3 * size, 1)(x)) for x in maps[1:]])
        for size in (4, 80)
    ]
    network, anchors = store.network(keras.Model(image, heads)), _uniform(0.1, 0.6, heads[0].shape[1], 4)

    def read(text: Any) -> Any:
        pixels = tf.io.decode_jpeg(tf.io.decode_base64(text), channels=3)
        return tf.image.resize(tf.image.convert_image_dtype(pixels, tf.float32), [256, 256])

    def detect(images: Any) -> Inputs:
        deltas, logits = network(tf.map_fn(read, images, fn_output_signature=tf.float32) * 2 - 1, training=False)
        centres = deltas[..., :2] * 0.1 * anchors[:, 2:] + anchors[:, :2]
        sizes = tf.exp(deltas[..., 2:] * 0.2) * anchors[:, 2:]
        boxes = tf.concat([centres - sizes / 2, centres + sizes / 2], -1)
        found = tf.image.combined_non_max_suppression(
            boxes[:, :, None], tf.sigmoid(logits * 3 - 4.5), 20, 20, 0.5, 0.05
        )
        return {"boxes": found.nmsed_boxes, "scores": found.nmsed_scores, "classes": found.nmsed_classes}

    store.save(path, detect, tf.TensorSpec([None], tf.string, "images"))
    photo = tf.cast(tf.image.resize(_uniform(0, 255, 24, 32, 3), [768, 1024]), tf.uint8)
    return {"images": np.array([base64.urlsafe_b64encode(tf.io.encode_jpeg(photo, quality=75).numpy())])}


def unet(keras: Any, path: Path) -> Inputs:
    """A U-Net that grows by transposed convolutions and by UpSampling2D, and ends in a mask."""
    layers = keras.layers

    def block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", kernel_initializer="he_normal")(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = image = keras.Input([128, 128, 3], name="image")
    skips = []
    for width in (16, 32, 64):
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for width in (64, 32):
        x = block(layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()]), width)
    x = layers.Conv2D(16, 1)(layers.UpSampling2D()(x))
    x = layers.Conv2D(21, 1, activation="softmax")(block(layers.Concatenate()([x, skips.pop()]), 16))
    export(keras, _lively(keras.Model(image, x)), path)
    return {"image": _uniform(0, 1, 1, 128, 128, 3)}


def convnext(keras: Any, path: Path) -> Inputs:
    """A short ConvNeXt. As in keras.applications, its depthwise convolution is a Conv2D with one group to a channel."""
    layers = keras.layers
    x = image = keras.Input([128, 128, 3], name="image")
    for width, stride in ((96, 4), (192, 2), (384, 2)):
        x = layers.LayerNormalization(epsilon=1e-6)(layers.Conv2D(width, stride, stride)(x))
        for _ in range(2):
            y = layers.LayerNormalization(epsilon=1e-6)(layers.Conv2D(width, 7, padding="same", groups=width)(x))
            x = x + layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(y)) * _uniform(0.1, 0.5, width)
    x = layers.Dense(100)(layers.LayerNormalization()(layers.GlobalAveragePooling2D()(x)))
    export(keras, _lively(keras.Model(image, x)), path)
    return {"image": _uniform(0, 1, 1, 128, 128, 3)}


def keywords(keras: Any, path: Path) -> Inputs:
    """Keyword spotting from a waveform: STFT, a mel filter bank, MFCCs and a small separable CNN."""
    layers, store = keras.layers, _Store()
    stack = [keras.Input([98, 20, 1]), layers.Conv2D(32, (10, 4), 2, "same")]
    for _ in range(3):
        stack += [layers.BatchNormalization(), layers.ReLU(), layers.SeparableConv2D(32, 3, padding="same")]
    network = store.network(keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(12)]))

    def spot(wave: Any) -> Inputs:
        bank = tf.signal.linear_to_mel_weight_matrix(64, 257, 16_000, 60, 7800)
        mel = tf.math.log(tf.tensordot(tf.abs(tf.signal.stft(wave, 400, 160, 512)) ** 2, bank, 1) + 1e-6)
        features = tf.signal.mfccs_from_log_mel_spectrograms(mel)[..., :20]
        return {"logits": network(features[..., None], training=False)}

    store.save(path, spot, tf.TensorSpec([None, 16_000], tf.float32, "wave"))
    return {"wave": _uniform(-1, 1, 1, 16_000)}


def bag_of_words(keras: Any, path: Path) -> Inputs:
    """Raw text through TextVectorization, as TF-IDF over 20,000 unigrams and bigrams, into a small classifier."""
    store = _Store()
    words = [f"w{k}" for k in range(10_000)] + [f"w{k // 100} w{k % 100}" for k in range(9_999)]
    options = {"ngrams": 2, "vocabulary": words, "output_mode": "tf_idf", "idf_weights": _uniform(1, 5, len(words))}
    vectorize = store.keep(keras.layers.TextVectorization(**options))
    kernel, rest = store.weight(20_000, 64), store.dense(64, 5)
    spec = tf.TensorSpec([None], tf.string, "text")
    store.save(path, lambda text: {"logits": rest(tf.nn.relu(vectorize(text) @ kernel))}, spec)
    return {"text": np.array([" ".join(f"W{k}," for k in store.random.zipf(1.3, 40) % 12_000) for _ in range(8)], "S")}


def large_vocabulary(keras: Any, path: Path) -> Inputs:
    """A StringLookup of 300,000 ids before an embedding. Keras exports the ids as a constant."""
    layers, item = keras.layers, keras.Input([1], dtype="string", name="item")
    ids = layers.StringLookup(vocabulary=[f"item{k}" for k in range(300_000)])(item)
    export(keras, keras.Model(item, layers.Dense(4)(layers.Flatten()(layers.Embedding(300_001, 8)(ids)))), path)
    return {"item": np.array([[f"item{k * 9973}"] for k in range(32)], "S")}


def quantization_aware(keras: Any, path: Path) -> Inputs:
    """A separable CNN as quantization-aware training leaves it, with FakeQuant on every weight and activation."""
    store, stages, width, quantization = _Store(), [], 3, tf.quantization
    for size, stride in ((32, 2), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        separable = [((3, 3, width, 1), stride), ((1, 1, width, size), 1)]
        for shape, step in [((3, 3, 3, size), stride)] if width == 3 else separable:
            value = store.draw(*shape, scale=0.45 if shape[3] == 1 else (2 / np.prod(shape[:3])) ** 0.5)
            reach, bias = np.abs(value).max((0, 1, 2)), store.draw(shape[2] if shape[3] == 1 else size, scale=0.1)
            stages.append((step, *(store.keep(tf.Variable(part)) for part in (value, -reach, reach, bias, 0.0, 6.0))))
        width = size
    head = store.dense(512, 100)

    def classify(image: Any) -> Inputs:
        x = quantization.fake_quant_with_min_max_args(image, 0, 1)
        for step, kernel, least, most, bias, low, high in stages:
            kernel = quantization.fake_quant_with_min_max_vars_per_channel(kernel, least, most, narrow_range=True)
            x = (tf.nn.depthwise_conv2d if kernel.shape[3] == 1 else tf.nn.conv2d)(
                x, kernel, [1, step, step, 1], "SAME"
            )
            x = quantization.fake_quant_with_min_max_vars(tf.nn.relu6(tf.nn.bias_add(x, bias)), low, high)
        return {"logits": head(tf.reduce_mean(x, [1, 2]))}

    store.save(path, classify, tf.TensorSpec([None, 96, 96, 3], tf.float32, "image"))
    return {"image": _uniform(0, 1, 1, 96, 96, 3)}


MODELS = {
    build.__name__: build
    for build in (
        *(transformed, retrieval, interest, detector, unet),
        *(convnext, keywords, bag_of_words, large_vocabulary, quantization_aware),
    )
}
