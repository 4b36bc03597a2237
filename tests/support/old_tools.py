"""The retired tools that are still in TensorFlow's wheel, as the reference for optihost's replacements."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from optihost import Graph
from optihost.transform import TransformGraph
from support import as_bytes, assert_same, lines, tf_run

RANDOM = np.random.default_rng(0)
INVALID = (ValueError, tf.errors.OpError)

_ENGINE = "tensorflow.python.util._pywrap_transform_graph"
_IN_CHILD = f"""
import sys, {_ENGINE} as engine
engine.TransformGraphWithStringInputs(sys.stdin.buffer.read(), *(text.encode() for text in sys.argv[1:]))
"""


def old(graph, inputs, outputs, transforms):
    """The bytes that the old engine gives."""
    texts = (",".join(inputs), ",".join(outputs), transforms)
    engine = pytest.importorskip(_ENGINE)
    return engine.TransformGraphWithStringInputs(as_bytes(graph), *(text.encode() for text in texts))


def old_exit_status(graph, inputs, outputs, transforms):
    """For inputs on which the old engine may take the process down."""
    pytest.importorskip(_ENGINE)
    command = [sys.executable, "-c", _IN_CHILD, ",".join(inputs), ",".join(outputs), transforms]
    return subprocess.run(command, input=as_bytes(graph), capture_output=True).returncode


def new(graph, inputs, outputs, transforms):
    return Graph.load(TransformGraph(as_bytes(graph), list(inputs), list(outputs), [transforms]))


def both(graph, feeds, transforms, outputs=("y",), tolerance=0.0):
    """Our result and the old engine's, which must agree in their inputs, their outputs and their values."""
    data = as_bytes(graph)
    ours, theirs = new(data, feeds, outputs, transforms), Graph(old(data, feeds, outputs, transforms))
    for name in (*feeds, *outputs):
        node = name.partition(":")[0]
        assert [value.dtype for value in ours[node].outputs[:1]] == [value.dtype for value in theirs[node].outputs[:1]]
    assert_same(tf_run(theirs, feeds, outputs), tf_run(ours, feeds, outputs), tolerance)
    return ours, theirs


def same_ops(graph, feeds, transforms, **options):
    ours, theirs = both(graph, feeds, transforms, **options)
    assert ours.op_counts() == theirs.op_counts()
    return ours


def right_where_old_is_invalid(graph, feeds, transforms, outputs=("y",)):
    with pytest.raises(INVALID):
        tf_run(old(graph, feeds, outputs, transforms), feeds, outputs)
    return right(graph, feeds, transforms, outputs)


def right_where_old_is_wrong(graph, feeds, transforms, outputs=("y",)):
    theirs = tf_run(old(graph, feeds, outputs, transforms), feeds, outputs)
    with pytest.raises(AssertionError):
        assert_same(tf_run(graph, feeds, outputs), theirs, 1e-2)
    return right(graph, feeds, transforms, outputs)


def right(graph, feeds, transforms, outputs=("y",)):
    ours = new(graph, feeds, outputs, transforms)
    assert_same(tf_run(graph, feeds, outputs), tf_run(ours, feeds, outputs), 1e-5)
    return ours


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


CONV = 'strides=[1, 1, 1, 1], padding="SAME"'
IMAGE = {"x": normal(1, 8, 8, 2)}
WEIGHTS = {"w": normal(3, 3, 2, 4), "g": normal(4), "b": normal(4), "m": normal(4), "v": normal(4) ** 2 + 0.5}


def convolution(body, batch="1", **constants):
    text = "\n".join([f"x = Placeholder(dtype=float32, shape=<{batch}, 8, 8, 2>)", *lines(body)])
    graph = Graph.parse(text, **{name: array for name, array in (WEIGHTS | constants).items() if f" {name}" in text})
    return new(graph, ["x"], ["y"], "add_default_attributes")  # without them the old engine aborts
