"""What must not hide a difference, and what must not be taken for one."""

import numpy as np
import pytest

import optihost
from optihost import Graph, VerificationError, verify
from optihost.pipeline.reporting.progress import LISTENER
from optihost.pipeline.task import Task
from optihost.verification import optimized

X = "x = Placeholder(dtype=float32, shape=<?, 4>)\n"
IDS = "x = Placeholder(dtype=int32, shape=<?, 4>)\n"


def compare(a, b, **options):
    return verify(Graph.parse(a), Graph.parse(b), **options)


def as_result(a, b, **options):
    """Verify `b` as if optimizing `a` with these options had given it."""
    made = optihost.optimize(Graph.parse(b), passes=[])
    return optimized.check(Graph.parse(a), made._model, Task.of(options), [])


@pytest.mark.parametrize(
    "mask", ["0, 0, 0, -1e9", "0, -1e4, -1e4, -1e4", "0, 0, -1e9, -3e38", "0, -1e4, -2e4, -3e4", "0, -1e4, -1e4, -1e9"]
)
def test_a_mask_hides_no_difference(mask):
    text = X + "s = Mul(x, {})\ny = AddV2(s, float32[4]{{" + mask + "}})"
    assert compare(text.format(1.0), text.format(1.00001)).status == "passed"
    with pytest.raises(VerificationError, match=r"\); element \[\d, [012]\]"):
        compare(text.format(1.0), text.format(1.01))


def test_a_large_row_hides_no_difference_in_the_others():
    rows = np.float32(10) ** np.arange(8, dtype=np.float32)[:, None] * np.ones(4, np.float32)
    with pytest.raises(VerificationError, match=r"element \[0, 0\] is 2\.0, not 1\.0"):
        compare(X + "y = Abs(x)", X + "y = Maximum(x, 2.0)", verify_inputs={"x": rows})


HARD = {
    "-1 as an id": (IDS + "y = OneHot(x, 5, 1.0, 0.0)", IDS + "a = Abs(x)\ny = OneHot(a, 5, 1.0, 0.0)"),
    "negative integers": (IDS + "a = AddV2(x, 1)\ny = FloorMod(a, 3)", IDS + "a = AddV2(x, 1)\ny = TruncateMod(a, 3)"),
    "a large batch": (X + "y = Neg(x)", X + "n = Neg(x)\ny = StridedSlice(n, [0], [16], [1])"),
    "large inputs": (X + "y = Relu(x)", X + "y = Relu6(x)"),
    "huge integers": (IDS + "y = Identity(x)", IDS + "f = Cast(x, DstT=float32)\ny = Cast(f, DstT=int32)"),
    "huge inputs": (X + "y = Identity(x)", X + "y = Minimum(x, 65504.0)"),
    "infinite inputs": (X + "y = Identity(x)", X + "y = Minimum(x, 1e30)"),
    "a NaN input": (X + "y = Equal(x, x)", X + "z = ZerosLike(x)\ny = Equal(z, z)"),
}


@pytest.mark.parametrize("hardship", HARD)
def test_a_fault_that_only_hard_inputs_show(hardship):
    with pytest.raises(VerificationError, match=f"with {hardship}, "):
        compare(*HARD[hardship])


def test_who_is_held_to_which_inputs():
    samples = {"x": np.ones((2, 4))}
    for hardship in ("huge inputs", "infinite inputs", "a NaN input"):
        assert compare(*HARD[hardship], fast_math=True).checked
    assert as_result(*HARD["large inputs"], enable="quantize_weights").checked
    assert as_result(*HARD["a large batch"], enable="quantize_weights", verify_inputs=samples).checked
    for hardship, options in (("a large batch", {"tolerance": 0.1}), ("large inputs", {"verify_inputs": samples})):
        with pytest.raises(VerificationError, match=hardship):
            as_result(*HARD[hardship], **options)
        with pytest.raises(VerificationError, match=hardship):
            compare(*HARD[hardship], **options)
    assert compare(*HARD["a large batch"], tolerance=0.1, verify_inputs=samples).checked


