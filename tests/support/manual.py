"""The one runner for the examples in docs/."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from optihost.cli import cli
from support import ROOT, environment

FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(name, language=None):
    return [(kind, code) for kind, code in FENCE.findall(page(name)) if language in (None, kind)]


def examples(name):
    return [(kind, code) for kind, code in blocks(name) if kind in ("python", "sh", "console")]


def follow(name):
    """Run a page's examples in the current folder. Returns all that its commands printed."""
    reader, steps = Reader(), examples(name)
    assert steps
    for kind, code in steps:
        getattr(reader, kind)(code)
    return reader.printed


def commands(code):
    """The words of each command. One may go on after a backslash, or inside quotes."""
    pending = ""
    for line in code.replace("\\\n", "").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            yield words
    assert not pending


def run(*arguments, status=0):
    done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


class Reader:
    """Follows a page from top to bottom in an empty folder."""

    def __init__(self):
        self.names, self.site, self.printed = {}, None, ""

    def python(self, code):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            importlib.invalidate_caches()
        else:
            exec(code, self.names)
            for name in re.findall(r"(?m)^def (test_\w+)\(\)", code):
                self.names[name]()

    def sh(self, code):
        for program, *arguments in commands(code):
            if program == "pip":
                self.site = Path("site").resolve()
                offline = ["--no-index", "--no-deps", "--no-build-isolation", "--target", self.site]
                self._spawn("pip", *arguments, *offline)
            elif self.site:  # only a new process sees what has been installed
                self._spawn(program, *arguments)
            elif program == "pytest":
                tests = vars(importlib.import_module(Path(*arguments).stem))
                assert [test() for name, test in tests.items() if name.startswith("test_")]
            else:
                assert program == "optihost"
                self.printed += run(*arguments)

    def console(self, code):
        """Commands that fail, each with its output, in which "..." is anything."""
        for command, shown in re.findall(r"(?ms)^\$ optihost (.*?)\n(.*?)(?=^\$ |\Z)", code):
            output = run(*shlex.split(command), status=1)
            assert re.fullmatch(".*".join(map(re.escape, shown.strip().split("..."))), output.strip(), re.S), output

    def _spawn(self, *command):
        env = environment(PYTHONPATH=str(self.site))
        done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
