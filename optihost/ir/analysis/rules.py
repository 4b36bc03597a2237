"""Applies one op's shape rule or evaluator, and holds the answer to the op's signature."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.dtypes import FLOATS, HANDLES, DType
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.store.forms import Form
from optihost.ir.store.store import Store
from optihost.ops import registry
from optihost.ops.facts import TRACKED, Fact, Shape, Size, is_tracked
from optihost.ops.traits import Trait

MAX_RANK = 254
_INTEGERS = (int, np.integer)
_MAX_JOINED = 1 << 14  # the elements from which joining an operand takes longer than a call of its own
_UNJOINABLE = -1
_BROADCASTS = Trait.UNARY | Trait.BINARY

# What a rule or NumPy raises for inputs that TensorFlow would refuse.
_REFUSALS = (registry.Unfoldable, InputError, ValueError, IndexError, KeyError, TypeError, ArithmeticError)


def output_types(form: Form) -> list[DType]:
    if form.output_count == 1:
        return [form.first_type]
    return [run.dtype for run in form.outputs or () for _ in range(run.length)]


def only_broadcasts(store: Store, form: Form) -> bool:
    """Whether an op's inputs and its one output are of one float type, and its shape rule is to broadcast them."""
    dtype, signature = form.first_type, form.signature
    if signature is None or form.op in store.custom_ops or dtype not in FLOATS or form.output_count != 1:
        return False
    return bool(signature.traits & _BROADCASTS) and all(run.dtype is dtype for run in form.inputs or ())


def infer(store: Store, form: Form, inputs: Sequence[Fact]) -> list[Fact]:
    """The facts of an op's outputs. Sizes that the rule does not know are None."""
    types = output_types(form)
    custom = store.custom_ops.get(form.op)
    rule = custom.shape if custom else registry.find_shape_rule(form.op)
    try:
        answer = rule(form.attrs, *inputs) if rule else []
    except _REFUSALS:
        answer = []
    if len(types) == 1 and not isinstance(answer, list):
        facts = [conform(types[0], answer)]
    else:
        answers = answer if isinstance(answer, list) else [answer]
        answers += [None] * (len(types) - len(answers))
        facts = [conform(dtype, given) for dtype, given in zip(types, answers, strict=False)]
    is_known = facts and types[0] in TRACKED and inputs and all(fact.ints is not None for fact in inputs)
    if is_known and all(fact.ints is None and is_tracked(fact.dtype, fact.shape) for fact in facts):
        known = [array for fact in inputs if (array := fact.numpy()) is not None]
        if len(known) == len(inputs) and (results := evaluate(store, form, known)):
            return [Fact.of(result) for result in results]
    return facts


def constant(tensor: Tensor) -> Fact:
    try:
        if is_tracked(tensor.dtype, tensor.shape):
            return Fact.of(tensor.numpy())
    except InputError:
        return Fact(tensor.dtype)
    return Fact(tensor.dtype, tensor.shape if min(tensor.shape, default=0) >= 0 else None)


def conform(dtype: DType, given: Any) -> Fact:
    """A shape or a Fact from a rule, as a Fact of the right type that claims nothing it has no room for."""
    _, shape, elements, content = given if isinstance(given, Fact) else (dtype, given, None, None)
    if shape is not None:
        shape = _checked(shape)
    if elements is not None:
        elements = tuple(elements)
        elements = elements if is_tracked(dtype, shape) and elements.count(None) < len(elements) else None
    if elements is None and shape is not None and 0 in shape and is_tracked(dtype, shape):
        elements = ()
    return Fact(dtype, shape, elements, content if dtype in HANDLES else None)


def _checked(dims: Iterable[Any]) -> Shape:
    shape = []
    for dim in dims:
        if type(dim) is not Size and isinstance(dim, _INTEGERS) and not 0 <= (dim := int(dim)) < 2**63:
            return None
        shape.append(dim)
    return tuple(shape) if len(shape) <= MAX_RANK else None


def evaluate(store: Store, form: Form, inputs: Sequence[Array]) -> list[Array] | None:
    """A pure op's outputs for these inputs, or None if there is no evaluator or TensorFlow might disagree."""
    return evaluate_all(store, form, [inputs])[0]


def evaluate_all(store: Store, form: Form, cases: Sequence[Sequence[Array]]) -> list[list[Array] | None]:
    """`evaluate` for each list of inputs."""
    custom = store.custom_ops.get(form.op)
    function = custom.evaluate if custom else registry.find_evaluator(form.op)
    if function is None:
        return [None] * len(cases)
    results: dict[int, list[Array] | None] = {}
    with np.errstate(all="ignore"):
        for indices in _joinable(cases) if len(cases) > 2 and only_broadcasts(store, form) else ():
            together = _evaluate_joined(function, form, [cases[index] for index in indices])
            results.update(zip(indices, together, strict=False))
        return [results.get(index) or _apply(function, form, inputs) for index, inputs in enumerate(cases)]


def _joinable(cases: Sequence[Sequence[Array]]) -> list[list[int]]:
    """Sets of cases whose operands are the same scalars, and otherwise small arrays of one shape for each case."""
    found: dict[tuple[int, ...], list[int]] = {}
    for index, inputs in enumerate(cases):
        shape = inputs[0].shape or inputs[-1].shape
        key = tuple([id(x) if not x.ndim else x.dtype.num if x.shape == shape else _UNJOINABLE for x in inputs])
        if shape and _UNJOINABLE not in key and max(inputs[0].size, inputs[-1].size) <= _MAX_JOINED:
            found.setdefault(key, []).append(index)
    return [indices for indices in found.values() if len(indices) > 1]


def _evaluate_joined(function: Callable[..., Any], form: Form, cases: list[Sequence[Array]]) -> list[list[Array]]:
    """The results of elementwise cases, from one call on their joined operands. Empty if any element is refused."""
    columns = list(zip(*cases, strict=True))
    joined = _apply(function, form, [np.concatenate(each, axis=None) if each[0].ndim else each[0] for each in columns])
    if joined is None:
        return []
    results, start = [], 0
    for like in next(each for each in columns if each[0].ndim):
        results.append([joined[0][start : (start := start + like.size)].reshape(like.shape)])
    return results


def _apply(function: Callable[..., Any], form: Form, inputs: Sequence[Array]) -> list[Array] | None:
    try:
        answer = function(form.attrs, *inputs)
    except _REFUSALS:
        return None
    if form.output_count == 1 and type(answer) is np.ndarray:
        return [answer] if form.first_type not in HANDLES and answer.dtype == form.first_type.numpy else None
    results = [np.asarray(result) for result in (answer if isinstance(answer, list) else [answer])]
    types = output_types(form)
    fits = len(results) == len(types) and all(
        dtype not in HANDLES and result.dtype == dtype.numpy for dtype, result in zip(types, results, strict=True)
    )
    return results if fits else None
