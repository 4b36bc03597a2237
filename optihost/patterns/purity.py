"""Whether a rule may be left uncalled where it would read the same again. Its bytecode tells.

It may if its functions can reach nothing but their arguments, values that they cannot change, and functions that are
known to only compute. They must also name no attribute that leads from a match to the rest of the graph.
"""

import builtins
import dataclasses
import dis
import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optihost import shapes
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Tensor
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.ops.facts import Fact, Size
from optihost.ops.info import OpInfo, op_info, ops_with
from optihost.ops.targets.preferences import Preference
from optihost.ops.traits import Trait
from optihost.patterns.compounds import Element
from optihost.patterns.matching import Captures
from optihost.patterns.rules import Rule, decline
from optihost.patterns.syntax import Pattern


def _public(*kinds: type) -> set[str]:
    return {
        name
        for kind in kinds
        for name in (*dir(kind), *vars(kind), *getattr(kind, "__annotations__", ()))
        if name[0] != "_"
    }


# A trace holds all that these give.
_OF_A_MATCH = {
    *("op", "has", "attrs", "inputs", "output", "outputs", "tensor", "use_count", "can_raise", "node", "port", "dtype"),
    *("fact", "shape", "number", "constant", "copy", "is_pure", "is_opaque", "is_preserved", "is_guarded", "is_fed"),
}
_OF_THE_ITEM = {"profile", "wants", "reads", "allows", "target", "fast_math", "trainable", "freeze"}
_OF_VALUES = _public(int, float, str, tuple, list, dict, np.ndarray, DType, Fact, Size, Tensor, OpInfo, Trait)
_OF_VALUES |= {"kind", "type", "eps", "tiny", "dims"}
_BEYOND_A_MATCH = (_public(Node, Value, Builder) | {"graph", "name", "warn", "note", "figure", "samples"}) - _OF_A_MATCH
_ESCAPES = {"base", "ctypes", "data", "dump", "flags", "format", "format_map", "resize", "setflags", "tofile"}
_ATTRIBUTES = (_OF_A_MATCH | _OF_THE_ITEM | _OF_VALUES) - _BEYOND_A_MATCH - _ESCAPES

_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, int, isinstance, len, list, map, max, min, next),
    *(iter, pow, range, reversed, round, slice, sorted, str, sum, tuple, zip),
    *(itertools.chain, itertools.dropwhile, itertools.groupby, itertools.pairwise, itertools.product),
)
_NUMPY = (
    *(np.all, np.allclose, np.any, np.arange, np.argsort, np.array, np.array_equal, np.asarray, np.broadcast_to),
    *(np.clip, np.concatenate, np.count_nonzero, np.dot, np.expand_dims, np.eye, np.finfo, np.full, np.full_like),
    *(
        np.errstate,
        np.iinfo,
        np.max,
        np.mean,
        np.min,
        np.ndarray,
        np.ndim,
        np.ones,
        np.ones_like,
        np.pad,
        np.prod,
        np.reshape,
    ),
    *(np.round, np.shape, np.squeeze, np.stack, np.sum, np.tile, np.transpose, np.where, np.zeros, np.zeros_like),
)
_OURS = (decline, op_info, ops_with, DType, Trait, Preference, Size, Fact, Tensor, Node, Value)
_COMPUTE_ONLY = {id(each) for each in (*_BUILTINS, *_NUMPY, *_OURS, *vars(math).values()) if callable(each)}
_COMPUTE_ONLY |= {id(each) for each in (*np.sctypeDict.values(), *vars(np).values()) if isinstance(each, np.ufunc)}
_COMPUTE_ONLY |= {id(each) for each in np.sctypeDict.values()}
_UNCHANGING = {
    types.NoneType,
    types.EllipsisType,
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    DType,
    Trait,
    Preference,
}

_MUTATORS = {
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "reverse",
    "setdefault",
    "sort",
    "update",
}

_WRITES_AN_ITEM = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_READS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_DOUBTFUL = ("BUILD_SET", "LOAD_BUILD_CLASS", "MATCH_CLASS")  # the order of a set of handles goes by their rows


class _Uses(NamedTuple):
    """What a function and those inside it name."""

    paths: list[list[str]]
    """Each global, with the attributes that are read off it in a row."""
    attributes: set[str]
    """Assigning to an item, and an operator such as `+=`, count as `update`."""


