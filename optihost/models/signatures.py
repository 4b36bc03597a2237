"""A meta graph's signatures: the tensors that each takes and gives, by key."""

from collections.abc import Iterator
from dataclasses import dataclass

from optihost.io.formats import attrs
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.ops.facts import Shape

INIT_KEY, TRAIN_KEY = "__saved_model_init_op", "__saved_model_train_op"
DEFAULT_KEY = "serving_default"

_SPARSE_PARTS = ("indices", "values", "dense_shape")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None
    """As the signature declares it, which can be wrong."""


@dataclass(frozen=True)
class Signature:
    """A sparse or composite tensor appears as its parts, under keys such as "key/values" and "key/0"."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def read(meta: Message) -> dict[str, Signature]:
    """The signatures that users call, by name."""
    return {
        key: Signature(flatten(definition.inputs), flatten(definition.outputs))
        for key, definition in sorted(meta.signature_def.items())
        if key not in (INIT_KEY, TRAIN_KEY)
    }


def flatten(infos: Message) -> dict[str, TensorSpec]:
    """Without the entries that name no tensor at all."""
    found = ((name, spec, infos[key]) for key in sorted(infos) for name, spec in parts(key, infos[key]))
    return {name: spec for name, spec, info in found if spec.name or info.HasField("coo_sparse")}


def parts(key: str, info: Message) -> Iterator[tuple[str, TensorSpec]]:
    dtype, shape = DType.of(info.dtype), dims(info.tensor_shape)
    if info.HasField("coo_sparse"):
        rank = len(shape) if shape else None
        types = ((DType.int64, (None, rank)), (dtype, (None,)), (DType.int64, (rank,)))
        for part, typed in zip(_SPARSE_PARTS, types, strict=True):
            yield f"{key}/{part}", TensorSpec(getattr(info.coo_sparse, f"{part}_tensor_name"), *typed)
    elif info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from parts(f"{key}/{index}", component)
    else:
        yield key, TensorSpec(info.name, dtype, shape)


def dims(shape: Message) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple([dim.size if dim.size >= 0 else None for dim in shape.dim])


def set_shape(shape: Message, sizes: Shape) -> None:
    """Fill a TensorShapeProto. The rank may be unknown, and so is each size that is not a number."""
    shape.CopyFrom(attrs.encode(sizes, "shape").shape)


def fits(shape: Shape, declared: Shape) -> bool:
    """Whether a shape has the rank and each size that is declared. An unknown rank fits any."""
    if shape is None or declared is None:
        return True
    return len(shape) == len(declared) and all(b in (a, None) for a, b in zip(shape, declared, strict=True))
