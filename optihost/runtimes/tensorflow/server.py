"""A model as serving runs it, with Grappler on. It lives in a process of its own, so that its costs can be measured."""

import contextlib
import importlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optihost.pipeline.task import Task
from optihost.pipeline.workers import forks
from optihost.runtimes import Arrays, Refusal, as_array
from optihost.runtimes.tensorflow import loaders, runtime, subjects
from optihost.runtimes.tensorflow.custom_ops import CustomOps
from optihost.runtimes.tensorflow.endpoints import Endpoint, counterpart

_SAMPLE_SECONDS = 0.002  # a shorter time is mostly the clock's own error
_CALLS = re.compile(r"(Stateful)?PartitionedCall|(Stateless)?(While|If|Case)")


def preload() -> None:
    """What every server needs, done once before they are forked. It must start no thread, so it runs nothing."""
    runtime.tensorflow()


@dataclass(frozen=True, kw_only=True)
class Start:
    load_seconds: float
    first_answer_seconds: float
    """The first request alone, in which TensorFlow optimizes and compiles."""
    notes: list[str]


class NodeTime(NamedTuple):
    op: str
    seconds: float
    """In one request, all of its runs together."""
    runs: float


class Server:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(runtime.quiet())
        self._idle_bytes = (forks.memory() or (0,))[0]
        self._callables: dict[str | None, Callable[..., list[Any]]] = {}

    def start(
        self, path: str, options: dict[str, Any], requests: Sequence[tuple[Endpoint, Arrays]], is_original: bool
    ) -> Start:
        """Load a model and answer its first request. The endpoints are those of the original."""
        task = Task.of(options)
        # With one thread, the processor's time is the latency less whatever else the machine does.
        self._clock = time.process_time if task.measuring.threads == 1 else time.perf_counter
        started = self._clock()
        self._custom_ops = CustomOps(task)
        subject = self._custom_ops.runnable(subjects.serving(subjects.load(path, task)))
        self._subject = subject = subject.repaired() if is_original else subject
        subject.threads = task.measuring.threads
        if subject.refusal():
            subject.drop_shape_hints()
        own = {each.signature: each if is_original else counterpart(each, subject) for each, _ in requests}
        self._requests = [(own[each.signature], values) for each, values in requests]
        self._session, self._assets = self._stack.enter_context(loaders.prepared(subject, list(own.values())))
        self.choose_timed(range(len(self._requests)))
        loaded = self._clock()
        self._first = self._answer(*self._requests[0])
        return Start(
            load_seconds=loaded - started, first_answer_seconds=self._clock() - loaded, notes=self._custom_ops.notes
        )

    def choose_timed(self, positions: Sequence[int]) -> None:
        """Of the requests at these positions, `latency` is to make the first to each signature."""
        requests = [self._requests[each] for each in reversed(positions)]
        # Exporters often store one function under two signatures, and timing it twice would tell no more.
        firsts = {(*endpoint.inputs, *endpoint.outputs): (endpoint, values) for endpoint, values in requests}
        self._timed = [self._bound(*request) for request in firsts.values() if request[0].outputs]
        self._repeats = 1

    def answers(self) -> list[Arrays | Refusal]:
        """The results of all the requests. Ask before anything is timed, since timing changes a model's state."""
        return [self._first, *(self._answer(*request) for request in self._requests[1:])]

    def answer(self, signature: str | None, values: Arrays) -> Arrays:
        """The result of one further request, to a signature that has had some."""
        answer = self._answer(next(each for each, _ in self._requests if each.signature == signature), values)
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def _answer(self, endpoint: Endpoint, values: Arrays) -> Arrays | Refusal:
        try:
            with runtime.refusals():
                results = self._bound(endpoint, values)() if endpoint.outputs else []
        except Refusal as refusal:
            return refusal
        fed = self._feeds(endpoint, values)
        found = fed | dict(zip(_fetches(endpoint, fed), results, strict=True))
        return {key: as_array(found[tensor]) for key, tensor in endpoint.outputs.items()}

    def _feeds(self, endpoint: Endpoint, values: Arrays) -> dict[str, Any]:
        return self._assets | {tensor: values[key] for key, tensor in endpoint.inputs.items() if key in values}

    def _bound(self, endpoint: Endpoint, values: Arrays) -> Callable[[], list[Any]]:
        """One request, without the checks that `Session.run` makes in Python and serving does not."""
        feeds = self._feeds(endpoint, values)
        arguments = list(map(as_array, feeds.values()))

        def call() -> list[Any]:
            for step in endpoint.steps:
                self._session.run(self._subject.graph.get_operation_by_name(step), feeds)
            if endpoint.signature not in self._callables:
                messages = importlib.import_module("tensorflow.core.protobuf.config_pb2")
                ends = messages.CallableOptions(feed=list(feeds), fetch=_fetches(endpoint, feeds))
                self._callables[endpoint.signature] = self._session._make_callable_from_options(ends)
            return self._callables[endpoint.signature](*arguments)

        return call

    def latency(self) -> float:
        """The seconds of one request to each signature. A first round is not timed: it warms the processor's caches."""
        for repeats in (1, self._repeats):
            started = self._clock()
            with runtime.refusals():
                for call in self._timed * repeats:
                    call()
            seconds = max(self._clock() - started, 1e-9) / repeats
        self._repeats = min(int(_SAMPLE_SECONDS / seconds) + 1, 1000)
        return seconds

    def peak_bytes(self) -> int | None:
        """Beyond what TensorFlow takes before it has loaded anything."""
        return None if (used := forks.memory()) is None else max(used[1] - self._idle_bytes, 0)

    def trace(self, count: int) -> dict[str, NodeTime]:
        """Each node's least time in `count` traced requests, by the name that it runs under. Noise only adds time."""
        v1, (endpoint, values) = runtime.tensorflow().compat.v1, self._requests[0]
        options, runs = v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE), []
        for _ in range(count + 1):
            with runtime.refusals():
                recorded = v1.RunMetadata()
                self._session.run(list(endpoint.outputs.values()), self._feeds(endpoint, values), options, recorded)
            runs.append(_own_times([node for device in recorded.step_stats.dev_stats for node in device.node_stats]))
        return {
            name: last._replace(seconds=min(run[name].seconds for run in runs[1:] if name in run))
            for name, last in runs[-1].items()
        }


def _fetches(endpoint: Endpoint, fed: dict[str, Any]) -> list[str]:
    """A callable may not fetch what it feeds, as it would for an input that nothing uses, which is a terminal node."""
    return [tensor for tensor in endpoint.outputs.values() if tensor not in fed]


def _own_times(stats: list[Any]) -> dict[str, NodeTime]:
    """A call that TensorFlow has not inlined is listed beside the nodes of its body, whose time is not its own."""
    seconds: dict[str, float] = defaultdict(float)
    runs: dict[str, int] = defaultdict(int)
    ops: dict[str, str] = {}
    calls: list[tuple[int, str]] = []
    for node in sorted(stats, key=lambda node: (node.all_start_nanos, -node.all_end_rel_nanos)):
        name, start, length = node.node_name, node.all_start_nanos, node.all_end_rel_nanos
        ops[name] = found[1] if (found := re.search(r" = (\w+)\(", node.timeline_label)) else "unknown"
        calls = [(end, caller) for end, caller in calls if end >= start + length]
        if calls:
            seconds[calls[-1][1]] -= length / 1e9
        if _CALLS.fullmatch(ops[name]):
            calls.append((start + length, name))
        seconds[name] += length / 1e9
        runs[name] += 1
    return {name: NodeTime(op, max(seconds[name], 0.0), runs[name]) for name, op in ops.items()}
