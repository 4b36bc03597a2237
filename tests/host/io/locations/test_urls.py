"""Models at URLs, against moto's S3 server on loopback."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.saved_folders import model_files

import optihost
from optihost import InputError, api
from optihost.cli import cli
from optihost.io import locations
from optihost.io.locations import downloads, uploads, urls
from optihost.runtimes.fetching import fetch_model

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")

OLD = model_files("Sin", ["stale.txt"]) | {"variables/variables.index": b"old index"}
NEW = {"saved_model.pb": b"\x08\x01new", "variables/variables.index": b"new index", "assets/fresh.txt": b"fresh"}
_buckets = itertools.count()


@pytest.fixture(scope="module")
def s3():
    server = moto_server.ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY")]:
            patch.delenv(name)
        for name, value in {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "DEFAULT_REGION": "us-east-1",
            "ENDPOINT_URL": endpoint,
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setattr("fsspec.config.conf", {})
        patch.setattr("fsspec.core.conf", {})
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(s3):
    name = f"bucket{next(_buckets)}"
    s3.mkdir(name)
    return name


def put(s3, folder, contents):
    s3.pipe({f"{folder}/{name}": data for name, data in contents.items()})


def held(s3, folder):
    return {name.removeprefix(f"{folder}/"): s3.cat_file(name) for name in s3.find(folder)}


def on_disk(folder):
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}


def save_new(path):
    for name, data in NEW.items():
        file = Path(path.removesuffix("/saved_model.pb")) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def optimize(*words):
    return CliRunner().invoke(cli, ["optimize", *words])


def test_in_out_and_the_report_may_be_urls(s3, bucket):
    put(s3, bucket, {"in.pb": api.demo_model()})
    done = optimize(f"s3://{bucket}/in.pb", "-o", f"s3://{bucket}/a/out.pb", "--report", f"s3://{bucket}/report.json")
    assert done.exit_code == 0, done.output
    stored = held(s3, bucket)
    assert stored.keys() == {"in.pb", "a/out.pb", "report.json"}
    assert stored["a/out.pb"] == optihost.optimize(api.demo_model()).to_bytes()


def test_a_real_saved_model_goes_from_bucket_to_bucket(s3, bucket, tmp_path):
    from optihost.runtimes.tensorflow import runtime

    tf = runtime.tensorflow()
    module = tf.Module()
    module.w = tf.Variable(2.0)
    module.f = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([None], name="x")])
    tf.saved_model.save(module, str(tmp_path))
    put(s3, f"{bucket}/1", on_disk(tmp_path))
    assert optimize(f"s3://{bucket}/1", "-o", f"s3://{bucket}/2/", "--freeze").exit_code == 0
    done = CliRunner().invoke(cli, ["verify", f"s3://{bucket}/1/saved_model.pb", f"s3://{bucket}/2"])
    assert done.exit_code == 0 and "verified: 2 passed" in done.stdout, done.output


def test_a_large_file_is_read_in_blocks(s3, bucket, monkeypatch):
    monkeypatch.setattr(downloads, "_BLOCK", 2**16)
    put(s3, bucket, {"big.pb": (data := os.urandom(5 * 2**16 + 3))})
    with locations.localize(f"s3://{bucket}/big.pb") as path:
        assert Path(path).read_bytes() == data
    assert not Path(path).exists()


def test_a_meta_file_brings_its_checkpoint(s3, bucket):
    parts = {"m.meta": b"1", "m.index": b"2", "m.data-00000-of-00001": b"3"}
    put(s3, bucket, parts | {"m.other": b"4", "m2.index": b"5"})
    with locations.localize(f"s3://{bucket}/m.meta") as path:
        assert on_disk(Path(path).parent) == parts


@pytest.mark.parametrize("name", ["model", "model/saved_model.pb"])
def test_a_saved_model_is_replaced_whole(s3, bucket, name):
    put(s3, f"{bucket}/model", OLD)
    locations.publish(save_new, f"s3://{bucket}/{name}")
    assert held(s3, bucket) == {f"model/{name}": data for name, data in NEW.items()}


def test_other_files_at_the_url_stay(s3, bucket):
    mine = {"train.py": b"mine", "assets/labels.txt": b"mine", "original/saved_model.pb": b"mine"}
    put(s3, f"{bucket}/model", OLD | mine)
    locations.publish(save_new, f"s3://{bucket}/model")
    assert held(s3, f"{bucket}/model") == NEW | mine


def test_what_a_killed_upload_left_goes_once_it_is_old(s3, bucket, monkeypatch):
    put(s3, bucket, {"model.0123abcd.tmp/new/a": b"", "model.mine.tmp": b""})
    for age, left in ((3600, {"model.0123abcd.tmp/new/a"}), (-3600, set())):
        monkeypatch.setattr(uploads, "_ABANDONED_AFTER", age)
        locations.publish(save_new, f"s3://{bucket}/model")
        assert {name for name in held(s3, bucket) if "tmp" in name} == left | {"model.mine.tmp"}


def test_only_the_newest_version_is_downloaded(s3, bucket):
    put(s3, f"{bucket}/model/9", OLD)
    put(s3, f"{bucket}/model/10", NEW)
    with fetch_model(f"s3://{bucket}/model") as path:
        assert on_disk(Path(path).parent) == {f"10/{name}": data for name, data in NEW.items()}


@pytest.mark.parametrize("contents", [{"notes.txt": b"mine"}, {"notes.txt": b"mine", "saved_model.pb": b"\x0a\x00"}])
def test_any_other_folder_is_never_replaced(s3, bucket, contents):
    put(s3, f"{bucket}/model", contents)
    with pytest.raises(InputError, match="not a SavedModel"):
        locations.publish(save_new, f"s3://{bucket}/model")
    assert held(s3, f"{bucket}/model") == contents


@pytest.mark.parametrize(("method", "call"), [("put_file", 2), ("cp_file", 1), ("cp_file", 3), ("cp_file", 4)])
def test_a_failed_upload_leaves_the_old_model(s3, bucket, monkeypatch, method, call):
    put(s3, f"{bucket}/model", OLD)
    store, calls = urls.connect(f"s3://{bucket}")[0], itertools.count()
    real = getattr(store, method)

    def flaky(*arguments):
        if next(calls) == call:
            raise ConnectionError("the line dropped")
        return real(*arguments)

    monkeypatch.setattr(store, method, flaky)
    with pytest.raises(InputError, match="the line dropped"):
        locations.publish(save_new, f"s3://{bucket}/model")
    assert held(s3, bucket) == {f"model/{name}": data for name, data in OLD.items()}


def test_a_model_that_was_saved_anew_at_its_url_is_not_replaced(s3, bucket):
    put(s3, f"{bucket}/model", model_files("Sin"))
    result = optihost.optimize(url := f"s3://{bucket}/model")
    result.save(url)
    result.save(url)
    put(s3, f"{bucket}/model", newer := model_files("Cos"))
    with pytest.raises(InputError, match="has changed since"):
        result.save(url)
    assert held(s3, bucket) == {f"model/{name}": data for name, data in newer.items()}


@pytest.mark.parametrize("name", ["../escaped", "/etc/escaped", "a\\..\\..\\escaped"])
def test_a_remote_name_cannot_leave_the_folder(s3, bucket, name):
    put(s3, f"{bucket}/model", OLD)
    s3.call_s3("put_object", Bucket=bucket, Key=f"model/{name}", Body=b"x")
    with pytest.raises(InputError, match="leaves its folder"), locations.localize(f"s3://{bucket}/model"):
        pass


def test_errors_name_the_url(s3, bucket, tmp_path):
    put(s3, bucket, {"bad.pb": b"\x0a\xff\x12", "in.pb": api.demo_model()})
    for source, destination, message in [
        (f"s3://{bucket}/missing.pb", tmp_path / "out.pb", f"s3://{bucket}/missing.pb: no such file"),
        (f"s3://{bucket}/bad.pb", tmp_path / "out.pb", f"error: s3://{bucket}/bad.pb"),
        (f"s3://{bucket}/in.pb", "s3://no-such-bucket/out.pb", "cannot write s3://no-such-bucket/out.pb"),
        ("nothing://a/b.pb", tmp_path / "out.pb", "cannot read nothing://a/b.pb"),
    ]:
        done = optimize(source, "-o", str(destination))
        assert done.exit_code == 2 and message in done.stderr, done.output
    assert not s3.exists("no-such-bucket")


def test_a_file_system_with_real_folders(tmp_path):
    for _ in range(2):
        locations.publish(save_new, f"file://{tmp_path}/a/model")
    assert on_disk(tmp_path) == {f"a/model/{name}": data for name, data in NEW.items()}
    with locations.localize(f"file://{tmp_path}/a/model") as path:
        assert on_disk(path) == NEW


def test_without_fsspec_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(InputError, match=r"pip install 'optihost\[storage\]' s3fs"), locations.localize("s3://a/b"):
        pass
    with locations.localize("a/b.pb") as same:
        assert same == "a/b.pb"
