"""Finds inputs that the original model accepts, for each of its endpoints."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.formats.dtypes import DType
from optihost.pipeline.interface import split_name
from optihost.pipeline.options import Options
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.endpoints import Endpoint, counterpart
from optihost.runtimes.tensorflow.loaders import Caller
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification import inputs, sparse
from optihost.verification.examples import example_for
from optihost.verification.inputs import Spec
from optihost.verification.results import is_inexact


@dataclass(frozen=True)
class Request:
    endpoint: Endpoint
    values: Arrays
    variant: str = ""
    """What sets it apart from the endpoint's ordinary calls. Each variant gets a verdict of its own."""


class Chooser:
    def __init__(self, original: Subject, options: Options, supplied: Mapping[str, Any], narrower: Subject | None):
        """`narrower` is a model whose inputs may have been pinned to shapes that `options` do not give."""
        self._original, self._options, self._supplied, self._narrower = original, options, supplied, narrower
        self.notes: list[str] = []

    def check_names(self, endpoints: Sequence[Endpoint]) -> None:
        for name in self._supplied:
            if not any(endpoint.key_for(name) for endpoint in endpoints):
                known = ", ".join(dict.fromkeys(key for endpoint in endpoints for key in endpoint.inputs))
                raise InputError(f"a value was supplied for {name!r}, which is not an input. The inputs are: {known}")

    def choose(self, endpoint: Endpoint) -> list[Request]:
        """Two calls, so that state is carried over, and a third with any flags on. Raises Refusal if none runs."""
        specs = {key: self._spec(endpoint, key) for key in endpoint.inputs}
        fixed: Arrays = {}
        for given, read in ((self._supplied, inputs.supplied_value), (self._options.input_values, inputs.pinned_value)):
            fixed |= {key: read(specs[key], value) for name, value in given.items() if (key := endpoint.key_for(name))}
        drawn = [spec for key, spec in specs.items() if key not in fixed]
        if drawn and self._supplied:
            self.notes.append(f"Not supplied, so drawn from a seed: {', '.join(spec.key for spec in drawn)}")
        with loaders.start(loaders.SESSION, self._original, [endpoint]) as call:
            pair = self._first_accepted(call, endpoint, drawn, fixed)
            calls = [Request(endpoint, values) for values in pair]
            if flags := [spec.key for spec in drawn if spec.is_flag and not pair[0][spec.key].shape]:
                flipped = Request(endpoint, pair[0] | dict.fromkeys(flags, np.array(True)), f"{', '.join(flags)} true")
                try:
                    call(endpoint, flipped.values)
                    calls.append(flipped)
                except Refusal:
                    self.notes.append(f"The original does not run with {flipped.variant}, so that was not compared")
        return calls

    def _first_accepted(self, call: Caller, endpoint: Endpoint, drawn: list[Spec], fixed: Arrays) -> list[Arrays]:
        """Outputs that are all numbers tell most, so a style that gives NaN or infinity is only the fallback."""
        has_strings = any(spec.dtype is DType.string for spec in drawn)
        example = example_for(endpoint.reach(self._original).nodes) if has_strings else b""
        accepted: list[list[Arrays]] = []
        refusals: list[Refusal] = []
        meta, by_key = self._original.meta, {spec.key: spec for spec in drawn}
        wholes = [] if endpoint.signature is None else list(sparse.find(meta, endpoint.signature, by_key))
        # Plain inputs may only look like the parts of a composite, so they are tried apart too.
        tries = [(style, joined) for joined in ([wholes, []] if wholes else [wholes]) for style in inputs.STYLES]
        for style, joined in tries if drawn else tries[:1]:
            try:
                pair = [fixed | {spec.key: inputs.draw(spec, style, n, example) for spec in drawn} for n in range(2)]
                for whole in joined:
                    pair = [values | whole.draw(style, n, example) for n, values in enumerate(pair)]
                results = [array for values in pair for array in call(endpoint, values).values()]
            except Refusal as refusal:
                refusals.append(refusal)
                if not refusal.depends_on_inputs:
                    break
                continue
            if all(np.isfinite(array).all() for array in results if is_inexact(array)):
                return pair
            accepted.append(pair)
            if len(accepted) == 2:
                break
        if not accepted:
            raise refusals[0]
        return accepted[0]

    def _spec(self, endpoint: Endpoint, key: str) -> Spec:
        tensor = _tensor(self._original, endpoint.inputs[key])
        spec = Spec(key, DType.of(tensor.dtype.as_datatype_enum), inputs.dims_of(tensor))
        for name, dims in self._options.input_shapes.items():
            spec = spec.narrowed(dims) if endpoint.key_for(name) == key else spec
        if any(endpoint.key_for(name) == key for name in (*self._supplied, *self._options.input_values)):
            return spec
        if self._narrower and (twin := counterpart(endpoint, self._narrower).inputs.get(key)):
            declared, spec = spec, spec.narrowed(inputs.dims_of(_tensor(self._narrower, twin)))
            if spec != declared:
                self.notes.append(f"The second model takes {key} only in the shape {list(spec.shape or ())}")
        if endpoint.signature is not None and key in (infos := self._original.signatures[endpoint.signature].inputs):
            shape = infos[key].tensor_shape
            spec = spec.narrowed([dim.size for dim in shape.dim] or None)
        return functools.reduce(Spec.narrowed, inputs.implied_dims(tensor), spec)


def _tensor(subject: Subject, name: str) -> Any:
    node, port = split_name(name)
    outputs = subject.graph.get_operation_by_name(node).outputs if node in subject.survey.nodes else []
    if (port or 0) >= len(outputs):
        raise Refusal(f"the input {name!r} is not in the graph", False)
    return outputs[port or 0]
