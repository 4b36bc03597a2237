"""The examples in the pages on verification, testing and storage."""

import re
import shlex

import pytest
from click.testing import CliRunner
from support import ROOT

from optihost.cli import cli


@pytest.mark.parametrize("page", ["verification.md", "testing.md", "storage.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"(?s)```(sh|python)\n(.*?)```", (ROOT / "docs" / page).read_text())
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, names := {})
            for name in [name for name in names if name.startswith("test_")]:
                names[name]()
            continue
        for command in code.splitlines():
            done = CliRunner().invoke(cli, shlex.split(command)[1:])
            assert done.exit_code == 0, done.output
