"""What users do with an optimized SavedModel: verify it, load it beside the original, and interrupt its writing."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.saved_models import assert_alike, spec, v1, weights

import optihost
from optihost import Graph
from optihost.patterns import op, rule, rules, var
from optihost.verification import verify

FORMS = {"trainable": {}, "frozen": {"freeze": True}, "graph": {"freeze": True, "as_graph": True}}


@rule(op.Relu(var.x))
def drop_relu(x):
    return x


class Wrong:
    optihost_optimize = staticmethod(rules(drop_relu))


def save(folder, body, *specs):
    m = tf.Module()
    m.w = tf.Variable(weights(100, 4))
    m.f = tf.function(lambda x: body(x, m.w), input_signature=specs, autograph=False)
    tf.saved_model.save(m, folder, m.f)
    return m


def save_ragged(folder):
    def body(ids, w):
        return {"each": tf.gather(w, ids), "sum": tf.reduce_sum(tf.gather(w, ids), 2)}

    save(folder, body, tf.RaggedTensorSpec([None, None, None], tf.int32))


def save_sparse(folder):
    def body(x, w):
        return {"product": tf.sparse.sparse_dense_matmul(x, w), "twice": x * 2.0}

    save(folder, body, tf.SparseTensorSpec([None, 100]))


def save_v1_composites(folder):
    with tf.Graph().as_default(), v1.Session() as session:
        x, ids = v1.sparse_placeholder(tf.float32, [None, 100]), v1.ragged.placeholder(tf.int32, 1, [])
        w = v1.get_variable("w", initializer=weights(100, 4))
        outputs = {"twice": x * 2.0, "sum": tf.reduce_sum(tf.gather(w, ids), 1), "next": ids + 1}
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(folder), {"x": x, "ids": ids}, outputs)


def save_vocabulary(folder):
    (file := folder.with_name("words.txt")).write_text("cat\ndog\nthe\n")
    m = tf.Module()
    m.table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(file), tf.string, -2, tf.int64, -1), -1)
    m.f = tf.function(lambda x: m.table.lookup(x), input_signature=[spec(None, dtype=tf.string)], autograph=False)
    tf.saved_model.save(m, folder, m.f)
    file.unlink()


@pytest.mark.parametrize("make", [save_ragged, save_sparse, save_v1_composites, save_vocabulary])
def test_composite_signatures_and_assets_verify_in_every_form(tmp_path, make):
    make(tmp_path / "in")
    for options in FORMS.values():
        outputs = optihost.optimize(tmp_path / "in", verify=True, **options).verification.outputs
        assert {output.status for output in outputs} == {"passed"}


def test_an_image_of_unknown_shape_is_drawn():
    graph = Graph.parse(
        """
        x = Placeholder(dtype=float32)
        padded = Pad(x, margins)
        y = Conv2D(padded, w, strides=[1, 1, 1, 1], padding="VALID")
        """,
        margins=np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32),
        w=weights(3, 3, 3, 2),
    )
    assert [output.status for output in verify(graph, graph).outputs] == ["passed"]


@pytest.mark.parametrize("form", FORMS)
def test_verify_catches_a_wrong_plugin(tmp_path, form):
    save(tmp_path / "in", lambda x, w: tf.nn.relu(x @ w), spec(None, 100))
    with pytest.raises(optihost.VerificationError):
        optihost.optimize(tmp_path / "in", verify=True, plugins=[Wrong()], **FORMS[form])


@pytest.mark.parametrize("freeze", [False, True])
def test_one_process_runs_each_models_own_function_bodies(tmp_path, freeze):
    """The optimized functions keep their names, so a wrong plugin shows whose body runs."""
    m = save(tmp_path / "in", lambda x, w: tf.nn.relu(x @ w), spec(None, 100))
    optihost.optimize(tmp_path / "in", freeze=freeze, plugins=[Wrong()]).save(tmp_path / "out")
    optihost.export(m, tmp_path / "exported", freeze=freeze, plugins=[Wrong()])
    x = weights(2, 100)
    plain = x @ m.w.numpy()
    expected = {"in": np.maximum(plain, 0), "out": plain, "exported": plain}
    loaded = {name: tf.saved_model.load(tmp_path / name) for name in expected}
    for name in [*expected, *expected]:
        np.testing.assert_allclose(loaded[name].f(x), expected[name], atol=1e-6)
        (served,) = loaded[name].signatures["serving_default"](tf.constant(x)).values()
        np.testing.assert_allclose(served, expected[name], atol=1e-6)
    np.testing.assert_allclose(m.f(x), expected["in"], atol=1e-6)
    for name in expected:
        with tf.Graph().as_default(), v1.Session() as session:
            signature = v1.saved_model.load(session, ["serve"], str(tmp_path / name)).signature_def["serving_default"]
            served = session.run(signature.outputs["output_0"].name, {signature.inputs["x"].name: x})
        np.testing.assert_allclose(served, expected[name], atol=1e-6)


def test_a_saved_model_goes_from_url_to_url_and_is_verified(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    save(tmp_path / "in", lambda x, w: x @ w, spec(None, 100))
    memory.put(str(tmp_path / "in"), f"/{tmp_path.name}/in", recursive=True)
    result = optihost.optimize(f"memory://{tmp_path.name}/in", verify=True)
    result.save(f"memory://{tmp_path.name}/out")
    memory.get(f"/{tmp_path.name}/out", str(tmp_path / "out"), recursive=True)
    memory.rm(f"/{tmp_path.name}", recursive=True)
    assert {output.status for output in result.verification.outputs} == {"passed"}
    assert_alike(tmp_path / "in", tmp_path / "out", ("serving_default", {"x": weights(2, 100)}))


KILLED = """
import os, signal, sys
import optihost

def die(event, arguments):
    if event == "open" and str(arguments[0]).endswith("saved_model.pb") and "x" in str(arguments[1]):
        os.kill(os.getpid(), signal.SIGKILL)

result = optihost.optimize(sys.argv[1], freeze=True)
sys.addaudithook(die)
result.save(sys.argv[1])
"""


def test_a_run_that_is_killed_while_writing_leaves_the_destination_as_it_was(tmp_path):
    def snapshot():
        return {file: file.read_bytes() for file in model.rglob("*") if file.is_file()}

    save(model := tmp_path / "model", lambda x, w: x @ w, spec(None, 100))
    before = snapshot()
    assert subprocess.run([sys.executable, "-c", KILLED, model], check=False).returncode == -signal.SIGKILL
    assert snapshot() == before
    optihost.optimize(model, freeze=True).save(model)
    assert snapshot() != before
