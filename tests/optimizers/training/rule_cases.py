from support.rewrite_cases import Case

DROPOUT = "x: float32<2>; u = RandomUniform([2], dtype=float32); k = GreaterEqual(u, 0.0); y = SelectV2(k, x, 0.0)"
NORM = "x: float32<1, 2, 2, 2>; v: float32<2>; y = FusedBatchNormV3(x, v, v, v, v, is_training=true)"
MOMENTS = """x: float32<4, 2>; v = VariableV2(dtype=float32, shape=<2>); r = Identity(v); m = Mean(x, [0]); c = Sub(x, m)
    d = Sub(r, m); step = Mul(d, 0.1); z = AssignSub(v, step); q = Square(c); s = Mean(q, [0]); i = Rsqrt(s)
    w = VariableV2(dtype=float32, shape=<2>); t = Identity(w); e = Sub(t, s); move = Mul(e, 0.1); u = AssignSub(w, move)
    y = Mul(c, i, ^u)"""
ALPHA = """x: float32<2>; u = RandomUniform([2], dtype=float32); g = GreaterEqual(u, 0.5); k = Cast(g, DstT=float32)
    a = Mul(x, k); n = Sub(1.0, k); b = Mul(-2.0, n); s = AddV2(a, b); t = Mul(0.8165, s); y = AddV2(t, 0.8165)"""

CASES = {
    "no_dropout": Case("remove_training", DROPOUT, ("x, 0.0", "x, 1.0")),
    "no_alpha_dropout": Case("remove_training", ALPHA, ("t, 0.8165", "t, 0.5")),
    "keeps_everything": Case("remove_idle_dropout", DROPOUT, ("u, 0.0", "u, 0.1")),
    "unread_draw": Case("remove_idle_dropout", DROPOUT, DROPOUT + "; z = Neg(u)"),
    "moving_statistics": Case("remove_training", NORM, ("v: float32<2>", "v: float32<0>")),
    "moving_moments": Case("remove_training", MOMENTS, ("Rsqrt(s)", "Neg(s)")),
}
