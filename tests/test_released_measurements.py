"""The JSON of `verify` and `profile` has all that a release's had. It needs TensorFlow, so it is no quick test."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from optihost.api import demo_model
from optihost.cli import cli

COMMANDS = {"verification": "verify model.pb model.pb", "profile": "profile model.pb"}
STORED = sorted(path for name in COMMANDS for path in Path(__file__).parent.glob(f"released/*/{name}.json"))


def fields(data, path=""):
    """The path and the type of each value that is not null."""
    if isinstance(data, dict):
        return {field for key, value in data.items() for field in fields(value, f"{path}.{key}")}
    if isinstance(data, list):
        return {(path, "list"), *(field for value in data for field in fields(value, f"{path}[]"))}
    return set() if data is None else {(path, "number" if type(data) in (int, float) else type(data).__name__)}


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_keeps_its_keys_and_their_types(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.pb").write_bytes(demo_model())
    done = CliRunner().invoke(cli, [*COMMANDS[stored.stem].split(), "--outputs", "scores", "--json"])
    old, new = json.loads(stored.read_text()), json.loads(done.stdout)
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert fields(old) - fields(new) == set()
