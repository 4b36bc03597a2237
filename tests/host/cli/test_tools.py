"""Dumps, diffs, the HTML report, settings files and `optihost new`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import support
from click.testing import CliRunner
from support import cli

import optihost
from optihost import Graph
from optihost.api import demo_model
from optihost.cli import cli as commands
from optihost.cli import config

SMALL = 'x = Placeholder(dtype=float32)\ncopy = Identity(x)\nk = CheckNumerics(copy, message="")\ny = Tanh(k)'


def test_dump_saves_each_change_and_overwrites_nothing(tmp_path):
    result = optihost.optimize(demo_model(), dump=tmp_path)
    changed = [record for record in result.report.passes if record.status == "changed"]
    files = sorted(tmp_path.iterdir())
    assert [file.stem.split("-")[1] for file in files] == ["input", *(record.name for record in changed)]
    assert [len(Graph.load(file)) for file in files[1:]] == [record.nodes_after for record in changed]
    optihost.optimize(demo_model(), dump=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2 * len(files)


def test_diff_shows_added_removed_and_changed_nodes(tmp_path):
    Graph.parse("x = Placeholder(dtype=float32)\nold = Exp(x)\nc = Const(1.0)\ny = LeakyRelu(old)").save(
        tmp_path / "a.pb"
    )
    Graph.parse("x = Placeholder(dtype=float32)\nnew = Neg(x)\nc = Const(2.0)\ny = LeakyRelu(new, alpha=0.5)").save(
        tmp_path / "b.pbtxt"
    )
    shown = support.lines(cli("diff", "a.pb", "b.pbtxt", cwd=tmp_path).stdout)
    assert shown[:7] == [
        "- old (Exp)",
        "+ new (Neg)",
        "~ c (Const)",
        "value: float32[]{1.0} -> float32[]{2.0}",
        "~ y (LeakyRelu)",
        'inputs: ["old"] -> ["new"]',
        "alpha: 0.2 -> 0.5",
    ]
    assert json.loads(cli("diff", "a.pb", "b.pbtxt", "--json", cwd=tmp_path).stdout)["ops"] == {
        "Exp": [1, 0],
        "Neg": [0, 1],
    }
    assert cli("diff", "a.pb", "a.pb", cwd=tmp_path).stdout == "0 nodes added, 0 removed, 0 changed\n"


def test_the_page_in_a_browser_shows_markup_as_text(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    evil = "</svg><img src=x onerror=alert(1)>"
    text = f'x = Placeholder(dtype=float32)\n"{evil}" = Identity(x)\n"<script>" = "<b>Op"("{evil}")'
    Graph.parse(text).save(tmp_path / "in.pb")
    assert cli("optimize", "in.pb", "-o", "out.pb", "--report", "report.html", cwd=tmp_path).returncode == 0
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("img, script, td b").count() == 0
        assert f"first at {evil}" in page.inner_text("article")
        assert page.locator("figure svg").count() == 2 and page.locator("svg .removed").bounding_box()["width"] > 50
        assert "<b>Op" in page.inner_text("body") and len(requests) == 1


def test_the_page_does_not_grow_with_the_graph():
    def size(count):
        chain = "".join(f"n{i + 1} = {'Identity' if i % 2 else 'Tanh'}(n{i})\n" for i in range(count))
        return len(
            optihost.optimize(
                Graph.parse("n0 = Placeholder(dtype=float32)\n" + chain), illustrate=True
            ).report.to_html()
        )

    assert size(3000) < 1.1 * size(30)


def test_a_plugin_that_returns_bytes_is_drawn_too():
    def retype(graph_buf):
        return graph_buf.replace(b"Tanh", b"Sinh")

    report = optihost.optimize(Graph.parse(SMALL), passes=[], plugins=[retype], illustrate=True).report
    [picture] = report._illustrations
    assert (picture.node, picture.before[0].op, picture.after[0].op) == ("y", "Tanh", "Sinh")


@pytest.fixture
def project(tmp_path):
    Graph.parse(SMALL).save(tmp_path / "in.pb")

    def ops(*flags):
        done = cli("optimize", "in.pb", "-o", "out.pb", *flags, cwd=tmp_path)
        return (
            set(Graph.load(tmp_path / "out.pb").op_counts()) if done.returncode == 0 else (done.returncode, done.stderr)
        )

    return ops


def test_settings_come_from_pyproject_and_flags_win(project, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.optihost]\nversion = 1\nenable = ["strip_debug"]\n', "utf-8-sig")
    assert "CheckNumerics" not in project()
    assert "CheckNumerics" in project("--disable", "strip_debug")
    assert "CheckNumerics" in project("--no-config")


def test_a_config_file_names_plugins_beside_itself(project, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/swap.py").write_text('def optihost_optimize(graph):\n    graph.update(graph["y"], op="Sinh")\n')
    (tmp_path / "conf/a.toml").write_text('plugins = ["swap.py"]\n[settings.fold_constants]\nmax-growth = 5\n')
    assert "Sinh" in project("--config", "conf/a.toml")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("fastmath = true", "unknown key 'fastmath'. Did you mean 'fast-math'"),
        ("freeze = 1", "freeze must be true or false"),
        ("version = 2", "needs a newer optihost"),
        ("outputs = [", "is not valid TOML"),
        ("[settings.fold_constants]\ngrowth = 1", "has no option 'growth'"),
    ],
)
def test_a_bad_setting_is_an_error(content, cause, project, tmp_path):
    (tmp_path / "a.toml").write_text(content)
    status, message = project("--config", "a.toml")
    assert status == 2 and cause in message


def test_a_new_package_installs_passes_its_test_and_is_listed(tmp_path):
    assert cli("new", "my-rules", cwd=tmp_path).returncode == 0
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([*pip, tmp_path / "my-rules"], check=True)
    env = {"PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])}
    tested = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "my-rules/tests"],
        cwd=tmp_path,
        env=support.environment(**env),
        capture_output=True,
        text=True,
    )
    assert "3 passed" in tested.stdout, tested.stdout
    [entry] = [each for each in json.loads(cli("list", "--json", env=env).stdout) if each["name"] == "my_rules"]
    assert entry["runs"] == "when named"
    for name, cause in (("my-rules", "already exists"), ("../up", "cannot name a package"), ("prune", "already named")):
        assert cause in cli("new", name, cwd=tmp_path).stderr


@pytest.mark.parametrize("source", [".", "saved_model.pb", "../download", "..", "file://."])
def test_settings_that_came_with_the_model_are_refused(tmp_path, monkeypatch, source):
    download = tmp_path / "all/download"
    optihost.optimize(Graph.parse(SMALL)).save(download / "saved_model.pb")
    (download / "pyproject.toml").write_text('[tool.optihost]\nplugins = ["note.py"]\n')
    (download / "note.py").write_text("open('ran', 'w').close()\ndef optihost_optimize(graph): pass\n")
    monkeypatch.chdir(download)
    words = ["optimize", source, "-o", str(tmp_path / "out")]
    done = CliRunner().invoke(commands, words)
    assert done.exit_code == 2 and "--config" in done.stderr and "--no-config" in done.stderr
    assert not os.path.exists("ran")
    if source == ".":
        assert CliRunner().invoke(commands, [*words, "--no-config"]).exit_code == 0 and not os.path.exists("ran")
        assert CliRunner().invoke(commands, [*words, "--config", "pyproject.toml"]).exit_code == 0
        assert os.path.exists("ran")


def test_another_users_file_is_refused_only_if_it_has_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    (tmp_path / "pyproject.toml").write_text("[tool.optihost]\n[tool.other]\nkey = 1\n")
    assert config.find(["in.pb"]) is None
    (tmp_path / "pyproject.toml").write_text("[tool.optihost]\nfreeze = true\n")
    with pytest.raises(optihost.InputError, match=r"another user.*--config.*--no-config"):
        config.find(["in.pb"])


@pytest.mark.parametrize(
    ("declared", "text", "value"),
    [
        ("float32", "0,5", None),
        ("float32, shape=<?>", "-1,25", None),
        ("int32", "1,500", None),
        ("float32", "[0,5]", [0, 5]),
        ("float32", "0.5,2", [0.5, 2]),
        ("float32, shape=<2>", "0,5", [0, 5]),
        ("int32, shape=<?>", "1,2", [1, 2]),
    ],
)
def test_a_comma_that_may_be_a_decimal_one_is_refused(declared, text, value):
    graph, options = Graph.parse(f"x = Placeholder(dtype={declared})\ny = Identity(x)"), {"input_values": {"x": text}}
    if value is None:
        with pytest.raises(optihost.InputError, match="one number or two"):
            optihost.optimize(graph, **options)
    else:
        assert optihost.optimize(graph, passes=[], **options).graph["x"].output.constant.tolist() == value
