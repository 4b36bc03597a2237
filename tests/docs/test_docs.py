"""The manual is true: its examples run, its references are complete, and its links lead somewhere."""

import ast
import dataclasses
import enum
import inspect
import json
import re
from importlib import metadata
from pathlib import Path

import click
import pytest
from make_api_reference import UNLISTED
from packaging.version import Version
from support import ROOT
from support.manual import FENCE, blocks, examples, follow, page, run

import optihost
from optihost import kernels, patterns
from optihost.cli import cli, flags
from optihost.pipeline import hookspecs


def section(text, heading):
    """What stands under a heading, up to the next one."""
    found = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", FENCE.sub("", text))
    assert found, f"there is no heading {heading!r}"
    return found[1]


def spans(text):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def words(text):
    """The names and flags that a text sets as code."""
    return {word for span in spans(text) for word in re.findall(r"[\w-]+", span)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


# The tests of these pages' subjects follow them, because they bring a model or look at the results.
FOLLOWED_ELSEWHERE = {"export.md", "migration.md", "native.md", "targets.md", "tensorflow.md", "weights.md"}
PAGES = sorted(
    {path.name for path in (ROOT / "docs").glob("*.md") if examples(path.name)} - {"plugins.md", *FOLLOWED_ELSEWHERE}
)


@pytest.mark.parametrize("name", PAGES)
def test_the_examples_run(name, folder):
    follow(name)


def test_the_guide_runs_on_a_keras_export_and_prints_what_it_shows(folder):
    printed = follow("plugins.md")
    shown = [text for _, text in blocks("plugins.md", "text") if text.startswith("rule ")]
    assert len(shown) == 3
    if Version(metadata.version("keras")) >= Version("3.16"):  # an older one exports other ops, under other names
        for text in shown:
            assert re.search(".*".join(map(re.escape, text.split("..."))), printed), printed
    before, after = (optihost.optimize("model", plugins=given).graph.op_counts() for given in ([], ["old_add.py"]))
    assert "AddV2" not in after and after["Add"] >= before["AddV2"] > 0


@pytest.mark.parametrize("file", ["fuse_swish.py", "multiply_cubes.py"])
def test_the_guide_shows_the_examples_as_they_are(file):
    assert ("python", f"# {file}\n{(ROOT / 'examples' / file).read_text()}") in blocks("plugins.md")


def test_the_guide_to_back_ends_shows_its_example_as_it_is():
    assert ("python", f"# backend.py\n{(ROOT / 'examples/backend.py').read_text()}") in blocks("backend.md")


# The command line


def spellings(parameters):
    """Each flag's spellings, but for those that only have dashes in place of underscores."""
    options = [each.opts for each in parameters if isinstance(each, click.Option)]
    spelled = {flag for opts in options for flag in opts}
    return spelled - {flag.replace("_", "-") for flag in spelled if "_" in flag}


def shown_flags(text):
    return {word for word in words(text) if re.match("--?[a-z]", word)}


PIPELINE_FLAGS = spellings(click.command()(flags.option_flags(flags.DECLARED)(lambda: None)).params)


def test_the_pipeline_flags_are_those_on_the_page():
    assert shown_flags(section(page("cli.md"), "Pipeline flags")) == PIPELINE_FLAGS


def test_the_commands_and_their_flags_are_those_on_the_page():
    rows = dict(re.findall(r"(?m)^\| `(\w+)(.*)", section(page("cli.md"), "Commands")))
    context = click.Context(cli)
    assert sorted(rows) == sorted(cli.list_commands(context))
    for name, row in rows.items():
        actual = spellings(cli.get_command(context, name).params)
        assert shown_flags(f"`{name}{row}") == actual - (PIPELINE_FLAGS if "pipeline flags" in row else set()), name


def test_every_environment_variable_is_on_the_page():
    sources = "".join(path.read_text() for path in (ROOT / "optihost").rglob("*.py"))
    assert set(re.findall(r'"(OPTIHOST_\w+)"', sources)) <= words(section(page("cli.md"), "Environment variables"))


def test_the_settings_example_takes_effect(folder):
    [(_, settings)] = blocks("cli.md", "toml")
    Path("pyproject.toml").write_text(settings)
    run("demo", "--original", "model.pb")
    run("optimize", "model.pb", "-o", "out.pb")
    graph = optihost.Graph.load("out.pb")
    assert graph["image"].output.shape == (1, 16, 16, 3)
    assert optihost.DType.float16 in {node.output.dtype for node in graph.nodes("Const")}


def keys(data):
    """The keys at any depth, but for those that are the model's own names."""
    if isinstance(data, list):
        return set().union(*map(keys, data))
    if not isinstance(data, dict):
        return set()
    return set(data).union(*(keys(value) for key, value in data.items() if not key.endswith(("ops", "rewrites"))))


def test_the_text_form_example_and_the_json_formats(folder):
    [(_, text)] = blocks("cli.md", "graph")
    graph = optihost.Graph.parse(text)
    assert optihost.Graph.parse(graph.to_text()).to_text() == graph.to_text()
    graph.save("in.pb")
    run("optimize", "in.pb", "-o", "out.pb", "--report", "report.json")
    printed = [run("inspect", "in.pb", "--json"), run("diff", "in.pb", "out.pb", "--json")]
    for data in map(json.loads, [Path("report.json").read_text(), *printed]):
        assert data.pop("version") == 1
        documented = words(section(page("cli.md"), data.pop("format")))
        assert keys(data) <= documented


# The API

EXPORTED = {name: getattr(module, name) for module in (optihost, patterns) for name in module.__all__}
CLASSES = [
    each
    for name, each in EXPORTED.items()
    if inspect.isclass(each) and not issubclass(each, Exception) and name not in ("FunctionDef", "GraphDef", "Array")
]


def members(kind):
    """The public names that a class defines, those that its constructor sets included."""
    if issubclass(kind, enum.Enum):
        found = {*kind.__members__, *vars(kind)}
    else:
        found = {*vars(kind), *inspect.get_annotations(kind)}
        if not dataclasses.is_dataclass(kind) and inspect.isfunction(kind.__init__):
            found |= set(re.findall(r"self\.(\w+)(?=[^=\n]* = )", inspect.getsource(kind.__init__)))
    return {name for name in found if not name.startswith("_")}


def test_every_exported_name_is_on_the_api_page_or_is_left_out_on_purpose():
    text = page("api.md")
    exported = {name for module in optihost._SUBMODULES for name in getattr(optihost, module).__all__} | set(EXPORTED)
    assert exported - words(text) - set(re.findall(r"(?m)^### (\w+)$", text)) <= UNLISTED


@pytest.mark.parametrize(
    "kind", [kind for kind in CLASSES if kind.__name__ not in {*UNLISTED, "Options"}], ids=lambda kind: kind.__name__
)
def test_a_class_has_its_members_on_the_api_page(kind):
    text = section(page("api.md"), "Running" if kind is optihost.ExportCallback else kind.__name__)
    assert {f"{kind.__name__}.{name}" for name in members(kind) - words(text)} <= UNLISTED


def test_what_the_api_page_leaves_out_exists_and_no_guide_or_example_uses_it():
    guides = [path for path in (ROOT / "docs").glob("*.md") if path.name != "api.md"]
    code = "\n".join(text for path in guides for _, text in blocks(path.name, "python"))
    code += "\n".join(path.read_text() for path in (ROOT / "examples").glob("*.py"))
    used = {getattr(node, key, None) for node in ast.walk(ast.parse(code)) for key in ("attr", "name")}
    for name in UNLISTED:
        owner, _, last = name.rpartition(".")
        assert hasattr(EXPORTED[owner], last) if owner else name in EXPORTED or name in kernels.__all__
        assert last not in used


def test_the_hook_reference_is_complete():
    text = page("hooks.md")
    for name, hook in vars(hookspecs).items():
        if name.startswith("optihost_"):
            assert f"{name}({', '.join(inspect.signature(hook).parameters)})" in spans(section(text, "Hooks"))


# Links


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_relative_links_resolve(path):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", path.read_text()))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose):
        if not re.match(r"\w+:", link):
            file, _, anchor = link.partition("#")
            target = path.parent / file if file else path
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(link)
    assert not broken
