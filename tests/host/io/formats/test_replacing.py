"""Writing over something loses nothing: not the user's files, not permissions, and not the model when a run is killed."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.saved_folders import held, model_files, put

import optihost
from optihost import Graph, InputError
from optihost.cli import cli
from optihost.io.formats import files, folders, replacing, saved_folder, switching

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

OLD = model_files("Sin", ["old.txt", "both.txt"]) | {"fingerprint.pb": b"1", "variables/variables.index": b"old"}
OLD |= {f"variables/variables.data-0000{shard}-of-00002": b"old" for shard in range(2)}
NEW = model_files("Cos", ["new.txt", "both.txt"]) | {"variables/variables.index": b"new"}
NEW |= {"variables/variables.data-00000-of-00001": b"new"}
OLD |= dict.fromkeys(("model.tflite", "assets.extra/tf_serving_warmup_requests"), b"old")
MINE = dict.fromkeys(("train.py", ".git/HEAD", "assets/labels.txt", "variables/notes", "assets.extra/a"), b"mine")


def write(folder, contents=NEW):
    saved_folder.write(folder, {name: [data] for name, data in contents.items()})


def fork(work):
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def without_temporaries(contents):
    return {name: data for name, data in contents.items() if ".tmp" not in name}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would tell, and these tests write thousands of times."""
    monkeypatch.setattr(os, "fsync", lambda handle: None)


@pytest.fixture(params=["alone", "among other files", "with no exchange", "with no links"])
def others(request, monkeypatch):
    if request.param == "with no links":
        monkeypatch.setattr(switching, "switch", lambda *_: False)
    if request.param in ("with no exchange", "with no links"):
        monkeypatch.setattr(folders, "exchange", lambda *_: False)
    return MINE if request.param == "among other files" else {}


def test_only_the_old_models_files_go(tmp_path, others):
    write(put(tmp_path / "out", OLD | others))
    assert held(tmp_path / "out") == NEW | others
    assert os.listdir(tmp_path) == ["out"]


def test_an_asset_never_replaces_a_file_of_the_users(tmp_path):
    put(tmp_path, OLD | {"assets/new.txt": b"mine"})
    with pytest.raises(InputError, match=r"would replace assets/new\.txt"):
        write(tmp_path)
    assert held(tmp_path) == OLD | {"assets/new.txt": b"mine"}


def test_only_the_models_own_files_are_copied(tmp_path):
    own = model_files(assets=["words.txt", ".named"]) | {"assets/forest_nodes": b"1", "assets.extra/card": b"2"}
    strangers = (".env", ".git/config", "assets/.git/config", "customers.csv", "model.tflite", "variables/notes")
    put(tmp_path / "in", own | dict.fromkeys(strangers, b"secret"))
    (tmp_path / "in/.venv").symlink_to(tmp_path)
    result = optihost.optimize(tmp_path / "in")
    result.save(tmp_path / "out")
    assert held(tmp_path / "out").keys() == own.keys()
    named = ".env, .git, .venv, assets/.git, customers.csv, model.tflite, variables/notes"
    assert any(note.endswith(named) for note in result.report.notes)


def test_in_may_lie_inside_out(tmp_path):
    put(put(tmp_path, OLD) / "original", model_files())
    optihost.optimize(tmp_path / "original").save(tmp_path)
    assert held(tmp_path / "original") == model_files()
    assert "Tanh" in optihost.optimize(tmp_path).graph.op_counts()


def test_a_linked_folder_in_out_is_not_written_through(tmp_path):
    put(tmp_path / "out", OLD | {"train.py": b"mine"})
    (tmp_path / "out/variables").rename(tmp_path / "shared")
    (tmp_path / "out/variables").symlink_to(tmp_path / "shared")
    before = held(tmp_path / "shared")
    write(tmp_path / "out")
    assert (held(tmp_path / "shared"), held(tmp_path / "out")) == (before, NEW | {"train.py": b"mine"})


