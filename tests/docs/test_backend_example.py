"""examples/backend.py on an encoder with BERT's layers, frozen and as a SavedModel."""

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import optihost

WIDTH, LAYERS = 16, 6


class Encoder(tf.Module):
    def __init__(self):
        self.random, self.weights = np.random.default_rng(0), {}

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = tf.Variable(np.float32(self.random.uniform(-0.4, 0.4, shape)))
        return self.weights[name]

    def dense(self, name, x):
        return tf.nn.bias_add(tf.tensordot(x, self.weight(f"{name}w", WIDTH, WIDTH), 1), self.weight(f"{name}b", WIDTH))

    def norm(self, name, x):
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        beta, gamma = self.weight(f"{name}b", WIDTH), self.weight(f"{name}g", WIDTH)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-12)

    @tf.function(input_signature=[tf.TensorSpec([None, 5, WIDTH], name="x"), tf.TensorSpec([None, 5], name="mask")])
    def __call__(self, x, mask):
        x = self.norm("first", x)
        for i in range(LAYERS):
            heads = [tf.reshape(self.dense(f"{kind}{i}", x), [-1, 5, 2, WIDTH // 2]) for kind in "qkv"]
            query, key, value = (tf.transpose(each, [0, 2, 1, 3]) for each in heads)
            scores = tf.matmul(query, key, transpose_b=True) / 8**0.5 + (1 - mask[:, None, None]) * -4
            context = tf.reshape(tf.transpose(tf.nn.softmax(scores) @ value, [0, 2, 1, 3]), [-1, 5, WIDTH])
            x = self.norm(f"a{i}", x + context)
            x = self.norm(f"n{i}", x + tf.nn.gelu(self.dense(f"up{i}", x)))
        return x


@pytest.mark.parametrize("form", ["frozen", "saved"])
def test_the_back_end_fuses_all_layers_and_takes_every_product(form, tmp_path):
    encoder, path = Encoder(), tmp_path / ("model.pb" if form == "frozen" else "model")
    traced = encoder.__call__.get_concrete_function()
    if form == "frozen":
        path.write_bytes(convert_variables_to_constants_v2(traced).graph.as_graph_def().SerializeToString())
    else:
        tf.saved_model.save(encoder, str(path))
    result = optihost.optimize(path, plugins=[ROOT / "examples/backend.py"], verify=True)
    graph, ops = result.graph, result.graph.op_counts()
    assert result.verification.checked and result.report.after.bytes <= result.report.before.bytes
    assert (ops["MyLayerNorm"], ops["MyGelu"], ops["MyAttention"]) == (13, 6, 6)
    assert not {"Softmax", "Erf", "Erfc", "Rsqrt"} & set(ops)
    held = {node.attrs["body"].name for node in graph.nodes("Engine")}
    products = graph.nodes("Einsum", *optihost.ops_with(optihost.Trait.PRODUCT))
    assert products and all(node.function and node.function.name in held for node in products)
    figures = result.report.figures
    assert figures["Partition"]["regions"] == len(held) and float(figures["Partition"]["arithmetic inside"][:-1]) > 99
    assert all(row["why"] for row in figures["Outside the regions"])


def test_the_example_is_short():
    assert len((ROOT / "examples/backend.py").read_text().splitlines()) <= 60
