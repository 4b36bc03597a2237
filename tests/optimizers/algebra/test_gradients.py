"""In a model that can still be trained, no identity changes a gradient, or whether there is one."""

import numpy as np
import pytest
import tensorflow as tf

import optihost

BODIES = {
    "bitcast_round_trip": lambda x, w: tf.bitcast(tf.bitcast(x, tf.int32), tf.float32) + w,
    "times_zero": lambda x, w: x + w * 0.0,
    "minus_itself": lambda x, w: x + (w - w),
    "cancellation": lambda x, w: (x + w) - w,
    "power_of_zero": lambda x, w: x + w**0.0,
    "known_choice": lambda x, w: tf.where(True, x, w),
    "part_of_a_pack": lambda x, w: tf.stack([x, w])[0],
    "part_of_a_concat": lambda x, w: tf.concat([x, w], 0)[:3],
    "unpacked": lambda x, w: tf.unstack(tf.stack([x, w]))[0],
    "empty_part": lambda x, w: tf.concat([x, w[:0]], 0),
    "rounded_twice": lambda x, w: tf.floor(tf.math.ceil(x)) + w,
    "relu6": lambda x, w: tf.minimum(tf.nn.relu(x), 6.0) + w,
    "leaky_relu": lambda x, w: tf.maximum(x, x * 0.25) + w,
    "relu": lambda x, w: tf.maximum(x, 0.0) + w,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("gradients"), tf.Module()
    for name, body in BODIES.items():
        setattr(module, name, tf.function(body, input_signature=[tf.TensorSpec([3])] * 2, autograph=False))
    module.weight = tf.Variable(1.0)
    tf.saved_model.save(module, folder / "original")
    optihost.optimize(folder / "original", fast_math=True).save(folder / "optimized")
    return [tf.saved_model.load(folder / name) for name in ("original", "optimized")]


@pytest.mark.parametrize("name", BODIES)
def test_the_gradients_are_the_same(models, name):
    found = []
    for model in models:
        inputs = [tf.constant([0.0, -2.0, 6.0]), tf.constant([1.0, 2.0, 3.0])]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = getattr(model, name)(*inputs)
        found.append([each if each is None else np.asarray(each).tolist() for each in tape.gradient(y, inputs)])
    assert found[0] == found[1]
