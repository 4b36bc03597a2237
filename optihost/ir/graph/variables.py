"""`Variable`: a variable of the model, with the value that its checkpoint gives it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from optihost.errors import EditError
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array, Tensor

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph
    from optihost.ir.graph.handles import Node, Value


class VariableSource(Protocol):
    """What the model around a graph knows of its variables, by their names."""

    refusal: str
    """Why no new value can be written, if none can."""

    def names(self) -> list[str]: ...

    def tensor(self, name: str) -> Tensor: ...

    def users(self, name: str) -> "list[Node]": ...

    def is_written(self, name: str) -> bool: ...

    def behind(self, value: "Value") -> str | None: ...


@dataclass(frozen=True)
class Variable:
    """One of the model's variables, with its value from the checkpoint. `np.asarray` accepts it.

    Training or a signature may change it later, so its value says what it starts with, and no more.
    """

    graph: "Graph"
    name: str
    """Its shared name, or the name of its node if it has none."""

    @property
    def _source(self) -> VariableSource:
        assert self.graph._variable_source is not None
        return self.graph._variable_source

    @property
    def tensor(self) -> Tensor:
        """What the checkpoint has for it, or what it was last assigned."""
        assigned = self.graph._store.assigned.get(self.name)
        return self._source.tensor(self.name) if assigned is None else assigned

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def users(self) -> "list[Node]":
        """The nodes, in every function, that read or write it. Calls that only pass it on, and the saver, do not count."""
        return self._source.users(self.name)

    @property
    def is_read(self) -> bool:
        """Whether one of its `users` gives a value that another node takes."""
        return any(user.users or any(value.is_fetched for value in user.outputs) for user in self.users)

    @property
    def is_written(self) -> bool:
        """Whether a signature, a saved function or a training op may change it. A copy of its value would not follow."""
        return self._source.is_written(self.name)

    def numpy(self) -> Array:
        """The elements of `tensor`, read-only."""
        return self.tensor.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype) if copy is None else np.array(self.numpy(), dtype, copy=copy)

    def assign(self, value: Any, *, rule: str = "assign_variable") -> None:
        """Give it another value, of the same shape, in the result's checkpoint. Every user will see that."""
        self._assign(value, rule)

    def _assign(self, value: Any, rule: str, *, any_shape: bool = False) -> None:
        if self._source.refusal:
            raise EditError(f"cannot give the variable {self.name!r} a new value: {self._source.refusal}")
        graph, old, given = self.graph, self.tensor, Tensor(value).dtype
        if (given is DType.string) != (old.dtype is DType.string) or (given.is_float and old.dtype.numpy.kind in "iub"):
            raise EditError(f"the variable {self.name!r} holds {old.dtype}, not {given}")
        new = Tensor(Tensor(value, old.dtype).numpy().copy(), old.dtype)  # the caller may go on to change its array
        if new.shape != old.shape and not any_shape:
            raise EditError(
                f"the variable {self.name!r} has the shape {list(old.shape)}, not {list(new.shape)}. "
                "model.resize_variable gives it another"
            )
        if new != old and graph._counter.allowance():
            graph._store.assigned[self.name] = new
            graph._store.version += 1
            graph._counter.add(rule, 1, ("", self.name), ("", self.name))
