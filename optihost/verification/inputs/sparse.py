"""Draws the parts of a sparse or ragged input so that they fit together."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.io.formats.tensors import Array
from optihost.models.objects import leaves
from optihost.models.signatures import dims
from optihost.runtimes import Dims
from optihost.verification.inputs.drawing import Spec, draw
from optihost.verification.inputs.elements import Style

_SPARSE, _RAGGED = 1, 3  # of TypeSpecProto.TypeSpecClass
_PER_ROW = 2


@dataclass(frozen=True)
class Sparse:
    indices: Spec
    values: Spec
    dense_shape: Spec
    shape: tuple[int | None, ...]

    def draw(self, style: Style, call: int) -> dict[str, Array]:
        shape, rng = style.shape(self.shape, call), np.random.default_rng(call)
        rows = np.repeat(np.arange(min(shape[0], 1024) if all(shape) else 0), _PER_ROW)
        others = [rng.integers(max(size, 1), size=len(rows)) for size in shape[1:]]
        indices = np.unique(np.stack([rows, *others], axis=1).astype(np.int64), axis=0)
        return {
            self.indices.key: indices,
            self.values.key: draw(dataclasses.replace(self.values, shape=(len(indices),)), style, call),
            self.dense_shape.key: np.array(shape, np.int64),
        }


@dataclass(frozen=True)
class Ragged:
    values: Spec
    splits: tuple[Spec, ...]
    """From the outermost axis in."""

    def draw(self, style: Style, call: int) -> dict[str, Array]:
        declared = (self.splits[0].shape or (None,))[0]
        count, drawn = declared - 1 if declared else style.batches[call % 2], {}
        for spec in self.splits:
            drawn[spec.key] = np.cumsum([0, *(1 + row % 3 for row in range(count))]).astype(spec.dtype.numpy)
            count = int(drawn[spec.key][-1])
        values = dataclasses.replace(self.values, shape=(count, *(self.values.shape or ())[1:]))
        return drawn | {values.key: draw(values, style, call)}


def find(meta: Message, signature: str, specs: Mapping[str, Spec]) -> Iterator[Sparse | Ragged]:
    """The sparse and ragged inputs of a signature whose parts are all among `specs`."""
    functions = meta.object_graph_def.concrete_functions
    arguments = (each for name in sorted(functions) for each in leaves(functions[name].canonicalized_input_signature))
    traced = [each.type_spec_value for each in arguments if each.HasField("type_spec_value")]
    infos = meta.signature_def[signature].inputs
    for key in sorted(infos):
        info = infos[key]
        found: list[Sparse | Ragged | None]
        if info.HasField("coo_sparse"):
            parts = _present(specs, (f"{key}/{part}" for part in ("indices", "values", "dense_shape")))
            found = [_sparse(parts, dims(info.tensor_shape))]
        elif info.HasField("composite_tensor"):
            parts = _present(specs, (f"{key}/{index}" for index in itertools.count()))
            found = [_of_spec(parts, info.composite_tensor.type_spec)]
        else:
            # TF2 lists the parts as plain inputs with numbered names. Only the traced functions know their kind.
            parts = _present(specs, (f"{key}_{index}" if index else key for index in itertools.count()))
            found = [_of_spec(parts, each) for each in traced]
        yield from itertools.islice(filter(None, found), 1)


def _present(specs: Mapping[str, Spec], keys: Iterator[str]) -> list[Spec]:
    return [specs[key] for key in itertools.takewhile(specs.__contains__, keys)]


def _of_spec(parts: list[Spec], type_spec: Message) -> Sparse | Ragged | None:
    state = type_spec.type_state.tuple_value.values
    if type_spec.type_spec_class == _SPARSE and len(state) == 2 and len(parts) == 3:
        is_alike = parts[1].dtype == state[1].tensor_dtype_value
        return _sparse(parts, dims(state[0].tensor_shape_value)) if is_alike else None
    if type_spec.type_spec_class == _RAGGED and len(state) == 4 and len(parts) == state[2].int64_value + 1 > 1:
        is_alike = all(part.dtype in (DType.int32, DType.int64) and len(part.shape or ()) == 1 for part in parts[1:])
        return Ragged(parts[0], tuple(parts[1:])) if is_alike else None
    return None


def _sparse(parts: list[Spec], shape: Dims) -> Sparse | None:
    if len(parts) != 3 or not parts[0].dtype is parts[2].dtype is DType.int64:
        return None
    rank = (parts[2].shape or (None,))[0]
    if shape and rank not in (None, len(shape)):
        return None
    return Sparse(parts[0], parts[1], parts[2], shape or (None,) * (rank or 2))
