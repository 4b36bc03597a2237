import numpy as np
from support.rewrite_cases import Case

LAYER = f"x: float32<?, 32>; y = MatMul(x, float32[32, 2]{set(range(64))})"

CASES = {
    name: Case(name, LAYER, {"settings": {f"{name}.minimum_size": 65}}, {"settings": {f"{name}.minimum_size": 64}})
    for name in ("float16_weights", "int8_weights", "quantize_weights")
}
CASES["round_weights"] = Case(
    "round_weights", LAYER, ("float32", "int32"), {"settings": {"round_weights": {"minimum_size": 64, "num_steps": 4}}}
)
CASES["mark_range"] = Case(
    "calibrate_ranges",
    "x: float32<?, 1>; y = MatMul(x, float32[1, 1]{2.0})",
    {"verify_inputs": {"x": [[0.0]]}},
    {"verify_inputs": {"x": [[1.0]]}},
)
CASES["mark_range"] = Case(
    "calibrate_ranges",
    LAYER,
    {"verify_inputs": {"x": np.zeros((2, 32), np.float32)}},
    {"verify_inputs": {"x": np.ones((2, 32), np.float32)}},
)
