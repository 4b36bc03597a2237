"""Models as people get them: archives, caches, version folders, checkpoints and plain web servers."""

import contextlib
import functools
import http.server
import io
import os
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import tf_run
from support.saved_folders import held, model_files, put
from support.saved_models import tf, v1

import optihost
from optihost import InputError
from optihost.api import demo_model
from optihost.cli import cli
from optihost.io import locations
from optihost.io.locations import archives

MODEL = model_files(assets=["my words 100%.txt"])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def optimize(*words):
    return CliRunner().invoke(cli, ["optimize", *map(str, words)])


def assert_is_the_model(source, **options):
    optihost.optimize(source, **options).save("out")
    assert held("out")["assets/my words 100%.txt"] == b"Tanh"
    assert "Tanh" in optihost.optimize("out").graph.op_counts()
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))


def tar(contents, *special):
    with tarfile.open("model.tar", "w") as archive:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, kind, target in special:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    return "model.tar"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("top", ["", "deep/model"])
def test_archives(tmp_path, kind, top):
    put(tmp_path / "download" / top, MODEL | {"config.json": b"{}", "metadata.json": b"{}"})
    put(tmp_path / "download", {"frozen.pb": demo_model(), "__MACOSX/saved_model.pb": b""})
    os.rename(shutil.make_archive("model", kind, "download"), "no suffix")
    assert_is_the_model("no suffix")


def test_an_archive_of_one_graph_or_of_versions():
    result = optihost.optimize(tar({"v1/graph.pb": demo_model(), "v1/._graph.pb": b"", "labels.txt": b"cat"}))
    assert result.report.notes[0] == "The model is v1/graph.pb in model.tar."
    versions = {"m/9": model_files("Sin"), "m/10": MODEL}
    assert_is_the_model(tar({f"{top}/{name}": data for top, each in versions.items() for name, data in each.items()}))
    with pytest.raises(InputError, match=r"several models: a\.pb, b\.pb"):
        optihost.optimize(tar({"a.pb": demo_model(), "b.pb": demo_model()}))


@pytest.mark.parametrize(("kind", "target"), [(tarfile.SYMTYPE, "../blob"), (tarfile.LNKTYPE, "blob")])
def test_a_link_within_an_archive_is_a_copy(kind, target):
    contents = {"saved_model.pb": MODEL["saved_model.pb"], "blob": b"Tanh"}
    assert_is_the_model(tar(contents, ("assets/my words 100%.txt", kind, target)))


def test_nothing_leaves_an_archives_folder(tmp_path):
    secret = str(put(tmp_path, {"secret": b"mine"}) / "secret")
    for contents, special, cause in [
        ({"../../escaped": b""}, [], "leaves its folder"),
        ({secret: b""}, [], "leaves its folder"),
        ({}, [("assets/a", tarfile.SYMTYPE, secret)], "no file in the archive"),
        ({}, [("assets/a", tarfile.LNKTYPE, "../" * 20 + secret)], "no file in the archive"),
        ({}, [("a", tarfile.SYMTYPE, "b"), ("b", tarfile.SYMTYPE, "a")], "no file in the archive"),
        ({}, [("pipe", tarfile.FIFOTYPE, "")], "neither a file nor a folder"),
    ]:
        with pytest.raises(InputError, match=f"model.tar .*{cause}"):
            optihost.optimize(tar(MODEL | contents, *special))
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("..\\escaped", "")
    with pytest.raises(InputError, match="leaves its folder"):
        optihost.optimize("model.zip")
    assert Path(secret).read_bytes() == b"mine"


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_is_too_large_or_cut_short(tmp_path, monkeypatch, kind):
    archive = shutil.make_archive("model", kind, put(tmp_path / "download", MODEL | {"zeros": bytes(2**21)}))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="unpacks to more than 1,048,576 bytes"):
        patch.setattr(archives, "ALWAYS_ALLOWED", 2**20)
        optihost.optimize(archive)
    os.truncate(archive, os.path.getsize(archive) - 6)
    with pytest.raises(InputError, match="damaged or cut short"):
        optihost.optimize(archive)


