"""Files as people have them: each is either read, or refused with its cause."""

import gzip
import io
import zipfile

import numpy as np
import pytest
import support
from google.protobuf import text_format

import optihost
from optihost import Graph, InputError
from optihost.api import demo_model
from optihost.io.formats import wire

SMALL = Graph.parse("x = Placeholder(dtype=float32)\ncopy = Identity(x)\ny = Tanh(copy)")
TEXT = text_format.MessageToString(SMALL.to_proto())


def keras_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("metadata.json", "{}")
    return buffer.getvalue()


def nodes(*described):
    return "".join(f"node {{ {text} }}" for text in described).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"# nothing\n\n", "is empty"),
        (demo_model()[:-1000], "truncated"),
        (TEXT[:-20].encode(), "not a valid text GraphDef"),
        (b"\x08\x09" + wire.field(2, b"pytorch") + wire.field(7, wire.field(2, b"main")), "an ONNX model"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "a TFLite model"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "an HDF5"),
        (keras_archive(), "a .keras file"),
        (gzip.compress(demo_model()), "a gzip archive"),
        (b'node { name: "caf\xe9" op: "NoOp" }', "not in UTF-8"),
        (b'node { name: "c" op: "NoOp" attr { key: "a" value { s: "caf\xe9" } } }', "not in UTF-8"),
        (b'node { name: "c" op: "NoOp" attr { key: "a" value { type: \xe9 } } }', "not in UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "a Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html></html>", "a web page"),
        (nodes('name: "y" op: "Neg" input: "gone"'), "dangling input: there is no node 'gone'"),
        (nodes('name: "a" op: "NoOp"', 'name: "a" op: "NoOp"'), "two nodes are named 'a'"),
        (nodes('name: "a" op: "Neg" input: "b"', 'name: "b" op: "Neg" input: "a"'), "cycle"),
        (nodes('name: "a" op: "Placeholder"', 'name: "b" op: "Neg" input: "a:1"'), "has no such output"),
        (nodes('name: "a"'), "node 'a' has no op"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(content, cause, tmp_path):
    (tmp_path / "model.pb").write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        optihost.optimize(tmp_path / "model.pb")
    assert "model.pb" in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        f"\n# caf\xe9\n{TEXT}# fin\xe9".encode("latin-1"),
        f"# comment\n{TEXT}".replace("\n", "\r").encode(),
    ],
    ids=range(8),
)
def test_text_in_any_dress_is_ordinary_input(content, tmp_path):
    (tmp_path / "model.pb").write_bytes(content)
    assert optihost.optimize(tmp_path / "model.pb").to_bytes() == optihost.optimize(SMALL).to_bytes()


def test_a_misspelled_name_gets_the_nearest_ones():
    with pytest.raises(InputError, match=r"'score' is not in the graph\. Did you mean 'scores'"):
        optihost.optimize(demo_model(), outputs=["score"])
    with pytest.raises(InputError, match="'scores:3' does not exist"):
        optihost.optimize(demo_model(), outputs=["scores:3"])


def test_a_file_past_two_gibibytes_is_refused_unread(tmp_path):
    with (tmp_path / "huge.pb").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match="2 GiB"):
        optihost.optimize(tmp_path / "huge.pb")


def test_a_result_past_two_gibibytes_is_refused(tmp_path):
    def bloat(graph):
        build = graph.builder()
        first = build.constant(np.arange(2**22, dtype="int32"))
        for _ in range(130):
            build.copy(first.node, [])

    with pytest.raises(InputError, match="2 GiB"):
        optihost.optimize(SMALL, passes=[], plugins=[bloat]).save(tmp_path / "out.pb")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["missing.pb"], ["in.pb", "--outputs", "z"], ["in.pb", "--passes", "prun"]])
def test_the_command_exits_2_with_one_line_and_leaves_out_alone(arguments, tmp_path):
    SMALL.save(tmp_path / "in.pb")
    (tmp_path / "out.pb").write_bytes(b"precious")
    done = support.cli("optimize", *arguments, "-o", "out.pb", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
    assert (tmp_path / "out.pb").read_bytes() == b"precious"
