import contextlib
import struct

import cramjam
import numpy as np
import pytest
import tensorflow as tf
from support.saved_models import weights

from optihost import InputError, Tensor
from optihost.io.formats import files, table, wire
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.checkpoint_writer import Revision

WHOLE = weights(300, 4)
TENSORS = {
    "float": weights(3, 2),
    "scalar": np.int64(-5),
    "empty": np.zeros((0, 3), np.float32),
    "flags": np.array([True, False]),
    "half": weights(5).astype(np.float16),
    "complex": weights(2).astype(np.complex64) * 1j,
    "words": np.array([[b"", b"a\0"], [b"\xff" * 200, b"z"]], object),
}


@pytest.fixture(params=["SaveV2", "SaveSlices"])
def prefix(request, tmp_path):
    names, slices = [*TENSORS, "sliced", "sliced"], [""] * len(TENSORS) + ["300 4 0,200:-", "300 4 200,100:-"]
    tensors = [tf.constant(each) for each in (*TENSORS.values(), WHOLE[:200], WHOLE[200:])]
    if request.param == "SaveSlices":
        tf.raw_ops.SaveSlices(filename=f"{tmp_path}/c", tensor_names=names, shapes_and_slices=slices, data=tensors)
        return tmp_path / "c"
    shards = [f"{tmp_path}/{shard}/c" for shard in range(2)]
    for shard, part in zip(shards, (slice(-1), slice(-1, None)), strict=True):
        tf.raw_ops.SaveV2(prefix=shard, tensor_names=names[part], shape_and_slices=slices[part], tensors=tensors[part])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=f"{tmp_path}/c")
    return tmp_path / "c"


only_bundles = pytest.mark.parametrize("prefix", ["SaveV2"], indirect=True)


def test_reads_what_tensorflow_wrote(prefix):
    checkpoint = Checkpoint.open(prefix)
    checkpoint.verify()
    for name, expected in (TENSORS | {"sliced": WHOLE}).items():
        np.testing.assert_array_equal(checkpoint.read(name), expected, strict=True)
    np.testing.assert_array_equal(checkpoint.read("sliced", ((190, 20), (1, 2))), WHOLE[190:210, 1:3])


@only_bundles
def test_tensorflow_reads_a_subset(prefix, tmp_path):
    checkpoint = Checkpoint.open(prefix)
    assert not checkpoint.read("float").flags.writeable  # it is the mapped file
    for suffix, pieces in Revision(checkpoint, ["words", "sliced"], {"new": Tensor(b"text" * 99)}).files().items():
        files.write(tmp_path / f"part{suffix}", pieces)
    reader = tf.train.load_checkpoint(str(tmp_path / "part"))
    assert reader.get_variable_to_shape_map().keys() == {"words", "sliced", "new"}
    assert reader.get_tensor("new") == b"text" * 99
    np.testing.assert_array_equal(reader.get_tensor("words"), TENSORS["words"])
    np.testing.assert_array_equal(reader.get_tensor("sliced"), WHOLE)


def test_tensorflow_accepts_the_checksums_of_tensors_that_only_change_their_keys(prefix, tmp_path):
    checkpoint = Checkpoint.open(prefix)
    moved = {f"new_{key}": checkpoint.tensor(key) for key in ("float", "words", "sliced")}
    moved["row"] = checkpoint.tensor("float", ((1, 1), (0, 2)))
    for suffix, pieces in Revision(None, (), moved).files().items():
        files.write(tmp_path / f"moved{suffix}", pieces)
    reader = tf.train.load_checkpoint(str(tmp_path / "moved"))
    for key, tensor in moved.items():
        np.testing.assert_array_equal(reader.get_tensor(key), tensor.numpy())


def test_snappy_blocks():
    def block(key, value):
        entry = b"\0" + wire.varint(len(key)) + wire.varint(len(value)) + key + value + struct.pack("<2I", 0, 1)
        packed = bytes(cramjam.snappy.compress_raw(entry)) + b"\1"
        return packed + struct.pack("<I", table.checksum(packed))

    data = block(b"key", b"ab" * 500)
    index = block(b"key", b"\0" + wire.varint(len(data) - 5))
    footer = (b"\0\0" + wire.varint(len(data)) + wire.varint(len(index) - 5)).ljust(40, b"\0")
    assert table.read(data + index + footer + table.encode({b"": b""})[-8:]) == {b"key": b"ab" * 500}


def test_damage_behind_valid_checksums_raises_only_input_errors(prefix):
    file = prefix if prefix.exists() else prefix.with_suffix(".index")
    values = {key: bytes(value) for key, value in table.read(file.read_bytes()).items()}
    keys, random, refused = sorted(values), np.random.default_rng(0), 0
    for _ in range(1000):
        key = keys[random.integers(len(keys))]
        at = random.integers(min(len(values[key]), 200))
        noise = random.bytes(1) if random.random() < 0.7 else wire.varint(int(random.integers(2**63)))
        files.write(file, [table.encode(values | {key: values[key][:at] + noise + values[key][at + 1 :]})])
        refused += 1
        with contextlib.suppress(InputError):
            checkpoint = Checkpoint.open(prefix)
            for name in checkpoint.types:
                checkpoint.read(name)
            checkpoint.verify()
            refused -= 1
    assert refused > 500
