"""A model's lookup tables: the keys that they hold, and whether a lookup ever finds one."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Node, Value
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import loaders, runtime
from optihost.runtimes.tensorflow.endpoints import Endpoint
from optihost.runtimes.tensorflow.probes import Probes
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.inputs.demands import LOOKUPS


def keys(subject: Subject, call: loaders.Caller, endpoint: Endpoint, table: Node) -> list[Any]:
    """The keys, in order, of the table that a node makes. TensorFlow is asked, since they may come from anywhere."""
    if "key_dtype" not in table.attrs:
        return []
    tf = runtime.tensorflow()
    with contextlib.suppress(Refusal), runtime.refusals(), subject.graph.as_default():
        handle = _handle_like(table) if table.function else subject.graph.get_tensor_by_name(table.output.name)
        export = tf.raw_ops.LookupTableExportV2 if handle.dtype == tf.resource else tf.raw_ops.LookupTableExport
        types = {"Tkeys": int(table.attrs["key_dtype"]), "Tvalues": int(table.attrs["value_dtype"])}
        fetch = {"keys": export(table_handle=handle, **types).keys.name}
        found = call(dataclasses.replace(endpoint, inputs={}, steps=(), outputs=fetch), {})["keys"]
        return sorted(found.ravel().tolist())
    return []


def _handle_like(table: Node) -> Any:
    """A top-level tensor for a table that a function makes. Nodes with the same shared name have the same table."""
    tf, messages = runtime.tensorflow(), importlib.import_module("tensorflow.core.framework.node_def_pb2")
    node = messages.NodeDef.FromString(table.to_proto().SerializeToString())
    node.attr["shared_name"].s = node.attr["shared_name"].s or table.name.encode()
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(table.op, [], [tf.resource], attrs=dict(node.attr)).outputs[0]


def never_hit(subject: Subject, requests: Sequence[tuple[Endpoint, Arrays]]) -> list[Node]:
    """The lookups that these calls may reach, and that gave nothing but their default."""
    endpoints = list({endpoint.signature: endpoint for endpoint, _ in requests}.values())
    lookups = list(dict.fromkeys(node for each in endpoints for node in subject.reached(each.reach(subject), *LOOKUPS)))
    if not lookups:
        return []
    watched = dict.fromkeys(value for node in lookups for value in (node.output, node.inputs[2]))
    probes = Probes(lookups[0].graph, list(watched))
    try:
        with loaders.start(loaders.SESSION, subject.with_graph(probes.graph), endpoints) as call:
            for endpoint, values in requests:
                seen = _by_value(probes.run(call, endpoint, values))
                lookups = [node for node in lookups if not _is_hit(seen.get(node.output), seen.get(node.inputs[2]))]
                if not lookups:
                    break
    except Refusal:  # such as a compiled function, which can hold no probe
        return []
    return lookups


def _by_value(pairs: Iterable[tuple[Value, Array]]) -> dict[Value, list[Array]]:
    grouped: dict[Value, list[Array]] = {}
    for value, array in pairs:
        grouped.setdefault(value, []).append(array)
    return grouped


def _is_hit(results: list[Array] | None, defaults: list[Array] | None) -> bool:
    return bool(results and defaults and any(np.any(result != defaults[0]) for result in results))
