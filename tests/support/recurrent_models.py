"""Small recurrent models as Keras 3, tf-keras and TensorFlow 1 write them. Each has the input x and the outputs y0, y1..."""

import functools
import warnings
from typing import NamedTuple

import numpy as np

DEPTH, UNITS = 3, 5


class Model(NamedTuple):
    frozen: bytes
    unfrozen: bytes
    outputs: list[str]


def _named(tf, results):
    return [tf.identity(each, name=f"y{index}") for index, each in enumerate(tf.nest.flatten(results))]


def _randomize(variables):
    random = np.random.default_rng(0)
    return [
        each.assign(random.normal(0, 0.5, each.shape).astype("float32"))
        for each in variables
        if "float" in str(each.dtype)
    ]


def _kept(tf, x):
    """A step is masked where its first number is negative, which gives masks of every pattern."""
    return x[:, :, 0] >= 0


KERAS_LAYERS = {
    "lstm": lambda layers: layers.LSTM(UNITS, return_sequences=True, return_state=True),
    "last lstm": lambda layers: layers.LSTM(4, go_backwards=True, use_bias=False),
    "two lstms": lambda layers: layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True)),
    "split lstm": lambda layers: layers.LSTM(4, recurrent_dropout=0.5, return_state=True),
    "stacked cells": lambda layers: layers.RNN([layers.LSTMCell(4), layers.LSTMCell(UNITS)], return_sequences=True),
    "relu lstm": lambda layers: layers.LSTM(UNITS, activation="relu"),
    "hard lstm": lambda layers: layers.LSTM(UNITS, recurrent_activation="hard_sigmoid"),
    "gru": lambda layers: layers.GRU(UNITS, return_sequences=True, return_state=True),
    "last gru": lambda layers: layers.GRU(UNITS),
    "old gru": lambda layers: layers.GRU(UNITS, reset_after=False, return_sequences=True),
    "relu gru": lambda layers: layers.GRU(UNITS, activation="relu"),
    "simple": lambda layers: layers.SimpleRNN(UNITS, return_sequences=True),
}


@functools.cache
def keras_model(package, name, *, masked=False, batch=None, length=None, started=False):
    """With `started` the states begin as the input named start, whose batch is its own."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    layer = KERAS_LAYERS[name](__import__(package).layers)

    def call(x, start=None):
        states = {} if start is None else {"initial_state": [start, -start][: 1 + ("lstm" in name)]}
        return _named(tf, layer(x, mask=_kept(tf, x) if masked else None, training=False, **states))

    specs = [tf.TensorSpec([batch, length, DEPTH], name="x"), tf.TensorSpec([None, UNITS], name="start")]
    with warnings.catch_warnings(action="ignore"):  # Keras takes the mask, and warns that it does not
        function = tf.function(call, autograph=False).get_concrete_function(*specs[: 1 + started])
    _randomize(layer.weights)
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    graphs = (each.graph.as_graph_def().SerializeToString() for each in (frozen, function))
    return Model(*graphs, [f"y{index}" for index in range(len(function.outputs))])


V1_CELLS = {
    "lstm": lambda cells: cells.BasicLSTMCell(UNITS),
    "peepholes": lambda cells: cells.LSTMCell(4, use_peepholes=True),
    "stacked cells": lambda cells: cells.MultiRNNCell([cells.LSTMCell(4), cells.LSTMCell(UNITS)]),
    "projection": lambda cells: cells.LSTMCell(UNITS, num_proj=2),
    "clipped": lambda cells: cells.LSTMCell(UNITS, cell_clip=0.3),
    "gru": lambda cells: cells.GRUCell(UNITS),
    "stacked grus": lambda cells: cells.MultiRNNCell([cells.GRUCell(4), cells.GRUCell(UNITS)]),
}


@functools.cache
def v1_model(name, *, masked=False):
    """dynamic_rnn, as Enter, Merge and Switch nodes over TensorArrays."""
    import tensorflow as tf
    from tensorflow.python.ops import control_flow_util
    from tf_keras.src.layers.rnn import legacy_cells

    v1, was_on = tf.compat.v1, control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, None, DEPTH], "x")
            lengths = tf.reduce_sum(tf.cast(_kept(tf, x), tf.int32), 1) if masked else None
            results = _named(tf, v1.nn.dynamic_rnn(V1_CELLS[name](legacy_cells), x, lengths, dtype=tf.float32))
            outputs, unfrozen = [each.op.name for each in results], graph.as_graph_def()
            session.run(_randomize(v1.global_variables()))
            frozen = v1.graph_util.convert_variables_to_constants(session, unfrozen, outputs)
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = was_on
    return Model(frozen.SerializeToString(), unfrozen.SerializeToString(), outputs)
