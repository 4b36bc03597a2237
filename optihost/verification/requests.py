"""Finds inputs that the original model accepts, for each of its endpoints."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.handles import Value
from optihost.ir.graph.interface import split_name
from optihost.pipeline.options import Selection
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.endpoints import Endpoint, counterpart
from optihost.runtimes.tensorflow.loaders import Caller
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification import tables
from optihost.verification.inputs import drawing, lengths, sparse
from optihost.verification.inputs.demands import DEMANDING_OPS, PARSERS, Demand, Tracer, must_stay_small
from optihost.verification.inputs.drawing import Spec
from optihost.verification.inputs.elements import Style, keys_needed
from optihost.verification.inputs.hard import HARDSHIPS, Rigor
from optihost.verification.inputs.supplied import Supplied
from optihost.verification.results import is_inexact

_KEPT_BATCHES = 16
"""Of the supplied batches, this many are held in memory with their answers. The others are read as they are needed."""
_LARGE_BATCHES, _LARGE_BATCH_ELEMENTS, _LARGE_BATCH_SECONDS = (257, 67, 17), 2**20, 4
_HARD_ROWS = 3
FAILED_CHECK = re.compile(r"assertion failed|Tensor had .*(NaN|Inf)")
_INPUTS_TRIED_ALONE = 16
_SWEEP_KEYS, _SWEEP_ELEMENTS, _SWEEP_CALLS, _SWEEP_SECONDS = 4096, 2**20, 64, 4
"""The limits on the extra calls that go through a model's vocabularies."""


@dataclass(frozen=True)
class Request:
    """One call of a model."""

    endpoint: Endpoint
    values: Arrays
    variant: str = ""
    """What sets it apart from the endpoint's ordinary requests. Each variant gets a verdict of its own."""
    hardship: str = ""
    """What is hard about its values, if anything is."""
    rows: int | None = None
    """Its batch size, if that was asked for."""

    def place(self, output: str) -> tuple[str | None, str, str, str]:
        return self.endpoint.signature, self.variant, self.hardship, output


@dataclass(frozen=True)
class _Recipe:
    """How to draw the inputs that have no value yet."""

    specs: list[Spec]
    sparse_inputs: list[sparse.Sparse | sparse.Ragged]
    """The sparse and ragged inputs, whose parts must be drawn together."""
    style: Style

    def draw(self, turn: int) -> Arrays:
        values = {spec.key: drawing.draw(spec, self.style, turn) for spec in self.specs}
        return values | {
            key: array for each in self.sparse_inputs for key, array in each.draw(self.style, turn).items()
        }

    def with_rows(self, rows: int) -> "_Recipe":
        return dataclasses.replace(self, style=dataclasses.replace(self.style, batches=(rows, rows)))

    def complete(self, given: Arrays, turn: int, first: Arrays) -> Arrays:
        """`given` with drawn values. If those had as many rows as `first`, the first batch given, they follow suit."""
        for key, array in given.items():
            if array.shape and first[key].shape and self.style.batches == (len(first[key]),) * 2 != (len(array),) * 2:
                return given | self.with_rows(len(array)).draw(turn)
        return given | self.draw(turn)


