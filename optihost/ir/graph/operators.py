"""Python's operators on a `Value`. They add nodes with the builder of the rule or the `with` block that they are in."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from optihost.errors import EditError
from optihost.io.formats.dtypes import DType

if TYPE_CHECKING:
    from optihost.ir.graph.builder import Builder
    from optihost.ir.graph.handles import Value


def _builder(value: Any) -> "Builder":
    build: Builder | None = value.node.graph._open_builder
    if build is None:
        raise EditError(f"an operator on {value.name!r} needs a rule's function, or `with graph.builder(node):`")
    return build


def _build(op: str, value: Any, *operands: Any) -> "Value":
    if op == "AddV2" and value.dtype is DType.string:
        op = "Add"
    if op == "RealDiv" and value.dtype.is_integer:
        raise EditError(f"{value.name!r} is an integer, which has no `/`. Write `//`, or build.Cast it to a float.")
    if op == "MatMul" and 1 in map(_rank, operands):
        raise EditError(f"`@` on {value.name!r} needs matrices. Make a vector one, as in (x @ v[:, None])[..., 0].")
    if op == "MatMul" and not all(_rank(each) == 2 for each in operands):
        op = "BatchMatMulV2"
    result = _builder(value).node(op, *operands).output
    if result.dtype is DType.bool:
        from optihost.ir.graph.results import Comparison

        return Comparison(result.node, 0)
    return result


def _rank(operand: Any) -> int | None:
    rank: int | None = operand.fact.rank if isinstance(operand, Operators) else getattr(operand, "ndim", None)  # type: ignore[attr-defined]
    return rank


def _unary(op: str) -> Callable[[Any], "Value"]:
    return lambda value: _build(op, value, value)


def _binary(op: str) -> Callable[[Any, Any], "Value"]:
    return lambda value, other: _build(op, value, value, other)


def _reflected(op: str) -> Callable[[Any, Any], "Value"]:
    return lambda value, other: _build(op, value, other, value)


class Operators:
    """`==` is missing because it compares the handles."""

    __slots__ = ()
    __array_ufunc__ = None  # so that an array on the left leaves the operator to the value

    __neg__, __abs__, __invert__ = _unary("Neg"), _unary("Abs"), _unary("LogicalNot")
    __add__, __radd__ = _binary("AddV2"), _reflected("AddV2")
    __sub__, __rsub__ = _binary("Sub"), _reflected("Sub")
    __mul__, __rmul__ = _binary("Mul"), _reflected("Mul")
    __truediv__, __rtruediv__ = _binary("RealDiv"), _reflected("RealDiv")
    __floordiv__, __rfloordiv__ = _binary("FloorDiv"), _reflected("FloorDiv")
    __mod__, __rmod__ = _binary("FloorMod"), _reflected("FloorMod")
    __pow__, __rpow__ = _binary("Pow"), _reflected("Pow")
    __matmul__, __rmatmul__ = _binary("MatMul"), _reflected("MatMul")
    __and__, __rand__ = _binary("LogicalAnd"), _reflected("LogicalAnd")
    __or__, __ror__ = _binary("LogicalOr"), _reflected("LogicalOr")
    __lt__, __le__ = _binary("Less"), _binary("LessEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterEqual")

    def __getitem__(self: Any, index: Any) -> "Value":
        from optihost.ir.graph.slicing import sliced

        return sliced(_builder(self), self, index)

    def __iter__(self: Any) -> Iterator["Value"]:
        raise TypeError(
            f"{self.name!r} is one value, not a list. Write [x] for a list of one, x.node.outputs for all outputs of "
            "its node, or build.Unpack(x, num=2) for its rows."
        )

    def __array__(self: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self.name!r} is a value of the graph, not an array. Capture a constant's array with const.w, or read "
            "x.constant. To compute with the value, use `build` and Python's operators."
        )
