"""Reading a model's inner tensors as it runs, even those in functions, branches and loops, which cannot be fetched."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ops.traits import Trait
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow.endpoints import Endpoint
from optihost.runtimes.tensorflow.loaders import Caller
from optihost.runtimes.tensorflow.survey import PROBE


class Probes:
    """A copy of a graph in which each of some values is also put into a queue of its own, whenever it is computed."""

    def __init__(self, graph: Graph, values: Sequence[Value]) -> None:
        self.graph, self._values = graph.copy(), {f"{PROBE}_{index}": value for index, value in enumerate(values)}
        self._sizes: dict[str, str] = {}
        self._heads: dict[str, str] = {}
        self._fetched: dict[str, str] = {}
        for label, value in self._values.items():
            function, name = value.node.function, value.node.name
            node = self.graph.functions[function.name][name] if function else self.graph[name]
            self._watch(Value(node, value.port), label)

    def _watch(self, value: Value, label: str) -> None:
        users = [] if value.node.has(Trait.NEXT_ITERATION) else value.users
        if not value.users and not value.node.function:
            self._fetched[label] = value.name
        if not users:
            return
        build, top = self.graph.builder(value.node), self.graph.builder()
        shared: dict[str, Any] = {"component_types": (value.dtype,), "shared_name": label}
        # Waiting for the value keeps the queue's node in the value's loop and branch.
        queue = build.node("FIFOQueueV2", after=[build.Identity(value).node], **shared)
        put = build.node("QueueEnqueueV2", queue.output, [value], name=label)
        for user in users:
            self._wait(user, value, put)
        handle = top.FIFOQueueV2(**shared)
        self._sizes[label] = top.QueueSizeV2(handle).name
        self._heads[label] = top.QueueDequeueV2(handle, component_types=(value.dtype,), name=f"{label}_head").name

    def _wait(self, user: Node, value: Value, put: Node) -> None:
        if user.op == "_Retval" and user.function:
            user.function.add_control_result(put)
        elif user.has(Trait.MERGE | Trait.EXIT | Trait.NEXT_ITERATION):  # a control input would change when it runs
            gate = self.graph.builder(value.node).node("Identity", value, after=[put]).output
            self.graph.update(user, inputs=[gate if each == value else each for each in user.inputs], same_values=True)
        else:
            self.graph.update(user, control_inputs=[*user.control_inputs, put], same_values=True)

    def run(
        self, call: Caller, endpoint: Endpoint, values: Mapping[str, Array], *, may_fail: bool = False
    ) -> Iterator[tuple[Value, Array]]:
        """Call a model that was loaded from `graph`. A value comes once for each time that it was computed.

        With `may_fail`, a call that raises still gives what it had computed by then.
        """
        found: Arrays = {}
        ends = {label: name for label, name in self._fetched.items() if name in endpoint.outputs.values()}
        with contextlib.suppress(*[Refusal] * may_fail):
            results = call(dataclasses.replace(endpoint, outputs=endpoint.outputs | ends), values)
            found = {label: results[label] for label in ends}
        idle = dataclasses.replace(endpoint, inputs={}, steps=())
        sizes = call(dataclasses.replace(idle, outputs=self._sizes), {})
        for turn in range(max(map(int, sizes.values()), default=0) + 1):
            yield from ((self._values[label], array) for label, array in found.items())
            waiting = {label: head for label, head in self._heads.items() if sizes[label] > turn}
            found = call(dataclasses.replace(idle, outputs=waiting), {})
