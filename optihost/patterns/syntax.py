"""What a pattern is made of, and how each part matches."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Generic, NoReturn, Self, TypeAlias, TypeVar

import numpy as np

from optihost.io.formats.tensors import ScaledTensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.store.forms import Form
from optihost.kernels import links
from optihost.kernels.tables import COMMUTATIVE, FLAGS, FORM, OPAQUE, PURE, SPECIAL
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait
from optihost.patterns.attributes import Attr, as_wanted, describe, is_wanted, match_attrs
from optihost.patterns.matching import LATE, Captures, Match, Search, with_node
from optihost.patterns.numbers import is_number, may_broadcast
from optihost.patterns.op_names import OpNames

T = TypeVar("T")
Operand: TypeAlias = "Pattern | float | Sequence[Any] | np.ndarray[Any, Any]"
"""A pattern, or a literal."""

_MAX_SEEN_THROUGH = 8


def _multiplies_by_a_matrix(equation: str) -> bool:
    """As in "abk,kn->abn", which is what a dense layer on a sequence becomes."""
    found = re.fullmatch(r"((?:\.\.\.)?\w+)(\w),\2(\w)->\1\3", equation)
    letters = "".join(found.groups()).lstrip(".") if found else ""
    return len(set(letters)) == len(letters) > 0


def _binary(*ops: str) -> tuple[Callable[[Any, Operand], "Op"], Callable[[Any, Operand], "Op"]]:
    """An operator and its reflection."""
    return lambda self, other: op(*ops)(self, other), lambda self, other: op(*ops)(other, self)


def _comparison(name: str, mirror: str) -> Callable[[Any, Operand], "Pattern"]:
    """Python turns `0 < x` into `x > 0`, so a comparison must match both spellings."""
    return lambda self, other: op(name)(self, other) | op(mirror)(other, self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pattern:
    """Matches a value. `a | b` matches either; what the other would have captured is then None.

    A pattern for an op has three more forms. `.optional()` also matches if the op is absent and only its first input is
    there. `.either_way()` matches two inputs in either order, although the op is not commutative. `[port]` matches that
    output in place of the first.
    """

    _conditions: tuple[Callable[[Any], Any], ...] = ()
    _node_name: str | None = None
    _is_shared: bool = False

    def where(self, condition: Callable[[Any], Any]) -> Self:
        """Match only if this holds. It gets what a `var`, `const` or `scalar` captures, and the `Node` for an op."""
        return dataclasses.replace(self, _conditions=(*self._conditions, condition))

    def named(self, name: str) -> Self:
        """Also capture the Node that gives the value."""
        return dataclasses.replace(self, _node_name=name)

    def shared(self) -> Self:
        """Match an inner node even if others use it too. It then stays, so the rewrite should not repeat its work."""
        return dataclasses.replace(self, _is_shared=True)

    def having(self, **attrs: Any) -> "Pattern":
        """Match only a node with these attributes, each a value, a predicate or an `attr`."""
        raise TypeError("only an op pattern has attributes")

    def through(self, *ops: str | Trait) -> "Pattern":
        """Match this behind up to eight nodes with these ops or traits, each by its first input.

        The default is Identity.
        """
        return Through(self, op(*ops or ("Identity",))(...))

    def match(self, value: Value | Node, shared: bool = False) -> Match | None:
        """The first way that it matches at a value, if any. With `shared`, every inner node may have other users."""
        value, search = Value(value, 0) if isinstance(value, Node) else value, Search(shared=shared)
        found = next(filter(search.is_private, self._match(value, None, {}, search, 0)), None)
        return None if found is None else Match(value.node, found, self._names)

    def find(self, graph: Graph, shared: bool = False) -> list[Match]:
        """Its matches in a graph, in the order of their roots. They may overlap."""
        from optihost.patterns.candidates import candidates

        return [match for node in candidates(self, graph, shared) if (match := self.match(node, shared))]

    def __or__(self, other: Operand) -> "Pattern":
        is_plain = type(self) is Either and not self._conditions and not self._node_name
        return Either((*(self._parts() if is_plain else [self]), as_pattern(other)))

    def __ror__(self, other: Operand) -> "Pattern":
        return Either((as_pattern(other), self))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a pattern is neither true nor false. Write `p | q` for either, and `.where(f)` for a condition"
        )

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to the pattern
    __add__, __radd__ = _binary("Add", "AddV2")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _binary("RealDiv", "Div")
    __floordiv__, __rfloordiv__ = _binary("FloorDiv")
    __mod__, __rmod__ = _binary("FloorMod")
    __pow__, __rpow__ = _binary("Pow")
    __and__, __rand__ = _binary("LogicalAnd")
    __lt__, __le__ = _comparison("Less", "Greater"), _comparison("LessEqual", "GreaterEqual")
    __gt__, __ge__ = _comparison("Greater", "Less"), _comparison("GreaterEqual", "LessEqual")

    def __matmul__(self, other: Operand) -> "Pattern":
        batched = op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")(self, other, adj_x=False, adj_y=False)
        spelled_out = op.Einsum(self, other, equation=_multiplies_by_a_matrix)
        return op.MatMul(self, other, transpose_a=False, transpose_b=False) | batched | spelled_out

    def __neg__(self) -> "Op":
        return op.Neg(self)

    def __abs__(self) -> "Op":
        return op.Abs(self)

    def __invert__(self) -> "Op":
        return op.LogicalNot(self)

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        """Each way to match `value`, as `user` reads it, that agrees with what has been `found`. A root has no user."""
        raise NotImplementedError

    def _parts(self) -> Sequence[Any]:
        """The patterns, `rest` runs and attribute values directly inside it."""
        return ()

    def _outline(self) -> "Pattern":
        """A pattern of ops, leaves and alternatives that matches wherever this one does, for the prefilter."""
        return self

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        names = {self._node_name} if self._node_name else set()
        for part in self._parts():
            names |= (
                part._names if isinstance(part, Pattern) else {part.name} if isinstance(part, Rest | Attr) else set()
            )
        return frozenset(names | {self.name} if isinstance(self, Var) else names)

    def _accept(self, subject: Any, node: Node, found: Captures, search: Search, depth: int) -> Captures | None:
        for condition in self._conditions:
            if not condition(subject):
                search.miss(depth, node, f"fails the condition {describe(condition)}")
                return None
        return search.bind(found, self._node_name, self._captured(subject, node), depth) if self._node_name else found

    def _captured(self, subject: Any, node: Node) -> Any:
        """What `named` captures."""
        return node


@dataclass(frozen=True, eq=False)
class Var(Pattern):
    name: str

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        subject = self._subject(value, user, search, depth)
        accepted = None if subject is None else self._accept(subject, value.node, found, search, depth)
        if accepted is not None and (bound := search.bind(accepted, self.name, subject, depth)) is not None:
            yield bound

    def _subject(self, value: Value, user: Node | None, search: Search, depth: int) -> Any:
        """What it captures, or None for a miss."""
        return value


class VariableRead(Var):
    def _subject(self, value: Value, user: Node | None, search: Search, depth: int) -> Any:
        found = value.variable
        if found is None and search.misses is not None:
            search.miss(depth, value.node, f"is a {value.node.op}, where a variable with a checkpoint value is needed")
        return found


class Constant(Var):
    def _subject(self, value: Value, user: Node | None, search: Search, depth: int) -> Any:
        is_unread = type(self) is Constant and self.name == "_" and not self._conditions
        if is_unread and isinstance(tensor := value.tensor, ScaledTensor):
            return tensor  # asking for its elements would compute them
        array = value.constant
        if array is None and search.misses is not None:
            why = "may be fed" if value.node.tensor is not None else f"is a {value.node.op}"
            search.miss(depth, value.node, f"{why}, where a constant is needed")
        return array


@dataclass(frozen=True, eq=False)
class Scalar(Constant):
    """A constant that acts as one number: as the one `wanted`, if there is one."""

    wanted: float | None = None
    tolerance: float = 0.0

    def _subject(self, value: Value, user: Node | None, search: Search, depth: int) -> Any:
        number = search.number(value)
        if number is None:
            if super()._subject(value, user, search, depth) is not None:
                search.miss(depth, value.node, "is not one real number throughout")
        elif self.wanted is not None and not is_number(number, value.dtype, self.wanted, self.tolerance):
            search.miss(depth, value.node, f"is {number}, not {'near ' if self.tolerance else ''}{self.wanted}")
        elif user is not None and may_broadcast(value, user):
            search.miss(depth, value.node, "has a shape that may broadcast the other operand")
        else:
            return number
        return None


@dataclass(frozen=True, eq=False)
class Elements(Constant):
    wanted: np.ndarray[Any, Any]

    def _subject(self, value: Value, user: Node | None, search: Search, depth: int) -> Any:
        if (array := super()._subject(value, user, search, depth)) is None:
            return None
        wanted = self.wanted.astype(array.dtype) if value.dtype.is_float else self.wanted
        if array.shape == wanted.shape and np.array_equal(array, wanted):
            return array
        search.miss(depth, value.node, f"is not {self.wanted.tolist()}")
        return None


@dataclass(frozen=True, eq=False)
class Either(Pattern):
    choices: tuple[Pattern, ...]

    def shared(self) -> Self:
        return dataclasses.replace(self, choices=tuple(choice.shared() for choice in self.choices))

    def having(self, **attrs: Any) -> Pattern:
        return dataclasses.replace(self, choices=tuple(choice.having(**attrs) for choice in self.choices))

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        op = value.node.op
        for choice in self.choices:
            if type(choice) is Op and op not in choice.ops and not choice._traits and search.misses is None:
                continue  # most choices fail here, and a generator for each would take most of the time
            for matched in choice._match(value, user, found, search, depth):
                if (accepted := self._accept(value.node, value.node, matched, search, depth)) is not None:
                    yield accepted

    def _parts(self) -> Sequence[Any]:
        return self.choices


@dataclass(frozen=True)
class Rest:
    name: str


@dataclass(frozen=True, eq=False)
class Op(Pattern):
    kinds: tuple[str | Trait, ...]
    inputs: tuple[Pattern | Rest, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    port: int = 0

    @functools.cached_property
    def ops(self) -> frozenset[str]:
        return frozenset().union(*([kind] if isinstance(kind, str) else ops_with(kind) for kind in self.kinds))

    @functools.cached_property
    def _traits(self) -> list[Trait]:
        return [kind for kind in self.kinds if isinstance(kind, Trait)]

    def _covers(self, node: Node) -> bool:
        """Whether a node has one of its ops, or is a custom op with one of its traits."""
        return node.op in self.ops or any(map(node.has, self._traits))

    def having(self, **attrs: Any) -> "Op":
        return dataclasses.replace(self, attrs={**self.attrs, **{k: as_wanted(v) for k, v in attrs.items()}})

    def optional(self) -> Pattern:
        """Match this, or else what its first input matches. What only this would have captured is then None."""
        if not self.inputs or isinstance(first := self.inputs[0], Rest):
            raise TypeError("an optional op needs a pattern for its first input")
        return self | first

    def either_way(self) -> Pattern:
        """Match its two inputs in either order, though the op is not commutative."""
        return self | dataclasses.replace(self, inputs=self.inputs[::-1])

    def __getitem__(self, port: int) -> "Op":
        """Match this output, instead of the first."""
        return dataclasses.replace(self, port=port)

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        node = value.node
        store = node.graph._store
        nodes = store.view.nodes
        form = store.forms[nodes[node.row, FORM]]
        # This is `_suits` for the usual match, without its calls.
        is_usual = form.op in self.ops and not nodes[node.row, FLAGS] & OPAQUE
        is_usual = is_usual and (user is None or bool(value.port == self.port and form.traits & PURE))
        if not is_usual and not self._suits(value, user, search, depth):
            return
        bound = match_attrs(self.attrs, form.attrs.get, node, found, search, depth) if self.attrs else found
        if bound is None:
            return
        found = with_node(bound, node, user is None or self._is_shared)
        # A join may have thousands of inputs, each with a user.
        inputs = [] if self._takes_any_inputs else search.inputs(node)
        may_swap = form.traits & COMMUTATIVE and len(inputs) == 2 and inputs[0] != inputs[1]
        for values in (inputs, inputs[::-1]) if may_swap else (inputs,):
            for matched in match_all(self.inputs, values, node, found, search, depth + 1):
                if not self._conditions and not self._node_name:
                    yield matched
                elif (accepted := self._accept(node, node, matched, search, depth + LATE)) is not None:
                    yield accepted

    @functools.cached_property
    def _takes_any_inputs(self) -> bool:
        return self.inputs == (Rest("_"),)

    def _admits(self, form: Form) -> bool:
        """Whether nodes of one of its ops can match, as far as their attributes tell."""
        if form.traits & SPECIAL or not self.attrs:
            return not form.traits & SPECIAL
        return all(
            isinstance(wanted, Attr) or is_wanted(form.attrs.get(name), wanted) for name, wanted in self.attrs.items()
        )

    def _suits(self, value: Value, user: Node | None, search: Search, depth: int) -> bool:
        """Whether the node itself can match, whatever its attributes and inputs."""
        node = value.node
        if not self._covers(node):
            if search.misses is not None:
                kinds = (kind if isinstance(kind, str) else f"{kind.name} op" for kind in self.kinds)
                search.miss(depth, node, f"is a {node.op}, not a {' or '.join(kinds)}")
        elif node.is_opaque:
            why = "is opaque: it is fed or preserved, reads a v1 variable, or has an attribute that protects it"
            search.miss(depth, node, why)
        elif user is not None and value.port != self.port:
            search.miss(depth, node, f"is read at output {value.port}, not {self.port}")
        elif user is not None and not node.is_pure:
            search.miss(depth, node, "is not pure, so it cannot be matched inside a pattern")
        else:
            return True
        return False

    def _parts(self) -> Sequence[Any]:
        return (*self.inputs, *self.attrs.values())


@dataclass(frozen=True, eq=False)
class Through(Pattern):
    inner: Pattern
    passed: Op

    def _match(
        self, value: Value, user: Node | None, found: Captures, search: Search, depth: int
    ) -> Iterator[Captures]:
        first = value.node
        for _ in range(_MAX_SEEN_THROUGH + 1):
            for matched in self.inner._match(value, user, found, search, depth):
                if (accepted := self._accept(first, first, matched, search, depth)) is not None:
                    yield accepted
            node = value.node
            if not (self.passed._covers(node) and self.passed._suits(value, user, search, depth) and node.inputs):
                return
            found = with_node(found, node, user is None or self._is_shared)
            value, user, depth = node.inputs[0], node, depth + 1

    def _parts(self) -> Sequence[Any]:
        return self.inner, self.passed

    def _outline(self) -> Pattern:
        return self.inner | self.passed


def commutes(node: Node) -> bool:
    return bool(links.traits_of(node.graph._store.view, node.row) & COMMUTATIVE)


def match_all(
    parts: Sequence[Pattern | Rest], values: list[Value], user: Node, found: Captures, search: Search, depth: int
) -> Iterator[Captures]:
    """Each way to match the inputs of a node, in this order."""
    while parts and values and type(part := parts[0]) is Var and not part._conditions and not part._node_name:
        # A plain variable matches in at most one way, so it needs no generator.
        if (bound := search.bind(found, part.name, values[0], depth)) is None:
            return
        parts, values, found, depth = parts[1:], values[1:], bound, depth + 1
    if not parts or (not values and not isinstance(parts[0], Rest)):
        if not parts and not values:
            yield found
        else:
            search.miss(depth, None, f"the node has {'more' if values else 'fewer'} inputs than the pattern")
    elif isinstance(parts[0], Rest):
        taken = max(len(values) - len(parts) + 1, 0)
        if (bound := search.bind(found, parts[0].name, values[:taken], depth)) is not None:
            yield from match_all(parts[1:], values[taken:], user, bound, search, depth + 1) if parts[1:] else (bound,)
    else:
        for matched in parts[0]._match(values[0], user, found, search, depth):
            yield from match_all(parts[1:], values[1:], user, matched, search, depth + 1)


def literal(value: Any) -> Pattern:
    """Matches a constant that acts as this number, rounded to its type, or that has the shape and elements of this list.

    `0` matches both signs of zero, while `0.0` and `-0.0` each match only one.
    """
    if isinstance(value, Value):
        raise TypeError("`op` writes a pattern. To add a node, take `build` as a parameter and write build.Relu(x)")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an input of a pattern is a pattern, a number or a list of numbers, not {value!r}")
    return Elements("_", array) if array.ndim else Scalar("_", array.item())


def near(value: float, tolerance: float = 1e-4) -> Pattern:
    """Matches a constant that acts as this number, within a relative tolerance or the precision of its type."""
    return Scalar("_", value, tolerance)


def as_pattern(given: Operand) -> Pattern:
    return given if isinstance(given, Pattern) else literal(given)


def as_part(given: "Operand | Rest | EllipsisType") -> Pattern | Rest:
    return Rest("_") if isinstance(given, EllipsisType) else given if isinstance(given, Rest) else as_pattern(given)


class _Namespace(Generic[T]):
    """Makes a part of a pattern from whatever attribute is asked for."""

    def __init__(self, make: Callable[[str], T]) -> None:
        self.__make = make

    def __getattr__(self, name: str) -> T:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__make(name)

    def __repr__(self) -> str:
        return "a capture without a name. Write one, as in var.x or const.w"


class _Ops(OpNames):
    def __call__(self, *ops: str | Trait) -> Callable[..., Op]:
        """`op("Add", "AddV2")(x, y)` matches any of several ops, and `op(Trait.UNARY)(x)` any op with that trait."""
        return lambda *inputs, **attrs: Op(
            ops, tuple(map(as_part, inputs)), {k: as_wanted(v) for k, v in attrs.items()}
        )


op = _Ops()
"""`op.MatMul(a, b, transpose_a=False)` matches that op with these inputs, in either order if it is commutative.

An attribute is a value, a predicate or an `attr`, and `...` stands for any other inputs. `op("Add", "AddV2")(a, b)`
matches any of several ops, and `op(Trait.UNARY)(a)` any op with that trait.
"""
var = _Namespace(Var)
"""`var.x` matches any value and captures it as x. Used twice, it must be the same value. `var._` captures nothing."""
const = _Namespace(Constant)
"""`const.c` matches a constant and captures its read-only array."""
variable = _Namespace(VariableRead)
"""`variable.w` matches a read of a variable, or its handle, and captures the `Variable`."""
scalar = _Namespace(Scalar)
"""`scalar.s` matches a constant that acts as one number, and captures that as a Python number.

All of its elements must be equal, and in an elementwise op its shape must not broadcast the other operands.
"""
attr = _Namespace(Attr)
"""`op.LeakyRelu(var.x, alpha=attr.slope)` captures an attribute."""
rest = _Namespace(Rest)
"""`op.ConcatV2(rest.parts, const.axis)` captures a run of inputs as a list."""
