"""A serialized `tf.train.Example` with the features that a model parses, for inputs that take nothing else."""

import math
from collections.abc import Iterator, Sequence

from optihost.formats.dtypes import DType
from optihost.formats.protos import Message
from optihost.runtimes.tensorflow import runtime


def example_for(nodes: Sequence[Message]) -> bytes:
    example = runtime.tensorflow().train.Example()
    for key, dtype, count in _features(nodes):
        feature = example.features.feature[key.decode(errors="replace")]
        feature.Clear()
        if dtype is DType.string:
            feature.bytes_list.value.extend([b"a"] * count)
        elif dtype is DType.int64:
            feature.int64_list.value.extend([1] * count)
        else:
            feature.float_list.value.extend(0.25 + index % 7 / 8 for index in range(count))
    serialized: bytes = example.SerializeToString(deterministic=True)
    return serialized


def _features(nodes: Sequence[Message]) -> Iterator[tuple[bytes, DType, int]]:
    constants = {node.name: node for node in nodes if node.op == "Const"}

    def strings(names: Sequence[str]) -> list[bytes]:
        found = [constants[base] for name in names if (base := name.partition(":")[0]) in constants]
        arrays = [runtime.tensorflow().make_ndarray(node.attr["value"].tensor) for node in found]
        return [each for array in arrays for each in array.ravel().tolist() if isinstance(each, bytes)]

    for node in nodes:
        if node.op not in ("ParseExample", "ParseExampleV2", "ParseSingleExample"):
            continue
        attrs = {name: value.list for name, value in node.attr.items()}
        types = [
            t for name in ("sparse_types", "Tdense", "ragged_value_types") if name in attrs for t in attrs[name].type
        ]
        if node.op == "ParseSingleExample":
            keys = [*attrs["sparse_keys"].s, *attrs["dense_keys"].s]
        else:
            keys = strings(node.input[2 : 5 if node.op == "ParseExampleV2" else 2 + len(types)])
        counts = [1] * len(attrs["sparse_types"].type)
        counts += [math.prod(abs(dim.size) for dim in shape.dim) for shape in attrs["dense_shapes"].shape]
        yield from zip(keys, map(DType.of, types), [*counts, *[1] * len(types)], strict=False)
