"""Graphs on which a tempting rewrite gives a wrong answer, each put through the whole pipeline and run in TensorFlow."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from support import as_bytes, check, tf_run

import optihost

pytestmark = pytest.mark.parametrize("target", ["portable", "tensorflow"])

NAN, INF = np.nan, np.inf


class Trap(NamedTuple):
    text: str
    feeds: dict
    outputs: str = "y"
    tolerance: float = 0.0
    constants: dict | None = None


def floats(*values):
    return np.array(values, np.float32)


def ramp(*shape):
    return (np.arange(np.prod(shape)) * 7 % 17 / 4 - 2).astype(np.float32).reshape(shape)


def graph_of(trap):
    """Each feed that the text does not define gets a placeholder of its type and shape."""
    arrays = {
        n: np.asarray(value) for n, value in trap.feeds.items() if not re.search(rf"(^|[;\n])\s*{n} = ", trap.text)
    }
    heads = [f"{n}: {a.dtype}<{', '.join(map(str, a.shape))}>" for n, a in arrays.items()]
    return optihost.Graph.parse("\n".join([*heads, trap.text]), **trap.constants or {})


def checked(trap, target):
    graph = graph_of(trap)
    targets = ["init"] if "init =" in trap.text else []
    return check(graph, trap.feeds, trap.outputs.split(), tolerance=trap.tolerance, targets=targets, target=target)


def optimized(trap, target):
    data = graph_of(trap).to_bytes()
    return optihost.optimize(data, inputs=list(trap.feeds), outputs=trap.outputs.split(), target=target)


def each(traps):
    return pytest.mark.parametrize("trap", traps.values(), ids=traps)


PAIR = {"x": floats(1, 2)}
IMAGE = {"x": ramp(1, 2, 2, 2)}
PLAIN = 'strides=[1, 1, 1, 1], padding="VALID"'
CONV = f"w = Const(float32[1, 1, 2, 2]{{0.5, -1.0, 2.0, 0.75}}); conv = Conv2D(x, w, {PLAIN});"
STATISTICS = "float32[2]{2.0, 3.0}, float32[2]{0.5, -1.0}, float32[2]{1.0, -2.0}, float32[2]{0.25, 1.5}"
NORM = f"norm = FusedBatchNormV3(conv, {STATISTICS}, is_training=false);"
BRANCHES = "gate = Switch(p, p); no = Identity(gate); yes = Identity(gate:1);"
RESOURCE = 'v = VarHandleOp(dtype=float32, shape=<2>, shared_name="v"); init = AssignVariableOp(v, float32[2]{5, 7});'
REFERENCE = "v = VariableV2(dtype=float32, shape=<2>); init = Assign(v, float32[2]{5, 7}); read = Identity(v);"

ARITHMETIC = {
    "sums_keep_their_order": Trap(
        "a = AddV2(x, big); y = AddV2(a, small)",
        {"x": floats(-1e9, -1e9), "big": np.float32(1e9), "small": np.float32(3)},
    ),
    "adding_zero_clears_a_sign": Trap("a = AddV2(x, 0.0); y = RealDiv(3.0, a)", {"x": floats(-0.0, 2)}),
    "log_makes_ties": Trap("a = Log(x); y = ArgMax(a, 0)", {"x": floats(2.0**80, 2.0**80 + 2.0**57, 1)}),
    "relu_makes_ties": Trap("a = Relu(x); y = ArgMin(a, 0)", {"x": floats(6, -0.5, -9)}),
    "narrow_casts_round": Trap(
        "a = Cast(x, DstT=float16); y = Cast(a, DstT=float32); b = Cast(x, DstT=int32); z = Cast(b, DstT=float32)",
        {"x": floats(2049, -2.75, 1e6)},
        "y z",
    ),
    "inexact_reciprocal": Trap("a = RealDiv(x, 41.0); y = Floor(a)", {"x": floats(41, 82, 164)}),
    "guard_term": Trap("a = Sub(8.0, x); b = AddV2(a, 1e-12); y = Log(b)", {"x": floats(8, 7)}),
    "floor_division_by_one": Trap("y = FloorDiv(x, 1.0)", {"x": floats(2.75, -0.5)}),
    "common_factor_overflows": Trap(
        "a = Mul(k, p); b = Mul(k, q); y = AddV2(a, b)",
        {"k": floats(0.25, 0.25), "p": floats(3e38, 1), "q": floats(3e38, 2)},
    ),
    "integers_truncate_floor_and_wrap": Trap(
        """half = Div(x, 2); y = Mul(half, 2); six = Mul(x, 6); z = Div(six, 3); c = Const(int32[2]{-7, 1073741824})
        d = Div(c, 2); e = FloorDiv(c, 2); f = TruncateMod(c, 2); g = FloorMod(c, 2); h = Mul(c, 4)
        u = Pack(d, e, f, g, h)""",
        {"x": np.int32([7, -7, 2**30])},
        "y z u",
    ),
    "log_of_one_plus": Trap("a = AddV2(x, 1.0); y = Log(a)", {"x": floats(1e-10, 1)}),
    "times_zero": Trap("y = Mul(x, 0.0)", {"x": floats(2.5, NAN, INF, -INF)}),
    "neutral_operands_broadcast": Trap(
        "y = Sub(x, float32[2, 3]{0.0}); z = Mul(x, float32[2, 1, 1]{1.0}); u = Pow(x, float32[2, 3]{1.0})",
        {"x": floats([1.5, 2, 3])},
        "y z u",
    ),
    "negated_comparison": Trap("a = Less(x, t); y = LogicalNot(a)", {"x": floats(NAN, 1, 4), "t": floats(2, NAN, 3)}),
    "power_of_a_half": Trap("y = Pow(x, float32[2]{0.5})", {"x": floats(-INF, 9)}),
    "reciprocal_twice": Trap("a = Reciprocal(x); y = Reciprocal(a)", {"x": floats(3e38, 4)}),
    "lowest_integer_stays_negative": Trap("a = Abs(x); y = Relu(a)", {"x": np.int8([-128, 3])}),
    "tile_has_more_axes_than_a_broadcast": Trap(
        "t = Tile(s, [1, 2, 1, 2, 1, 2]); y = AddV2(x, t)", {"x": ramp(2, 2, 2, 2, 2, 2), "s": ramp(2, 1, 2, 1, 2, 1)}
    ),
}

LAYERS = {
    "depthwise_multiplier": Trap(
        f"""conv = DepthwiseConv2dNative(x, w, {PLAIN})
        y = FusedBatchNormV3(conv, gamma, beta, beta, gamma, is_training=false)""",
        {"x": ramp(1, 3, 3, 2)},
        constants={"w": ramp(2, 2, 2, 3), "gamma": ramp(6) + 3, "beta": ramp(6)},
    ),
    "norm_with_its_own_layout": Trap(
        CONV + f'y = FusedBatchNormV3(conv, {STATISTICS}, is_training=false, data_format="NCHW")', IMAGE
    ),
    "second_user_of_a_convolution": Trap(CONV + NORM + "y = AddV2(norm, conv)", IMAGE),
    "shared_weights": Trap(CONV + NORM + f"s = Square(x); z = Conv2D(s, w, {PLAIN})", IMAGE, "norm z"),
    "norm_trains_by_default": Trap(CONV + f"y = FusedBatchNormV3(conv, {STATISTICS})", IMAGE),
    "norm_with_a_huge_mean": Trap(
        """y = FusedBatchNormV3(x, gamma, gamma, mean, gamma, is_training=false)""",
        {"x": ramp(1, 1, 2, 2) + floats(1e6, 2e6)},
        constants={"gamma": floats(1.1, 1.3), "mean": floats(1e6, 2e6)},
    ),
    "names_that_a_fold_would_choose": Trap(
        CONV
        + NORM
        + """norm/Const = Maximum(norm, -1.0); norm/Conv2D = Neg(norm/Const); norm/Const_1 = Exp(norm/Conv2D)
        y = Identity(norm/Const_1)""",
        IMAGE,
    ),
    "slope_of_a_fused_activation": Trap(
        CONV + "b = BiasAdd(conv, float32[2]{-3.0, 0.5}); y = LeakyRelu(b, alpha=0.625)", IMAGE
    ),
    "row_is_no_bias": Trap(
        "m = MatMul(x, w, transpose_a=true); y = AddV2(m, row)",
        {"x": ramp(2, 3), "row": ramp(1, 4)},
        constants={"w": ramp(2, 4)},
    ),
    "mirrored_and_dilated": Trap(
        f"""p = MirrorPad(x, int32[4, 2]{{0, 0, 1, 1, 1, 1, 0, 0}}, mode="REFLECT")
        y = Conv2D(p, w, {PLAIN}, dilations=[1, 2, 2, 1])""",
        {"x": ramp(1, 3, 3, 1)},
        constants={"w": ramp(2, 2, 1, 1)},
    ),
    "pool_sees_zero_padding": Trap(
        f"p = Pad(x, int32[4, 2]{{0, 0, 0, 1, 0, 1, 0, 0}}); y = MaxPool(p, ksize=[1, 2, 2, 1], {PLAIN})",
        {"x": ramp(1, 2, 2, 1) - 5},
    ),
}

STRUCTURE = {
    "checked_value_keeps_its_users": Trap('a = Mul(x, x); c = CheckNumerics(a, message="m"); y = Sub(x, c)', PAIR),
    "colocation_with_nodes_that_go": Trap(
        """alias = Identity(x); folded = Sqrt(4.0); unused = Exp(x); a = AddV2(alias, folded, _class=["loc:@alias"])
        b = Square(a, _class=["loc:@folded"]); y = Sub(b, x, _class=["loc:@unused"])""",
        PAIR,
    ),
    "lookalikes": Trap(
        """a = Sub(p, q); b = Sub(q, p); c = MatMul(p, q); d = MatMul(q, p); e = MatMul(p, q, transpose_b=true)
        y = Pack(a, b, c, d, e); s = AsString(p); t = AsString(q); st = Add(s, t); ts = Add(t, s); z = Equal(st, ts)""",
        {"p": ramp(2, 2), "q": ramp(2, 2).T + 1},
        "y z",
    ),
    "fed_constant_and_default": Trap(
        """k = Const(float32[2]{1.0}); d = PlaceholderWithDefault(float32[2]{0.0}, shape=<2>)
        a = Mul(x, k); b = Mul(d, 2.0); y = AddV2(a, b)""",
        PAIR | {"k": floats(3, 4), "d": floats(5, 6)},
    ),
    "constant_list": Trap(
        """empty = TensorListReserve([2], 2, element_dtype=float32); full = TensorListSetItem(empty, 1, x)
        y = TensorListStack(full, [2], element_dtype=float32)""",
        PAIR,
    ),
    "ports_behind_identities": Trap(
        "s = Split(0, x, num_split=2); a = Identity(s:1); b = Identity(s); y = Sub(a, b); z = Identity(s:1)",
        PAIR,
        "y z",
    ),
    "fetched_activation": Trap("t = Tanh(x); y = Max(t, 1)", {"x": ramp(2, 3)}, "y t"),
    "nested_concats": Trap(
        """a = ConcatV2(float32[2, 1]{1, 2}, x, float32[2, 1]{3, 4}, float32[2, 1]{5, 6}, 1)
        b = ConcatV2(float32[2, 1]{7, 8}, a, x, -1); c = ConcatV2(x, x, x, x, x, x, 1); y = ConcatV2(b, c, 0)""",
        {"x": ramp(2, 1)},
    ),
    "repeated_input_of_a_relay": Trap("e = Exp(x); relay = IdentityN(e, e, x); y = Neg(x, ^relay)", PAIR),
    "ladder_of_diamonds": Trap(
        "m0 = Neg(x);"
        + "".join(f"s{i} = Sin(m{i}); q{i} = Mul(m{i}, m{i}); m{i + 1} = Minimum(s{i}, q{i});" for i in range(40)),
        PAIR,
        "m40",
    ),
    "constants_in_a_loop": Trap(
        """start = Mul(x, 3.0); enter = Enter(start, frame_name="f"); head = Merge(enter, next, T=float32)
        limit = Const(^head, float32[]{100.0}); small = Less(head, limit); go = LoopCond(small); gate = Switch(head, go)
        body = Identity(gate:1); three = Const(^body, float32[]{3.0}); step = Mul(body, three)
        next = NextIteration(step); y = Exit(gate)""",
        {"x": np.float32(1)},
    ),
    "functions_behind_functions": Trap(
        """y = StatelessWhile(x, cond=&small, body=&step)
        def small(a: float32):; r = Less(a, 50.0); return r
        def step(a: float32):; p = Less(a, 9.0); r = StatelessIf(p, a, then_branch=&grow, else_branch=&twice); return r
        def grow(a: float32):; r = Exp(a); return r
        def twice(a: float32):; r = AddV2(a, a); return r""",
        {"x": np.float32(1)},
    ),
}

CONDITIONALS = {
    "pivots": BRANCHES + "a = Const(^no, float32[]{5.0}); b = Const(^yes, float32[]{-5.0}); y = Merge(a, b)",
    "equal_constants": BRANCHES
    + """s = Switch(x, p); j = Const(^no, float32[]{3.0}); k = Const(^yes, float32[]{3.0})
    a = AddV2(s, j); b = Mul(s:1, k); y = Merge(a, b)""",
    "shape_after_a_merge": "s = Switch(x, p); a = Reshape(s, [1, 2]); b = Neg(s:1); m = Merge(a, b); y = Shape(m)",
    "known_values": "s = Switch(x, p); a = ZerosLike(s); b = OnesLike(s:1); m = Merge(a, b); y = Neg(m)",
    "dropped_operand": "s = Switch(x, p); a = SelectV2(true, x, s); b = Neg(s:1); m = Merge(a, b); y = Exp(m)",
}

STATE = {
    "read_write_read": Trap(
        RESOURCE
        + """y = ReadVariableOp(v, dtype=float32); add = AssignAddVariableOp(v, x, ^y)
        z = ReadVariableOp(v, ^add, dtype=float32)""",
        PAIR,
        "y z",
    ),
    "writes_in_a_function": Trap(
        RESOURCE
        + """call = StatefulPartitionedCall(x, v, f=&step); y = ReadVariableOp(v, ^call, dtype=float32)
        def step(a: float32, h: resource):; set = AssignVariableOp(h, a); add = AssignAddVariableOp(h, a, ^set)
        return a, ^add""",
        PAIR,
    ),
    "assignment_of_another_size": Trap(
        RESOURCE
        + """part = Slice(x, [0], n); set = AssignVariableOp(v, part); y = Shape(part)
        new = ReadVariableOp(v, ^set, dtype=float32); z = Shape(new)""",
        PAIR | {"n": np.int32([1])},
        "y z",
    ),
    "copy_before_a_write": Trap(REFERENCE + "old = Mul(read, 1.0); w = AssignAdd(v, x, ^old); y = Neg(old, ^w)", PAIR),
    "negation_before_a_write": Trap(
        REFERENCE + "old = Neg(read); w = AssignAdd(v, x, ^old); y = AddV2(x, old, ^w)", PAIR
    ),
    "copy_of_a_view_before_a_write": Trap(
        REFERENCE + "r = Reshape(read, [2, 1]); old = Mul(r, 1.0); w = AssignSub(v, x, ^old); y = Neg(old, ^w)", PAIR
    ),
    "copy_between_writes": Trap(
        REFERENCE
        + "a = AssignAdd(v, x); r = Identity(a); old = Mul(r, 1.0); w = AssignAdd(v, x, ^old); y = Neg(old, ^w)",
        PAIR,
    ),
    "copy_in_a_function_before_a_write": Trap(
        REFERENCE
        + """old = PartitionedCall(read, f=&copy); w = AssignAdd(v, x, ^old); y = Neg(old, ^w)
        def copy(a: float32):; r = Mul(a, 1.0); return r""",
        PAIR,
    ),
    "twin_of_an_overwritten_tensor": Trap(
        "a = Exp(x); b = Exp(x); c = Identity(a); w = InplaceAdd(c, [0], float32[1]{9.0}); y = Sub(b, w)", PAIR
    ),
    "copy_that_is_overwritten": Trap(
        "e = Exp(x); a = Mul(e, 1.0); c = Reshape(a, [2, 1]); w = InplaceAdd(c, [0], float32[1, 1]{9.0}); y = Neg(e, ^w)",
        PAIR,
    ),
}

CHECKS = {
    "assertion_behind_a_fold": Trap(
        """positive = Greater(x, 0.0); all = All(positive, [0]); sure = Assert(all, x)
        a = Const(^sure, float32[]{0.5}); b = Const(^sure, float32[]{0.5}); one = AddV2(a, b); y = Mul(x, one)""",
        {"x": floats(-1, 2)},
    ),
    "check_as_a_control_input": Trap('c = CheckNumerics(x, message="m"); y = Identity(x, ^c)', {"x": floats(1, NAN)}),
    "check_behind_known_values": Trap('c = CheckNumerics(x, message="m"); y = ZerosLike(c)', {"x": floats(1, NAN)}),
}


RECIPES = {
    "huge": Trap(
        """t = Tile(float32[4]{1, 2, 3, 4}, [250000]); y = GatherV2(t, at, 0)
        f = Fill([1000000], 1.5); z = GatherV2(f, at, 0)""",
        {"at": np.int32([0, 5, 999999])},
        "y z",
    ),
    "many": Trap(
        "".join(f"t{i} = Tile(float32[2]{{-1, {i}}}, [100]); g{i} = GatherV2(t{i}, at, 0);" for i in range(30))
        + f"y = AddN({', '.join(f'g{i}' for i in range(30))})",
        {"at": np.int32([0, 5, 199])},
    ),
    "narrow_weights": Trap(
        "wide = Cast(w, DstT=float32); scaled = Mul(wide, 0.125); y = MatMul(x, scaled)",
        {"x": ramp(1, 4)},
        constants={"w": (ramp(4, 1024) * 4).astype(np.int8)},
    ),
}


@each(ARITHMETIC | STRUCTURE | STATE)
def test_values_are_exactly_the_same(trap, target):
    checked(trap, target)


@each(LAYERS)
def test_layers_differ_only_by_rounding(trap, target):
    checked(trap._replace(tolerance=1e-5), target)


@pytest.mark.parametrize("text", CONDITIONALS.values(), ids=CONDITIONALS)
def test_only_the_taken_branch_runs(text, target):
    for taken in (False, True):
        checked(Trap(text, PAIR | {"p": taken}), target)


def test_a_constant_that_fails_in_an_untaken_branch_is_left_alone(target):
    text = "one = Const(^yes, int32[]{1}); a = FloorDiv(one, 0); b = Const(^no, int32[]{4}); y = Merge(a, b)"
    checked(Trap(BRANCHES + text, {"p": False}), target)


@each(CHECKS)
def test_checks_still_raise(trap, target):
    import tensorflow as tf

    for graph in (graph_of(trap), optimized(trap, target)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"assertion failed|had NaN"):
            tf_run(graph, trap.feeds, ["y"])


def test_equal_random_ops_are_separate_draws(target):
    text = "a = RandomUniform([16], dtype=float32); b = RandomUniform([16], dtype=float32); y = Sub(a, b)"
    [difference] = tf_run(optimized(Trap(text, {}), target), {}, ["y"])
    assert difference.any()


@each(RECIPES)
def test_the_file_does_not_grow(trap, target):
    assert len(as_bytes(checked(trap, target))) <= len(as_bytes(graph_of(trap))) + 1024
