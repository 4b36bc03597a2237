"""Compares the gradients of a graph that can still be trained."""

import contextlib

import numpy as np

from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.survey import tensor_name

_TAME = 1  # the feed without infinities and NaN
_TOLERANCE = 2e-3


def of(graph, case):
    """The gradient of the outputs' sum for each float input, or None where it has none. None if TensorFlow gives up."""
    tf = runtime.tensorflow()
    feed = {tensor_name(name): value for name, value in case.feeds[min(_TAME, len(case.feeds) - 1)].items()}
    with tf.Graph().as_default() as imported, runtime.quiet():
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph), name="")
        outputs, inputs = (
            [each for name in names if (each := imported.get_tensor_by_name(tensor_name(name))).dtype == tf.float32]
            for names in (case.outputs, feed)
        )
        try:
            found = dict(zip(inputs, tf.gradients(outputs, inputs) if outputs and inputs else (), strict=False))
            dense = {x.name: tf.convert_to_tensor(each) for x, each in found.items() if each is not None}
            with contextlib.closing(runtime.session(imported, device_count={"CPU": 2})) as session:
                return dict.fromkeys(x.name for x in found) | session.run(dense, feed)
        except (LookupError, TypeError, ValueError, tf.errors.OpError):
            return None


def difference(case, optimized):
    """How the optimized graph's gradients differ, or the empty string."""
    before = of(case.graph, case)
    after = before and of(optimized, case)
    if before and after is None:
        return "the result has no gradients"
    for name, want in (before or {}).items():
        got = after[name]
        if (want is None) != (got is None):
            return f"{name}: want {want}, got {got}"
        if want is not None and np.isfinite(want).all():
            scale = _TOLERANCE * np.abs(want).max(initial=1)
            if np.shape(want) != np.shape(got) or not np.allclose(got, want, rtol=0, atol=scale):
                return f"{name}: want {np.ravel(want)[:12]}, got {np.ravel(got)[:12]}"
    return ""
