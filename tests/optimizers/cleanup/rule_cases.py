from support.rewrite_cases import Case

import optihost

X = "x: float32<2>; "
CHECKED = X + 'c = CheckNumerics(x, message="x"); '
CALLED = """x = Placeholder(dtype=float32)
y = Neg(x)
def f(a: float32):
    r = Exp(a)
    return r"""


def _library(called):
    text = CALLED.replace("Neg", called)
    return lambda: optihost.Graph.parse(text).to_bytes()


CASES = {
    "device": Case("clear_devices", X + 'y = Neg(x) @ "/cpu"', (' @ "/cpu"', "")),
    "duplicate": Case("merge_duplicates", X + "a = Exp(x); b = Exp(x); y = Mul(a, b)", ("b = Exp", "b = Neg")),
    "dead_node": Case("prune", X + "a = Exp(x); y = Neg(x)", ("Neg(x)", "Neg(x, ^a)")),
    "unused_function": Case("prune", _library("Neg"), _library("f")),
    "cut_at_feed": Case("prune", X + "a = Exp(x); y = Neg(a)", {"inputs": ["x"]}, {"inputs": ["a"]}),
    "redundant_control": Case("remove_controls", CHECKED + "t = Tanh(c); y = Exp(t, ^c)", ("Tanh(c)", "Tanh(x)")),
    "control_on_constant": Case("remove_controls", CHECKED + "k = Const(^c, 2.0); y = Mul(c, k)", ("Mul(c", "Mul(x")),
    "gradient_override": Case(
        "remove_identities", X + 'y = Neg(x, _gradient_op_type="Exp")', ("_gradient_op", "_other")
    ),
    "identity": Case("remove_identities", X + "a = Identity(x); y = Neg(a)", ("Identity", "Snapshot")),
    "identity_n": Case("remove_identities", X + "a = IdentityN(x, x); y = Neg(a)", {"preserve": ["a"]}),
    "relay": Case("remove_identities", X + "i: int32<>; a = Sum(x, 0); y = Neg(x, ^a)", ("x, 0", "x, i")),
    "debug_op": Case("strip_debug", CHECKED + "y = Neg(c)", {"preserve": ["c"]}),
}
