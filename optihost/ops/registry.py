"""Where the op families register their traits, shape rules and evaluators."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from optihost.ops.traits import NO_TRAITS, Trait, with_implied

Attrs: TypeAlias = Mapping[str, Any]
Dims: TypeAlias = tuple[int, ...]
F = TypeVar("F", bound=Callable[..., Any])

_traits: dict[str, Trait] = {}
_shape_rules: dict[str, Callable[..., Any]] = {}
_proofs: dict[str, Callable[..., Any]] = {}
_flops_rules: dict[str, Callable[..., Any]] = {}
_resemblances: dict[str, tuple[str, int]] = {}
_evaluators: dict[str, Callable[..., Any]] = {}


class Unfoldable(Exception):
    """An evaluator's way to say that TensorFlow would raise here, or that its answer cannot be matched for sure."""


def _register(table: dict[str, Callable[..., Any]], ops: tuple[str, ...]) -> Callable[[F], F]:
    def register(function: F) -> F:
        for op in ops:
            assert op not in table, f"{op} is registered twice"
            table[op] = function
        return function

    return register


def declare(traits: Trait, *ops: str) -> None:
    """Give these ops some traits, and those that follow from them."""
    traits = with_implied(traits)
    for op in ops:
        _traits[op] = _traits[op] | traits if op in _traits else traits


def shape_rule(*ops: str, traits: Trait = NO_TRAITS) -> Callable[[F], F]:
    """Register `rule(attrs, *input_facts)`. It returns a shape or a Fact, or a list with one of those per output.

    Inference fills in the types. A rule depends on its arguments alone, because its answers are reused. For inputs that
    TensorFlow would refuse, it may raise ValueError or IndexError, and nothing is then known about the outputs.
    """
    if traits:
        declare(traits, *ops)
    return _register(_shape_rules, ops)


def keeps_shape(*ops: str, traits: Trait = NO_TRAITS) -> None:
    """Register the shape rule of ops whose result has the shape of their first input."""
    shape_rule(*ops, traits=traits)(lambda attrs, x, *others: x.shape)


def evaluator(*ops: str) -> Callable[[F], F]:
    """Register `evaluate(attrs, *arrays)`. It returns an array, or a list with one per output, of the op's own types.

    It raises Unfoldable wherever TensorFlow would raise. The arrays are read-only, and may be broadcast views.
    """
    return _register(_evaluators, ops)


def cannot_raise(*ops: str) -> Callable[[F], F]:
    """Register `proof(attrs, *input_facts)`. It returns True only if the op accepts all inputs of which these hold."""
    return _register(_proofs, ops)


def flops_rule(*ops: str) -> Callable[[F], F]:
    """Register `count(attrs, first_output_shape, *input_shapes)`, for shapes of numbers. It returns the op's arithmetic.

    The counts follow TensorFlow's profiler. Without a rule, an elementwise op does one operation for each element.
    """
    return _register(_flops_rules, ops)


def resembles(op: str, other: str, *, inputs: int) -> None:
    """Give an op the shape rule and the flops rule of another, on its first `inputs` inputs."""
    _resemblances[op] = other, inputs


def _find(table: Mapping[str, Callable[..., Any]], op: str, leading: int) -> Callable[..., Any] | None:
    """`leading` is how many arguments a rule of this table takes before the inputs."""
    _load()
    other, inputs = _resemblances.get(op, (op, None))
    rule = table.get(other)
    return rule if rule is None or inputs is None else lambda *arguments: rule(*arguments[: leading + inputs])


@functools.cache
def _load() -> None:
    families = importlib.import_module("optihost.ops.families")
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")


def declared_traits() -> Mapping[str, Trait]:
    _load()
    return _traits


def find_shape_rule(op: str) -> Callable[..., Any] | None:
    return _find(_shape_rules, op, 1)


def find_evaluator(op: str) -> Callable[..., Any] | None:
    _load()
    return _evaluators.get(op)


def find_proof(op: str) -> Callable[..., Any] | None:
    _load()
    return _proofs.get(op)


def find_flops_rule(op: str) -> Callable[..., Any] | None:
    return _find(_flops_rules, op, 2)