@pytest.mark.parametrize(
    "checked",
    [
        'y = CheckNumerics(x, message="x")',
        "m = Max(x, [0, 1])\nok = Less(m, 5.0)\na = Assert(ok, m)\ny = Identity(x, ^a)",
    ],
)
def test_a_lost_check_is_named(checked):
    assert any("lost a check" in note for note in compare(X + checked, X + "y = Identity(x)").notes)
    assert not compare(X + checked, X + checked).notes
    with pytest.raises(VerificationError, match=r"(?s)lost a check.*strip_debug"):
        as_result(X + checked, X + "y = Identity(x)")
    for asked in ("strip_debug", "remove_control_dependencies"):
        assert any("lost a check" in note for note in as_result(X + checked, X + "y = Identity(x)", enable=asked).notes)


def test_an_input_that_refuses_a_hard_value_does_not_spare_the_others():
    text = IDS + "i = Placeholder(dtype=int32, shape=<2>)\nrows = GatherV2(float32[3]{1, 2, 3}, i, 0)\n"
    with pytest.raises(VerificationError, match="with -1 as an id"):
        compare(text + "y = Identity(x)", text + "y = Abs(x)")


def test_rounding_that_hard_inputs_magnify_is_no_difference():
    """The sine of a million has no digit left that does not depend on how the product was rounded."""
    original = X + "a = Mul(x, 0.7)\nb = Mul(a, 1.3)\ny = Sin(b)\nsign = Greater(y, 0.0)"
    folded = X + "b = Mul(x, 0.91)\ny = Sin(b)\nsign = Greater(y, 0.0)"
    assert compare(original, folded).status == "passed"


def test_an_input_that_becomes_a_size_stays_small():
    text = "n = Placeholder(dtype=float32, shape=<3>)\na = Abs(n)\ns = Cast(a, DstT=int32)\ny = Fill(s, 1.0)"
    assert compare(text, text.replace("Abs(n)", "Abs(m)") + "\nm = Minimum(n, 2.0)").status == "passed"


def test_a_check_that_compares_nothing_fails():
    random = X + "r = RandomUniform(int32[1]{4}, dtype=float32)\ny = Sub(r, x)"
    with pytest.raises(VerificationError, match="nothing was verified"):
        as_result(random, random)


def test_an_output_that_is_always_nan_verifies_nothing():
    root = X + "a = Abs(x)\nn = Sub(-1.0, a)\nr = Sqrt(n)\n"
    with pytest.raises(VerificationError, match=r"(?s)nothing was verified.*all NaN"):
        as_result(root + "y = Mul(r, 2.0)", root + "y = Mul(r, 3.0)")


def test_the_last_of_many_supplied_rows_counts():
    text = "x = Placeholder(dtype=float32, shape=<1>)\ny = Minimum(x, {})"
    rows, steps = {"x": np.arange(100.0)}, []
    listening = LISTENER.set(steps.append)
    assert compare(text.format(200.0), text.format(99.0), verify_inputs=rows, tolerance=0.002).status == "passed"
    LISTENER.reset(listening)
    assert steps[-1] == "verifying: 99 calls"
    with pytest.raises(VerificationError, match=r"is 98\.0, not 99\.0"):
        compare(text.format(200.0), text.format(98.0), verify_inputs=rows, tolerance=0.002)


def test_large_answers_hide_no_difference_in_another_call():
    x = "x = Placeholder(dtype=float32, shape=<2>)\n"
    rows = {"x": np.float32([[1e6, 2e6]] * 6 + [[0.5, 0.5]])}
    wrong = x + "odd = Equal(x, 0.5)\nmore = Cast(odd, DstT=float32)\ny = AddV2(x, more)"
    with pytest.raises(VerificationError, match=r"is 1\.5, not 0\.5"):
        compare(x + "y = Identity(x)", wrong, verify_inputs=rows)
    rows = {"x": np.float32([[1e6, 2e6]] * 6 + [[1234567, -1234566]])}
    cancelling = x + "a = Mul(x, 0.7)\ny = Sum(a, 0)", x + "a = Sum(x, 0)\ny = Mul(a, 0.7)"
    assert compare(*cancelling, verify_inputs=rows).status == "passed"


def test_a_file_with_no_rows_verifies_nothing(tmp_path):
    np.save(tmp_path / "none.npy", np.zeros((0, 4), np.float32))
    with pytest.raises(optihost.InputError, match="only empty arrays"):
        compare(X + "y = Neg(x)", X + "y = Abs(x)", verify_inputs=tmp_path / "none.npy")
