"""A result takes an empty batch where the original did, also once TensorFlow has optimized it again."""

import numpy as np
import pytest

import optihost
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()


@pytest.mark.parametrize("target", ["portable", "serving"])
def test_a_dense_layer_that_is_split_into_heads(target, tmp_path):
    weights, bias = np.ones((4, 6), "float32"), np.arange(6, dtype="float32")

    @tf.function(input_signature=[tf.TensorSpec([None, None, 4], name="x")])
    def serve(x):
        return {"y": tf.reshape(tf.nn.bias_add(tf.tensordot(x, weights, 1), bias), [tf.shape(x)[0], -1, 2, 3])}

    tf.saved_model.save(tf.Module(), str(tmp_path / "in"), signatures=serve.get_concrete_function())
    optihost.optimize(tmp_path / "in", target=target).save(tmp_path / "out")
    for name in ("in", "out"):
        model = tf.saved_model.load(str(tmp_path / name))
        assert model.signatures["serving_default"](x=tf.zeros([0, 5, 4]))["y"].shape == (0, 5, 2, 3)


@pytest.mark.parametrize("heads", ["heads = Pack(n, -1, 2, 2)", "heads: int32<4>"])
def test_reshapes_with_an_activation_between_them(heads):
    text = "x: float32<?, 4>; sizes: int32<3>; n: int32<>; r = Reshape(x, sizes); t = Tanh(r); "
    graph = optihost.Graph.parse(f"{text}{heads}; o = Reshape(t, heads); y = Softmax(o)")
    result = optihost.optimize(graph, outputs=["y"], target="tensorflow")
    feeds = {"x": np.zeros((0, 4)), "sizes": [0, 3, 4], "n": 0, "heads": [0, -1, 2, 2]}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(result.to_bytes()), name="")
        fed = {f"{node.name}:0": feeds[node.name] for node in result.graph.nodes("Placeholder")}
        assert session.run("y:0", fed).shape == (0, 3, 2, 2)
