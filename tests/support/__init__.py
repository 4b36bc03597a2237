"""What most tests need: optimize a text graph, run a graph in TensorFlow, and call the command line.

The modules beside this one hold what the tests of several folders share.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import optihost
from optihost import testing

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ["OPTIHOST_STRICT"] = "1"  # a built-in that fails must fail its test, and not be rolled back

ROOT = Path(__file__).resolve().parents[2]
CORPUS = Path(os.environ.get("OPTIHOST_CORPUS", ROOT.parent / "shared/corpus"))


def as_bytes(graph):
    if isinstance(graph, str):
        graph = optihost.Graph.parse(graph)
    if isinstance(graph, bytes):
        return graph
    return graph.SerializeToString() if hasattr(graph, "SerializeToString") else graph.to_bytes()


def tf_run(graph, feeds, outputs, targets=(), **config):
    """What TensorFlow computes with all of its own optimization off. `targets` run first, on their own."""
    return testing.run(as_bytes(graph), feeds, outputs, targets, **config)


def assert_same(expected, actual, tolerance=0.0):
    """Equal types, shapes and values. With no tolerance, even the signs of zeros must agree."""
    testing.assert_close(list(expected), list(actual), tolerance)


def check(graph, feeds, outputs=("y",), *, tolerance=0.0, targets=(), **options):
    """Optimize a graph (text, Graph, GraphDef or bytes), require the same results, and return the optimized Graph.

    `feeds` is one dict of inputs, or a list of them to try. Reparsing between passes must give the same bytes.
    """
    data, cases = as_bytes(graph), feeds if isinstance(feeds, list) else [feeds]
    options = {"inputs": list(cases[0]), "outputs": list(outputs), "preserve": list(targets)} | options
    result = optihost.optimize(data, **options)
    assert optihost.optimize(data, serialize_each=True, **options).to_bytes() == result.to_bytes()
    assert not [note for note in result.report.notes if "fixed point" in note]
    for case in cases:
        assert_same(tf_run(data, case, outputs, targets), tf_run(result, case, outputs, targets), tolerance)
    return result.graph


def lines(graph):
    """The text form as a list of stripped lines, of a Graph or of text."""
    text = graph if isinstance(graph, str) else graph.to_text()
    return [line.strip() for line in text.splitlines() if line.strip()]


def environment(**variables):
    return os.environ | variables


def cli(*arguments, env=None, **options):
    command = [sys.executable, "-P", "-m", "optihost", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**env or {}), **options)


def own_messages(stderr):
    """What a run printed, less the log lines that TensorFlow 2.20 writes whatever TF_CPP_MIN_LOG_LEVEL says."""
    import tensorflow

    logs = r"(?m)^(WARNING: All log messages .*|[IWE]0000 .*(\nConfig of optimizers(.+\n)+)?)\n"
    return re.sub(logs, "", stderr) if tensorflow.__version__.startswith("2.20.") else stderr


def corpus_cases(*formats):
    """Parameters for the public models kept outside the project, or one skip where they are absent."""
    manifest = CORPUS / "manifest.json"
    if not manifest.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="set OPTIHOST_CORPUS to a folder of public models"))]
    cases = [case | {"path": CORPUS / case["path"]} for case in json.loads(manifest.read_text())]
    return [pytest.param(case, id=case["name"]) for case in cases if case["format"] in formats]
