"""The nine kinds of model that people serve, as SavedModels with random weights. Each is built once into a folder."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import production_models
import tensorflow as tf
import workloads

Inputs = dict[str, Any]
RANDOM = np.random.default_rng(0)


def _tokens(words: int, *shape: int) -> Inputs:
    return {"tokens": RANDOM.integers(0, words, shape, np.int32)}


def _image_model(name: str) -> Any:
    def build(keras: Any) -> tuple[Any, Inputs]:
        model = workloads.application(keras, name)
        image = keras.Input([224, 224, 3], name="image")
        return keras.Model(image, model(image)), {"image": RANDOM.uniform(0, 255, [1, 224, 224, 3]).astype("float32")}

    return build


def _recurrent(keras: Any) -> tuple[Any, Inputs]:
    return workloads.recurrent(keras), _tokens(5000, 2, 40)


def _attention(keras: Any) -> tuple[Any, Inputs]:
    tokens = keras.Input([None], dtype="int32", name="tokens")
    return keras.Model(tokens, workloads.encode(keras, keras.layers.Embedding(8000, 256)(tokens), 6)), _tokens(
        8000, 1, 64
    )


def _classifier(keras: Any) -> tuple[Any, Inputs]:
    """An encoder of which only the first token is kept."""
    tokens = keras.Input([None], dtype="int32", name="tokens")
    first = workloads.encode(keras, keras.layers.Embedding(30522, 384)(tokens), 6)[:, 0]
    return keras.Model(tokens, keras.layers.Dense(2)(keras.layers.Dense(384, "tanh")(first))), _tokens(30522, 1, 64)


def _next_token(keras: Any) -> tuple[Any, Inputs]:
    """A decoder that scores every token with its tied embedding, and keeps the last."""

    class Decoder(keras.layers.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = keras.layers.Embedding(50257, 768)
            x = keras.Input([None, 768])
            self.blocks = keras.Model(x, workloads.encode(keras, x, 6, use_causal_mask=True))

        def call(self, tokens: Any) -> Any:
            hidden = self.blocks(self.embedding(tokens))
            return tf.matmul(hidden, self.embedding.embeddings, transpose_b=True)[:, -1]

    tokens = keras.Input([None], dtype="int32", name="tokens")
    return keras.Model(tokens, Decoder()(tokens)), _tokens(50257, 1, 64)


def _ranking(keras: Any) -> tuple[Any, Inputs]:
    """One input, and one small chain of ops, for each of 80 features."""
    layers, inputs, parts, values = keras.layers, {}, [], {}
    for index in range(40):
        amount = inputs[f"amount_{index}"] = keras.Input([1], name=f"amount_{index}")
        category = inputs[f"category_{index}"] = keras.Input([1], dtype="string", name=f"category_{index}")
        rows = 500 + 25 * index
        parts.append(layers.Normalization(mean=RANDOM.normal(), variance=RANDOM.uniform(0.5, 2))(amount))
        parts.append(layers.Flatten()(layers.Embedding(rows, 8)(layers.Hashing(rows)(category))))
        values[f"amount_{index}"] = RANDOM.uniform(0, 5, [32, 1]).astype("float32")
        values[f"category_{index}"] = RANDOM.integers(0, 500, [32, 1]).astype("S")
    x = layers.Dense(64, "relu")(layers.Dense(128, "relu")(layers.Concatenate()(parts)))
    return keras.Model(inputs, layers.Dense(1)(x)), values


def _forecast(keras: Any) -> tuple[Any, Inputs]:
    series = keras.Input([None, 16], name="series")
    x = keras.layers.LSTM(64)(keras.layers.LSTM(64, return_sequences=True)(series))
    return keras.Model(series, keras.layers.Dense(4)(x)), {
        "series": RANDOM.uniform(-1, 1, [1, 96, 16]).astype("float32")
    }


MODELS = {name: _image_model(name) for name in workloads.CNNS[:3]} | {
    build.__name__[1:]: build for build in (_recurrent, _attention, _ranking, _forecast, _next_token, _classifier)
}


def cases(folder: Path, names: list[str], package: str) -> Iterator[workloads.Case]:
    """`package` is keras or tf_keras. Each case has a SavedModel's path, and that of one request."""
    (folder / package).mkdir(parents=True, exist_ok=True)
    for name in names:
        path, request = folder / package / name, folder / package / f"{name}.npz"
        if not request.exists():
            keras = importlib.import_module(package)
            keras.utils.set_random_seed(0)
            if name in MODELS:
                model, inputs = MODELS[name](keras)
                production_models.export(keras, model, path)
            else:
                inputs = production_models.MODELS[name](keras, path)
            np.savez(request, **inputs)
        yield {"name": name, "path": path, "request": request}
