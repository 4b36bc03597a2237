"""Optimizes a case, and says in what way the result is wrong."""

import contextlib
import re
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import optihost
from optihost import testing
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.survey import tensor_name
from random_graphs import gradients

_ROUNDING = re.compile(
    r"fold_constants|fold_affine|fold_batch_norms|absorb_padding|flatten_atrous|fast_math|lower_for|unfuse_ops"
    r"|fuse_lstms|streamline_loops|batch_chains|shorten_norms|stagger_weights"
    r"|convert_layout|fuse_activations|hoist_strides|tune_products|push_slices|.*\.(transposed_|dense_without)"
)
_MOVING = re.compile(
    r"fold_constants|batch_chains|.*\.(common_unary|move_transpose|implicit_|merge_reshapes|reduce_unflattened)"
)
_TIES = {"Relu", "Relu6", "Maximum", "Minimum", "Max", "Min"}
"""Between 0 and -0 TensorFlow's vector and scalar code choose differently, so there an element's position decides."""
_CHECKS = re.compile("assertion failed|checked : Tensor had|node (call/)?awaited")
_READER_IS_WRONG = re.compile("OpenCV ignores the dilations|tf2onnx may ignore what is fed to a constant")
"""The two refusals of a valid graph, which its reader would take and get wrong."""
_TOLERANCE, _HALF_TOLERANCE = 2e-4, 4e-2
_LAST_PLACES = 4
"""How far the vector code and the scalar code of an op such as Sigmoid or Softmax are apart, in units of the last place."""
_AFTER_SIMPLIFYING = {"stagger_weights.widen"}
"""These add nodes in the last phase, so only a second run would merge their constants."""


@dataclass
class Verdict:
    effort: int
    fault: str = ""
    detail: str = ""
    rules: Counter = field(default_factory=Counter)
    compared: int = 0
    """For how many inputs the original gave values, or failed a check."""
    optimized: bytes = b""


def execute(graph, case, fetches=None):
    """For each feed, the outputs or the error. Unlike `testing.run` it makes one session for all, which is cheaper."""
    tf = runtime.tensorflow()
    try:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(runtime.plain_calls(tf.compat.v1.GraphDef.FromString(graph)), name="")
    except (ValueError, tf.errors.OpError) as error:
        return [error] * len(case.feeds)
    outcomes, names = [], [tensor_name(name) for name in fetches or case.outputs]
    config = {"device_count": {"CPU": 2}, "operation_timeout_in_ms": 20_000, "intra_op_parallelism_threads": 1}
    with runtime.quiet(), contextlib.closing(runtime.session(imported, **config)) as session:
        for feed in case.feeds:
            try:
                if case.initializers:
                    session.run(case.initializers)
                given = {tensor_name(name): value for name, value in feed.items()}
                outcomes.append(session.run([names, case.targets], given)[0])
            except (ValueError, KeyError, tf.errors.OpError) as error:
                outcomes.append(error)
    return outcomes


def optimize(graph, case, **more):
    preserve = [*case.targets, *case.initializers, *case.preserve]
    if case.trains:
        tf = runtime.tensorflow()
        graph = tf.compat.v1.MetaGraphDef(graph_def=tf.compat.v1.GraphDef.FromString(graph))
    with warnings.catch_warnings(action="ignore"):  # that a converter lacks an op
        return optihost.optimize(
            graph, inputs=list(case.feeds[0]), outputs=case.outputs, preserve=preserve, **case.options, **more
        )


def _difference(want, got, is_loose, has_ties, rounds_by_position):
    want, got = np.asarray(want), np.asarray(got)
    if rounds_by_position and want.dtype.kind == "f" and (want.dtype, want.shape) == (got.dtype, got.shape):
        with np.errstate(invalid="ignore"):
            got = np.where((got != want) & (np.abs(got - want) <= _LAST_PLACES * np.abs(np.spacing(want))), want, got)
    try:
        if is_loose and want.itemsize == 2 and (want.dtype, want.shape) == (got.dtype, got.shape):
            # A half type may overflow in the original alone, but never in the result alone.
            want, got = (each.astype(np.float32)[np.isfinite(want)] for each in (want, got))
            np.testing.assert_allclose(got, want, rtol=_HALF_TOLERANCE)
        elif is_loose and (want.dtype, want.shape) == (got.dtype, got.shape):
            scale = np.abs(want[np.isfinite(want)]).max(initial=10)
            np.testing.assert_allclose(got, want, rtol=0, atol=_TOLERANCE * scale)
        elif has_ties and want.dtype.kind == got.dtype.kind == "f":
            testing.assert_close(want + 0, got + 0)
        else:
            testing.assert_close(want, got)
    except AssertionError as error:
        return " ".join(f"{str(error)[:100]}; want {want.ravel()[:12]}, got {got.ravel()[:12]}".split())
    return ""


