"""Exact integers. ONNX Runtime's reductions and powers compute in float64, which rounds above 2**53 and does not wrap.

Its CumSum, Add and Mul are exact. This works on tf2onnx's finished graph, to cover the reductions that tf2onnx adds.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils

from optihost.errors import InputError
from optihost.runtimes.conversion.onnx_forms.making import Maker, graphs

_END = np.iinfo(np.int64).max
_MOVES = ("Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def make_exact(whole: Any) -> None:
    for graph in list(graphs(whole)):
        for op, form in _FORMS.items():
            for node in [each for each in graph.get_nodes() if each.type == op]:
                dtype = graph.get_dtype(node.output[0]) or graph.get_dtype(node.input[0])
                if dtype not in (TensorProto.INT32, TensorProto.INT64):
                    continue
                make = Maker(graph)
                if result := form(make, node, np.dtype(utils.map_onnx_to_numpy_type(dtype))):
                    make.replace(node, [result])


def _is_mask_or_sizes(graph: Any, name: str) -> bool:
    """Arithmetic on those does not overflow."""
    node = graph.get_node_by_output(name)
    if graph.get_dtype(name) == TensorProto.BOOL or node.type in ("Shape", "Size"):
        return True
    return node.type in _MOVES and _is_mask_or_sizes(node.graph, node.input[0])


def _axes(make: Maker, node: Any) -> list[str]:
    """Those of a reduction, each in a vector of its own."""
    if len(node.input) == 1:
        axes = node.get_attr_value("axes") or range(_known(node, make.graph.get_rank(node.input[0])))
    elif node.inputs[1].is_const():
        axes = node.inputs[1].get_tensor_value()
    else:
        source = node.inputs[1].input[0] if node.inputs[1].type == "Reshape" else node.input[1]
        shape = make.graph.get_shape(source)
        count = _known(node, None if shape is None or -1 in shape else int(np.prod(shape)))
        return [make("Gather", node.input[1], make.constant([index])) for index in range(count)]
    return [make.constant([axis]) for axis in axes]


def _known(node: Any, count: int | None) -> int:
    if count is None:
        raise InputError(
            f"ONNX Runtime rounds a {node.type} of integers, and an exact one needs a fixed number of axes "
            f"(node {node.name!r}). Give the rank of each input with --input-shape"
        )
    return count


def _only_element(make: Maker, node: Any, x: str, kind: Any) -> str:
    """Reduces the node's axes, along which x has one element or none. A float64 holds each half of an int64."""
    axes = node.input[1] if len(node.input) > 1 else node.get_attr_value("axes")
    settings = {"keepdims": node.get_attr_value("keepdims", 1)}
    if axes is not None:
        settings |= {"axes": axes, "noop_with_empty_axes": 1}
    halves = [x]
    if kind == np.int64:
        low = make("Cast", make("Cast", x, to=TensorProto.UINT32), to=TensorProto.INT64)
        halves = [low, make("Sub", x, low)]
    return _total(make, [make.builder.make_reduce_sum({"data": each, **settings}) for each in halves])


def _total(make: Maker, terms: list[str]) -> str:
    return functools.reduce(functools.partial(make, "Add"), terms)


def _summed(make: Maker, node: Any, x: str, kind: Any) -> str:
    for axis in _axes(make, node):
        x = make("Slice", make("CumSum", x, axis), make.constant([-1]), make.constant([_END]), axis)
    return _only_element(make, node, x, kind)


def _sum(make: Maker, node: Any, kind: Any) -> str | None:
    return None if _is_mask_or_sizes(make.graph, node.input[0]) else _summed(make, node, node.input[0], kind)


def _mean(make: Maker, node: Any, kind: Any) -> str:
    """TensorFlow adds in 64 bits, and its mean of nothing is 0."""

    def at_least_one(count: str) -> str:
        return make("Add", count, make.cast(make("Equal", count, make.constant(0)), np.int64))

    total = _summed(make, node, make.cast(node.input[0], np.int64), np.int64)
    count = make("Div", make("Size", node.input[0]), at_least_one(make("Size", total)))
    return make.cast(make("Div", total, at_least_one(count)), kind)


