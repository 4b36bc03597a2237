"""`--warmup-requests` writes only requests that the result answers, and that leave its state alone."""

import numpy as np
import pytest
import tensorflow as tf
from random_models.server import Server
from support.saved_models import spec, weights

import optihost
from optihost.io.formats import warmup_requests

COUNTER = pytest.mark.filterwarnings("ignore:the signature count got no warm-up request")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    module = tf.Module()
    module.table, module.calls = tf.Variable(weights(10, 4)), tf.Variable(0.0)

    def serve(row, word):
        return {"y": tf.gather(module.table, row) * tf.cast(tf.strings.length(word), "float32")[:, None]}

    functions = {
        "serving_default": (serve, spec(None, dtype=tf.int32), spec(None, dtype=tf.string)),
        "negate": (lambda x: {"y": -x}, spec(None, 3)),
        "count": (lambda step: {"y": module.calls.assign_add(step)}, spec()),
    }
    traced = {key: tf.function(f, input_signature=specs, autograph=False) for key, (f, *specs) in functions.items()}
    tf.saved_model.save(module, path := tmp_path_factory.mktemp("warmup") / "model", traced)
    return path


def requests(folder):
    """As TensorFlow reads the file."""
    found = {}
    for record in tf.data.TFRecordDataset(str(folder / warmup_requests.FILE)).as_numpy_iterator():
        request = warmup_requests.PredictionLog.FromString(record).predict_log.request
        tensors = {key: tf.make_tensor_proto(0).FromString(x.SerializeToString()) for key, x in request.inputs.items()}
        found.setdefault(request.model_spec.signature_name, []).append(
            {k: tf.make_ndarray(x) for k, x in tensors.items()}
        )
    return found


def test_drawn_requests_have_the_results_keys_and_are_answered(source, tmp_path):
    with pytest.warns(optihost.OptihostWarning, match="count got no warm-up request.*would change the model's state"):
        result = optihost.optimize(source, target="serving", rename={"row": "id"}, warmup_requests=True)
    result.save(out := tmp_path / "out")
    found = requests(out)
    assert {key: len(each) for key, each in found.items()} == {"negate": 1, "serving_default": 1}
    with Server(out, grappler=True) as server:
        assert server.run(found["serving_default"][0], ["y"])["y"].shape == (2, 4)
    with pytest.raises(optihost.InputError, match="is for a SavedModel"):
        result.save(tmp_path / "out.pb")


@COUNTER
def test_supplied_requests_replace_only_those_of_their_signature(source, tmp_path):
    np.savez(private := tmp_path / "in.npz", x=weights(5, 3))
    private.chmod(0o600)
    optihost.optimize(source, verify_inputs=private, warmup_requests=True).save(tmp_path / "first")
    assert not (tmp_path / "first" / warmup_requests.FILE).stat().st_mode & 0o077
    given = {"row": [9], "word": ["nine"]}
    optihost.optimize(tmp_path / "first", verify_inputs=given, warmup_requests=True).save(tmp_path / "second")
    [kept], [new] = (requests(tmp_path / "second")[key] for key in ("negate", "serving_default"))
    assert (kept["x"] == weights(5, 3)).all() and (new["row"].tolist(), new["word"].tolist()) == ([9], [b"nine"])


def test_supplied_inputs_that_the_result_refuses_are_an_error(source):
    with pytest.raises(optihost.InputError, match=r"serving_default got no warm-up request.*99"):
        optihost.optimize(source, verify_inputs={"row": [99], "word": ["a"]}, warmup_requests=True)
