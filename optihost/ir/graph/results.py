"""Two kinds of `Value` that building gives, which Python's syntax treats in their own way."""

from collections.abc import Iterator
from typing import Any

from optihost.errors import EditError
from optihost.ir.graph.handles import Value


class Outputs(Value):
    """The first output of a new node that has several. Unpacking it, or indexing it with one number, gives any of them."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Value]:
        return iter(self.node.outputs)

    def __getitem__(self, index: Any) -> Any:
        return (
            self.node.outputs[index]
            if isinstance(index, slice) or hasattr(index, "__index__")
            else super().__getitem__(index)
        )


class Comparison(Value):
    """What `x > 0` gives. Other values are true, so that `if bias:` can tell one from None."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise EditError(
            "a comparison of values is only known when the graph runs, so `if`, `and`, `or`, `min` and `max` cannot use it. "
            "Write build.SelectV2(x > 0, a, b), `&` or `|`, or capture a constant with scalar.x or const.x."
        )
