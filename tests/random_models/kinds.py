"""The kinds of tensor that motifs take and give. The first axis of each is the batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

VOCABULARY = 7
WORDS = ("red", "green", "blue", "grey", "", "é")
TOO_LARGE = 500.0
"""A check on numbers refuses those beyond this, and ordinary requests stay below it."""


@dataclass(frozen=True)
class Kind:
    name: str
    dtype: str = "float32"
    axes: tuple = ()
    """Those after the batch: numbers, or the names of a plan's sizes."""
    draw: Callable | None = None
    """Gives an input's values, from a NumPy generator and a shape. A kind without it can only be an output."""
    bad: tuple = ()
    """Values that a model may refuse."""


def _normal(rng, shape):
    return rng.normal(size=shape)


def _between(low, high):
    return lambda rng, shape: rng.integers(low, high, shape)


def _words(rng, shape):
    return rng.choice(np.array([word.encode() for word in WORDS], object), shape)


def _sentences(rng, shape):
    texts = [b" ".join(_words(rng, rng.integers(5))) for _ in range(int(np.prod(shape)))]
    return np.array(texts, object).reshape(shape)


def _examples(rng, shape):
    from tensorflow.core.example.example_pb2 import Example

    made = [Example() for _ in range(shape[0])]
    for features in (each.features.feature for each in made):
        for i in range(8):
            features[f"number{i}"].float_list.value.extend(rng.normal(size=rng.integers(2)))
            features[f"ids{i}"].int64_list.value.extend(rng.integers(-1, VOCABULARY, rng.integers(4)))
    return np.array([each.SerializeToString() for each in made], object)


ROWS = Kind("rows", "float32", ("width",), _normal, (4 * TOO_LARGE,))
SEQUENCE = Kind("sequence", "float32", ("length", "width"), _normal, (4 * TOO_LARGE,))
IMAGE = Kind("image", "float32", ("height", "breadth", "channels"), _normal, (4 * TOO_LARGE,))
TOKENS = Kind("tokens", "int32", ("length",), _between(0, VOCABULARY), (-1, VOCABULARY))
INTEGERS = Kind("integers", "int32", ("width",), _between(-9, 10))
NUMBER = Kind("number", "float32", (1,), _normal)
CATEGORY = Kind("category", "int64", (1,), _between(0, VOCABULARY), (-1, VOCABULARY))
WORD = Kind("word", "string", (1,), _words)
SENTENCE = Kind("sentence", "string", (1,), _sentences)
EXAMPLE = Kind("example", "string", (), _examples)
RECORD = Kind("record", "float32", (4,), lambda rng, shape: rng.integers(2, 50_000, shape) * [1, 1e-4, 1e-4, 1e-4])
"""An id, which is too large for a half type, and three measurements."""

OTHER = Kind("other")
"""An output of any type and shape."""
EXACT = Kind("exact")
"""An output that no product leads to, so that not even a lossy step may change it."""
