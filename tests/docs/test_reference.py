"""docs/optimizers.md is in step with the built-in optimizers, and each one's example is what it really does."""

import json
import re
import runpy

import pytest
from click.testing import CliRunner
from support import ROOT

from optihost import Graph
from optihost.cli import cli
from optihost.pipeline import plugins

reference = runpy.run_path(str(ROOT / "scripts/make_reference.py"))


def test_the_page_is_current():
    assert reference["PAGE"].read_text(encoding="utf-8") == reference["page"](), "run scripts/make_reference.py"


def test_the_page_has_what_the_command_lists():
    listed = json.loads(CliRunner().invoke(cli, ["list", "--json"]).stdout)
    built_in = {each["name"]: list(each["options"]) for each in listed if each["origin"] == "built-in"}
    sections = re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", reference["PAGE"].read_text(encoding="utf-8"))
    assert [(name, re.findall(r"(?m)^\| `(\w+)`", text)) for name, text in sections] == list(built_in.items())


@pytest.mark.parametrize("plugin", plugins.builtins(), ids=lambda plugin: plugin.name)
def test_the_example_is_true(plugin, tmp_path):
    example = reference["entry"](plugin)
    source, result = tmp_path / "before.pb", tmp_path / "after.pb"
    Graph.parse(example.before).save(source)
    fed = [f"--inputs={name}" for name in re.findall(r"(?m)^(\S+) = .*# fed$", example.before)]
    done = CliRunner().invoke(cli, ["optimize", str(source), "-o", str(result), "--no-config", *example.flags, *fed])
    assert done.exit_code == 0, done.output
    graph = Graph.load(result)
    assert graph.op_counts() == Graph.parse(example.after).op_counts(), graph.to_text()
    assert example.before == example.after or result.read_bytes() != source.read_bytes()
