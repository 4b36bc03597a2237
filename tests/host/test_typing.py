"""What a plugin's author gets from a type checker."""

import re
import runpy
import subprocess
import sys

import pytest
from support import ROOT

PLUGIN = """
from optihost import Builder, FunctionDef, Library, Signature, Value, Verification
from optihost.patterns import op, var

fine = op.MatMul(var.x, op("Vendor")(var.y), transpose_a=False)
misspelled = op.MatMull(var.x, var.y)  # wrong

def rewrite(build: Builder, x: Value) -> Value:
    build.Tahn(x)  # wrong
    build.MatMul(x)  # wrong
    build.MatMul(x, x, transpose=True)  # wrong
    build.node("Vendor", x)
    return build.Tanh(build.MatMul(x, x, transpose_b=True, name="product"))
"""


def test_the_stubs_follow_the_table_of_ops():
    for path, text in runpy.run_path(str(ROOT / "scripts/make_op_stubs.py"))["stubs"]().items():
        assert path.read_text() == text, "run scripts/make_op_stubs.py"


def test_mypy_catches_a_misspelled_op_or_attribute(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "plugin.py")]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PLUGIN.split("\n"), 1) if line.endswith("# wrong")}
    assert {int(number) for number in re.findall(r"plugin\.py:(\d+): error", printed)} == wrong, printed
