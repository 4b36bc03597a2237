"""Verifying what the values of the signatures do not show: functions, gradients and a new batch size."""

import numpy as np
import pytest

import optihost
from optihost import Graph, VerificationError, verify
from optihost.models.surgery import resizing
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()
WEIGHTS = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


def traced(body, *shape):
    return tf.function(body, input_signature=[tf.TensorSpec(shape, name="x")], autograph=False)


def without_signature(path, step):
    model = tf.Module()
    model.w = tf.Variable(WEIGHTS)
    model.__call__ = traced(lambda x: x @ model.w, None, 3)
    model.shift = tf.function(lambda parts, up: {"sum": parts["a"] + (step if up else -step)}, autograph=False)
    model.shift.get_concrete_function({"a": tf.TensorSpec([2])}, up=True)
    tf.saved_model.save(model, str(path), signatures={})
    return path


def test_the_functions_of_a_model_with_no_signature_are_compared(tmp_path):
    original = without_signature(tmp_path / "a", 1.0)
    assert optihost.optimize(original, verify=True).verification.status == "passed"
    with pytest.raises(VerificationError) as caught:
        verify(original, without_signature(tmp_path / "b", 2.0))
    statuses = {(each.where.partition(",")[0], each.status) for each in caught.value.verification.outputs}
    assert statuses == {("function __call__", "passed"), ("function shift", "failed")}


def trainable(path, activation):
    model = tf.Module()
    model.w, model.b = tf.Variable(WEIGHTS, name="w"), tf.Variable([0.5, 1.0], name="b")
    serve = traced(lambda x: tf.nn.softmax(activation(x @ model.w) + model.b), None, 3)
    tf.saved_model.save(model, str(path), serve)
    return path


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (lambda x: tf.stop_gradient(tf.tanh(x)), "the variable w (has none any more|is off by 1 of)"),
        (lambda x: tf.stop_gradient(tf.tanh(x)) + (x - tf.stop_gradient(x)), "that of the variable w is off by"),
    ],
)
def test_a_model_with_the_same_values_and_other_gradients_fails(tmp_path, activation, message):
    with pytest.raises(VerificationError, match=f"FAILED +gradients .*{message}"):
        verify(trainable(tmp_path / "a", tf.tanh), trainable(tmp_path / "b", activation), fast_math=True)


def test_only_a_model_that_stays_trainable_must_keep_its_gradients(tmp_path):
    original = trainable(tmp_path / "a", tf.tanh)
    assert optihost.optimize(original, verify=True).verification.notes == ["The gradients agree too: 3 compared"]
    optihost.optimize(original, target="serving").save(tmp_path / "frozen")
    assert verify(original, tmp_path / "frozen").notes == []


def batched(size, body):
    return Graph.parse(f"x = Placeholder(dtype=float32, shape=<{size}, 4>)\n{body}")


@pytest.mark.parametrize(("old", "new"), [(1, "?"), (1, 12), (3, "?"), (4, 2)])
def test_a_new_batch_is_compared_with_the_original_on_one_example_at_a_time(old, new):
    right = "m = Mean(x, [1], keep_dims=true)\ny = Sub(x, m)\nt = Transpose(y, [1, 0])\nflat = Reshape(y, [-1])"
    outputs = verify(batched(old, right), batched(new, right)).outputs
    assert {(each.name, each.status) for each in outputs if "one example" in each.where} == {
        ("t", "passed"),
        ("flat", "passed"),
    }
    with pytest.raises(VerificationError, match=r"FAILED +flat \[a batch of \d+ against one example at a time"):
        verify(batched(old, right), batched(new, right.replace("[1], keep", "[0, 1], keep")))


def test_the_resizing_itself_is_verified(tmp_path, monkeypatch):
    model = tf.Module()
    model.w = tf.Variable(WEIGHTS)
    tf.saved_model.save(model, str(tmp_path), traced(lambda x: tf.reshape(x @ model.w, [1, 2, 1]), 1, 3))
    notes = optihost.optimize(tmp_path, input_shapes={"x": [None, 3]}, rename={"x": "rows"}, verify=True).report.notes
    assert any(note.startswith("passed") and "one example at a time" in note for note in notes)

    def careless(graph, *arguments):
        """A resizing that lets everything through."""
        resized = resize_inputs(batched(1, "y = Neg(x)"), *arguments)
        graph.update(graph["x"], attrs={"shape": (None, 4)})
        return resized

    resize_inputs = resizing.resize_inputs
    monkeypatch.setattr(resizing, "resize_inputs", careless)
    with pytest.raises(VerificationError, match="one example at a time"):
        optihost.optimize(batched(1, "m = Mean(x, [0, 1])\ny = Sub(x, m)"), input_shapes={"x": [None, 4]}, verify=True)


def test_two_loops_with_equal_conditions_can_still_be_trained(tmp_path):
    model = tf.Module()
    model.w = tf.Variable([0.5, 2.0])

    def loop(x, activation):
        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, h: (i + 1, activation(h * model.w)), (0, x))[1]

    twice = traced(lambda x: loop(x, tf.cos), None, 2)
    tf.saved_model.save(model, str(tmp_path), traced(lambda x: twice(twice(loop(loop(x, tf.tanh), tf.sin))), None, 2))
    assert optihost.optimize(tmp_path, verify=True).verification.notes == ["The gradients agree too: 2 compared"]
