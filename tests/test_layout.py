"""The shape of the tree: imports point one way, the built-ins use only what anyone may, and a wheel has every package."""

import ast
import collections
import functools
import re
import tomllib

from support import ROOT

import optihost
from optihost.pipeline import plugins

MOST_ROOMS = 15
LAYERS = [
    {"errors"},
    {"io"},
    {"kernels"},
    {"ops"},
    {"ir", "hooks", "shapes"},
    {"patterns"},
    {"composites"},
    {"pipeline"},
    {"models"},
    {"runtimes"},
    {"verification"},
    {"api"},
    {"measuring"},
    {"exporting", "testing", "tf", "transform", "warming"},
    {"__init__"},
    {"cli", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
PUBLIC = {"optihost", "optihost.composites", "optihost.kernels", "optihost.patterns", "optihost.shapes"}
HOST = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("optihost/**/*.py")
}


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    """The modules that a file imports anywhere: also inside a function, or only for type checking."""
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in HOST else node.module for name in names)


def host_imports():
    """Each pair of the host's files of which the first imports the second, as their paths' parts."""
    parts = {module: path.relative_to(ROOT / "optihost").with_suffix("").parts for module, path in HOST.items()}
    return {(parts[module], parts[other]) for module, path in HOST.items() for other in imports(path) if other in HOST}


def on_circles(pairs):
    """Those of these imports that are part of a circle."""
    imported = collections.defaultdict(list)
    for first, second in pairs:
        imported[first].append(second)
    reached = {start: optihost.closure([start], imported.__getitem__) for start in {second for _, second in pairs}}
    return {(first, second) for first, second in pairs if first != second and first in reached[second]}


def test_the_host_has_few_rooms_and_each_has_its_layer():
    assert len(list(ROOT.glob("optihost/*/__init__.py"))) <= MOST_ROOMS
    assert {path.relative_to(ROOT).parts[1].removesuffix(".py") for path in HOST.values()} == LEVELS.keys()


def test_imports_point_down():
    assert not {(first, second) for first, second in host_imports() if LEVELS[second[0]] > LEVELS[first[0]]}
    assert not {path for path in HOST.values() for module in imports(path) if module.startswith("optihost_optimizers")}


def test_no_two_packages_import_each_other():
    """Neither directly nor by way of others, at any depth. A package's own files may use its inner packages."""
    for depth in (1, 2):
        between = {
            (first[:depth], second[:depth]) for first, second in host_imports() if min(len(first), len(second)) > depth
        }
        assert not on_circles(between)


def test_a_circle_of_files_stays_in_one_folder():
    circles = on_circles(host_imports())
    assert (("ir", "graph", "handles"), ("ir", "graph", "graph")) in circles, "it sees what only type checkers import"
    assert not {(first, second) for first, second in circles if first[:-1] != second[:-1]}


def test_models_and_the_pipeline_leave_the_store_to_the_graph():
    paths = [path for module, path in HOST.items() if module.startswith(("optihost.models", "optihost.pipeline"))]
    assert not {
        f"{path}:{node.lineno}" for path in paths for node in nodes_of(path) if getattr(node, "attr", "") == "_store"
    }


def test_built_in_optimizers_use_only_the_public_api():
    for path in ROOT.glob("optimizers/**/*.py"):
        used = {module for module in imports(path) if module.split(".")[0] == "optihost"}
        assert used - {"optihost.patterns.rules"} <= PUBLIC, path  # the function `rules` has its module's name
        for node in nodes_of(path):
            if (
                isinstance(node, ast.Attribute)
                and node.attr[0] == "_"
                and node.attr[1:2].isalpha()
                and node.attr != "_replace"
            ):
                assert ast.unparse(node.value) in ("self", "build", "op"), f"{path}:{node.lineno}"


def test_optimizers_of_different_subjects_share_only_the_reading_folder():
    reached = {
        (path.relative_to(ROOT).as_posix(), node.module or node.names[0].name)
        for path in ROOT.glob("optimizers/*/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.level > 1 or "optihost_optimizers" in ast.unparse(node))
    }
    assert reached
    assert not {each for each in reached if each[1].split(".")[0] not in ("reading", "schedule")}


def test_the_host_names_no_built_in():
    """Only transform/ does, for the names of TensorFlow's old tools. The words left out are also an option or a tool."""
    names = {plugin.name for plugin in plugins.builtins()} - {"fast_math", "grappler"}
    old_tools = ("transform", "freeze_graph")
    named = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in ROOT.glob("optihost/**/*.py")
        if path.stem not in old_tools and path.parent.name not in old_tools
        for name in re.findall(r"""(?:["']|--enable )(\w+)["'., ]""", path.read_text())
        if name in names
    }
    assert not named


DIRECT_EDITS = {"update", "reroute", "delete", "drop_controls", "trim", "add_control_result"}
SWEEPS = {("cleanup/prune.py", "delete")}
"""A transaction removes nodes by the same code, with the same checks. Only here each one counts for a bisection."""


def direct_edits(source):
    """The names of the direct edits that some code calls. An `update` without keywords is that of a set or a dict."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and (name := getattr(node.func, "attr", "")) in DIRECT_EDITS:
            receiver = ast.unparse(node.func.value)
            if "guarded=True" in map(ast.unparse, node.keywords):
                continue
            if receiver not in ("edit", "np") and (node.keywords or receiver.endswith("graph") or name != "update"):
                yield name


def test_only_the_edits_folder_makes_direct_edits():
    folder = ROOT / "optimizers"
    found = {
        (path.relative_to(folder).as_posix(), name)
        for path in folder.glob("**/*.py")
        for name in direct_edits(path.read_text())
    }
    assert {each for each in found if not each[0].startswith("edits/")} == SWEEPS
    assert "update" in {name for _, name in found}


def test_every_package_is_declared():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("optihost/**/__init__.py")}
    found |= {
        "optihost_" + ".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("optimizers/**/__init__.py")
    }
    assert set(declared) == found
