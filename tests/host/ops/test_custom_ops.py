"""A custom op is declared with the strings of its REGISTER_OP."""

import pytest

from optihost import CustomOp, DType, Graph, InputError, ShapeAttr
from optihost.ops import signatures


def signature(**fields):
    return Graph(custom_ops=[CustomOp("Vendor", **fields)]).signature("Vendor")


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attrs"),
    [
        (
            "Conv2D",
            ["input: T", "filter: T"],
            ["output: T"],
            [
                "T: {half, bfloat16, float, double, int32}",
                "strides: list(int)",
                "use_cudnn_on_gpu: bool = true",
                "padding: {'SAME', 'VALID', 'EXPLICIT'}",
                "explicit_paddings: list(int) = []",
                """data_format: { "NHWC", "NCHW" } = 'NHWC' """,
                "dilations: list(int) = [1, 1, 1, 1]",
            ],
        ),
        (
            "ConcatV2",
            ["values: N * T", "axis: Tidx"],
            ["output: T"],
            ["N: int >= 2", "T: type", "Tidx: {int32, int64} = DT_INT32"],
        ),
        (
            "Assign",
            ["ref: Ref(T)", "value: T"],
            ["output_ref: Ref(T)"],
            ["T: type", "validate_shape: bool = true", "use_locking: bool = true"],
        ),
        ("Placeholder", [], ["output: dtype"], ["dtype: type", "shape: shape = { unknown_rank: true }"]),
        ("IdentityN", ["input: T"], ["output: T"], ["T: list(type) >= 1"]),
    ],
)
def test_a_declaration_gives_what_tensorflow_makes_of_it(op, inputs, outputs, attrs):
    ours, theirs = signature(inputs=inputs, outputs=outputs, attrs=attrs), signatures.standard(op)
    assert (ours.inputs, ours.outputs, list(ours.proto.attr)) == (
        theirs.inputs,
        theirs.outputs,
        list(theirs.proto.attr),
    )


def test_sets_of_types_and_defaults():
    attrs = ["U: {numbertype, bool}", "Ts: list({float, half}) = [DT_HALF]", "e: float = 1e-3", "s: string = 'a = }'"]
    found = signature(attrs=[*attrs, "n: int = 1", "dims: shape = { dim { size: 2 } }"], defaults={"n": 5})
    assert found.defaults == {
        "Ts": (DType.float16,),
        "e": pytest.approx(1e-3),
        "s": "a = }",
        "n": 5,
        "dims": ShapeAttr((2,)),
    }
    allowed = set(found.proto.attr[0].allowed_values.list.type)
    assert {DType.bool, DType.complex64} <= allowed
    assert DType.string not in allowed


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("T: {float, halfe}", "'halfe' is not a type"),
        ("n: integer", "'integer' is not a type"),
        ("n: int = many", "the default is no int"),
        ("T: type = \udce9", "the default is no type"),
        ("e: float >= 1", "only an int or a list"),
        ("n: list(int", "cannot read"),
    ],
)
def test_a_mistake_is_named(spec, complaint):
    with pytest.raises(InputError, match=f"custom op 'Vendor'.*{complaint}"):
        signature(attrs=[spec])
