"""The shape of the tree: imports point one way, the built-ins use only what anyone may, and a wheel has every package."""

import ast
import re
import tomllib

from support import ROOT

from optihost.pipeline import plugins

LAYERS = [
    {"errors"},
    {"io", "kernels"},
    {"ops"},
    {"ir", "hooks", "shapes"},
    {"patterns"},
    {"composites"},
    {"pipeline"},
    {"models"},
    {"runtimes"},
    {"io.locations"},
    {"verification"},
    {"api"},
    {"measuring"},
    {"exporting", "testing", "tf", "transform", "warming"},
    {"cli", "__main__", "__init__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
PUBLIC = {"optihost", "optihost.composites", "optihost.kernels", "optihost.patterns", "optihost.shapes"}


def imports(path):
    """The modules that a file imports when it runs: not those only for type checking."""
    pending = [ast.parse(path.read_text())]
    for node in pending:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            is_package = node.module == "optihost"
            yield from (f"optihost.{a.name}" if is_package and a.name in LEVELS else node.module for a in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def level(module):
    """The level of the innermost package in LAYERS that holds the module."""
    parts = module.split(".")[1:]
    return LEVELS.get(".".join(parts[:2]), LEVELS[parts[0]])


def test_imports_point_down():
    upward = {
        f"{path.relative_to(ROOT)} imports {module}"
        for path in ROOT.glob("optihost/**/*.py")
        for module in imports(path)
        if module.startswith("optihost_optimizers")
        or (
            module.startswith("optihost.")
            and level(module) > level(".".join(path.relative_to(ROOT).with_suffix("").parts))
        )
    }
    assert not upward


def test_built_in_optimizers_use_only_the_public_api():
    for path in ROOT.glob("optimizers/**/*.py"):
        assert {module for module in imports(path) if module.split(".")[0] == "optihost"} <= PUBLIC, path
        for node in ast.walk(ast.parse(path.read_text())):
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
SWEEPS = {
    ("cleanup/prune.py", "delete"),
    ("cleanup/remove_controls.py", "drop_controls"),
    ("control_flow/_frames.py", "drop_controls"),
    ("control_flow/_switches.py", "drop_controls"),
}
"""These take away, in one compiled step, what an analysis has shown that nothing needs. No guard could object."""


def direct_edits(source):
    """The names of the direct edits that some code calls. An `update` without keywords is that of a set or a dict."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and (name := getattr(node.func, "attr", "")) in DIRECT_EDITS:
            receiver = ast.unparse(node.func.value)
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
    assert {path.stem for path in (ROOT / "optihost").glob("[a-z]*") if path.suffix in ("", ".py")} <= LEVELS.keys()
