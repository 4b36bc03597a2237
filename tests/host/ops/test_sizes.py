"""Symbolic sizes: what the rules must keep known, beyond being true."""

import itertools

import numpy as np
import pytest
from ops.oracle import OpCase

from optihost.io.formats.dtypes import DType
from optihost.ops import sizes
from optihost.ops.facts import Fact, Size, product

A, B, C = (Size._fresh(label) for label in "abc")


def vector(*elements):
    return Fact(DType.int32, (len(elements),), elements)


def scalar(element, dtype=DType.int32):
    return Fact(dtype, (), (element,))


def floats(*shape):
    return Fact(DType.float32, shape)


def infer(op, *arguments, **attrs):
    def stand_in(fact):
        return [*map(stand_in, fact)] if isinstance(fact, list) else np.zeros((), fact.dtype.numpy)

    facts = [fact for argument in arguments for fact in (argument if isinstance(argument, list) else [argument])]
    return OpCase.of(op, [*map(stand_in, arguments)], attrs).infer(facts)


def test_broadcasting_ignores_order_grouping_and_repetition():
    join = sizes.broadcast
    assert len({join(join(a, b), c) for a, b, c in itertools.permutations([A, B, C])}) == 1
    assert join(A, B) not in (A, B, None)
    assert join(join(A, B), A) == join(B, A)
    assert (join(A, A), join(A, 1), join(A, 5), join(0, A)) == (A, A, 5, 0)


def test_sums_cancel():
    assert sizes.add([A, A]) == product([2, A])
    assert sizes.add([sizes.add([A, B, 3])], [B, 3]) == A
    assert sizes.add([A, B]) == sizes.add([B, A])
    assert sizes.difference(A, 1) is None


@pytest.mark.parametrize(
    ("op", "arguments", "attrs", "expected"),
    [
        ("Size", [floats(A, 3)], {}, [product([3, A])]),
        ("Slice", [vector(A, B, 3), vector(1), vector(-1)], {}, [B, 3]),
        (
            "StridedSlice",
            [vector(A, B, 3), vector(0), vector(0), vector(-1)],
            {"begin_mask": 1, "end_mask": 1},
            [3, B, A],
        ),
        ("ConcatV2", [[vector(A), Fact(DType.int32, (1,)), vector(2)], scalar(0)], {}, [A, None, 2]),
        ("Unpack", [vector(A, 2)], {"num": 2}, [A]),
        ("Split", [scalar(0), vector(A, 2, B, 3)], {"num_split": 2}, [A, 2]),
        ("ExpandDims", [scalar(A), scalar(0)], {}, [A]),
        ("Squeeze", [vector(A)], {}, [A]),
        ("Reshape", [scalar(A), vector(-1)], {}, [A]),
        ("Fill", [vector(2), scalar(A)], {}, [A, A]),
        ("FloorDiv", [vector(A, 6), vector(A, 2)], {}, [1, 3]),
        ("Maximum", [vector(A, A, 2), vector(A, 0, 1)], {}, [A, A, 2]),
        ("Equal", [vector(A, A, A, A), vector(A, B, -1, 0)], {}, [True, None, False, None]),
        ("SelectV2", [scalar(False, DType.bool), vector(A), vector(B)], {}, [B]),
        ("Mul", [vector(A, A, A), vector(-1, 0, 2**30)], {}, [None, 0, None]),
        ("Pad", [vector(A), Fact(DType.int32, (1, 2), (1, 0))], {}, [0, A]),
    ],
)
def test_elements_flow(op, arguments, attrs, expected):
    assert infer(op, *arguments, **attrs)[0].elements == tuple(expected)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ((A, 3), (A, 3), [(), ()]),
        ((A, 3), (3,), [None, (0,)]),
        ((A, 3), (), [None, (0, 1)]),
        ((A, 3), (B, 3), [None, None]),
        ((A, 1), (1, 1), [None, None]),
        ((product([2, A]), 3), (3,), [(), (0,)]),
    ],
)
def test_gradient_axes_are_given_where_no_symbol_can_change_them(one, other, expected):
    assert [fact.elements for fact in infer("BroadcastGradientArgs", vector(*one), vector(*other))] == expected


def test_a_reshape_of_an_empty_tensor_may_not_keep_the_missing_size():
    """With a batch of 0, TensorFlow leaves the zeros out when it solves for -1."""
    (expected,) = OpCase.of("Reshape", [np.zeros((0, 0, 8), np.float32), np.int32([0, -1, 4, 2])], {}).tensorflow()
    assert expected.shape == (0, 1, 4, 2)
    length = infer("Reshape", floats(A, B, 8), vector(A, -1, 4, 2))[0].shape[1]
    assert length not in (B, None)
    assert sizes.broadcast(length, B) == B
    assert infer("Reshape", floats(A, 5, 8), vector(A, -1, 2))[0].shape == (A, 20, 2)


def test_equal_convolutions_give_equal_sizes():
    def height(window, stride, padding):
        attrs = {"strides": [1, stride, stride, 1], "padding": padding}
        return infer("Conv2D", floats(1, A, 8, 3), floats(window, window, 3, 4), **attrs)[0].shape[1]

    assert height(3, 1, "SAME") == height(1, 1, "VALID") == A
    assert height(3, 2, "SAME") == height(1, 2, "VALID") not in (A, None, height(3, 2, "VALID"))
