"""The tables that TensorFlow filled, held to the TensorFlow that is installed."""

import numpy as np
import pytest
from ops import probes
from ops.oracle import OpCase

import optihost
from optihost import DType, Trait, op_info, ops_with
from optihost.kernels import tables
from optihost.ops import info, safety, signatures


@pytest.mark.parametrize("op", probes.PROBED)
def test_the_table_admits_all_that_a_kernel_shows(op):
    seen, listed = probes.probe(op, rounds=5), op_info(op)
    assert listed.has(Trait.SHARES_MEMORY) or not seen["shares"]
    causes = info.causes_of_errors(op)
    assert all(
        cause in causes and set(kinds.split()) <= set(causes[cause].split()) for cause, kinds in seen["raises"].items()
    )
    assert listed.has(Trait.CAN_RAISE) == bool(causes)
    assert listed.max_rank == seen.get("max_rank", 0)
    assert {DType[name] for name in seen.get("imprecise", "").split()} <= listed.imprecise_types


def test_the_probe_sees_shared_memory():
    row = np.ones((1, 2), np.float32)
    assert OpCase.of("Transpose", [row, np.int32([1, 0])], {}).shares_memory()
    assert not OpCase.of("Neg", [row], {}).shares_memory()


@pytest.mark.parametrize("op", ["Erf", "Einsum", "Relu", "Rint", "Softplus"])
def test_cpu_kernel_types(op):
    attrs = {"equation": "ab->ba"} if op == "Einsum" else {}
    for dtype in (DType.float16, DType.bfloat16, DType.float64, DType.int32, DType.uint8):
        x = np.ones((2, 2), dtype.numpy)
        runs = OpCase.of(op, [[x] if attrs else x], attrs).tensorflow() is not None
        assert op_info(op).runs_on_cpu(T=dtype) == runs, dtype


def test_ranks_and_dates():
    assert op_info("Pad").runs_on_cpu(6, T=DType.float32)
    assert not op_info("Pad").runs_on_cpu(7, T=DType.float32)
    tensorflow_1_14 = 38
    assert op_info("MatMul").since < op_info("BatchMatMulV2").since <= tensorflow_1_14 < op_info("Einsum").since
    assert op_info("Conv2D").attrs_since["explicit_paddings"] == tensorflow_1_14


def test_an_op_that_nobody_vouched_for_gets_the_careful_answers():
    for name in ("NoSuchOp", "Bincount"):
        assert op_info(name).has(Trait.CAN_RAISE, Trait.SHARES_MEMORY)
        assert not op_info(name).runs_on_cpu(rank=1)
        assert DType.bfloat16 in op_info(name).imprecise_types


def test_traits_are_declared_only_for_real_ops_that_fit_them():
    assert {op for trait in Trait for op in ops_with(trait)} <= signatures.table().keys()
    for trait, count in ((Trait.UNARY | Trait.IDENTITY, 1), (Trait.BINARY | Trait.PRODUCT | Trait.REDUCTION, 2)):
        assert {len(signatures.standard(op).inputs) for op in ops_with(trait)} == {count}


@pytest.mark.parametrize("name", ["ROUTES", "SWITCH", "MERGE", "ENTER", "EXIT", "NEXT_ITERATION"])
def test_routing_traits_agree_with_the_bits_that_kernels_read(name):
    bits = {op: safety.traits_of(signatures.standard(op), {}, False) for op in signatures.table()}
    assert ops_with(Trait[name]) == {op for op in bits if bits[op] & getattr(tables, name)}


def test_the_routing_ops_forward_a_tensor_except_those_that_only_decide():
    assert ops_with(Trait.ROUTES) - ops_with(Trait.FORWARDS) == {"LoopCond", "ControlTrigger"}
    assert ops_with(Trait.FORWARDS) < ops_with(Trait.ROUTES)


def test_a_placeholder_has_no_input_to_fall_back_on():
    sources = {op for op in signatures.table() if op.startswith("Placeholder") and not signatures.standard(op).inputs}
    assert ops_with(Trait.PLACEHOLDER) == sources


@pytest.mark.parametrize("trait", [Trait.INCREASING, Trait.DECREASING])
def test_monotonic_ops(trait):
    for op in ops_with(trait):
        (y,) = OpCase.of(op, [np.linspace(-3, 3, 41)], {}).tensorflow()
        steps = np.diff(y[np.isfinite(y)])
        assert (steps > 0 if trait is Trait.INCREASING else steps < 0).all(), op


def test_several_traits_ask_for_all_and_a_union_for_either():
    gelu = optihost.CustomOp("Gelu", ["x: float"], ["y: float"], pure=True, traits=Trait.ACTIVATION)
    text = "x = Placeholder(dtype=float32)\nn = Neg(x)\ne = Exp(x)\nm = Mul(n, e)\ng = Gelu(m)\nu = Unknown(g)"
    graph = optihost.Graph.parse(text, [gelu])
    assert [node.name for node in graph if node.has(Trait.UNARY | Trait.BINARY, Trait.EXACT)] == ["n", "m"]
    assert [node.name for node in graph if node.has(Trait.UNARY)] == ["n", "e", "g"]
    assert [node.name for node in graph if node.has(Trait.CAN_RAISE)] == ["x", "m", "u"]
