"""TensorFlow's own readers read what the checkpoint writer writes. CHECKPOINT_CASES=5000 makes this a long run."""

import os
import shutil
from collections import Counter

import numpy as np
import tensorflow as tf

from optihost import DType, Tensor
from optihost.io.formats import files
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.checkpoint_writer import Revision

OTHERS = ["bool", "string", "complex64", "complex128", "qint8", "quint8", "qint32"]
TYPES = [each for each in DType if each.is_float or each.is_integer or each.name in OTHERS]
SLICED_TYPES = [DType.float32, DType.float64, DType.int32, DType.int64, DType.bool, DType.string]
KEY_PARTS = ["a", "b", "/", "é", "\xff", " ", "/.ATTRIBUTES/VARIABLE_VALUE", "long" * 40]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def draw_tensor(random, dtype, ranks=range(6)):
    """Any bits, so NaNs too, and seldom in the order in which they lie in memory."""
    shape = [pick(random, [0, *[1, 2, 3] * 6, 7]) for _ in range(pick(random, ranks))]
    if 0 < len(shape) < 3 and dtype is not DType.string and random.random() < 0.1:
        shape[0] = 20_000
    count = int(np.prod(shape))
    if dtype is DType.string:
        flat = np.array([random.bytes(pick(random, [0, 1, 5, 127, 128, 300])) for _ in range(count)], object)
    elif dtype is DType.bool:
        flat = random.random(count) < 0.5
    else:
        flat = np.frombuffer(random.bytes(count * dtype.numpy.itemsize), dtype.numpy)
    return Tensor(flat.reshape(shape).transpose(random.permutation(len(shape))), dtype)


def draw_tensors(random, types, ranks=range(6)):
    keys = ["".join(pick(random, KEY_PARTS) for _ in range(random.integers(1, 4))) for _ in range(random.integers(12))]
    return {key: draw_tensor(random, pick(random, types), ranks) for key in keys}


def written_by_tensorflow(random, prefix, is_old):
    """A checkpoint in either of its formats, in which some tensors are in slices."""
    tensors, parts = draw_tensors(random, SLICED_TYPES, range(1, 4)), []
    tensors = {key: each for key, each in tensors.items() if each.numpy().size} | {"step": Tensor(np.int64(5))}
    for key, tensor in tensors.items():
        array = tensor.numpy()
        # TensorFlow cannot put the slices of a string tensor together, whoever wrote them.
        if array.ndim and len(array) > 1 and tensor.dtype is not DType.string and random.random() < 0.5:
            cut, whole, rest = random.integers(1, len(array)), " ".join(map(str, array.shape)), ":-" * (array.ndim - 1)
            parts += [(key, f"{whole} {a},{b - a}{rest}", array[a:b]) for a, b in ((0, cut), (cut, len(array)))]
        else:
            parts.append((key, "", array))
    names, slices, arrays = map(list, zip(*parts, strict=True))
    values = [tf.constant(each) for each in arrays]
    if is_old:
        tf.raw_ops.SaveSlices(filename=prefix, tensor_names=names, shapes_and_slices=slices, data=values)
    else:
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=values)
    return Checkpoint.open(prefix), tensors


def content(array, dtype):
    array = np.asarray(array, object if dtype is DType.string else None)
    return array.shape, array.tolist() if dtype is DType.string else array.tobytes()


def assert_holds(prefix, tensors):
    listed = tf.train.load_checkpoint(prefix).get_variable_to_shape_map()
    assert listed == {key: list(each.shape) for key, each in tensors.items()}
    names, types = list(tensors), [tf.as_dtype(int(each.dtype)) for each in tensors.values()]
    restored = tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), dtypes=types)
    ours = Checkpoint.open(prefix)
    for (key, tensor), value in zip(tensors.items(), restored, strict=True):
        wanted = content(tensor.numpy(), tensor.dtype)
        assert content(value.numpy(), tensor.dtype) == wanted, key
        assert content(ours.read(key), tensor.dtype) == wanted, key


def test_tensorflow_reads_generated_types_shapes_and_shards(tmp_path):
    seen = Counter()
    for seed in range(int(os.environ.get("CHECKPOINT_CASES", 60))):
        random, folder = np.random.default_rng(seed), tmp_path / f"seed{seed}"
        folder.mkdir()
        checkpoint, tensors = None, {}
        if seed % 3:
            checkpoint, tensors = written_by_tensorflow(random, f"{folder}/base", is_old=seed % 3 == 2)
        for _ in range(random.integers(1, 3)):  # a revision may be of another
            kept = {key: each for key, each in tensors.items() if random.random() < 0.8}
            added = draw_tensors(random, TYPES) | {"last": draw_tensor(random, pick(random, TYPES))}
            checkpoint, tensors = Revision(checkpoint, kept, added), kept | added
        written = checkpoint.files(pick(random, [1, 50, 1000, 1 << 30]))
        for suffix, pieces in written.items():
            files.write(folder / f"new{suffix}", pieces)
        assert_holds(f"{folder}/new", tensors)
        seen.update([*(each.dtype for each in tensors.values()), "one shard" if len(written) == 2 else "shards"])
        shutil.rmtree(folder)
    assert seen.keys() == {*TYPES, "one shard", "shards"}
