"""The plugin package that `optihost new` writes."""

import importlib.util
import keyword
import re
import shutil
from pathlib import Path
from string import Template

from optihost.errors import InputError
from optihost.io.formats import files, replacing
from optihost.pipeline import plugins

_FILES = {
    "pyproject.toml": """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "$project"
version = "0.1.0"
description = "An optihost optimizer"
readme = "README.md"
requires-python = ">=3.11"

# optihost finds the plugin through this entry point. The host loads its plugins, so it is not listed as a dependency.
[project.entry-points.optihost]
$module = "$module"
""",
    "README.md": """\
# $project

An optimizer for optihost. In an environment that has optihost and pytest:

```sh
pip install -e .
pytest
optihost optimize IN.pb -o OUT.pb --enable $module
```

The test that compares numbers needs TensorFlow, and is skipped without it.
""",
    "src/$module/__init__.py": '''\
"""Drop two reversals along the same axes."""

import optihost
from optihost.patterns import const, op, rule, rules, var


@optihost.hookimpl
def optihost_describe() -> optihost.Optimizer:
    return optihost.Optimizer(name="$module", phase=optihost.Phase.SIMPLIFY)


@rule(op.ReverseV2(op.ReverseV2(var.x, const.axes), const.axes))
def double_reversal(x: optihost.Value) -> optihost.Value:
    return x


optihost_optimize = optihost.hookimpl(rules(double_reversal))
''',
    "tests/test_$module.py": '''\
from optihost import testing

import $module

TWICE = """
    x = Placeholder(dtype=float32, shape=<2, 3>)
    once = ReverseV2(x, [1])
    twice = ReverseV2(once, [1])
    y = Tanh(twice)
"""


def test_two_reversals_go():
    testing.assert_graph(
        testing.optimize(TWICE, $module),
        """
        x = Placeholder(dtype=float32, shape=<2, 3>)
        y = Tanh(x)
        """,
    )


def test_reversals_along_other_axes_stay():
    testing.assert_ops(testing.optimize(TWICE.replace("x, [1]", "x, [0]"), $module), ReverseV2=2)


def test_it_conforms(optihost_conformance):
    optihost_conformance($module, TWICE)
''',
}


def create(name: str, parent: Path) -> tuple[Path, str]:
    """Write the package into a new folder. Returns that folder and the optimizer's name."""
    module = name.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", module) or keyword.iskeyword(module):
        raise InputError(f"{name!r} cannot name a package. Use letters, digits, - and _, and start with a letter.")
    folder = parent / name
    if folder.exists():
        raise InputError(f"{folder} already exists")
    if any(plugin.name == module for plugin in plugins.builtins()) or importlib.util.find_spec(module):
        raise InputError(f"an optimizer or a module is already named {module!r}. Try 'my_{module}'.")
    words = {"module": module, "project": module.replace("_", "-")}
    aside = replacing.beside(folder)
    try:
        for path, content in _FILES.items():
            files.write(aside / Template(path).substitute(words), [Template(content).substitute(words).encode()])
        aside.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    return folder, module
