from support.rewrite_cases import Case

from optihost import Graph

_FOR_TENSORFLOW = {"target": "tensorflow"}

_LOOP = """
x: float32<{length}, 1, 2>
start: float32<1, 2>
sizes = Shape(x)
length = GatherV2(sizes, 0, 0)
list = TensorListReserve(-1, length, element_dtype=float32)
loop = StatelessWhile(0, length, x, start, start, list, cond=&more, body=&step)
y = TensorListStack(loop:5, -1, element_dtype=float32)
def more(t: int32, n: int32, xs: float32, h: float32, c: float32, list: variant):
    r = Less(t, n)
    return r
def step(t: int32, n: int32, xs: float32, h: float32, c: float32, list: variant):
    now = GatherV2(xs, t, 0)
    {cell}
    later = AddV2(t, 1)
    longer = TensorListSetItem(list, t, new_h)
    return later, n, xs, new_h, new_c, longer
"""
_LSTM = """
    both = ConcatV2(now, h, 1); product = MatMul(both, float32[4, 8]{0.5}); gates = Split(1, product, num_split=4)
    i = Sigmoid(gates); f = Sigmoid(gates:1); g = Tanh(gates:2); o = Sigmoid(gates:3)
    kept = Mul(f, c); added = Mul(i, g); new_c = AddV2(kept, added); squashed = Tanh(new_c); new_h = Mul(o, squashed)
"""
_LAYER = """
    x: float32<1, 3, 2>; h: float32<1, 2>; c = PartitionedCall(x, h, h, h, h, h, f=&layer); y = Neg(c:1)
    def layer(a: float32, b: float32, c: float32, d: float32, e: float32, f: float32, MARKS):
    s = Cast(b, DstT=int32); r = Tile(a, s); return b, r
""".replace("MARKS", 'api_implements="lstm_1", api_preferred_device="CPU"')
_SUM = "new_c = Tanh(now); new_h = AddV2(new_c, h)"


def _loop(cell, length="?"):
    return lambda: Graph.parse(_LOOP.format(length=length, cell=cell))


def _implementations(device):
    return lambda: Graph.parse(f"""
        x = Placeholder(dtype=float32)
        y = PartitionedCall(x, f=&layer)
        def layer(a: float32, api_implements="layer", api_preferred_device="{device}"):
            r = Tanh(a)
            return r
    """)


_GROWTH = (
    "x: float32<2>; rate: float32<2>; loop = StatelessWhile(x, rate, cond=&small, body=&step); y = Neg(loop); "
    "def small(a: float32, given: float32):; top = Max(a, 0); r = Less(top, 100.0); return r; "
    "def step(a: float32, given: float32):; factor = AddV2(given, float32[2]{2.0}); r = Mul(a, factor); return r, given"
)

CASES = {
    "invariant_work": Case("hoist_invariants", _GROWTH, ("rate: float32<2>", "rate: float32<?>"), _FOR_TENSORFLOW),
    "cpu_implementation": Case(
        "choose_implementations", _implementations("CPU"), _implementations("GPU"), _FOR_TENSORFLOW
    ),
    "cudnn_as_loop": Case(
        "replace_cudnn",
        "x: float32<?, ?, 2>; h: float32<1, ?, 2>; layer = CudnnRNN(x, h, h, float32[48]{0.5}); y = Neg(layer)",
        ("<1, ?, 2>", "<2, ?, 2>"),
        {**_FOR_TENSORFLOW, "settings": {"replace_cudnn": {"library": "cudnn"}}},
    ),
    "block_lstm": Case("fuse_lstms", _loop(_LSTM), _loop(_LSTM.replace("Tanh(new_c)", "Relu(new_c)")), _FOR_TENSORFLOW),
    "sequence_shape": Case("prepare_fused_lstms", _LAYER, ("<1, 3", "<?, 3")),
    "allow_state": Case("prepare_fused_lstms", _LAYER, ("<1, 3", "<?, 3"), {"target": "tflite"}),
    "open_layer": Case("prepare_fused_lstms", _LAYER.replace("lstm", "gru"), ("gru", "lstm")),
    "marked_lstm": Case(
        "prepare_fused_lstms",
        lambda: Graph.parse(
            _LOOP.format(length=3, cell=_LSTM).replace("start: float32<1, 2>", "start = Const(float32[1, 2]{0.0})")
        ),
        _loop(_LSTM, 3),
        {"target": "tflite"},
    ),
    "lean_loop": Case(
        "streamline_loops",
        _loop(_SUM),
        _loop(_SUM.replace("Tanh(now)", 'CheckNumerics(now, message="m")')),
        _FOR_TENSORFLOW,
    ),
    "unrolled_loop": Case("streamline_loops", _loop(_SUM, 3), _loop(_SUM, 300), _FOR_TENSORFLOW),
    "loop_without_state": Case(
        "streamline_loops", _loop("new_c = Neg(c); new_h = Tanh(now)"), _loop(_SUM), _FOR_TENSORFLOW
    ),
}