def _repeated(make: Maker, kind: Any, states: list[str], step: Callable[..., tuple[str, list[str]]]) -> str:
    """The first state after a loop. `step` takes a Maker and the states, and gives whether to go on and the new states."""
    body, dtype = make.graph.create_new_graph_with_same_config(), utils.map_numpy_to_onnx_dtype(kind)
    body.parent_graph = make.graph
    ends: list[tuple[int, list[int] | None]] = [
        (TensorProto.INT64, []),
        (TensorProto.BOOL, []),
        *[(dtype, None)] * len(states),
    ]
    names = [utils.make_name("state") for _ in ends]
    for name, end in zip(names, ends, strict=True):
        body.add_graph_input(name, *end)
    goes_on, results = step(Maker(body), *names[2:])
    for name, (each, shape) in zip([goes_on, *results], ends[1:], strict=True):
        body.outputs.append(name)
        body.set_dtype(name, each)
        body.set_shape(name, shape)
    inputs, count = ["", make.constant(True, bool), *states], len(states)
    loop = make.graph.make_node(
        "Loop", inputs, output_count=count, dtypes=[dtype] * count, branches={"body": body}, infer_shape_dtype=False
    )
    return str(loop.output[0])


def _product_along(make: Maker, x: str, axis: str, kind: Any) -> str:
    """Neighbours are multiplied until one element is left. A 1 at the end is the partner of an odd one."""
    zero, one, two, end = (make.constant([each]) for each in (0, 1, 2, _END))
    shape, neutral = make("Shape", x), make.constant(1, kind)
    none = make("Sub", shape, shape)
    margins = make("Concat", none, make("ScatterElements", none, axis, one), axis=0)

    def halve(inner: Maker, rest: str) -> tuple[str, list[str]]:
        partners = inner("Slice", inner("Pad", rest, margins, neutral), one, end, axis, two)
        product = inner("Mul", inner("Slice", rest, zero, end, axis, two), partners)
        length = inner.builder.make_squeeze({"data": inner("Gather", inner("Shape", product), axis), "axes": [0]})
        return inner("Greater", length, inner.constant(1)), [product]

    return _repeated(make, kind, [make("Pad", x, margins, neutral)], halve)


def _product(make: Maker, node: Any, kind: Any) -> str | None:
    x = node.input[0]
    if _is_mask_or_sizes(make.graph, x):
        return None
    for axis in _axes(make, node):
        x = _product_along(make, x, axis, kind)
    return _only_element(make, node, x, kind)


def _power(make: Maker, node: Any, kind: Any) -> str:
    """By squaring, one bit of the exponent at a time."""
    (x, exponent), (one, two) = node.input, (make.constant(each, kind) for each in (1, 2))
    known = node.inputs[1].get_tensor_value() if node.inputs[1].is_const() else None
    if isinstance(known, int) and known > 0:
        result = x
        for bit in f"{known:b}"[1:]:
            result = make("Mul", result, result)
            result = make("Mul", result, x) if bit == "1" else result
        return str(result)

    def step(inner: Maker, result: str, square: str, bits: str) -> tuple[str, list[str]]:
        factor = inner("Where", inner("Equal", inner("Mod", bits, two), one), square, one)
        rest = inner("Div", bits, two)
        goes_on = inner("Greater", inner("Size", inner("NonZero", rest)), inner.constant(0))
        return goes_on, [inner("Mul", result, factor), inner("Mul", square, square), rest]

    ones = make("Expand", one, make("Shape", make("Add", x, exponent)))
    return _repeated(make, kind, [ones, x, exponent], step)


def _einsum(make: Maker, node: Any, kind: Any) -> str | None:
    """An axis that only one operand has is left to a ReduceSum after it."""
    equation = node.get_attr_str("equation")
    operands, _, result = equation.partition("->")
    terms = [*operands.split(","), result]
    alone = [label for label in dict.fromkeys(operands) if label.isalpha() and sum(label in t for t in terms) == 1]
    if not alone:
        return None
    wider = make("Einsum", *node.input, equation=equation + "".join(alone))
    make.graph.set_dtype(wider, utils.map_numpy_to_onnx_dtype(kind))
    return str(make.builder.make_reduce_sum({"data": wider, "axes": list(range(-len(alone), 0)), "keepdims": 0}))


_FORMS: dict[str, Callable[[Maker, Any, Any], str | None]] = {
    "Einsum": _einsum,  # before ReduceSum, which it writes
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "Pow": _power,
    "Sum": lambda make, node, _: _total(make, node.input),  # the runtime has it only for floats
}
