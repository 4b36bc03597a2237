from support.rewrite_cases import Case

X = "x: float32<2>; "
F, G = "; def f(a: float32):; r = Neg(a); return r", "; def g(b: float32):; s = Neg(b); return s"
CALL, TWO = X + "y = PartitionedCall(x, f=&f)" + F, X + "p = PartitionedCall(x, f=&f); y = PartitionedCall(p, f=&g)"
OUTER = X + "y = StatefulPartitionedCall(x, f=&outer)" + F + "; def outer(a: float32):; "
INNER = "one = StatefulPartitionedCall(a, f=&f); two = StatefulPartitionedCall(a, f=&f); "
WITH_CHECK = ("r = Neg(a)", 'r = CheckNumerics(a, message="m")')
READS = (
    X + 'v = VarHandleOp(dtype=float32, shape=<2>, shared_name="v"); y = StatefulPartitionedCall(v, x, f=&f); '
    "def f(h: resource, a: float32):; idle = ReadVariableOp(h, dtype=float32); r = Neg(a); return r, ^idle"
)
WAITS = READS.partition("idle =")[0] + (
    "write = AssignVariableOp(h, a); idle = ReadVariableOp(h, ^write, dtype=float32); r = Neg(a, ^idle); return r"
)

CASES = {
    "inline_call": Case("inline_functions", CALL, ("a: float32", "a: float32, _noinline=true")),
    "inlined_function": Case(
        "inline_functions", CALL, ("f=&f)", "f=&f); z = PartitionedCall(x, f=&f, _XlaMustCompile=true)")
    ),
    "xla_mark": Case(
        "inline_functions",
        CALL.replace("f=&f", "f=&f, _XlaMustCompile=true"),
        {"target": "portable"},
        {"target": "onnx"},
    ),
    "equal_function": Case("merge_functions", TWO + F + G, ("Neg(b)", "Exp(b)")),
    "merged_function": Case("merge_functions", TWO + F + G, ("Neg(b)", "Exp(b)")),
    "unused_ends": Case(
        "trim_functions", X + "y = f(x, x); def f(a: float32, b: float32):; r = Sub(a, a); return r", ("a, a", "a, b")
    ),
    "idle_control_result": Case(
        "trim_functions", READS, ("ReadVariableOp(h, dtype=float32)", "AssignVariableOp(h, a)")
    ),
    "repeated_call": Case(
        "trim_functions", OUTER + INNER + "r = Sub(one, two); return r", ("Neg(a)", "RandomUniform([2], dtype=float32)")
    ),
    "unused_read": Case("trim_functions", WAITS, ("a, ^idle", "idle")),
    "unused_call": Case("trim_functions", OUTER + INNER + "return a", WITH_CHECK),
}
