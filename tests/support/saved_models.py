"""Running a SavedModel's signature through both of TensorFlow's loaders."""

import numpy as np
import tensorflow as tf

from optihost.models import model as models

v1 = tf.compat.v1
VARIABLE_OPS = {"VariableV2", "VarHandleOp", "ReadVariableOp"}


def served(path, calls, tags=("serve",)):
    """The outputs of each (signature, inputs) in turn, in one session of the v1 loader."""
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        signatures = v1.saved_model.load(session, list(tags), str(path)).signature_def
        return [
            session.run(
                {key: info.name for key, info in signatures[name].outputs.items()},
                {signatures[name].inputs[key].name: value for key, value in inputs.items()},
            )
            for name, inputs in calls
        ]


def called(path, calls, tags=("serve",)):
    """The same through tf.saved_model.load."""
    model = tf.saved_model.load(str(path), list(tags))
    results = [model.signatures[name](**{k: tf.constant(v) for k, v in inputs.items()}) for name, inputs in calls]
    return [{key: value.numpy() for key, value in result.items()} for result in results]


def assert_alike(original, optimized, *calls, tags=("serve",)):
    expected = served(original, calls, tags)
    for run in (served, called):
        for want, got in zip(expected, run(optimized, calls, tags), strict=True):
            assert want.keys() == got.keys()
            for key in want:
                np.testing.assert_allclose(got[key], want[key], rtol=1e-4, atol=1e-5)


def ops(path):
    return models.read(path).graph.op_counts()


def size(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32) / 8


def spec(*shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype)
