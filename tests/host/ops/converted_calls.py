"""Calls of single ops on hard finite values, many to a model, and what a converted model's runtime makes of them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from ops import array_cases, math_cases, network_cases, oracle  # noqa: F401  (they register their generators)
from ops.converter_cases import MORE
from ops.inputs import GENERATORS, Draw

import optihost
from optihost import DType, Graph, ShapeAttr, runtimes
from optihost.io.formats import protos
from optihost.ops import signatures
from optihost.ops.targets import readers
from optihost.verification.results import is_inexact

HARD = [0, 0, 0.5, 1, 1, 1.5, 2, 2.5, 3, 6, 1e-7, 1e-3, 0.1, 20, 90, 300, 2.0**24 + 2, 1e12]
QUOTA = {"float32": 12, "int32": 6, "int64": 4, "bool": 3, "string": 3} | dict.fromkeys(
    ("float16", "float64", "uint8", "int8", "complex64"), 1
)
"""How many calls of each type an op gets, if its generator has the usual count."""
_CONSTANTS = """axis axes dim dims shape size sizes begin end strides perm paddings multiples reduction_indices dimension
depth k block_shape crops num_segments split_dim size_splits concat_dim input_sizes ksize num_lower
num_upper shift min max input_min input_max num_bits output_shape crop_size max_output_size iou_threshold
score_threshold soft_nms_sigma num_rows num_cols padding_value fft_length filter scale offset mean
variance on_value off_value max_total_size max_output_size_per_class"""
CONSTANTS = _CONSTANTS.split()
"""The arguments that are constants in a real model. All others are fed."""
OVERFLOWING = ("Pow", "Prod", "Cumprod")
"""What integers do when they overflow is not defined."""
REPAIRED = ["Erfc", "Expm1", "Log1p", "Inv", "Bucketize", "ClipByValue"]


@dataclass
class Call:
    case: oracle.OpCase
    declared: list
    """For each input, the shape that its placeholder declares, or None if it is a constant."""
    expected: list

    @classmethod
    def of(cls, case):
        shapes = [None if name in CONSTANTS else x.shape for name, x in zip(_names(case), case.arrays, strict=True)]
        return cls(case, shapes, case.tensorflow())

    @property
    def dtype(self):
        attrs = self.case.form.attrs
        first = DType.of(self.case.arrays[0].dtype)
        return next((attrs[name] for name in ("T", "Tparams", "Ta") if isinstance(attrs.get(name), DType)), first).name

    def __str__(self):
        inputs = [
            f"{x.dtype}{list(x.shape if shape is None else shape)}{x.ravel()[:8].tolist()}"
            for x, shape in zip(self.case.arrays, self.declared, strict=True)
        ]
        attrs = [f"{name}={value}" for name, value in self.case.form.attrs.items() if value and name[0] != "T"]
        return f"{self.case.op}({', '.join(inputs + attrs)})"


def _names(case):
    arguments = zip(signatures.standard(case.op).inputs, case.form.inputs, strict=True)
    return [argument.name for argument, run in arguments for _ in range(run.length)]


def ops(target):
    """The ops that the target's converter takes, and that compute tensors from tensors."""
    taken = {*readers.ops_of(target), *REPAIRED} & {*GENERATORS, *MORE}
    return sorted(op for op in taken if not signatures.standard(op).proto.is_stateful or op == "CheckNumerics")


def _hardened(draw, array, is_fed):
    if array.dtype.kind in "iu" and draw.op in OVERFLOWING:
        return np.clip(array, -9 * (array.dtype.kind == "i"), 9).astype(array.dtype)[...]
    if array.dtype.kind != "f":
        return array
    array = np.array(array)
    # LiteRT's sine and cosine are made for angles, and give nonsense for huge numbers.
    limit = min(300 if draw.op in ("Sin", "Cos") else 1e12, float(np.finfo(array.dtype).max) ** 0.5)
    is_tame = np.isfinite(array) & (np.abs(array) <= limit) & ((np.abs(array) >= 1 / limit) | (array == 0))
    share, pool = draw.choice([0, 0.3, 1]) if is_fed else 0, [each for each in HARD if each <= limit]
    pool = draw.choice([pool, pool[:10]]) if draw.op != "LRN" else pool[:10]  # its kernels keep a running sum
    for index in np.ndindex(array.shape):
        if not is_tame[index] or draw.chance(share):
            array[index] = draw.choice(pool) * draw.choice([1, -1])
    return array


def _cases(op):
    if op in GENERATORS:
        yield from oracle.calls(op, max(GENERATORS[op][1] * 2, 8 if op in MORE else 40))
    draw = Draw(f"{op} {oracle.SEED}")
    draw.op = op
    for _ in range(30 if op in MORE else 0):
        *arguments, attrs = MORE[op](draw)
        yield draw, oracle.OpCase.of(op, arguments, attrs)


