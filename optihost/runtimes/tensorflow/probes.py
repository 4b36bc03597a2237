"""Reading a model's inner tensors as it runs, even those in functions, branches and loops, which cannot be fetched."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from optihost.formats.tensors import Array
from optihost.graph.graph import Graph
from optihost.graph.handles import Node, Value
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.endpoints import Endpoint
from optihost.runtimes.tensorflow.subjects import Subject

_ROUTERS = ("Merge", "RefMerge", "Exit", "RefExit", "NextIteration", "RefNextIteration")
"""A control input would change when these run."""


class Probes:
    """A copy of a graph in which each of some values is also put into a queue of its own, whenever it is computed."""

    def __init__(self, graph: Graph, values: Sequence[Value]) -> None:
        self.graph, self._values = graph.copy(), list(values)
        self._sizes: dict[str, str] = {}
        self._heads: dict[str, str] = {}
        self._fetched: dict[str, str] = {}
        for index, value in enumerate(self._values):
            function, name = value.node.function, value.node.name
            node = self.graph.functions[function.name][name] if function else self.graph[name]
            self._watch(Value(node, value.port), f"optihost_probe_{index}")

    def _watch(self, value: Value, label: str) -> None:
        users = [user for user in value.users if user.op not in _ROUTERS]
        if not value.users and not value.node.function:
            self._fetched[label] = value.name
        if not users:
            return
        build, top = self.graph.builder(value.node), self.graph.builder()
        shared = {"component_types": (value.dtype,), "shared_name": label}
        # Waiting for the value keeps the queue's node in the value's loop and branch.
        queue = build.node("FIFOQueueV2", after=[build.Identity(value).node], **shared)
        put = build.node("QueueEnqueueV2", queue.output, [value])
        for user in users:
            self._wait(user, put)
        handle = top.FIFOQueueV2(**shared)
        self._sizes[label] = top.QueueSizeV2(handle).name
        self._heads[label] = top.QueueDequeueV2(handle, component_types=(value.dtype,)).name

    def _wait(self, user: Node, put: Node) -> None:
        if user.op == "_Retval" and user.function:
            user.function.add_control_result(put)
        else:
            self.graph.update(user, control_inputs=[*user.control_inputs, put], same_values=True)

    @contextlib.contextmanager
    def start(self, subject: Subject, endpoints: Sequence[Endpoint]) -> Iterator["Watch"]:
        """Load the model that the graph came from, with the probes in it."""
        with loaders.start(loaders.SESSION, subject.with_graph(self.graph), endpoints) as call:
            yield Watch(self, call)


@dataclasses.dataclass(frozen=True)
class Watch:
    probes: Probes
    call: loaders.Caller

    def run(self, endpoint: Endpoint, values: Mapping[str, Array]) -> Iterator[tuple[Value, Array]]:
        """Call the model once. A value comes as often as it was computed, so not at all from a branch not taken."""
        probes = self.probes
        ends = {label: name for label, name in probes._fetched.items() if name in endpoint.outputs.values()}
        results = self.call(dataclasses.replace(endpoint, outputs=endpoint.outputs | ends), values)
        found = {label: results[label] for label in ends}
        idle = dataclasses.replace(endpoint, inputs={}, steps=())
        sizes = self.call(dataclasses.replace(idle, outputs=probes._sizes), {})
        for turn in range(max(map(int, sizes.values()), default=0) + 1):
            yield from ((probes._values[int(label.rpartition("_")[2])], array) for label, array in found.items())
            waiting = {label: head for label, head in probes._heads.items() if sizes[label] > turn}
            found = self.call(dataclasses.replace(idle, outputs=waiting), {})
