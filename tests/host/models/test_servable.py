"""What people export can be served: Keras 3 through `tf.saved_model.save`, no signature, no `serve` tag, and JAX."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from random_models.server import Refused, Server
from support.saved_models import called, spec, v1, weights

import optihost
from optihost.cli import cli

X = weights(2, 4) * 8


def answer(folder, **feeds):
    """In the C++ loader."""
    with Server(folder, grappler=True) as server:
        return server.run(feeds, list(server.outputs))


def serving(source, **options):
    result = optihost.optimize(source, **{"target": "serving"} | options)
    result.save(out := source.parent / "out")
    return out, result


def close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.fixture(scope="module")
def network():
    layers = keras.layers
    model = keras.Sequential([keras.Input((4,)), layers.Dense(300, "relu"), layers.Dropout(0.2), layers.Dense(2)])
    model.set_weights([weights(*each.shape) for each in model.get_weights()])
    return model


@pytest.fixture(scope="module")
def direct(network, tmp_path_factory):
    tf.saved_model.save(network, path := tmp_path_factory.mktemp("direct") / "model")
    return path


def test_tensorflow_itself_does_not_serve_a_keras_3_model_that_is_saved_directly(direct):
    with pytest.raises(Refused, match="Could not find variable"):
        answer(direct, inputs=X)


@pytest.mark.parametrize("options", [{"verify": True}, {"target": "portable"}, {"target": "portable", "passes": []}])
def test_its_result_is_served(direct, network, options):
    out, result = serving(direct, **options)
    close(answer(out, inputs=X)["output_0"], network(X))
    close(called(out, [("serving_default", {"inputs": X})])[0]["output_0"], network(X))
    assert any("Repaired the saver, which left" in note for note in result.report.notes)
    assert not any("Repaired" in note for note in optihost.optimize(out).report.notes)


def test_it_is_frozen_to_a_graph(direct):
    assert "VarHandleOp" not in optihost.optimize(direct, freeze=True, as_graph=True).graph.op_counts()


def test_verification_does_not_pass_a_result_that_is_not_repaired(direct):
    with pytest.raises(optihost.VerificationError, match=r"v1 loader.*FailedPrecondition"):
        optihost.verify(direct, direct)


def test_a_module_around_a_keras_3_model_is_exported(network, tmp_path):
    module = tf.Module()
    module.network, module.scale = network, tf.Variable(3.0)
    function = tf.function(lambda x: {"y": network(x) * module.scale}, input_signature=[spec(None, 4)], autograph=False)
    optihost.export(module, tmp_path / "out", signatures=function)
    close(answer(tmp_path / "out", x=X)["y"], network(X) * 3)


def unsigned(path, **functions):
    module = tf.Module()
    module.w = tf.Variable(weights(4, 300))
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0]), 0.0)
    for name, (function, *specs) in functions.items():
        setattr(module, name, tf.function(function(module), input_signature=specs, autograph=False))
    tf.saved_model.save(module, path, signatures={})
    return path


PRODUCT = (lambda module: lambda x: x @ module.w, spec(None, 4))


def test_the_call_of_a_model_becomes_its_signature(tmp_path):
    offset = tf.constant(weights(300))

    def call(module):
        return lambda x, word: {"y": x @ module.w + offset, "code": module.table.lookup(word)}

    source = unsigned(tmp_path / "model", __call__=(call, spec(None, 4), spec(None, dtype=tf.string)), other=PRODUCT)
    out, _ = serving(source, verify=True)
    feeds = {"x": X, "word": np.array([b"b", b"c"], object)}
    for got in (answer(out, **feeds), *called(out, [("serving_default", feeds)])):
        close(got["y"], X @ weights(4, 300) + offset)
        close(got["code"], [2, 0])
    close(tf.saved_model.load(out)(X, tf.constant(["a"]))["code"], [1])


def test_of_two_functions_the_user_chooses(tmp_path):
    source = unsigned(tmp_path / "model", encode=PRODUCT, negate=(lambda _: lambda x: -x, spec(None, 4)))
    with pytest.raises(optihost.InputError, match="--signature from its functions: encode, negate"):
        serving(source)
    out, _ = serving(source, signatures="negate")
    close(called(out, [("negate", {"x": X})])[0]["output_0"], -X)
    assert not optihost.optimize(source)._model.signatures


def test_the_trace_for_training_is_passed_over(tmp_path):
    module = tf.Module()
    module.__call__ = tf.function(lambda x, training=False: x * (0.0 if training else 2.0), autograph=False)
    for training in True, False:
        module.__call__.get_concrete_function(spec(None, 4), training)
    tf.saved_model.save(module, tmp_path / "model", signatures={})
    close(answer(serving(tmp_path / "model")[0], x=X)["output_0"], 2 * X)
    module.__call__.get_concrete_function(spec(None, 5), False)
    tf.saved_model.save(module, tmp_path / "model", signatures={})
    with pytest.raises(optihost.InputError, match="__call__ has 2 traces"):
        serving(tmp_path / "model")


def old_model(path, *tag_sets, ends=("y",)):
    with tf.Graph().as_default(), v1.Session() as session:
        product = v1.placeholder("float32", [None, 4], "x") @ v1.Variable(weights(4, 3))
        for name in ends:
            tf.tanh(product, name=name)
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, tag_sets[0])
        for tags in tag_sets[1:]:
            builder.add_meta_graph(tags)
        builder.save()
    return path


@pytest.mark.parametrize(
    ("tag_sets", "options"),
    [([["serve"]], {}), ([[], ["train"]], {}), ([["a"], ["b"]], {"tags": "b", "verify": True})],
)
def test_an_old_model_gets_the_tag_and_a_signature(tmp_path, tag_sets, options):
    out, _ = serving(old_model(tmp_path / "model", *tag_sets), **options)
    close(answer(out, x=X)["y"], np.tanh(X @ weights(4, 3)))


def test_an_old_model_is_refused_with_the_choices(tmp_path):
    source = old_model(tmp_path / "model", ["a"], ["b"], ends=("y", "z"))
    with pytest.raises(optihost.InputError, match="--tags from: a; b"):
        serving(source)
    with pytest.raises(optihost.InputError, match=r"--outputs.*: y, z"):
        serving(source, tags="a")
    assert list(answer(serving(source, tags="a", outputs="z")[0], x=X)) == ["z"]


def test_a_model_from_jax_is_explained(tmp_path):
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    text = """module @m { func.func public @main(%x: tensor<3xf32>) -> tensor<3xf32> {
        %y = stablehlo.tanh %x : tensor<3xf32>
        return %y : tensor<3xf32> } }"""
    program = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version())

    def call(x):
        return xla.call_module([x], version=9, module=program, Tout=[tf.float32], Sout=[(3,)], platforms=["CPU"])[0]

    source = str(unsigned(tmp_path / "model", serve=(lambda _: call, spec(3))))
    for words, status in (
        (["optimize", source, "-o", f"{tmp_path}/out", "--target", "serving"], 0),
        (["inspect", source], 0),
        (["optimize", f"{tmp_path}/out", "-o", f"{tmp_path}/out.onnx"], 2),
    ):
        done = CliRunner().invoke(cli, words)
        said = " ".join((done.output or str(done.exception)).split())
        assert done.exit_code == status and "Nothing inside it" in said and "--xla_cpu_compilation_enabled" in said
    assert json.loads(CliRunner().invoke(cli, ["inspect", source, "--json"]).output)["notes"]