def test_the_current_folder_stays_where_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path / "model", model_files()))
    assert CliRunner().invoke(cli, ["optimize", ".", "-o", "."]).exit_code == 0
    assert held(".").keys() == model_files().keys() and held(".") != model_files()
    Path(".venv").symlink_to(tmp_path)  # which is no part of the model, and is not copied anywhere
    assert CliRunner().invoke(cli, ["optimize", ".", "-o", "."]).exit_code == 0
    assert Path(".venv").is_symlink()


def test_modes_and_owners_stay(tmp_path, others):
    out, owner = put(tmp_path / "out", OLD | others), (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgid())
    file = put(tmp_path, {"graph.pb": b"old"}) / "graph.pb"
    for path in (file, out, *out.rglob("*")):
        os.chown(path, *owner)
        path.chmod(0o710 if path.is_dir() else 0o640)
    write(out)
    files.write(file, [b"new"])
    for path in {file, out, *out.rglob("*")} - {out / "assets/new.txt"}:
        status = path.stat()
        assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o710 if path.is_dir() else 0o640, *owner), (
            path
        )


def test_a_private_files_copy_is_private(tmp_path):
    (put(tmp_path / "in", model_files()) / "assets/words.txt").chmod(0o400)
    optihost.optimize(tmp_path / "in").save(tmp_path / "out")
    assert (tmp_path / "out/assets/words.txt").stat().st_mode & 0o777 == 0o600


def test_new_files_and_their_folder_are_flushed_before_anything_is_renamed(tmp_path, others, monkeypatch):
    out, flushed, first = put(tmp_path / "out", OLD | others), set(), []
    file = put(tmp_path, {"graph.pb": b"old"}) / "graph.pb"
    monkeypatch.setattr(os, "fsync", lambda handle: flushed.add(os.fstat(handle).st_ino))
    with replacing.before_swap(lambda: first.append(set(flushed))):
        write(out)
        files.write(file, [b"new"])
    assert first[0] >= {(out / name).stat().st_ino for name in NEW}
    assert file.stat().st_ino in first[1] and flushed >= {out.stat().st_ino, tmp_path.stat().st_ino}


def at_step(patch, step, action, names=("replace", "rename", "mkdir", "unlink", "rmdir", "chmod", "symlink", "link")):
    """Do something just before the step-th change to the file system."""
    steps = itertools.count()
    for name in names:
        real = getattr(os, name)

        def counted(*arguments, real=real, **keywords):
            if next(steps) == step:
                action()
            return real(*arguments, **keywords)

        patch.setattr(os, name, counted)


def test_a_failure_at_any_step_leaves_the_old_model(tmp_path, others):
    def fail():
        failed.append(True)
        raise OSError(5, "Input/output error")

    for step in itertools.count():
        out, failed, expected = put(tmp_path / str(step) / "out", OLD | others), [], NEW
        with pytest.MonkeyPatch.context() as patch:
            at_step(patch, step, fail)
            try:
                write(out)
            except InputError:
                expected = OLD
        assert without_temporaries(held(out)) == expected | others, step
        if not failed:
            break
    assert step > 15


def test_a_kill_at_any_step_leaves_one_model_and_the_next_run_clears_up(tmp_path, others, request):
    for step in itertools.count():
        out = put(tmp_path / str(step) / "out", OLD | others)

        def work(step=step, out=out):
            changes = ("replace", "rename", "unlink", "rmdir")  # a reader sees no other
            at_step(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL), changes)
            write(out)

        status = os.waitpid(fork(work), 0)[1]
        seen = without_temporaries(held(out))
        assert seen.items() >= others.items()
        if "saved_model.pb" in seen or "no links" not in request.node.name:
            assert seen in (OLD | others, NEW | others), step
            listed = {name for name, content in saved_folder.Origin(out).contents.items() if content}
            assert listed == set(filter(saved_folder.is_own_name, seen))
        saved_folder.check(out)
        assert held(out) in (OLD | others, NEW | others), step
        assert not list(out.parent.rglob("*.tmp"))
        if not status:
            break
        assert status == signal.SIGKILL
    assert step > 10


