"""The files that people hold serve as inputs: .npy, an .npz without names, and the requests that a server was sent."""

import json

import numpy as np
import pytest

from optihost import Graph, InputError, VerificationError, verify
from optihost.io.formats.dtypes import DType
from optihost.verification.inputs import read_supplied
from optihost.verification.inputs.drawing import Spec

X, S = Spec("x", DType.float32, (None, 2)), Spec("s", DType.string, (None,))
ROWS = [[1.0, 2.0], [3.0, 4.0]]


def batches(path, *specs, signature=None):
    by_key = {spec.key: spec for spec in specs}
    found = read_supplied(path).of_signature(signature).batches(by_key, lambda name: name if name in by_key else None)
    return [{key: array.tolist() for key, array in batch.items()} for batch in found]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "given"


def test_unnamed_arrays_go_to_the_inputs_that_they_fit(tmp_path):
    np.save(tmp_path / "one.npy", ROWS)
    assert batches(tmp_path / "one.npy", S, X) == [{"x": ROWS}]
    np.savez(tmp_path / "three.npz", ["a", "b"], [[5, 6]], ROWS)
    ids = Spec("ids", DType.int32, (None, 2))
    assert batches(tmp_path / "three.npz", X, ids, S) == [{"x": ROWS, "s": [b"a", b"b"], "ids": [[5, 6]]}]
    with pytest.raises(InputError, match="has no name, and fits each of the inputs x, z"):
        batches(tmp_path / "one.npy", X, Spec("z", DType.float32, (None, 2)))


def test_the_last_rows_fill_a_fixed_batch(tmp_path):
    np.save(tmp_path / "rows.npy", [*ROWS, [5, 6]])
    assert batches(tmp_path / "rows.npy", Spec("x", DType.float32, (2, 2))) == [{"x": ROWS}, {"x": [[5, 6], [5, 6]]}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "body",
    [{"instances": ROWS}, {"inputs": ROWS}, {"inputs": {"x": ROWS}}, {"instances": [{"x": row} for row in ROWS]}],
)
def test_each_form_of_a_request(path, body, encoding):
    path.write_text(json.dumps(body, indent=1), encoding)
    assert batches(path, X) == [{"x": ROWS}]


def test_each_line_is_a_call_of_the_signature_that_it_names(path):
    bodies = [
        {"instances": ["é", {"b64": "AAEA"}], "signature_name": "a"},
        {"instances": ["b"], "signature_name": "b"},
        {"inputs": {"s": ["any"]}},
    ]
    path.write_text("\r\n".join(map(json.dumps, bodies)) + "\r\n\r\n")
    assert batches(path, S, signature="a") == [{"s": ["é".encode(), b"\0\1\0"]}, {"s": [b"any"]}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[1, 2]]", 'either "instances" or "inputs"'),
        ('{"inputs": [[1, 2]]}\n{"inputs": [[1, 2], [3]]}', "at line 2, the values are lists of different lengths"),
        ('{"inputs": [[1, 2]]}\n{"inputs": [[1, 2]', "line 2 column"),
        ('{"inputs": {"x": [[1, null]]}}', "the values of 'x' are not all numbers"),
        ('{"instances": [{"x": [1, 2]}, {"z": [1, 2]}]}', "do not all name the same inputs"),
        ('{"inputs": {"z": [[1, 2]]}}', "'z', which is not an input"),
        ('{"inputs": [[1, 2, 3]]}', r"as int64\[1, 3\] they fit no input. The inputs are: x \(float32\[\?, 2\]\)"),
        ('{"inputs": [[1, 2]]}\n{"inputs": [[1, 2, 3]]}', r"in another, .* as int64\[1, 3\]"),
    ],
)
def test_a_bad_request_is_named(path, text, message):
    path.write_text(text)
    graph = Graph.parse("x = Placeholder(dtype=float32, shape=<?, 2>)\ny = Neg(x)")
    with pytest.raises(InputError, match=message):
        verify(graph, graph, verify_inputs=path)


def test_a_large_request_hides_no_difference_in_a_later_one(path):
    path.write_text("\n".join(json.dumps({"instances": [[value, value]]}) for value in [1e8, *range(5, 40), 1]))
    original, other = (
        Graph.parse(f"x = Placeholder(dtype=float32, shape=<?, 2>)\ny = Maximum(x, {v})") for v in (0.0, 1.5)
    )
    with pytest.raises(VerificationError, match=r"is 1\.5, not 1\.0"):
        verify(original, other, verify_inputs=path)
