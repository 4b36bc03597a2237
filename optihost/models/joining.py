"""Several signatures as one, so that they are frozen and optimized as one graph. A converter takes them apart again."""

from collections.abc import Mapping, Sequence

from optihost.models import key_order
from optihost.models.meta_graph import MetaGraph


def join_signatures(meta: MetaGraph, orders: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, str]]:
    """Leave one signature with the inputs and outputs of all. Returns, for each of its keys, the old signature and key.

    `orders` has the order of each signature's inputs, as far as it is known. The result lists them so.
    """
    definitions, names = meta.proto.signature_def, list(meta.signatures)
    joined = type(definitions[names[0]])()
    origins: dict[str, tuple[str, str]] = {}
    for name in names:
        for old, new in ((definitions[name].inputs, joined.inputs), (definitions[name].outputs, joined.outputs)):
            for key in key_order.arranged(old, orders[name]):
                free = f"{name}/{key}"
                while free in origins:
                    free += "_"
                origins[free] = name, key
                new[free].CopyFrom(old[key])
        del definitions[name]
    definitions[names[0]].CopyFrom(joined)
    return origins