def test_kills_at_random_moments(tmp_path):
    out, file, rng = put(tmp_path / "out", OLD | MINE), tmp_path / "graph.pb", random.Random(0)
    file.write_bytes(b"a" * 2**16)

    def work():
        for contents, letter in itertools.cycle([(NEW, b"b"), (OLD, b"a")]):
            write(out, contents)
            files.write(file, [letter * 2**10] * 2**6)

    for _ in range(15):
        pid = fork(work)
        time.sleep(rng.uniform(0, 0.05))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        assert file.read_bytes() in (b"a" * 2**16, b"b" * 2**16)
        saved_folder.check(out)
        assert held(out) in (OLD | MINE, NEW | MINE)
    files.write(file, [b"last"])
    assert sorted(os.listdir(tmp_path)) == ["graph.pb", "out"]


def test_two_runs_with_one_out(tmp_path, others):
    def work(contents):
        for _ in range(10):
            write(out, contents)
            files.write(tmp_path / "graph.pb", [contents["saved_model.pb"]])

    out = put(tmp_path / "out", OLD | others) if others else tmp_path / "out"
    pids = [fork(lambda contents=contents: work(contents)) for contents in (OLD, NEW)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0, 0]
    assert held(out) in (OLD | others, NEW | others)
    assert sorted(os.listdir(tmp_path)) == ["graph.pb", "out"]


def test_only_abandoned_temporaries_are_cleared(tmp_path):
    kept = {".out.pb.mine.tmp": b"", ".other.pb.0123abcd.tmp": b""}
    put(tmp_path, kept | {".out.pb.0123abcd.tmp": b"abandoned"})
    with replacing.temporary(tmp_path / "out.pb", is_folder=False) as running:
        files.write(tmp_path / "out.pb", [b"new"])
        assert held(tmp_path) == kept | {"out.pb": b"new", running.name: b""}


SMALL = Graph.parse("x = Placeholder(dtype=float32)\ncopy = Identity(x)\ny = Tanh(copy)")
COMMAND = [sys.executable, "-P", "-m", "optihost", "optimize", "in.pb"]
SIGNAL_AFTER_THE_SWAP = """
import os, signal
def replace(*arguments, real=os.replace):
    real(*arguments)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        os.kill(os.getpid(), number)
os.replace = replace
def optihost_optimize(graph):
    print("from Python")
    os.write(1, b"from C")
"""


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path, {"in.pb": SMALL.to_bytes(), "out.pb": b"old", "noisy.py": SIGNAL_AFTER_THE_SWAP.encode()})


@pytest.mark.parametrize("trouble", ["a closed pipe", "a full disk", "no stream", "a signal"])
def test_once_out_is_swapped_in_the_run_has_succeeded(folder, trouble):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe, open("/dev/full", "wb") as full:
        streams = {"a closed pipe": {"stdout": pipe, "stderr": pipe}, "a full disk": {"stdout": full, "stderr": full}}
        streams["no stream"] = {"preexec_fn": lambda: os.closerange(1, 3)}
        flags = ["--plugin", "noisy.py"] * (trouble == "a signal")
        done = subprocess.run([*COMMAND, "-o", "out.pb", *flags], cwd=folder, **streams.get(trouble, {}))
    assert done.returncode == 0
    assert len(Graph.load(folder / "out.pb")) == 2
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_gets_the_model_alone(folder, name):
    (folder / "noisy.py").write_text("import os\n" + SIGNAL_AFTER_THE_SWAP.partition("os.replace = replace\n")[2])
    with (folder / "out.pb").open("ab") as out:
        done = subprocess.run(
            [*COMMAND, "-o", name, "--plugin", "noisy.py"], cwd=folder, stdout=out, stderr=subprocess.PIPE
        )
    assert done.returncode == 0
    assert (folder / "out.pb").read_bytes() == b"old" + optihost.optimize(SMALL).to_bytes()
    assert all(text in done.stderr for text in (b"from Python", b"from C", b"nodes"))


def test_a_saved_model_goes_to_standard_output_as_a_graph(tmp_path):
    done = CliRunner().invoke(cli, ["optimize", str(put(tmp_path, model_files(assets=()))), "-o", "-"])
    assert done.exit_code == 0 and "Tanh" in Graph(done.stdout_bytes).op_counts()
