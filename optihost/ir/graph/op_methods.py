"""Gives a builder a method for each op. Type checkers read op_methods.pyi in place of this file, which lists them."""

from collections.abc import Callable
from typing import Any

from optihost.errors import EditError, suggest
from optihost.ir.graph.handles import Value
from optihost.ir.graph.results import Outputs
from optihost.ops import signatures


class OpMethods:
    def __getattr__(self: Any, op: str) -> Callable[..., Value]:
        """`build.AddV2(x, y, **attrs)` adds that op and returns its first output, which unpacks to all of them."""
        if op.startswith("__"):
            raise AttributeError(op)
        if (signature := self.graph._store.signature(op)) is None:
            hint = suggest(op, signatures.table())
            raise EditError(f"there is no op {op!r}.{hint} Declare a custom op with optihost_ops.")
        if signature._has_several_outputs:
            return lambda *inputs, **attrs: Outputs(self.node(op, *inputs, **attrs).output.node, 0)
        return lambda *inputs, **attrs: self.node(op, *inputs, **attrs).output