def test_a_hugging_face_snapshot_but_no_other_link(tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/0123/tensorflow"
    for number, (name, data) in enumerate(MODEL.items()):
        blob = put(tmp_path / "models--a--b/blobs", {str(number): data}) / str(number)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
    assert_is_the_model(snapshot)
    for name in ("assets/link", "keras_metadata.pb"):
        (snapshot / name).symlink_to(put(tmp_path, {"secret": b"mine"}) / "secret")
        done = optimize(snapshot, "-o", "second")
        assert done.exit_code == 2 and "--follow-links" in done.stderr and not Path("second").exists()
        assert optimize(snapshot, "-o", "third", "--follow-links").exit_code == 0
        assert held("third")[name] == b"mine"
        (snapshot / name).unlink()


def test_a_folder_of_versions(tmp_path):
    put(tmp_path / "models/9", model_files("Sin"))
    put(tmp_path / "models/10", MODEL)
    assert_is_the_model("models")
    assert "The model is 10 in models." in optimize("models", "-o", "models/11").stdout


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """Two checkpoints in a folder that has been moved since. The latest doubles its input, and sorts first by name."""
    folder = tmp_path_factory.mktemp("training")
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.get_variable("w", [])
        tf.multiply(v1.placeholder("float32", [], "x"), w, "y")
        saver = v1.train.Saver()
        for step, value in ((9, 1.0), (10, 2.0)):
            session.run(w.assign(value))
            saver.save(session, str(folder / "run/model.ckpt"), step)
    shutil.make_archive(folder / "moved", "zip", folder, "run")
    return (folder / "run").rename(folder / "moved")


def doubles(source, **options):
    return tf_run(
        optihost.optimize(source, freeze=True, outputs="y", as_graph=True, **options), {"x": np.float32(3)}, ["y"]
    ) == [6]


@pytest.mark.parametrize(
    "end", ["", ".zip", "/model.ckpt-10", "/model.ckpt-10.index", "/model.ckpt-10.data-00000-of-00001"]
)
def test_each_spelling_of_a_checkpoint(training, end):
    assert doubles(f"{training}{end}")
    assert doubles(training / "model.ckpt-9.meta", checkpoint=f"{training}{end}")


def test_a_checkpoint_that_leaves_a_choice_or_has_no_graph(training):
    shutil.copytree(training, "run", ignore=shutil.ignore_patterns("checkpoint", "*.meta"))
    with pytest.raises(InputError, match=r"several checkpoints.*model\.ckpt-10, model\.ckpt-9"):
        optihost.optimize("run")
    with pytest.raises(InputError, match="weights but no graph"):
        optihost.optimize("run/model.ckpt-10.index")


@contextlib.contextmanager
def serving(folder, has_listings=True):
    """Python's own server, which ignores Range."""
    pytest.importorskip("aiohttp")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def list_directory(self, path):
            return super().list_directory(path) if has_listings else self.send_error(403)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("has_listings", [True, False])
def test_a_plain_web_server(tmp_path, training, has_listings):
    site = put(tmp_path / "site", {"big file.pb": (big := os.urandom(20_000_000))})
    shutil.make_archive(site / "model", "gztar", put(site / "my models/3", MODEL))
    shutil.copytree(training, site / "run")
    with serving(site, has_listings) as address:
        with locations.localize(f"{address}/big%20file.pb?download=true") as path:
            assert Path(path).read_bytes() == big
        ends = ["my models/3", "my%20models/3/", "my%20models/3/saved_model.pb", "model.tar.gz"]
        for end in ends + ["my models"] * has_listings:
            assert_is_the_model(f"{address}/{end}")
            shutil.rmtree("out")
        for end in ("run", "run/model.ckpt-10", "run/model.ckpt-10.index"):
            assert doubles(f"{address}/{end}")
        with pytest.raises(InputError, match=r"/gone\.pb: no such file"):
            optihost.optimize(f"{address}/gone.pb")


def test_a_tilde_after_an_equals_sign(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(put(tmp_path / "home", {"in.pb": demo_model()})))
    assert optimize("~/in.pb", "--output=~/out.pb", "--report=~/report.json", "--dump=~/dump").exit_code == 0
    assert (os.listdir("."), sorted(os.listdir("home"))) == (["home"], ["dump", "in.pb", "out.pb", "report.json"])


@pytest.mark.parametrize(
    "line",
    ["out --outputs scores, b", "out --outputs scores ,b", "out.pb --outputs scores b", "out --input-shape image=1, 2"],
)
def test_a_space_in_a_list_gets_a_hint(tmp_path, line):
    put(tmp_path, {"in.pb": demo_model()})
    done = optimize("in.pb", "-o", *line.split())
    assert done.exit_code == 2 and "--outputs a,b" in done.stderr
    assert os.listdir(".") == ["in.pb"]


@pytest.mark.parametrize("name", ["out.keras", "out.h5", "out.tar.gz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    done = optimize(put(tmp_path / "in", MODEL), "-o", name)
    assert done.exit_code == 2 and "optihost writes no" in done.stderr
