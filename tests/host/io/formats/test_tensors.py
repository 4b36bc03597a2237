import numpy as np
import pytest
import support
import tensorflow as tf

import optihost
from optihost import DType, Graph, Tensor
from optihost.io.formats import protos
from optihost.io.formats.dtypes import HANDLES

TYPES = [dtype for dtype in DType if dtype not in HANDLES]


def sample(dtype):
    if dtype is DType.string:
        return np.array([[b"a\0", b""], [b"\xff", b"dd"]], object)
    return np.array([[0, 1], [1, 0] if "int2" in dtype.name else [3, 2]]).astype(dtype.numpy)


def tensorflow_type(dtype):
    try:
        return tf.as_dtype(int(dtype))
    except TypeError:
        pytest.skip("this TensorFlow lacks the type")


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", ["matrix", "scalar", "uniform"])
def test_every_type_is_written_as_tensorflow_reads_it(dtype, shape):
    array = {"matrix": sample(dtype), "scalar": sample(dtype)[0, 1, ...]}.get(shape)
    array = np.broadcast_to(sample(dtype)[0, 1, ...], (9, 9)) if array is None else array
    proto = protos.AttrValue.FromString(b"".join(Tensor(array, dtype)._encoded)).tensor
    theirs = tf.io.parse_tensor(proto.SerializeToString(), tensorflow_type(dtype)).numpy()
    assert np.asarray(theirs, dtype.numpy).tolist() == array.tolist()
    assert Tensor.from_proto(proto).numpy().tolist() == array.tolist()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("writer", ["python", "kernel"])
def test_every_type_is_read_as_tensorflow_writes_it(dtype, writer):
    theirs = tensorflow_type(dtype)
    for array in (sample(dtype), sample(dtype)[0, 1:]):
        try:
            data = tf.make_tensor_proto(array.view(theirs.as_numpy_dtype), theirs).SerializeToString()
        except TypeError:
            continue  # TensorFlow's Python cannot write a single element of some types
        if writer == "kernel":
            try:
                data = tf.io.serialize_tensor(tf.io.parse_tensor(data, theirs)).numpy()
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
                pytest.skip("no kernel for this type")
        read = Tensor.from_proto(protos.TensorProto.FromString(data)).numpy()
        assert (read.dtype, read.tolist()) == (dtype.numpy, array.tolist())


def constant(**fields):
    return protos.TensorProto(dtype=1, **fields)


def test_short_lists_repeat_their_last_value_and_empty_ones_are_zeros():
    shape = {"dim": [{"size": 4}]}
    assert Tensor.from_proto(constant(tensor_shape=shape, float_val=[1, 2])).numpy().tolist() == [1, 2, 2, 2]
    assert Tensor.from_proto(constant(tensor_shape=shape)).numpy().tolist() == [0, 0, 0, 0]


def test_one_value_for_a_huge_shape_stays_one_value():
    tensor = Tensor.from_proto(constant(tensor_shape={"dim": [{"size": 1 << 20}] * 2}, float_val=[7]))
    assert tensor.numpy()[5, 5] == 7
    assert Tensor(tensor.numpy()).stored_bytes < 64


def test_content_is_a_read_only_view_of_the_source():
    weights = np.arange(4096, dtype=np.float32)
    data = Graph.parse("", w=weights).to_bytes()
    array = Graph(data)["w"].output.constant
    assert np.shares_memory(array, np.frombuffer(data, np.uint8))
    assert not array.flags.writeable
    np.testing.assert_array_equal(array, weights)


def test_equality_is_by_bits_whatever_the_encoding():
    shape = {"dim": [{"size": 100}]}
    listed = Tensor.from_proto(constant(tensor_shape=shape, float_val=[0.0]))
    content = Tensor.from_proto(constant(tensor_shape=shape, tensor_content=bytes(400)))
    assert listed == content and hash(listed) == hash(content)
    assert listed != Tensor(np.full(100, -0.0, np.float32))
    assert listed != Tensor(np.zeros(100, np.int32))
    assert listed != Tensor(np.append(np.zeros(99, np.float32), np.float32(1)))


def test_content_of_the_wrong_size_is_an_error_and_no_constant():
    bad = constant(tensor_shape={"dim": [{"size": 3}]}, tensor_content=bytes(8))
    with pytest.raises(optihost.InputError, match="cannot read a float32"):
        Tensor.from_proto(bad).numpy()


@pytest.mark.parametrize("kind", ["float32", "float16", "int64", "uint8", "bool", "complex64"])
def test_dlpack_goes_both_ways(kind):
    weights = (np.arange(300) % 7).astype(kind)
    graph = Graph(Graph.parse("", odd_length=weights).to_bytes())
    tensor = graph["odd_length"].tensor
    np.testing.assert_array_equal(np.from_dlpack(tensor), weights)
    theirs = tf.experimental.dlpack.from_dlpack(tensor.__dlpack__())
    np.testing.assert_array_equal(tf.identity(theirs), weights)
    back = graph.builder().constant(theirs, name="back")
    support.assert_same([weights], support.tf_run(graph, {}, [back.name]))


@pytest.mark.parametrize("dtype", [DType.float32, DType.complex64], ids=str)
def test_a_signalling_nan_in_a_list_of_values_keeps_its_bits(dtype):
    bits = np.array([0xFF96FAFF, 0x7F800001], np.uint32).tobytes()[: dtype.numpy.itemsize]
    tensor = Tensor(np.frombuffer(bits, dtype.numpy).reshape(()))
    proto = protos.AttrValue.FromString(b"".join(tensor._encoded)).tensor
    assert not proto.tensor_content
    assert tf.io.parse_tensor(proto.SerializeToString(), tensorflow_type(dtype)).numpy().tobytes() == bits
    assert Tensor.from_proto(proto).numpy().tobytes() == bits


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [([-(2**63), 1], DType.int64), ([2**31], DType.int64), ([1 - 2**31, 2**31 - 1], DType.int32)],
)
def test_python_integers_keep_their_values(numbers, dtype):
    tensor = Tensor(numbers)
    assert (tensor.dtype, tensor.numpy().tolist()) == (dtype, numbers)
