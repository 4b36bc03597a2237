"""The benchmark's models. Each is built once into a folder, with a JSON record of its inputs and outputs."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import shapes
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

Case = dict[str, Any]
v1 = tf.compat.v1


def _feed(name: str, dtype: str, shape: list[int], high: int) -> Case:
    return {"name": name, "dtype": dtype, "shape": shape, "range": [0, high]}


def _frozen(path: Path, model: keras.Model, dtype: str, shape: list[int], high: int) -> Case:
    """Export a SavedModel beside `path`, and freeze it into `path` as export scripts do."""
    model.export(str(path.with_suffix("")), verbose=False)
    loaded = tf.saved_model.load(str(path.with_suffix("")))
    frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
    path.write_bytes(frozen.graph.as_graph_def().SerializeToString())
    return {"inputs": [_feed(frozen.inputs[0].name, dtype, shape, high)], "outputs": [frozen.outputs[0].name]}


def application(keras: Any, name: str) -> Any:
    """With its initial batch-norm statistics a network barely depends on its input, and a wrong rewrite would hide."""
    rng = np.random.default_rng(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(rng.uniform(0.3, 0.7, layer.gamma.shape))
            layer.beta.assign(rng.normal(0.3, 0.1, layer.beta.shape))
    model(rng.uniform(0, 255, [4, 224, 224, 3]).astype("float32"), training=True)
    return model


def recurrent(keras: Any) -> Any:
    layers, tokens = keras.layers, keras.Input([None], dtype="int32", name="tokens")
    x = layers.Bidirectional(layers.LSTM(96, return_sequences=True))(layers.Embedding(5000, 64)(tokens))
    return keras.Model(tokens, layers.Dense(5)(layers.GRU(64)(layers.LayerNormalization()(x))))


def encode(keras: Any, x: Any, depth: int, **attention: Any) -> Any:
    """The layers of a transformer."""
    layers, width = keras.layers, x.shape[-1]
    for _ in range(depth):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(width // 64, 64)(x, x, **attention))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(x)))
    return x


def _application(path: Path) -> Case:
    return _frozen(path, application(keras, path.stem), "float32", [1, 224, 224, 3], 255)


def _recurrent(path: Path) -> Case:
    return _frozen(path, recurrent(keras), "int32", [2, 40], 4999)


def _encoder(words: int, width: int, depth: int) -> Callable[[Path], Case]:
    def build(path: Path) -> Case:
        tokens = keras.Input([None], dtype="int32")
        x = encode(keras, keras.layers.Embedding(words, width)(tokens), depth)
        return _frozen(path, keras.Model(tokens, x), "int32", [1, 64], words - 1)

    return build


def _unrolled_lstm(path: Path) -> Case:
    """400 steps with their gradients, as TensorFlow writes them."""
    rng = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 400, 8], name="x")
        kernel, bias = (tf.constant(rng.normal(0, 0.2, shape), tf.float32) for shape in ([24, 64], [64]))
        hidden = cell = tf.zeros([tf.shape(x)[0], 16])
        for step in tf.unstack(x, axis=1):
            enter, forget, new, leave = tf.split(tf.nn.bias_add(tf.concat([step, hidden], 1) @ kernel, bias), 4, axis=1)
            cell = tf.sigmoid(forget + 1.0) * cell + tf.sigmoid(enter) * tf.tanh(new)
            hidden = tf.sigmoid(leave) * tf.tanh(cell)
        tf.identity(tf.gradients(tf.reduce_mean(hidden * hidden), kernel)[0], name="y")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return {"inputs": [_feed("x:0", "float32", [2, 400, 8], 1)], "outputs": ["y:0"]}


def _blocks(path: Path) -> Case:
    path.write_bytes(shapes.chain(100_000))
    return {"inputs": [_feed("x:0", "float32", [8], 1)], "outputs": ["y:0"]}


CNNS = ("MobileNetV2", "ResNet50", "EfficientNetB0", "DenseNet121")
MODELS = dict.fromkeys(CNNS, _application) | {
    "recurrent": _recurrent,
    "attention": _encoder(8000, 256, 6),
    "encoder_base": _encoder(30522, 768, 12),
}
LARGE = {"unrolled_lstm": _unrolled_lstm, "blocks_100k": _blocks}


def cases(folder: Path, names: list[str]) -> Iterator[Case]:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        path, record = folder / f"{name}.pb", folder / f"{name}.json"
        if not record.exists():
            keras.utils.set_random_seed(0)
            record.write_text(json.dumps((MODELS | LARGE)[name](path)))
        yield json.loads(record.read_text()) | {"name": name, "path": path}
