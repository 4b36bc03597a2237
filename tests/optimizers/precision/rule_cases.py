from support.rewrite_cases import table

CASES = table("mixed_precision", compute_in_half=("y = MatMul(x, float32[4, 2]{2.0})", ("2.0", "1e6")))
CASES |= table("full_precision", compute_in_float32=("h: float16<2>; y = Neg(h)", ("Neg(h)", "Bitcast(h, type=int16)")))