class Chooser:
    def __init__(self, original: Subject, selection: Selection, supplied: Supplied, narrower: Subject | None = None):
        """`narrower` is a model whose inputs may have been pinned to shapes that `selection` does not give."""
        self._original, self._selection, self._supplied, self._narrower = original, selection, supplied, narrower
        self.notes: list[str] = []
        self._chosen: dict[str | None, tuple[dict[str, Spec], _Recipe]] = {}
        self.unfinished: list[Endpoint] = []
        """The endpoints that were supplied with more batches than `choose` gave."""
        self.stopped: list[tuple[Request, Refusal]] = []
        """The hard requests that a check of the original has refused."""

    def check_names(self, endpoints: Sequence[Endpoint]) -> None:
        known = ", ".join(dict.fromkeys(key for endpoint in endpoints for key in endpoint.inputs))
        for name in self._supplied.names:
            if not any(endpoint.key_for(name) for endpoint in endpoints):
                raise InputError(f"a value was supplied for {name!r}, which is not an input. The inputs are: {known}")
        if (misfit := self._supplied.misfit()) and not any(
            self._supplied_keys(each, self.specs(each)) for each in endpoints
        ):
            specs = (spec for endpoint in endpoints for spec in self.declared(endpoint).values())
            raise InputError(f"{misfit}. The inputs are: {', '.join(dict.fromkeys(map(str, specs)))}")

    def _supplied_keys(self, endpoint: Endpoint, specs: dict[str, Spec]) -> list[str]:
        return self._supplied.of_signature(endpoint.signature).keys(specs, endpoint.key_for)

    def choose(self, endpoint: Endpoint) -> list[Request]:
        """At least two requests, so that state is carried over, and one with any flags on. Raises Refusal if none runs."""
        with loaders.start(loaders.SESSION, self._original, [endpoint]) as call:
            specs = self.specs(endpoint, call)
            batches = list(itertools.islice(self.given(endpoint, specs), _KEPT_BATCHES + 1)) or [{}]
            drawn = [spec for key, spec in specs.items() if key not in batches[0]]
            if drawn and self._supplied:
                self.notes.append(f"Not supplied, so drawn from a seed: {', '.join(spec.key for spec in drawn)}")
            recipe = self._first_accepted(call, endpoint, specs, batches[0])
            self._chosen[endpoint.signature] = specs, recipe
            self.unfinished += [endpoint] if len(batches) > _KEPT_BATCHES else []
            given = batches * 2 if len(batches) == 1 else batches[:_KEPT_BATCHES]
            requests = [Request(endpoint, recipe.complete(each, turn, given[0])) for turn, each in enumerate(given)]
            if flags := [spec.key for spec in drawn if spec.is_flag and not requests[0].values[spec.key].shape]:
                values = requests[0].values | dict.fromkeys(flags, np.array(True))
                flipped = Request(endpoint, values, f"{', '.join(flags)} true")
                try:
                    call(endpoint, flipped.values)
                    requests.append(flipped)
                except Refusal:
                    self.notes.append(f"The original does not run with {flipped.variant}, so that was not compared")
            with contextlib.suppress(Refusal):
                requests += self._sweep(call, requests[0], recipe)
        return requests

    def rest(self) -> Iterator[Request]:
        """A request for each supplied batch that `choose` left out."""
        for endpoint in self.unfinished:
            specs, recipe = self._chosen[endpoint.signature]
            first: Arrays = {}
            for turn, batch in enumerate(self.given(endpoint, specs)):
                first = first or batch
                if turn >= _KEPT_BATCHES:
                    yield Request(endpoint, recipe.complete(batch, turn, first))

    def examples(self, endpoint: Endpoint, count: int) -> list[Arrays]:
        """This many different values for the inputs, or as many as were supplied. Raises Refusal if none runs."""
        first = self.choose(endpoint)[0].values
        specs, recipe = self._chosen[endpoint.signature]
        given = list(itertools.islice(self.given(endpoint, specs), count))
        given = given if len(given) > 1 or not recipe.specs else given * count
        return [recipe.complete(each, 2 * turn, first) for turn, each in enumerate(given)] or [first]

    def with_batch(self, first: Request, rows: int) -> Request | None:
        """An endpoint's first request at another batch size, if it has an open one. Supplied rows are repeated."""
        specs, recipe = self._chosen[first.endpoint.signature]
        batched = [key for key, spec in specs.items() if first.values[key].shape and (spec.shape or (None,))[0] is None]
        values = _with_rows(first.values, batched, recipe, rows)
        return Request(first.endpoint, values, f"a batch of {rows}", rows=rows) if batched else None

    def hard(self, first: Request, rigor: Rigor) -> list[Request]:
        """Variations on an endpoint's first request: each hard one that the original accepts."""
        endpoint, (specs, recipe) = first.endpoint, self._chosen[first.endpoint.signature]
        together = {key for each in recipe.sparse_inputs for key in each.draw(recipe.style, 0)}
        free = [spec for key, spec in specs.items() if key not in endpoint.pinned and key not in together]
        batched = [spec.key for spec in free if first.values[spec.key].shape and (spec.shape or (None,))[0] is None]
        found = []
        with contextlib.suppress(Refusal), loaders.start(loaders.SESSION, self._original, [endpoint]) as call:
            started = time.monotonic()
            call(endpoint, first.values)
            # A loop that waits for a value to shrink never ends on NaN.
            hurried = dataclasses.replace(endpoint, timeout=5 + 20 * (time.monotonic() - started))

            def accepts(values: Arrays) -> bool:
                try:
                    results = call(hurried, values).values()
                except Refusal as refusal:
                    if FAILED_CHECK.search(str(refusal)):
                        self.stopped.append((Request(hurried, values), refusal))
                    return False
                return rigor is Rigor.EXACT or all(np.isfinite(each).all() for each in results if is_inexact(each))

            few = first.values | {key: first.values[key][:_HARD_ROWS] for key in batched}
            started = time.process_time()
            few = few if accepts(few) else first.values
            wide = _large_batch(few, batched, recipe, time.process_time() - started)
            if wide and accepts(wide):
                found.append(Request(endpoint, wide, hardship="a large batch"))
            free = [self._traced(endpoint, spec) for spec in free] if rigor > Rigor.LOSSY else free
            for hardship in (each for each in HARDSHIPS if each.rigor <= rigor):
                suited = {
                    spec.key: hardship.values(spec.key, few[spec.key]) for spec in free if hardship.applies_to(spec)
                }
                if taken := _most_accepted(suited, lambda changed: accepts(few | changed)):
                    found.append(Request(endpoint, few | taken, hardship=hardship.name))
        return found

    def _traced(self, endpoint: Endpoint, spec: Spec) -> Spec:
        index, (name, port) = self._original.index, split_name(endpoint.inputs[spec.key])
        if not (spec.dtype.is_float or spec.dtype.is_integer):
            return spec
        return dataclasses.replace(
            spec, must_stay_small=index is None or must_stay_small(Value(index[name], port or 0))
        )

    def given(self, endpoint: Endpoint, specs: dict[str, Spec], rows: int | None = None) -> Iterator[Arrays]:
        """The supplied values, batch by batch, each with the pinned ones."""
        named = ((endpoint.key_for(name), value) for name, value in self._selection.input_values.items())
        pinned = {key: drawing.pinned_value(specs[key], value) for key, value in named if key}
        if not self._supplied_keys(endpoint, specs):
            return iter([pinned])
        supplied = self._supplied.of_signature(endpoint.signature)
        return (batch | pinned for batch in supplied.batches(specs, endpoint.key_for, rows))

    def stream(self, endpoint: Endpoint, rows: int | None) -> Iterator[Arrays]:
        """All the supplied values that fit an endpoint, in batches, each completed with drawn ones."""
        specs = self.specs(endpoint)
        drawn: dict[tuple[tuple[int, ...], ...], Arrays] = {}
        for batch in self.given(endpoint, specs, rows) if self._supplied_keys(endpoint, specs) else ():
            shapes = tuple(array.shape for array in batch.values())
            if len(batch) < len(specs) and shapes not in drawn:
                with loaders.start(loaders.SESSION, self._original, [endpoint]) as call:
                    drawn[shapes] = self._first_accepted(call, endpoint, specs, batch).draw(0)
            yield batch | drawn.get(shapes, {})

    def filler_rows(self, endpoint: Endpoint) -> int:
        """How many rows at the end of `stream` only repeat samples, to fill a batch of a fixed size."""
        return self._supplied.of_signature(endpoint.signature).filler_rows(self.specs(endpoint), endpoint.key_for)

    def _first_accepted(self, call: Caller, endpoint: Endpoint, specs: dict[str, Spec], fixed: Arrays) -> _Recipe:
        """Outputs that are all numbers tell most, so a style that gives NaN or infinity is only the fallback."""
        accepted: list[tuple[_Recipe, list[Arrays]]] = []
        refusals: list[Refusal] = []

        def answers(recipe: _Recipe) -> list[Arrays]:
            return [call(endpoint, fixed | recipe.draw(turn)) for turn in range(2)]

        for recipe in self._recipes(endpoint, specs, fixed):
            try:
                results = answers(recipe)
            except Refusal as refusal:
                refusals.append(refusal)
                if not refusal.depends_on_inputs:
                    break
                continue
            if all(np.isfinite(array).all() for each in results for array in each.values() if is_inexact(array)):
                accepted = [(recipe, results)]
                break
            accepted.append((recipe, results))
            if len(accepted) == 2:
                break
        if not (accepted or refusals[-1].depends_on_inputs):
            raise refusals[0]
        first, results = accepted[0] if accepted else (next(self._recipes(endpoint, specs, fixed)), [])
        free = [] if first.sparse_inputs else first.specs
        style = lengths.long_enough(
            first.style, free, results, lambda each: answers(dataclasses.replace(first, style=each))
        )
        if not accepted and style is first.style:
            raise refusals[0]
        return dataclasses.replace(first, style=style)

    def _recipes(self, endpoint: Endpoint, specs: dict[str, Spec], fixed: Arrays) -> Iterator[_Recipe]:
        drawn = {key: spec for key, spec in specs.items() if key not in fixed}
        styles: Sequence[Style] = drawing.STYLES if drawn else drawing.STYLES[:1]
        rows = [len(array) for key, array in fixed.items() if (specs[key].shape or (0,))[0] is None]
        if rows and drawn:  # the batch that was supplied is likely to be that of the other inputs too
            styles = (*(dataclasses.replace(style, batches=(rows[0], rows[0])) for style in styles[:2]), *styles)
        sparse_inputs = (
            [] if endpoint.signature is None else list(sparse.find(self._original.meta, endpoint.signature, drawn))
        )
        # Plain inputs may only look like the parts of a sparse tensor, so they are tried apart too.
        for joined, style in itertools.product([sparse_inputs, []] if sparse_inputs else [sparse_inputs], styles):
            is_guess = style.strings == "examples"
            each = [self._as_examples(endpoint, spec) if is_guess else spec for spec in drawn.values()]
            yield _Recipe(each, joined, style)

    def _as_examples(self, endpoint: Endpoint, spec: Spec) -> Spec:
        """A string input may reach a parser by a way that cannot be followed, such as a dataset."""
        if spec.dtype is not DType.string or spec.demand != Demand():
            return spec
        parsers = self._original.reached(endpoint.reach(self._original), *PARSERS)
        return dataclasses.replace(spec, demand=Tracer(lambda table: ()).features(parsers)) if parsers else spec

    def _sweep(self, call: Caller, first: Request, recipe: _Recipe) -> Iterator[Request]:
        """More requests, large ones where the batch is open, so that a table that is wrong in a few keys shows."""
        counts = {spec.key: min(spec.demand.key_count, _SWEEP_KEYS) for spec in recipe.specs}
        calls = max((keys_needed(count) / max(first.values[key].size, 1) for key, count in counts.items()), default=0)
        if calls <= 1:
            return
        started = time.process_time()
        call(first.endpoint, first.values)
        affordable = 2 ** math.floor(math.log2(_SWEEP_SECONDS / max(time.process_time() - started, 1e-4)))
        calls = min(calls, affordable, _SWEEP_ELEMENTS / sum(array.size for array in first.values.values()))
        rows = recipe.style.batches[0] * max(math.ceil(calls), 1)
        wide = first.values | recipe.with_rows(rows).draw(0)
        if any(wide[key].size > first.values[key].size for key, count in counts.items() if count):
            with contextlib.suppress(Refusal):
                call(first.endpoint, wide)
                yield Request(first.endpoint, wide)
                return
        for turn in range(2, min(2 + math.ceil(calls), _SWEEP_CALLS)):
            call(first.endpoint, values := first.values | recipe.draw(2 * turn))
            yield Request(first.endpoint, values)

    def specs(self, endpoint: Endpoint, call: Caller | None = None) -> dict[str, Spec]:
        """What each input must be like. Only with a running model to `call` does that include its tables' keys."""
        original = self._original
        specs = {key: self._spec(endpoint, key) for key in endpoint.inputs}
        if DEMANDING_OPS.isdisjoint(endpoint.reach(original).ops) or original.index is None:
            return specs
        tracer = Tracer(functools.cache(lambda table: tables.keys(original, call, endpoint, table) if call else ()))
        for key, tensor in endpoint.inputs.items():
            name, port = split_name(tensor)
            specs[key] = dataclasses.replace(specs[key], demand=tracer.demand(Value(original.index[name], port or 0)))
        return specs

    def declared(self, endpoint: Endpoint) -> dict[str, Spec]:
        """Each input's type and shape, as the graph declares them."""
        return {key: self._declared(endpoint, key) for key in endpoint.inputs}

    def _declared(self, endpoint: Endpoint, key: str) -> Spec:
        tensor = _tensor(self._original, endpoint.inputs[key])
        return Spec(key, DType.of(tensor.dtype.as_datatype_enum), drawing.dims_of(tensor))

    def _spec(self, endpoint: Endpoint, key: str) -> Spec:
        tensor, spec = _tensor(self._original, endpoint.inputs[key]), self._declared(endpoint, key)
        for name, dims in self._selection.input_shapes.items():
            spec = spec.narrowed(dims) if endpoint.key_for(name) == key else spec
        if any(endpoint.key_for(name) == key for name in (*self._supplied.names, *self._selection.input_values)):
            return spec
        if self._narrower and (same := counterpart(endpoint, self._narrower).inputs.get(key)):
            declared, spec = spec, spec.narrowed(drawing.dims_of(_tensor(self._narrower, same)))
            if spec != declared:
                self.notes.append(f"The second model takes {key} only in the shape {list(spec.shape or ())}")
        if endpoint.signature is not None and key in (infos := self._original.signatures[endpoint.signature].inputs):
            shape = infos[key].tensor_shape
            spec = spec.narrowed([dim.size for dim in shape.dim] or None)
        return functools.reduce(Spec.narrowed, drawing.implied_dims(tensor), spec)


