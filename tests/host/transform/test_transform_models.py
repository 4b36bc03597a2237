"""The old tools' recipes on real models, `optimize_for_inference`, and the examples of the two manual pages."""

import numpy as np
import pytest
import tensorflow as tf
from support import as_bytes, assert_same, corpus_cases, lines, tf_run
from support.manual import follow
from support.old_tools import both, new

from optihost import Graph, InputError, OptihostWarning
from optihost.transform import optimize_for_inference

STRIP = 'strip_unused_nodes(type=float, shape="1,299,299,3")'
FOLD = "fold_constants(ignore_errors=true) fold_batch_norms fold_old_batch_norms"
DEPLOYMENT = f"{STRIP} remove_nodes(op=Identity, op=CheckNumerics) {FOLD}"
RANDOM = np.random.default_rng(0)
IMAGES = {"x": RANDOM.normal(size=(2, 16, 16, 3)).astype(np.float32)}


@pytest.fixture(scope="module")
def network():
    """A frozen Keras network from x to Identity."""
    import keras
    from keras import layers
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    image = keras.Input((16, 16, 3))
    first = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(64, 3, use_bias=False)(image)))
    second = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same", use_bias=False)(first))
    third = layers.BatchNormalization()(layers.Conv2D(256, 3, 2)(layers.Concatenate()([first, second])))
    model = keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(third)))
    random = np.random.default_rng(1)
    model.set_weights(
        [random.uniform(0.5, 1, w.shape) if w.ndim == 1 else random.normal(0, 0.1, w.shape) for w in model.weights]
    )
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 16, 16, 3]))
    return convert_variables_to_constants_v2(function).graph.as_graph_def()


@pytest.mark.parametrize(
    ("recipe", "error"),
    [
        (DEPLOYMENT, 1e-5),
        (f"{STRIP} {FOLD}", 1e-5),
        (f"{STRIP} {FOLD} round_weights(num_steps=256)", 5e-2),
        (f"{STRIP} {FOLD} quantize_weights", 5e-2),
        ("obfuscate_names", 0),
        ("add_default_attributes backport_concatv2 remove_control_dependencies remove_device", 0),
        ("merge_duplicate_nodes sort_by_execution_order insert_logging(op=Relu, first_n=0)", 0),
    ],
)
def test_recipes_on_a_keras_network(network, recipe, error):
    ours, theirs = both(network, IMAGES, recipe, ["Identity"], error)
    assert_same(tf_run(network, IMAGES, ["Identity"]), tf_run(ours, IMAGES, ["Identity"]), error)
    assert len(ours) <= len(theirs)
    assert ours["x"].output.declared_shape == (None, 16, 16, 3)
    if FOLD in recipe:
        assert not {"Mul", "Rsqrt"} & ours.op_counts().keys()


def test_eight_bits_take_a_quarter(network):
    assert (
        len(new(network, ["x"], ["Identity"], "fold_constants quantize_weights").to_bytes()) < 0.3 * network.ByteSize()
    )


def example(spec):
    if "value" in spec:
        return spec["value"]
    return np.random.default_rng(0).uniform(*spec.get("range", (0, 1)), spec["shape"]).astype(spec["dtype"])


@pytest.mark.filterwarnings("ignore::optihost.OptihostWarning")
@pytest.mark.parametrize("case", corpus_cases("graphdef", "graphdef_text"))
def test_public_models_keep_their_values(case):
    if not case["runnable"] or case["nodes"] > 600 or case["path"].stat().st_size > 1e6:
        pytest.skip("it does not run, or is large")
    if any(spec["dtype"] == "string" for spec in case["inputs"]):
        pytest.skip("it reads text")
    graph, outputs = Graph.load(case["path"]), case["outputs"]
    if any("Random" in op or "Variable" in op or "Table" in op for op in graph.op_counts()):
        pytest.skip("it has state")
    feeds = {spec["name"]: example(spec) for spec in case["inputs"]}
    recipe = f"""
        strip_unused_nodes remove_nodes(op=Identity, op=CheckNumerics) {FOLD} flatten_atrous_conv merge_duplicate_nodes
        fuse_resize_pad_and_conv fuse_resize_and_conv fuse_pad_and_conv remove_control_dependencies backport_concatv2
        add_default_attributes remove_device insert_logging(first_n=0) obfuscate_names
    """
    assert_same(tf_run(graph, feeds, outputs), tf_run(new(graph, feeds, outputs, recipe), feeds, outputs), 1e-4)


def old_inference(graph, *arguments, **options):
    from tensorflow.python.tools import optimize_for_inference_lib

    proto = tf.compat.v1.GraphDef.FromString(as_bytes(graph))
    return optimize_for_inference_lib.optimize_for_inference(proto, *arguments, **options)


