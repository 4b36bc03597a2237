"""What each release offered is still there, and what it wrote still opens. Its folder holds files that it made."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from released.surface import surface, words

import optihost
from optihost.cli import cli

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def command(*arguments):
    done = CliRunner().invoke(cli, list(map(str, arguments)))
    assert done.exit_code == 0 or arguments[0] == "diff", done.output
    return done.stdout


def holds(new, old):
    """Whether `new` has all that `old` has. A dict may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@each_release
def test_every_name_flag_and_option_is_still_there(release):
    """One may go only if the changelog names it, in backticks, with its upgrade step."""
    excused = words(" ".join(re.findall(r"`(.*?)`", (Path(__file__).parents[2] / "CHANGELOG.md").read_text())))
    gone = set((release / "surface.txt").read_text().splitlines()) - surface()
    last_names = {line: re.findall(r"[\w-]+", re.sub(r" at \d+| runs in \w+", "", line))[-1] for line in gone}
    assert {line for line in gone if last_names[line] not in excused} == set()


@each_release
def test_its_report_opens_whole(release):
    report = optihost.Report.load(release / "report.json")
    assert holds(json.loads(report.to_json()), json.loads((release / "report.json").read_text()))
    assert "float16_weights" in report.to_html()


@each_release
def test_its_settings_mean_the_same_and_its_json_keeps_its_keys(release, tmp_path):
    model, out, report = (tmp_path / name for name in ("model.pb", "out.pb", "report.json"))
    command("demo", "--original", model)
    command("optimize", model, "-o", out, "--config", release / "settings.toml", "--report", report)
    spelled_out = optihost.optimize(
        model,
        inputs="image",
        outputs="scores",
        target="tflite",
        fast_math=True,
        enable="float16_weights",
        disable="simplify_logic",
        input_shapes={"image": [1, 16, 16, 3]},
        settings={"float16_weights.minimum_size": 64},
    )
    assert out.read_bytes() == spelled_out.to_bytes()
    written = {
        "report": report.read_text(),
        "inspect": command("inspect", model, "--json"),
        "diff": command("diff", model, out, "--json"),
    }
    for name, text in written.items():
        old, new = json.loads((release / f"{name}.json").read_text()), json.loads(text)
        assert {key: type(value) for key, value in old.items()} == {key: type(new[key]) for key in old}, name
