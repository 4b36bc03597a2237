"""Asks TensorFlow's CPU kernels what their signatures do not say. scripts/probe_ops.py writes the answers down."""

import numpy as np
from ops import array_cases, math_cases, network_cases  # noqa: F401
from ops.inputs import GENERATORS, i32, ints
from ops.oracle import OpCase, calls

from optihost import DType, Trait, op_info, ops_with
from optihost.io.formats.dtypes import FLOATS, INTEGERS
from optihost.ops import signatures

HIGHEST_RANK = 10
"""A kernel that takes this rank is taken to have no limit."""

_HALVES = {DType.float16: 2.0**-10, DType.bfloat16: 2.0**-7}
_LONG = 6000  # more ones than either half type can count
_COMPUTES = Trait.ELEMENTWISE | Trait.LINEAR | Trait.FUSED | Trait.POOL | Trait.BATCH_NORM | Trait.MEASURES

PROBED = sorted(
    (ops_with(_COMPUTES | Trait.REDUCTION | Trait.MOVES_DATA) & GENERATORS.keys())
    | {"ArgMax", "ArgMin", "Bitcast", "Cumsum", "Fill", "LogSoftmax", "OneHot", "Range", "Select", "Softmax"}
)
"""The ops that rules move, remove, merge, fold or create."""

# A probe can miss the one shape for which a kernel has nothing to do, so only ops that always compute are vouched for.
_MAY_OWN_MEMORY = (ops_with(_COMPUTES) | {"ArgMax", "ArgMin", "LogSoftmax", "OneHot", "Range", "Softmax"}) - {"Einsum"}


def probe(op, rounds):
    """One op's entry in the table. More `rounds` try more inputs."""
    shares, raises = op not in _MAY_OWN_MEMORY, {}
    for draw, call in valid_calls(op, rounds):
        shares = shares or call.shares_memory()
        for changed in with_other_shapes(call, draw):
            if "shapes" not in raises and changed.tensorflow() is None:
                raises["shapes"] = set()
        for argument, dtype, changed in with_other_values(call, draw):
            if _kind(dtype) not in raises.get(argument, ()) and changed.tensorflow() is None:
                raises.setdefault(argument, set()).add(_kind(dtype))
    entry = {"shares": shares, "raises": {name: " ".join(sorted(raises[name])) for name in sorted(raises)}}
    if recipe := _recipe(op):
        entry |= {"max_rank": _max_rank(op, recipe), "imprecise": " ".join(map(str, _imprecise(op, recipe)))}
    if entry.get("max_rank") is not None:
        entry["raises"]["shapes"] = ""
    return entry


def _kind(dtype):
    return "float" if dtype in FLOATS else "integer" if dtype in INTEGERS else "other"


def valid_calls(op, count):
    for draw, call in calls(op, count):
        if call.tensorflow() is not None:
            yield draw, call


def _with(call, index, array):
    array.flags.writeable = False
    return call._replace(arrays=[*call.arrays[:index], array, *call.arrays[index + 1 :]])


def with_other_shapes(call, draw):
    """The call with one input at a time longer, emptied, or of another rank."""
    for index, x in enumerate(call.arrays):
        axis = draw.randrange(x.ndim) if x.ndim else 0
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        for shape in ((*before, 5, *after), (*before, 0, *after), x.shape[1:], (*x.shape, 1)):
            if x.size and shape != x.shape:
                yield _with(call, index, np.resize(x, shape))


def with_other_values(call, draw):
    """The call with one input at a time given unusual elements."""
    arguments = [(run.label, run.dtype) for run in call.form.inputs for _ in range(run.length)]
    for index, (x, (argument, dtype)) in enumerate(zip(call.arrays, arguments, strict=True)):
        odd = {"float": [0, -1, np.nan, np.inf], "integer": [0, -1, -7, 9]}.get(_kind(dtype))
        odd = odd or {DType.string: [b"", b"?\xff"], DType.bool: [True, False]}.get(dtype, [0])
        for value in odd if x.size else ():
            changed = x.copy()
            changed.flat[draw.randrange(x.size)] = np.array(value).astype(x.dtype)[()] if x.dtype != object else value
            yield argument, dtype, _with(call, index, changed)


