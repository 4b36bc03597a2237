"""What the report's page opens with, and that its figures agree with each other."""

import dataclasses
import html
import re
from pathlib import Path

import numpy as np
import pytest

import optihost
from optihost import Graph, Report
from optihost.patterns import op, rule, rules, var
from optihost.pipeline.reporting.figures import EIGHT_BITS, FLOAT_LAYERS
from optihost.pipeline.reporting.report import model_name
from optihost.runtimes.tensorflow import runtime


@rule(op.Relu(var.x))
def as_maximum(build, x):
    return build.Maximum(x, 0.0)


@rule(op.Tanh(var.x))
def never(build, x):
    return x


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    tf = runtime.tensorflow()
    model = tf.keras.Sequential(
        [tf.keras.Input([256]), *(tf.keras.layers.Dense(256, "relu") for _ in range(2))], name="two"
    )
    path = tmp_path_factory.mktemp("page") / "out"
    return optihost.export(model, path, target="serving", plugins=[rules(as_maximum, never)], illustrate=True)


def test_it_opens_with_the_model_the_totals_and_the_users_rules(report):
    shown = words(report.to_html())
    parts = ["optihost report two size", "Your rules", "as_maximum fired 2 times", "never fired nearest miss", "Froze"]
    places = [shown.index(part) for part in parts]
    assert places == sorted(places) and places[0] == 0 and shown.count("as_maximum fired") == 1


def test_the_nodes_add_up_through_freezing_and_packaging(report, tmp_path):
    report.save(tmp_path / "report.json")
    table = Report.load(tmp_path / "report.json").to_html().partition('id="nodes"')[2].partition("</table>")[0]
    rows = [re.sub("<[^>]*>|,", "", row.replace("</td>", "|")).split("|")[:3] for row in table.split("<tr>")[2:]]
    counts = [int(count) for _, count, _ in rows]
    assert (counts[0], counts[-1]) == (report.before.nodes, report.after.nodes)
    assert np.diff(counts).tolist() == [int(change) for *_, change in rows[1:]]
    assert (rows[1][0], rows[-1][0]) == ("(selecting and freezing)", "(packaging)")
    assert counts[2:-1] == [each.nodes_after for each in report.passes if each.status == "changed"]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://ann:secret@example.com/m.pb?token=secret", "https://example.com/m.pb"),
        ("s3://key:secret@bucket/m?signature=secret#secret", "s3://bucket/m"),
        (Path.home() / "models/m", "~/models/m"),
        ("-", "standard input"),
        (b"in memory", None),
    ],
)
def test_a_name_gives_nothing_away(given, shown):
    assert model_name(given) == shown


def test_a_path_stays_as_it_was_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Graph.parse("x: float32<2>; y = Neg(x)").save("<i>.pb")
    report = optihost.optimize("<i>.pb").report
    assert "<h1>&lt;i&gt;.pb</h1>" in report.to_html() and str(tmp_path) not in report.to_html() + report.to_json()


def test_eight_bits_are_told_in_words(report):
    numbers = {"speed": 1.834, "size": 0.27, "error": 0.0123, "tolerance": 0.05, "candidates": 3}
    figures = {
        EIGHT_BITS: {"method": "calibrated ranges", "layers_in_8_bits": 50, "layers_in_float": 2, **numbers},
        FLOAT_LAYERS: [{"layer": name, "reason": "it is noisy"} for name in ("<b>one", "two")],
    }
    shown = words(dataclasses.replace(report, figures=figures).to_html())
    for part in (
        "speed 1.83 times",
        "size 27%",
        "error 0.012 with 0.05",
        "50 of 52",
        "it is noisy 2 layers <b>one two",
    ):
        assert part in shown


def test_no_message_shows_the_home_folder(tmp_path, monkeypatch):
    def failing(graph):
        (tmp_path / "missing").read_text()

    monkeypatch.setenv("HOME", str(tmp_path))
    optihost.optimize(Graph.parse("x: float32<2>; y = Neg(x)")).save(tmp_path / "versions/1/saved_model.pb")
    with pytest.warns(optihost.OptihostWarning):
        report = optihost.optimize(tmp_path / "versions", plugins=[failing], keep_going=True).report
    report.figures["Tuning"] = [{"result": f"failed: cannot read {tmp_path}/table"}]
    for shown in report.to_html(), report.to_json():
        assert "~/table" in shown
        assert "~/versions." in shown and "~/missing" in shown and str(tmp_path) not in shown


def test_a_refused_sample_is_not_quoted(tmp_path):
    (path := tmp_path / "requests.json").write_text('{"inputs": ["1"]}\n{"inputs": ["secret"]}\n')
    report = optihost.optimize(
        Graph.parse("s: string<?>; y = StringToNumber(s)"), verify=True, verify_inputs=path
    ).report
    for shown in report.to_html(), report.to_json():
        assert "1 call was not compared, as the original raises InvalidArgumentError (at y)" in shown
        assert "convert string" not in shown and "secret" not in shown
