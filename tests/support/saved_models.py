"""Running a SavedModel's signature through both of TensorFlow's loaders."""

import numpy as np
import tensorflow as tf
from random_models.server import Server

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


def answer(path, **inputs):
    """What serving_default gives, once the C++ loader and tf.saved_model.load have agreed on it."""
    [expected] = called(path, [("serving_default", inputs)])
    with Server(path, grappler=True) as server:
        assert server.inputs.keys() == inputs.keys() and server.outputs.keys() == expected.keys()
        actual = server.run({key: np.asarray(value) for key, value in inputs.items()}, list(expected))
    for key, value in expected.items():
        if actual[key].dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(actual[key], value)
    return expected


def saved_shapes(path):
    """Those of the float tensors in the checkpoint."""
    reader = tf.train.load_checkpoint(str(path / "variables/variables"))
    floats = [key for key, dtype in reader.get_variable_to_dtype_map().items() if dtype.is_floating]
    return sorted(tuple(reader.get_variable_to_shape_map()[key]) for key in floats)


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