# Ranks and precision


def _recipe(op):
    """A function from `x`, which makes a tensor of a shape, a rank and a length `n` to the op's arguments.

    No two axes are treated alike, since kernels merge such axes. Whatever the op sums has `n` terms or more.
    """

    def cube(rank, n=2):
        return [2] * (rank - 1) + [n]

    def comb(rank, start):
        return [1 + (axis + start) % 2 for axis in range(rank)]

    def window(rank):
        return {"strides": [1] * rank, "padding": "VALID"}

    def image(rank, n):
        return [1] * (rank - 2) + [n, 2]

    def convolution(x, rank, n):
        return x(image(rank, n)), x([1] * (rank - 3) + [n, 2, 2]), window(rank)

    def product(x, rank, n):
        return x([*comb(rank - 2, 0), 3, n]), x([*comb(rank - 2, op != "BatchMatMul"), n, 3])

    def pool(x, rank, n):
        return x(image(rank, n)), window(rank) | {"ksize": [1] * (rank - 2) + [n, 1]}

    def axes(rank):
        return i32(np.arange(rank - 1, -1, -2))

    def ones(rank):
        return np.ones(rank, np.int32)

    def margins(rank):
        return np.ones((rank, 2), np.int32)

    def fused(*arguments):
        *inputs, attrs = arguments
        return *inputs, attrs | {"fused_ops": ["BiasAdd"]}

    named = {
        "AddN": lambda x, r, n: ([x(cube(r)) for _ in range(min(n, 1000))],),
        "ArgMax ArgMin Cumsum ExpandDims": lambda x, r, n: (x(cube(r, n)), i32(r - 1)),
        "BiasAdd": lambda x, r, n: (x(cube(r)), x([2])),
        "BroadcastTo": lambda x, r, n: (x(comb(r, 0)), 2 * ones(r)),
        "Cast": lambda x, r, n: (x(cube(r)), {"DstT": DType.float64}),
        "ConcatV2": lambda x, r, n: ([x(cube(r)), x(cube(r))], i32(r // 2)),
        "Einsum": lambda x, r, n: (list(product(x, r, n)), {"equation": "...ab,...bc->...ac"}),
        "Fill": lambda x, r, n: (2 * ones(r), x([])),
        "GatherV2": lambda x, r, n: (x(cube(r)), ints(1, 0), i32(r // 2)),
        "LogSoftmax Softmax": lambda x, r, n: (x(cube(r, n)),),
        "MirrorPad": lambda x, r, n: (x([1] * r), margins(r), {"mode": "SYMMETRIC"}),
        "Pack": lambda x, r, n: ([x(cube(r)), x(cube(r))], {"axis": r // 2}),
        "Pad": lambda x, r, n: (x([1] * r), margins(r)),
        "PadV2": lambda x, r, n: (x([1] * r), margins(r), x([])),
        "Reshape": lambda x, r, n: (x(cube(r)), i32(cube(r))),
        "ReverseV2": lambda x, r, n: (x(cube(r)), axes(r)),
        "SelectV2": lambda x, r, n: (np.ones(comb(r, 0), bool), x(comb(r, 1)), x(comb(r, 0))),
        "Slice": lambda x, r, n: (x(cube(r)), ones(r), ones(r)),
        "Split": lambda x, r, n: (i32(r // 2), x(cube(r)), {"num_split": 2}),
        "SplitV": lambda x, r, n: (x(cube(r)), ints(1, 1), i32(r // 2), {"num_split": 2}),
        "Squeeze": lambda x, r, n: (x(comb(r, 0)),),
        "StridedSlice": lambda x, r, n: (x(cube(r)), ones(r), 0 * ones(r), -ones(r)),
        "Tile": lambda x, r, n: (x(comb(r, 0)), 2 * ones(r)),
        "Transpose": lambda x, r, n: (x(cube(r)), i32(np.arange(r)[::-1])),
        "Unpack": lambda x, r, n: (x(cube(r)), {"axis": r // 2, "num": 2}),
        "_FusedConv2D": lambda x, r, n: fused(*convolution(x, r, n)[:2], [x([2])], [], window(r) | {"num_args": 1}),
        "_FusedMatMul": lambda x, r, n: fused(*product(x, r, n), [x([3])], {}),
        "AvgPool AvgPool3D MaxPool MaxPool3D": pool,
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": lambda x, r, n: (
            *(x(cube(r)), *[np.full(2, value, np.float32) for value in (1, 1, 0, 1)]),
            {"is_training": False, "data_format": "NDHWC" if r == 5 and op.endswith("3") else "NHWC"},
        ),
    }
    by_trait = {
        Trait.PRODUCT: product,
        Trait.CONVOLUTION: convolution,
        Trait.REDUCTION: lambda x, r, n: (x(cube(r, n)), axes(r)),
        Trait.BINARY: lambda x, r, n: (x(comb(r, 0)), x(comb(r, 1))),
        Trait.UNARY | Trait.IDENTITY | Trait.MEASURES: lambda x, r, n: (x(cube(r, min(n, 19))),),
    }
    found = [recipe for ops, recipe in named.items() if op in ops.split()]
    found += [recipe for trait, recipe in by_trait.items() if op_info(op).has(trait) and op != "ShapeN"]
    return found[0] if found else None


def _run(op, recipe, rank, length, dtype, stored=None):
    """The first output for elements between a half and one, which `stored` holds exactly. None if TensorFlow raises."""
    random = np.random.default_rng(0)

    def tensor(shape):
        if dtype is DType.string:
            return np.full(shape, b"1", object)
        values = random.uniform(0.5, 1, shape) + (dtype not in FLOATS or op == "Acosh")
        return np.asarray(values).astype((stored or dtype).numpy).astype(dtype.numpy)

    if signatures.standard(op).inputs[0].dtype is DType.string and dtype is not DType.string:
        return None
    *arguments, last = recipe(tensor, rank, length)
    arguments, attrs = (arguments, last) if isinstance(last, dict) else ([*arguments, last], {})
    _, sample = next(calls(op, 1))
    required = sample.form.signature.attr_types.keys() - sample.form.signature.defaults.keys()
    given = {name: sample.form.attrs[name] for name in required if not isinstance(sample.form.attrs[name], DType)}
    results = OpCase.of(op, arguments, given | attrs | ({"Tout": dtype} if op == "BatchMatMulV3" else {})).tensorflow()
    return results and results[0]


def _ranks(op):
    return range(2 if op_info(op).has(Trait.LINEAR | Trait.FUSED | Trait.POOL) else 1, HIGHEST_RANK + 1)


def _max_rank(op, recipe):
    for dtype in (DType.float32, DType.int32, DType.bool, DType.string, DType.complex64):
        if working := [rank for rank in _ranks(op) if _run(op, recipe, rank, 2, dtype) is not None]:
            return None if working[-1] == HIGHEST_RANK else working[-1]
    raise AssertionError(f"the recipe for {op} runs for no rank")


def _imprecise(op, recipe):
    for half, step in _HALVES.items():
        rank = next((rank for rank in _ranks(op)[:4] if _run(op, recipe, rank, 2, half) is not None), None)
        # A kernel may sum one way along the last axis of a vector, and another way in a matrix.
        for each in () if rank is None else range(rank, rank + 3):
            actual, exact = (_run(op, recipe, each, _LONG, dtype, half) for dtype in (half, DType.float32))
            if actual is not None and exact is not None and actual.dtype != object:
                with np.errstate(all="ignore"):
                    error = np.abs(actual.astype(np.float64) - exact) / np.abs(exact)
                if not ((error <= 2 * step) | (actual == exact)).all() or op == "Prod":  # which would underflow here
                    yield half
                    break