def _message(error):
    return " ".join(str(getattr(error, "message", error)).split())[:400]


def _compare(case, before, after, rules, ops):
    may_round = any(map(_ROUNDING.match, rules))
    has_ties = any(map(_MOVING.match, rules)) and not _TIES.isdisjoint(ops)
    # The contract allows both: fast math may move an element to another place, and a slice may leave an op fewer rows.
    rounds_by_position = ("push_slices.select_earlier" in rules and "Softmax" in ops) or (
        bool(case.options.get("fast_math")) and "simplify_transposes.move_transpose" in rules
    )
    for index, (want, got) in enumerate(zip(before, after, strict=True)):
        if isinstance(want, Exception):
            if _CHECKS.search(str(want)) and not isinstance(got, Exception):
                return "a check no longer raises", f"feed {index}: {_message(want)}"
        elif isinstance(got, Exception):
            return "the result raises", f"feed {index}: {_message(got)}"
        else:
            for name, one, other in zip(case.outputs, want, got, strict=True):
                if "full_precision.compute_in_float32" in rules:
                    # The original's own rounding may have grown to any size, so only the type can be held to.
                    one, other = (np.zeros((), np.asarray(each).dtype) for each in (one, other))
                if problem := _difference(one, other, may_round and name in case.loose, has_ties, rounds_by_position):
                    return "another value", f"feed {index}, {name}: {problem}"
    return "", ""


def _rules(result):
    rules = Counter()
    for record in result.report.passes:
        rules.update({f"{record.name}.{rule}": count for rule, count in record.rewrites.items()})
    return rules


def _unsteadiness(case, result, data, effort):
    if effort > 1 and optimize(case.graph, case, serialize_each=True).graph.to_bytes() != data:
        return "serialize_each gives other bytes", ""
    again = optimize(data, case)
    # A result may have lost the ops that OpenCV lacks, and then the default target stores its constants in full.
    is_respelled = _rules(again).keys() == {"expand_constants.every_element"}
    if again.graph.to_bytes() != data and not is_respelled and _AFTER_SIMPLIFYING.isdisjoint(_rules(result)):
        return "optimizing again changes it", ", ".join(_rules(again))
    # Lowering and inlining a function that is called twice may add nodes.
    may_grow = case.options["target"] != "portable" or "inline_functions.inline_call" in _rules(result)
    if result.report.after.nodes > result.report.before.nodes and not may_grow:
        return "the graph grows", f"from {result.report.before.nodes} to {result.report.after.nodes} nodes"
    return "", ""


def judge(case, effort=0):
    """An effort of 1 also optimizes the result again, and one of 2 also reparses the graph between passes."""
    before = execute(case.graph, case)
    verdict = Verdict(
        effort, compared=sum(not isinstance(each, Exception) or bool(_CHECKS.search(str(each))) for each in before)
    )
    if not verdict.compared:
        verdict.detail = _message(before[0])
        return verdict
    try:
        result = optimize(case.graph, case)
        verdict.rules, verdict.optimized = _rules(result), result.graph.to_bytes()
        if notes := [note for note in result.report.notes if "fixed point" in note]:
            verdict.fault, verdict.detail = "no fixed point", notes[0]
        elif effort:
            verdict.fault, verdict.detail = _unsteadiness(case, result, verdict.optimized, effort)
    except Exception as error:
        if not (isinstance(error, optihost.InputError) and _READER_IS_WRONG.search(str(error))):
            verdict.fault, verdict.detail = "optimizing fails", traceback.format_exc(-4)
        return verdict
    fault = _compare(case, before, execute(verdict.optimized, case), verdict.rules, result.report.before.ops)
    if case.trains and not fault[0] and (problem := gradients.difference(case, verdict.optimized)):
        fault = "another gradient", problem
    if fault[0]:
        verdict.fault, verdict.detail = fault
    return verdict
