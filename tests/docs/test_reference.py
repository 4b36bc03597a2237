"""The generated pages are current, and the example in each optimizer's docstring is what it really does."""

import inspect
import json
import re
import runpy
import shlex
import textwrap

import numpy as np
import pytest
from click.testing import CliRunner
from support import ROOT
from support.manual import page

from optihost import Graph, Tensor, closure
from optihost.cli import cli
from optihost.pipeline import plugins

DOCSTRING = re.compile(r"(?ms).+?(?:^Flags: (?P<flags>[^\n]+)\n)?^Before:\n(?P<before>.+)^After:\n(?P<after>.+)")


def example_of(plugin):
    """The flags with which the example in an optimizer's docstring runs, and its graph before and after."""
    parts = DOCSTRING.fullmatch(inspect.getdoc(plugin.loaded.source) or "")
    assert parts, f"the docstring of {plugin.name} needs a summary line, a Before: block and an After: block"
    described = plugin.description
    flags = ["--passes", ",".join(dict.fromkeys([plugin.name, "prune"]))]
    flags += ["--target", described.targets[0]] if described.targets else []
    flags += ["--fast-math"] * described.fast_math + shlex.split(parts["flags"] or "")
    return flags, *(textwrap.dedent(parts[side]).strip() for side in ("before", "after"))


@pytest.mark.parametrize("script", ["make_reference", "make_options_reference", "make_api_reference"])
def test_the_page_is_current(script):
    made = runpy.run_path(str(ROOT / f"scripts/{script}.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == made["page"](), f"run scripts/{script}.py"


def test_the_page_has_what_the_command_lists():
    listed = json.loads(CliRunner().invoke(cli, ["list", "--json"]).stdout)
    built_in = {each["name"]: list(each["options"]) for each in listed if each["origin"] == "built-in"}
    sections = re.findall(r"(?ms)^### (\w+)\n(.*?)(?=^#|\Z)", page("optimizers.md"))
    assert [(name, re.findall(r"(?m)^- `(\w+)", text)) for name, text in sections] == list(built_in.items())


def spelled(value):
    """An attribute or an element. An example gives a float to five digits."""
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}{spelled(tuple(value.numpy().ravel().tolist()))}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(spelled, value))}]"
    return f"{value:.5g}" if isinstance(value, float) else repr(value)


def whole(graph):
    """A line for each node, with all that it holds. Only the names of inner nodes are left out, and the order of nodes."""
    lines = []
    for function in [None, *(graph.functions[name] for name in sorted(graph.functions))]:
        nodes = graph.nodes(top_level=True) if function is None else [*function.result_nodes, *function.nodes()]
        ends = [node for node in nodes if not node.users and not node.control_users]
        ends.sort(key=lambda node: (node.attrs["index"], "") if node.op == "_Retval" else (-1, node.name))
        found = list(closure(ends, lambda node: [*(value.node for value in node.inputs), *node.control_inputs]))
        found += [node for node in nodes if node not in found]
        lines.append(function and (function.name, [value.dtype for value in function.arguments], dict(function.attrs)))
        for node in found:
            name = node.name if function is None and (node in ends or node.op == "Placeholder") else ""
            parts = [f"{found.index(value.node)}:{value.port}" for value in node.inputs]
            parts += sorted(f"^{found.index(other)}" for other in node.control_inputs)
            parts += [f"{key}={spelled(value)}" for key, value in sorted({**node.attrs, "value": node.tensor}.items())]
            lines.append(f"{name} = {node.op}({', '.join(parts)}) @ {node.device}")
    return lines


@pytest.mark.parametrize("plugin", plugins.builtins(), ids=lambda plugin: plugin.name)
def test_the_example_is_true(plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", x=[[-1.0, 2.0], [0.0, 1.0]])
    flags, before, after = example_of(plugin)
    source, result = tmp_path / "before.pb", tmp_path / "after.pb"
    Graph.parse(before).save(source)
    fed = [f"--inputs={name}" for name in re.findall(r"(?m)^(\S+) = .*# fed$", before)]
    done = CliRunner().invoke(cli, ["optimize", str(source), "-o", str(result), "--no-config", *flags, *fed])
    assert done.exit_code == 0, done.output
    graph = Graph.load(result)
    assert whole(graph) == whole(Graph.parse(after)), graph.to_text()
    assert before == after or result.read_bytes() != source.read_bytes()
