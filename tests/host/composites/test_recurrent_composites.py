"""LSTMs and GRUs are found in each exporter's spelling, frozen or not, before and after the built-in optimizers."""

import numpy as np
import pytest
from support.recurrent_models import DEPTH, UNITS, keras_model, v1_model

import optihost
from optihost.composites import Gru, Lstm, find
from optihost.patterns import var


def counts(model, *targets):
    """The numbers of LSTMs and GRUs, which must be the same in every form of the model."""
    graphs = [optihost.Graph(data) for data in (model.frozen, model.unfrozen)]
    graphs += [optihost.optimize(model.frozen, outputs=model.outputs, target=target).graph for target in targets]
    [found] = {tuple(len(find(graph, kind)) for kind in (Lstm, Gru)) for graph in graphs}
    return found


@pytest.mark.parametrize(
    ("name", "masked", "expected"),
    [
        ("two lstms", True, (2, 0)),
        ("stacked cells", False, (2, 0)),
        ("last gru", True, (0, 1)),
        ("old gru", False, (0, 1)),
        ("relu lstm", False, (0, 0)),
        ("hard lstm", False, (0, 0)),
        ("relu gru", False, (0, 0)),
        ("simple", True, (0, 0)),
    ],
)
def test_keras_3(name, masked, expected):
    assert counts(keras_model("keras", name, masked=masked), "tensorflow", "onnx") == expected


@pytest.mark.parametrize(("name", "expected"), [("lstm", (1, 0)), ("split lstm", (1, 0)), ("gru", (0, 1))])
def test_tf_keras(name, expected):
    assert counts(keras_model("tf_keras", name, masked=False), "portable", "tensorflow") == expected


@pytest.mark.parametrize(
    ("name", "masked", "expected"),
    [
        ("lstm", False, (1, 0)),
        ("peepholes", True, (1, 0)),
        ("stacked cells", True, (2, 0)),
        ("gru", True, (0, 1)),
        ("projection", False, (0, 0)),
        ("clipped", False, (0, 0)),
    ],
)
def test_tensorflow_1(name, masked, expected):
    assert counts(v1_model(name, masked=masked), "portable", "tensorflow") == expected


def test_an_lstm_names_its_operands_and_weights():
    graph = optihost.Graph(v1_model("lstm", masked=False).frozen)
    [lstm] = find(graph, Lstm)
    sequence, axis = lstm.loop.sequence(lstm.x)
    assert (sequence.node.op, axis, lstm.hidden.mask) == ("Transpose", 0, None)
    whole = lstm.forget_gate.kernel.value.constant
    # TensorFlow 1 orders the gates as input, candidate, forget and output, and adds 1 to the third.
    np.testing.assert_array_equal(lstm.forget_gate.kernel.of(whole), whole[:DEPTH, 2 * UNITS : 3 * UNITS])
    np.testing.assert_array_equal(lstm.candidate.recurrent.of(whole), whole[DEPTH:, UNITS : 2 * UNITS])
    assert lstm.forget_gate.biases[-1].value.constant == 1


def test_a_gru_says_where_it_resets_and_what_masks_it():
    [after] = find(optihost.Graph(keras_model("keras", "last gru", masked=True).frozen), Gru)
    [before] = find(optihost.Graph(v1_model("gru", masked=True).frozen), Gru)
    assert (after.reset_after, len(after.recurrent_biases), after.hidden.holds_on) == (True, 1, False)
    assert (before.reset_after, before.hidden.mask.node.op, before.hidden.holds_on) == (False, "GreaterEqual", True)


@pytest.mark.parametrize(
    "model", [lambda: v1_model("lstm", masked=False), lambda: keras_model("keras", "lstm", masked=True)]
)
def test_a_cell_is_a_pattern_too(model):
    graph = optihost.Graph(model().frozen)
    [match] = Lstm.pattern(x=var.x).find(graph, shared=True)
    assert match["x"].node.op in ("TensorArrayReadV3", "TensorListGetItem")
    assert not Gru.pattern().find(graph, shared=True)