def new_inference(graph, *arguments, **options):
    return Graph.load(optimize_for_inference(as_bytes(graph), *arguments, **options))


class TestOptimizeForInference:
    def test_a_keras_batch_norm_is_folded(self, network):
        ours, theirs = (tool(network, ["x"], ["Identity"], 1) for tool in (new_inference, old_inference))
        assert_same(tf_run(theirs, IMAGES, ["Identity"]), tf_run(ours, IMAGES, ["Identity"]), 1e-5)
        assert "Mul" not in ours.op_counts() and "Mul" in Graph.load(theirs).op_counts()

    FLAGGED = """
        raw = Placeholder(dtype=float32)
        x = Sqrt(raw)
        bn/keras_learning_phase = PlaceholderWithDefault(true, shape=<>)
        train = Placeholder(dtype=bool, shape=<>)
        train_more = Placeholder(dtype=bool, shape=<>)
        a = SelectV2(bn/keras_learning_phase, 1.0, x)
        b = SelectV2(train, 2.0, a)
        y = SelectV2(train_more, 3.0, b)
    """

    def test_placeholders_become_constants(self):
        pins = {"placeholder_to_const_names": ["train=False"]}
        ours, theirs = (tool(self.FLAGGED, ["x"], ["y"], 1, **pins) for tool in (new_inference, old_inference))
        assert tf_run(ours, {"x": 5.0, "train_more": False}, ["y"]) == tf_run(theirs, {"x": 5.0}, ["y"]) == [5]
        assert [node.name for node in ours.nodes("Placeholder")] == ["x", "train_more"]

    def test_a_learning_phase_that_is_an_input_stays_one(self):
        ours = new_inference(self.FLAGGED, ["x", "bn/keras_learning_phase"], ["a"], [1, 10])
        assert tf_run(ours, {"x": 5.0, "bn/keras_learning_phase": True}, ["a"]) == [1]

    def test_mistakes_are_named(self):
        with pytest.warns(OptihostWarning, match="Did you mean 'train'"):
            new_inference(self.FLAGGED, ["x"], ["y"], 1, placeholder_to_const_names=["trian=False"])
        with pytest.raises(ValueError):
            tf_run(old_inference(self.FLAGGED, ["x", "train"], ["b"], 1), {}, [])
        assert new_inference(self.FLAGGED, ["x", "train"], ["b"], 1)["train"].output.dtype.name == "bool"
        with pytest.raises(InputError, match=r"'x' cannot be int32: it is float32 \(DataType 1\)"):
            new_inference(self.FLAGGED, ["x"], ["a"], 3)

    def test_the_users_of_a_numeric_check_keep_their_input(self):
        graph = 'x = Placeholder(dtype=float32)\nchecked = CheckNumerics(x, message="x")\ny = Neg(checked)'
        assert list(old_inference(graph, ["x"], ["y"], 1).node[-1].input) == []
        assert lines(new_inference(graph, ["x"], ["y"], 1))[1:] == ["y = Neg(x)"]

    def test_functions_are_not_lost(self):
        graph = (
            "x = Placeholder(dtype=float32)\ny = PartitionedCall(x, f=&f)\ndef f(a: float32):\n  r = Neg(a)\n  return r"
        )
        assert not old_inference(graph, ["x"], ["y"], 1).library.function
        assert tf_run(new_inference(graph, ["x"], ["y"], 1), {"x": 1.0}, ["y"]) == [-1]

    @pytest.mark.parametrize(("batch", "toco", "fused"), [(1, False, True), (1, True, False), (2, False, False)])
    def test_fusion(self, batch, toco, fused):
        text = f"""
            x = Placeholder(dtype=float32, shape=<{batch}, 16, 16, 3>)
            r = ResizeBilinear(x, int32[2]{{20, 20}}, align_corners=false)
            y = Conv2D(r, w, strides=[1, 1, 1, 1], padding="SAME")
        """
        graph, feeds = (
            Graph.parse(text, w=RANDOM.normal(size=(3, 3, 3, 2)).astype(np.float32)),
            {"x": IMAGES["x"][:batch]},
        )
        ours, theirs = (tool(graph, ["x"], ["y"], 1, toco) for tool in (new_inference, old_inference))
        expected = tf_run(graph, feeds, ["y"])
        assert_same(expected, tf_run(ours, feeds, ["y"]), 1e-5)
        assert ours["y"].op.startswith("Fused") == fused
        assert np.allclose(expected, tf_run(theirs, feeds, ["y"]), atol=1e-4) == (batch == 1)


@pytest.mark.filterwarnings("error::optihost.OptihostWarning")
@pytest.mark.parametrize("page", ["migration.md", "weights.md"])
def test_the_examples_run(network, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Graph.load(network).save("model.pb")
    assert "warning" not in follow(page)
