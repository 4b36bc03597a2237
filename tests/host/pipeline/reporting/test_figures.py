"""What a plugin adds to the reports, and what they say of a plugin that did nothing."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import optihost
from optihost import Graph, Report
from optihost.cli import cli

GRAPH = "x = Placeholder(dtype=float32)\ny = Exp(x)"
COUNTER = """
import numpy as np

def optihost_optimize(item):
    item.figure("share", np.float32(0.5))
    item.figure("kinds", {"fused": np.int64(1200), "error": float("nan")})
    item.figure("<b>regions", [{"name": "<script>a\\x1b[2J", "nodes": 3}, {"name": "b", "why": ("x", "y")}])
"""


@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_figures_reach_the_summary_and_both_reports(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Graph.parse(GRAPH).save("in.pb")
    (tmp_path / "counter.py").write_text(COUNTER)
    words = ["optimize", "in.pb", "-o", "out.pb", "--plugin", "counter.py", "--report", "report.json", *flags]
    shown = CliRunner().invoke(cli, words).stdout
    assert "share: 0.5" in shown and "1,200" in shown and "x, y" in shown and "\x1b" not in shown
    assert json.loads((tmp_path / "report.json").read_text())["figures"] == {
        "share": 0.5,
        "kinds": {"fused": 1200, "error": None},
        "<b>regions": [{"name": "<script>a\x1b[2J", "nodes": 3}, {"name": "b", "why": ["x", "y"]}],
    }
    page = Report.load("report.json").to_html()
    assert "&lt;b&gt;regions" in page and '<td class="number">1,200</td>' in page and "<script>" not in page


def test_a_figure_must_be_data():
    def odd(item):
        item.figure("type", np.dtype("f"))

    with pytest.raises(optihost.OptimizerError, match="a figure is made of"):
        optihost.optimize(Graph.parse(GRAPH), plugins=[odd])


def test_the_summary_names_a_plugin_that_changed_nothing():
    def idle(graph):
        pass

    def busy(graph):
        graph.update(graph["y"], op="Sin")

    notes = optihost.optimize(Graph.parse(GRAPH), outputs="y", plugins=[idle, busy]).report.notes
    assert notes == ["The plugin idle ran and changed nothing"]
