"""Calling a model's endpoints, from new state, through either of TensorFlow's loaders."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from optihost.io.formats.tensors import Array
from optihost.runtimes import Arrays, Refusal, as_array
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.endpoints import Endpoint
from optihost.runtimes.tensorflow.subjects import Subject

Caller: TypeAlias = Callable[[Endpoint, Mapping[str, Array]], Arrays]

SESSION = "v1 loader"
OBJECTS = "tf.saved_model.load"


def start(loader: str, subject: Subject, endpoints: Sequence[Endpoint]) -> contextlib.AbstractContextManager[Caller]:
    """Load a model anew. Both that and the function that this gives raise Refusal."""
    return _in_session(subject, endpoints) if loader == SESSION else _as_objects(subject)


@contextlib.contextmanager
def _in_session(subject: Subject, endpoints: Sequence[Endpoint]) -> Iterator[Caller]:
    def call(endpoint: Endpoint, values: Mapping[str, Array]) -> Arrays:
        feeds = assets | {tensor: values[key] for key, tensor in endpoint.inputs.items() if key in values}
        limit = endpoint.timeout and runtime.tensorflow().compat.v1.RunOptions(
            timeout_in_ms=int(endpoint.timeout * 1000)
        )
        with runtime.refusals():
            for step in endpoint.steps:
                session.run(subject.graph.get_operation_by_name(step), feeds, limit)
            return {key: as_array(value) for key, value in session.run(endpoint.outputs, feeds, limit).items()}

    with prepared(subject, endpoints) as (session, assets):
        yield call


@contextlib.contextmanager
def prepared(subject: Subject, endpoints: Sequence[Endpoint]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """A new session in which the endpoints' initializers have run, and the assets that each call must be fed."""
    assets: dict[str, Any] = {name: path for each in endpoints for name, path in each.assets.items() if subject.is_bare}
    with subject.session() as session:
        pending = [name for endpoint in endpoints for name in endpoint.setup]
        # Nothing says which target initializes what another one reads, so each gets a second chance after the rest.
        for chance, name in enumerate(queue := list(pending)):
            try:
                with runtime.refusals():
                    session.run(subject.graph.get_operation_by_name(name), assets)
            except Refusal:
                if chance >= len(pending):
                    raise
                queue.append(name)
        yield session, assets


@contextlib.contextmanager
def _as_objects(subject: Subject) -> Iterator[Caller]:
    tf = runtime.tensorflow()

    def call(endpoint: Endpoint, values: Mapping[str, Array]) -> Arrays:
        with runtime.refusals():
            arguments = {key: tf.constant(values[key]) for key in endpoint.inputs if key in values}
            results = model.signatures[endpoint.signature](**arguments)
            parts = {name: part for key, value in results.items() for name, part in _parts(tf, key, value)}
            return {key: as_array(parts[key].numpy()) for key in endpoint.outputs if key in parts}

    with runtime.plain_functions():
        with runtime.refusals():
            model = tf.saved_model.load(str(subject.folder), tags=subject.tags)
        yield call


def _parts(tf: Any, key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An output's tensors, under each key that a signature may have for them."""
    if isinstance(value, tf.SparseTensor):
        yield from ((f"{key}/{part}", getattr(value, part)) for part in ("indices", "values", "dense_shape"))
    if isinstance(value, tf.__internal__.CompositeTensor):
        yield from ((f"{key}/{i}", part) for i, part in enumerate(tf.nest.flatten(value, expand_composites=True)))
    else:
        yield key, value


def latency(call: Caller, endpoint: Endpoint, values: Mapping[str, Array]) -> float | None:
    """The median seconds of some more calls: as many as fit in a fifth of a second, from one to nine."""
    times: list[float] = []
    with contextlib.suppress(Refusal):  # an iterator may have run out
        while len(times) < 9 and sum(times) < 0.2:
            started = time.perf_counter()
            call(endpoint, values)
            times.append(time.perf_counter() - started)
    return statistics.median(times) if times else None
