"""One call of a rule's function that computes the constants of many matches.

The function gets an `Each` in place of an array. Whatever it does to that is done to every match's own array, by the same
NumPy call, so each result is exactly what a call for that match would give. A match drops out where it would take another
way than the first one does.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from optihost.ir.graph.handles import Node
from optihost.ir.graph.recipes import NotingBuilder
from optihost.kernels.tables import NONE, TENSOR
from optihost.patterns.syntax import Constant, Either, Pattern

_MOST_HELD = 1 << 24
"""The bytes of one operation's results past which the further members drop out. A plain call holds only its own."""


class NotTogether(BaseException):
    """The function does what cannot be done for all at once. It is no Exception, so that it is not caught there."""


class Group:
    """The matches, by number. The first one leads."""

    def __init__(self, count: int) -> None:
        self.members = list(range(count))
        self.has_failed = False
        """Whether it has raised. The function may have caught that, and gone a way that no plain call would."""

    def fail(self) -> NoReturn:
        self.has_failed = True
        raise NotTogether

    def apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a function for each member. Arrays come back as an `Each`, and anything else is the first member's."""
        if "out" in keywords:
            self.fail()
        results: dict[int, Any] = {}
        columns = [each._arrays if type(each) is Each else None for each in arguments]
        is_flat = not _has_each([*keywords.values(), *(each for each in arguments if type(each) is not Each)])
        members, pairs, held = self.members, list(zip(columns, arguments, strict=True)), 0
        for member in members:
            if held > _MOST_HELD:
                break
            try:
                if is_flat:
                    own = [given if column is None else column[member] for column, given in pairs]
                    results[member] = function(*own, **keywords)
                else:
                    own = _own(list(arguments), member)
                    results[member] = function(*own, **{name: _own(each, member) for name, each in keywords.items()})
                held += getattr(results[member], "nbytes", 0)
            except Exception:
                if not member:
                    self.fail()
        first = results[0]
        if any(first is each for each in arguments):  # one array has been written for all of them
            self.fail()
        if self.members is not members:  # an `Each` inside an argument has given all of them the first one's answer
            self.fail()
        if isinstance(first, np.ndarray | np.generic):
            self.members = [member for member, each in results.items() if type(each) is type(first)]
            return Each(self, results)
        if not _is_simple(first):
            self.fail()
        # Unlike `==`, the text tells 0.0 from -0.0, and 1 from True.
        self.members = [member for member, each in results.items() if each is first or repr(each) == repr(first)]
        return first


def _has_each(given: Any) -> bool:
    if type(given) is slice:
        given = given.start, given.stop, given.step
    return type(given) is Each or (type(given) in (list, tuple) and any(map(_has_each, given)))


def _own(given: Any, member: int) -> Any:
    if type(given) is slice:
        return slice(*_own((given.start, given.stop, given.step), member))
    if type(given) in (list, tuple):
        return type(given)(_own(each, member) for each in given)
    return given._arrays[member] if type(given) is Each else given


def _is_simple(result: Any) -> bool:
    if type(result) in (list, tuple):
        return all(map(_is_simple, result))
    return result is None or type(result) in (bool, int, float) or isinstance(result, np.dtype)


class Each:
    """Stands for one array of each member of a group."""

    def __init__(self, group: Group, arrays: dict[int, Any]) -> None:
        self._group, self._arrays = group, arrays

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the array."""
        return type(self._arrays[0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(self._arrays[0], name)):
            method = getattr(type(self._arrays[0]), name)
            return lambda *arguments, **keywords: self._group.apply(method, self, *arguments, **keywords)
        return self._group.apply(operator.attrgetter(name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        if method == "at":
            self._group.fail()
        return self._group.apply(getattr(ufunc, method), *arguments, **keywords)

    def __array_function__(self, function: Any, _kinds: Any, arguments: Any, keywords: Any) -> Any:
        return self._group.apply(function, *arguments, **keywords)

    def __iter__(self) -> Iterator[Any]:
        return (self._group.apply(operator.getitem, self, index) for index in range(self._group.apply(len, self)))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._group.fail()

    __array__ = __dlpack__ = __hash__ = __repr__ = __str__ = __format__ = __setitem__ = _refuse


def _forward(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Each, *others: Any) -> Any:
        if any(getattr(each, "__array_ufunc__", True) is None for each in others):  # a value of the graph
            return NotImplemented
        return self._group.apply(function, *((*others, self) if is_reflected else (self, *others)))

    return method


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    setattr(Each, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(Each, f"__r{_name}__", _forward(getattr(operator, f"__{_name}__"), is_reflected=True))
    setattr(Each, f"__i{_name}__", Each._refuse)  # members may share an array
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "contains", "index"):
    setattr(Each, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
for _function in (bool, int, float, len, round, divmod, math.floor, math.ceil, math.trunc):
    setattr(Each, f"__{_function.__name__}__", _forward(_function))
setattr(Each, "__rdivmod__", _forward(divmod, is_reflected=True))  # noqa: B010


class EachBuilder(NotingBuilder):
    """Builds the first member's nodes, and keeps the others' constants."""

    def __init__(self, beside: Node) -> None:
        super().__init__(beside)
        self.constants: dict[int, tuple[Each, Any]] = {}
        """By the row of the Const, with the type that was asked for."""

    def _describe_constant(self, value: Any, dtype: Any) -> tuple[int, int]:
        if type(value) is Each:
            self.constants[len(self.graph._store.nodes)], value = (value, dtype), value._arrays[0]
        return super()._describe_constant(value, dtype)

    def tensor_of(self, row: int, member: int) -> int:
        """The row of the tensor that a member has in place of this Const's. NONE unless it is of that type and shape."""
        store, (each, dtype) = self.graph._store, self.constants[row]
        try:
            made = super()._describe_constant(each._arrays[member], dtype)[1]
        except (TypeError, ValueError, OverflowError):
            return NONE
        own, first = store.tensor(made), store.tensor(store.view.nodes[row, TENSOR])
        return made if (own.dtype, own.shape) == (first.dtype, first.shape) else NONE


def is_plain_capture(pattern: Pattern, name: str) -> bool:
    """Whether a pattern only hands this constant to the function, and matches whatever its elements are."""
    return _times_captured(pattern, name) == 1


def _times_captured(pattern: Pattern, name: str) -> int:
    """A capture that looks at the elements counts twice."""
    if isinstance(pattern, Constant) and pattern.name == name:
        return 1 if type(pattern) is Constant and not pattern._conditions else 2
    counts = [_times_captured(part, name) for part in pattern._parts() if isinstance(part, Pattern)]
    return max(counts) if isinstance(pattern, Either) else sum(counts)