class Reading:
    """A look at all that a rule's functions can reach."""

    def __init__(self, rule: Rule, context: Captures) -> None:
        self._attributes: set[str] = set()
        self._fields: set[str] = set()
        self._seen: set[int] = set()
        self._reaches_a_table = self._calls_shapes = False
        self._bindings: list[tuple[Callable[[], Any], Any]] = []
        parts = [rule._function, rule.pattern, *([context["options"]] if "options" in rule._needs else [])]
        is_plain = all(map(self._is_plain, parts))
        is_plain = is_plain and not (self._reaches_a_table and self._attributes & _MUTATORS)
        unknown = self._attributes - _ATTRIBUTES - (self._fields - _BEYOND_A_MATCH - _ESCAPES)
        self.is_repeatable = is_plain and all(name[0].isupper() for name in unknown)  # those are the builder's ops
        self.counts_uses = "use_count" in self._attributes
        self.reads_facts = self._calls_shapes or not self._attributes.isdisjoint(("fact", "shape", "can_raise"))

    def still_holds(self) -> bool:
        """Whether the names that it reads stand for the same values. Another rule may assign to them."""
        return not self._reaches_a_table and all(read() is value for read, value in self._bindings)

    def _is_plain(self, value: Any) -> bool:
        kind = type(value)
        if kind in _UNCHANGING or id(value) in _COMPUTE_ONLY or isinstance(value, np.number | np.bool_ | np.dtype):
            return True
        if kind in (tuple, frozenset):
            return all(map(self._is_plain, value))
        if kind in (list, dict):
            is_new, self._reaches_a_table = id(value) not in self._seen, True
            self._seen.add(id(value))
            return not is_new or all(map(self._is_plain, [*value, *value.values()] if kind is dict else value))
        if isinstance(value, Pattern):
            tests = [part for part in value._parts() if isinstance(part, Pattern) or callable(part)]
            return kind is not Element and all(map(self._is_plain, (*value._conditions, *tests)))
        if kind is types.FunctionType:
            if value.__globals__ is vars(shapes):
                self._calls_shapes = True
                return True
            return vars(value).keys() <= {"__wrapped__"} and self._is_plain_function(value)
        if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
            names = {field.name for field in dataclasses.fields(value)}
            self._fields |= names
            return _is_only_fields(kind, names) and all(self._is_plain(getattr(value, name)) for name in names)
        return False

    def _is_plain_function(self, function: types.FunctionType) -> bool:
        if id(function) in self._seen:
            return True
        self._seen.add(id(function))
        if (uses := _uses(function.__code__)) is None:
            return False
        self._attributes |= uses.attributes
        reached = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        reached += [self._bind(functools.partial(_contents, cell)) for cell in function.__closure__ or ()]
        for name, *attributes in uses.paths:
            scope = function.__globals__ if name in function.__globals__ else vars(builtins)
            value = self._bind(functools.partial(scope.get, name, _MISSING))
            while attributes and type(value) is types.ModuleType:
                value = self._bind(functools.partial(vars(value).get, attributes.pop(0), _MISSING))
            self._attributes.update(attributes)
            reached.append(value)
        return all(map(self._is_plain, reached))

    def _bind(self, read: Callable[[], Any]) -> Any:
        self._bindings.append((read, value := read()))
        return value


_MISSING = object()
_OF_A_DATACLASS = {
    "__init__",
    "__post_init__",
    "__repr__",
    "__eq__",
    "__hash__",
    "__setattr__",
    "__delattr__",
    "__replace__",
    "__annotate_func__",
}


def _is_only_fields(kind: type, fields: set[str]) -> bool:
    methods = {name for base in kind.__mro__[:-1] for name, each in vars(base).items() if callable(each)}
    return _public(kind) <= fields and methods <= _OF_A_DATACLASS


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> _Uses | None:
    """None if it imports, or assigns to anything that outlasts the call."""
    uses, codes = _Uses([], set()), [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
        path: list[str] | None = None
        for step in dis.get_instructions(each):
            if step.opname == "LOAD_GLOBAL":
                uses.paths.append(path := [step.argval])
            elif step.opname in _READS_AN_ATTRIBUTE and path and not step.is_jump_target:
                path.append(step.argval)
            elif step.opname in _READS_AN_ATTRIBUTE:
                path = None
                uses.attributes.add(step.argval)
            elif step.opcode in dis.hasname or step.opname in _DOUBTFUL or _assigns_outside(step, code):
                return None
            elif step.opname in _WRITES_AN_ITEM or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
                path = None
                uses.attributes.add("update")
            elif step.opname != "EXTENDED_ARG" or step.is_jump_target:
                path = None
    return uses


def _assigns_outside(step: dis.Instruction, code: types.CodeType) -> bool:
    return step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
