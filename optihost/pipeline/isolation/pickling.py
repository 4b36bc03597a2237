"""Pickles a custom op's arguments and answers, so that an unknown size is still itself when it comes back."""

import io
import pickle
from types import MappingProxyType
from typing import Any

from optihost.io.formats.tensors import Tensor
from optihost.ops.facts import Size, Symbol


def pack(value: Any, symbols: list[Symbol]) -> bytes:
    """Each symbol goes as its place in `symbols`, to which new ones are added."""

    class Packer(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not isinstance(obj, Symbol):
                return None
            if obj not in symbols:
                symbols.append(obj)
            return symbols.index(obj)

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, Size):
                return Size, (obj.factor, obj._powers)
            if isinstance(obj, Tensor):
                return Tensor, (obj.numpy(), obj.dtype)
            return (dict, (dict(obj),)) if isinstance(obj, MappingProxyType) else NotImplemented

    out = io.BytesIO()
    Packer(out).dump(value)
    return out.getvalue()


def unpack(data: bytes, symbols: list[Symbol]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, pid: int) -> Symbol:
            symbols.extend(Symbol() for _ in range(len(symbols), pid + 1))
            return symbols[pid]

    return Unpacker(io.BytesIO(data)).load()
