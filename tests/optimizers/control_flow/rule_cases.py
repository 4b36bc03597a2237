from support.rewrite_cases import Case

X = "x: float32<>; p: bool<>; "
BRANCHES = "; def f(a: float32):; r = Tanh(a); return r; def g(a: float32):; r = Exp(a); return r"
WHILE = (
    X
    + """
    w = Const(float32[]{2}); loop = While(x, w, x, body=&step, cond=&small); y = Neg(loop)
    def small(a: float32, b: float32, c: float32):; r = Less(a, 100.0); return r
    def step(a: float32, b: float32, c: float32):; r = Add(a, b); s = Sin(c); return r, b, s
"""
)


def variable(name, start, step):
    return f"""
        enter_{name} = Enter({start}, frame_name="loop"); merge_{name} = Merge(enter_{name}, next_{name})
        switch_{name} = Switch(merge_{name}, test); {name} = Identity(switch_{name}:1)
        next_{name} = NextIteration({step}); exit_{name} = Exit(switch_{name})
    """


FRAME = f"""{X}
    limit = Enter(float32[]{{4}}, frame_name="loop", is_constant=true); less = Less(merge_i, limit); test = LoopCond(less)
    {variable("i", "x", "more_i")}; more_i = Exp(i)
    {variable("j", "x", "more_j")}; more_j = Exp(j)
    {variable("k", "x", "k")}
    {variable("s", "x", "more_s")}; more_s = AddN(s, j, k, ^i)
    y = AddN(exit_s, exit_j, exit_k)
"""
COUNTER = f"""{X}
    limit = Enter(x, frame_name="loop", is_constant=true); less = Less(merge_i, limit); test = LoopCond(less)
    {variable("i", "x", "more")}; more = Exp(i, ^i); y = Neg(exit_i)
"""
COND = X + "s = Switch(x, p); f = Exp(s); m = Merge(f, s:1); y = Neg(m)"
ARRAY = """
    x: float32<3>; array = TensorArrayV3(3, dtype=float32, element_shape=<>)
    filled = TensorArrayScatterV3(array, [0, 1, 2], x, array:1)
    handle = Enter(array, frame_name="loop", is_constant=true); flow = Enter(filled, frame_name="loop", is_constant=true)
    item = TensorArrayReadV3(handle, merge_i, flow, dtype=float32); limit = Const(1.0, ^merge_i)
    less = Less(item, limit); test = LoopCond(less); more = AddV2(i, i); y = Neg(exit_i)
""" + variable("i", "1", "more")
ONNX = {"target": "onnx"}

CASES = {
    "raise_cond": Case("raise_control_flow", COND, ("Neg(m)", "Neg(m:1)"), ONNX),
    "raise_loop": Case("raise_control_flow", COUNTER, ("next_i)", "next_i, ^limit)"), ONNX),
    "raised_node": Case("raise_control_flow", COND, {"target": "portable"}, ONNX),
    "tensor_arrays": Case("raise_control_flow", ARRAY, ("element_shape=<>", "dynamic_size=true"), ONNX),
    "constant_branch": Case(
        "fold_branches", X + "y = If(true, x, then_branch=&f, else_branch=&g)" + BRANCHES, ("true", "p")
    ),
    "constant_switch": Case(
        "fold_branches", X + "s = Switch(x, true); f = Exp(s); m = Merge(f, s:1); y = Neg(m)", ("true", "p")
    ),
    "switched_constant": Case(
        "fold_branches",
        X + "s = Switch(x, p); c = Switch(2.0, p); t = Mul(s:1, c:1); y = Merge(s, t)",
        ("Mul(s:1, c:1)", "Neg(c:1)"),
    ),
    "fold_branches.idle_control": Case(
        "fold_branches",
        X + "s = Switch(x, p); pivot = Identity(s:1); t = Neg(s:1, ^pivot); y = Merge(s, t)",
        ("Neg(s:1", "Neg(x"),
    ),
    "frozen_reference": Case(
        "repair_frozen_references",
        X + "y = AssignSub(float32[]{1}, x)",
        X + "v = VariableV2(dtype=float32, shape=<>); y = AssignSub(v, x)",
    ),
    "unused_variable": Case("simplify_loops", WHILE, ("Neg(loop)", "AddN(loop, loop:1, loop:2)")),
    "invariant_constant": Case("simplify_loops", WHILE, ("r, b, s", "r, r, s")),
    "entering_constant": Case("simplify_loops", FRAME, ("float32[]{4}", "x")),
    "invariant_variable": Case("simplify_loops", FRAME, ("NextIteration(k)", "NextIteration(more_s)")),
    "equal_variable": Case("simplify_loops", FRAME, ("Exp(j)", "Sin(j)")),
    "simplify_loops.idle_control": Case("simplify_loops", COUNTER, ("Exp(i, ^i)", "Exp(limit, ^i)")),
}
