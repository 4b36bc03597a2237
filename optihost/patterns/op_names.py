"""Lets `op.MatMul` stand for `op("MatMul")`. Type checkers read op_names.pyi in place of this file, which lists the ops."""

from typing import Any


class OpNames:
    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self(name)
