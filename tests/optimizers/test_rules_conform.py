"""Each built-in rule keeps its meaning on hard values, other types, shapes and constants, and keeps its gradients.

With FULL_CONFORMANCE=1, each goes through all of `check_conformance`, which takes several minutes.
"""

import os
import warnings

import numpy as np
import pytest
from support.rewrite_cases import FOLDERS, cases_of, feeds_for

import optihost
from optihost import testing
from optihost.testing.meaning import Meaning

OTHER_MEANING = {"remove_attribute", "rename_attribute", "strip_unused_nodes", "remove_training", "calibrate_ranges"}
"""The optimizers whose purpose is to change what a graph computes."""
NOT_RUN = {
    "cleanup-cut_at_feed": "it feeds a tensor in place of the input",
    "control_flow-frozen_reference": "TensorFlow does not load the original",
    "control_flow-tensor_arrays": "the original reads past the end of its array",
    "functions-idle_control_result": "the original reads a variable that has no value",
    "layout-convert_layout.convert_layer": "the original has no CPU kernel",
    "layout-convert_layout.follow_layout": "the original has no CPU kernel",
    "recurrent-cudnn_as_loop": "the original has no CPU kernel",
    "targets-spectrogram": "the original computes in float64, so an element near zero has other digits",
    "targets-mfcc": "the original computes in float64, so an element near zero has other digits",
    "recurrent-allow_state": "only a converter runs the stand-in for a layer",
    "recurrent-sequence_shape": "only a converter runs the stand-in for a layer",
    "recurrent-open_layer": "only a converter runs the stand-in for a layer",
}
"""Their folders' own tests compare these rules on whole models."""
ALLOWED = {
    "fast_math": {"fast_math": True},
    "mixed_precision": {"tolerance": 0.05},
    **{f"{kind}_weights": {"tolerance": 0.25} for kind in ("float16", "int8", "quantize")},
    "round_weights": {"tolerance": 0.25, "settings": {"round_weights": {"minimum_size": 64, "num_steps": 60}}},
    **{f"lower_for_{target}": {"target": target} for target in ("onnx", "tflite", "tfjs", "opencv")},
}
FOR_INFERENCE = {"fuse_pad_and_conv", "fuse_resize_and_conv", "fuse_resize_pad_and_conv", "round_weights"}
_EXAMPLES = np.array([b"\n\x18\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x01\n\n\n\x01b\x12\x05\x1a\x03\n\x01\x02", b""], object)
"""A tf.Example with a = [1] and b = [2], and an empty one."""
FEEDS = {
    **{
        f"batching-{name}": {"examples": _EXAMPLES}
        for name in ("filled_features", "embedded_lists", "same_sparse_shape")
    },
    "batching-dense_feature": {"words": np.array([[b"a"], [b""], [b"bc"]], object)},
    "batching-feature_controls": {"words": np.array([[b"a"], [b""], [b"bc"]], object)},
    "batching-short_embedding": {"words": np.array([[b"a"], [b""], [b"bc"]], object)},
    "layout-simplify_slices.gather_of_unique": {"i": np.int32([0, 2, 2, 1])},
    "linear-past_activation": {"x": np.linspace(-2, 2, 12, dtype=np.float32).reshape(6, 2)},
}
CASES = {
    f"{folder}-{name}": case
    for folder in FOLDERS
    for name, case in cases_of(folder).items()
    if isinstance(case.fires, str) and case.passes not in OTHER_MEANING and f"{folder}-{name}" not in NOT_RUN
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_conforms(name):
    case = CASES[name]
    graph = optihost.Graph.parse(case.fires)
    graph.delete([node for node in graph.nodes("Placeholder") if not node.successors])
    feeds = {f"{key}:0": value for key, value in (feeds_for(graph, tame=True) | FEEDS.get(name, {})).items()}
    passes, gradients = case.passes.split(","), case.passes not in FOR_INFERENCE
    options = {"outputs": [key for key in ("y", "z") if key in graph], "inputs": list(feeds), "passes": passes}
    options |= {**case.options, **ALLOWED.get(case.passes, {})}
    with warnings.catch_warnings(action="ignore", category=optihost.OptihostWarning):
        if os.environ.get("FULL_CONFORMANCE"):
            assert testing.check_conformance(passes[-1], graph, feeds=feeds, gradients=gradients, **options)
            return
        outcomes = list(Meaning(graph, feeds, options).outcomes(gradients=gradients))
    assert not [f"{other.kind}, {other.description}: {found}" for other, found in outcomes if found]
    assert "hard values" in [other.kind for other, _ in outcomes]