def _large_batch(values: Arrays, batched: list[str], recipe: _Recipe, seconds: float) -> Arrays | None:
    """`values`, which took `seconds`, with as many more rows as is affordable."""
    if not (rows := max((len(values[key]) for key in batched), default=0)):
        return None
    elements = sum(values[key].size for key in batched)
    most = rows * min(_LARGE_BATCH_ELEMENTS / max(elements, 1), _LARGE_BATCH_SECONDS / max(seconds, 1e-6))
    if not (wanted := next((each for each in _LARGE_BATCHES if rows < each <= most), 0)):
        return None
    return _with_rows(values, batched, recipe, wanted)


def _with_rows(values: Arrays, batched: list[str], recipe: _Recipe, rows: int) -> Arrays:
    repeated = {key: np.resize(values[key], (rows, *values[key].shape[1:])) for key in batched}
    return values | repeated | recipe.with_rows(rows).draw(0)


def _most_accepted(changes: Arrays, accepts: Callable[[Arrays], bool]) -> Arrays:
    """All the changes, or else those that are accepted when added one by one. An id may be -1 where a row may not."""
    if not changes or accepts(changes):
        return changes
    taken: Arrays = {}
    for key in list(changes)[:_INPUTS_TRIED_ALONE] if len(changes) > 1 else ():
        if accepts(taken | {key: changes[key]}):
            taken[key] = changes[key]
    return taken


def _tensor(subject: Subject, name: str) -> Any:
    if (tensor := subject.tensor(name)) is None:
        raise Refusal(f"the input {name!r} is not in the graph", False)
    return tensor