def calls(target, op):
    counts = Counter()
    scale = {"StridedSlice": 10, "Cast": 8}.get(op, 2 if op in MORE or GENERATORS[op][1] > 120 else 1)
    cases = list(_cases(op))
    Draw(op).shuffle(cases)
    for draw, case in cases:
        are_fed = [name not in CONSTANTS and (name != "y" or draw.chance(0.6)) for name in _names(case)]
        is_open = draw.chance(0.3)
        declared = [
            tuple(
                None if is_open and (axis == 0 or (target == "onnx" and axis < x.ndim - 1)) else size
                for axis, size in enumerate(x.shape)
            )
            if is_fed
            else None
            for x, is_fed in zip(case.arrays, are_fed, strict=True)
        ]
        call = Call(case, declared, [])
        is_lacked = call.dtype in readers.ops_of(target).get(op, "").split()
        if is_lacked or counts[call.dtype] >= QUOTA.get(call.dtype, 0) * scale or not any(are_fed):
            continue
        if any(is_fed and not x.size for x, is_fed in zip(case.arrays, are_fed, strict=True)):
            continue
        call.case = case._replace(arrays=[_hardened(draw, *each) for each in zip(case.arrays, are_fed, strict=True)])
        call.expected = call.case.tensorflow()
        if call.expected is not None and 0 < call.expected[0].size < 10_000:
            call.expected = call.expected[:1] if op.startswith("FusedBatchNorm") else call.expected
            counts[call.dtype] += 1
            yield call


def answers(target, calls, folder):
    """The outputs of each call, from one converted model. Raises InputError or Refusal if there are none."""
    versioned = protos.GraphDef(versions={"producer": 2000})  # without a version, the shape [] means unknown
    graph, feeds, outputs = Graph(versioned.SerializeToString()), {}, []
    build = graph.builder()
    for call in calls:
        inputs = []
        for array, shape in zip(call.case.arrays, call.declared, strict=True):
            if shape is None:
                inputs.append(build.constant(array))
            else:
                feeds[name := f"x{len(feeds)}"] = np.array(array)
                inputs.append(build.Placeholder(dtype=DType.of(array.dtype), shape=ShapeAttr(shape), name=name))
        given, arguments = iter(inputs), []
        for argument, run in zip(signatures.standard(call.case.op).inputs, call.case.form.inputs, strict=True):
            group = [next(given) for _ in range(run.length)]
            arguments.append(group if argument.number_attr or argument.type_list_attr else group[0])
        node = build.node(call.case.op, *arguments, **call.case.form.attrs)
        outputs.append([build.Identity(each, name="y").node.name for each in node.outputs[: len(call.expected)]])
    fetched = [name for names in outputs for name in names]
    result = optihost.optimize(
        graph.to_bytes(), inputs=list(feeds), outputs=fetched, target=target, convert=True, **UNVERIFIED
    )
    result.save(path := folder / f"model.{target}")
    program = runtimes.load_converted(path)
    found = program.run(next(iter(program.signatures), None), feeds)
    return [[found[name] for name in names] for names in outputs]


UNVERIFIED = {"verify": False, "enable": "prune"}
"""Naming an optimizer keeps a refused model from being tried a second time."""


def mistake(call, answer):
    """What is wrong with a call's outputs, if anything. Where TensorFlow gives NaN or infinity, any value will do."""
    for want, got in zip(call.expected, answer, strict=True):
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            return f"it is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if is_inexact(want):
            want, got = (each.astype(np.complex128 if each.dtype.kind == "c" else np.float64) for each in (want, got))
            wrong = np.isfinite(want) & ~(np.abs(got - want) <= _allowed(call, want))
        else:
            wrong = np.asarray(want != got) & _is_defined(call, want.dtype)
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            at = (
                [np.broadcast_to(x, want.shape)[index].item() for x in call.case.arrays]
                if _is_elementwise(call)
                else list(index)
            )
            return f"at {at} it is {got[index]}, not {want[index]}"
    return None


def _is_elementwise(call):
    return call.dtype != "string" and (
        call.case.op == "Cast" or call.case.op in optihost.ops_with(optihost.Trait.ELEMENTWISE)
    )


def _is_defined(call, dtype):
    """Kernels disagree on the cast of a float to an integer type that cannot hold it, and on a shift that is too far."""
    x = call.case.arrays[0]
    if call.case.op.endswith("Shift"):
        return (call.case.arrays[1] >= 0) & (call.case.arrays[1] < 8 * dtype.itemsize)
    if call.case.op == "Cast" and x.dtype.kind in "fc" and dtype.kind in "iu":
        return (x.real >= np.iinfo(dtype).min) & (x.real <= np.iinfo(dtype).max)
    return True


def _level(call):
    attrs = call.case.form.attrs
    low, high = call.case.arrays[1:3] or (attrs["min"], attrs["max"])
    width = high - low if call.case.op.startswith("Fake") else 2 * np.maximum(-low, high)
    return np.maximum(width / (2 ** attrs.get("num_bits", 8) - 2), 1e-6)


def _allowed(call, want):
    """An elementwise op must have each element right. A sum may lose what its largest term hides."""
    precision = 1e-2 if "float16" in call.dtype + call.expected[0].dtype.name else 1e-4
    if "Quant" in call.case.op:  # it stands for integer arithmetic, which may end one level off
        return 1.01 * _level(call)
    if call.case.op in ("Expm1", "Log1p"):
        return precision * np.abs(want)
    if _is_elementwise(call):
        return precision * (np.abs(want) + 0.1)
    terms = [
        want[np.isfinite(want)],
        *(x for x in call.case.arrays if x.dtype.kind == "f" and call.case.op not in ("Softmax", "LRN")),
    ]
    return precision * max(float(np.abs(each).max(initial=0.1)) for each in terms)
