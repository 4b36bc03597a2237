"""Comparing a model that has a new batch size with the original, which is run on one example at a time."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from optihost.io.formats.tensors import Array
from optihost.pipeline.options import Selection
from optihost.pipeline.task import Task
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import loaders
from optihost.runtimes.tensorflow.endpoints import Endpoint, counterpart, endpoints
from optihost.runtimes.tensorflow.loaders import SESSION, Caller
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.inputs.drawing import Spec
from optihost.verification.inputs.supplied import Named, Supplied
from optihost.verification.judging import Judge, Verdicts, rounding_of
from optihost.verification.requests import Chooser, Request
from optihost.verification.results import OutputCheck, Verification, difference

_EXAMPLES = 8
"""Of a batch, this many are run alone: the first ones and the last."""
_LARGEST_BATCH = 1024
"""A first axis that was longer than this held a signal's samples, not examples."""


@dataclasses.dataclass(frozen=True)
class NewBatch:
    original: Endpoint
    other: Endpoint
    old_sizes: dict[str, int]
    """The original's batch size, for each input whose first size is another now."""
    shapes: dict[str, tuple[int | None, ...]]
    """What both models take, apart from those first sizes."""
    takes_the_old: bool


def find(original: Subject, other: Subject, selection: Selection) -> Iterator[NewBatch]:
    """The endpoints whose first sizes have changed, and no others. Raises Refusal if a model does not load."""
    plain = dataclasses.replace(selection, input_shapes={})
    for endpoint in endpoints(original, other, plain, []):
        own = counterpart(endpoint, other)
        old, new = (
            Chooser(model, plain, Named({})).declared(each) for model, each in ((original, endpoint), (other, own))
        )
        pairs = {key: (old[key], spec) for key, spec in new.items() if key in old}
        sizes = {key: size for key, pair in pairs.items() if (size := _old_batch(*pair))}
        shapes = {key: after.narrowed(before.shape).shape for key, (before, after) in pairs.items()}
        shapes |= {key: ((new[key].shape or ())[0], *(shapes[key] or ())[1:]) for key in sizes}
        if sizes and own.outputs and all(_agree(*pair, start=int(key in sizes)) for key, pair in pairs.items()):
            known = {key: shape for key, shape in shapes.items() if shape is not None}
            yield NewBatch(endpoint, own, sizes, known, all(known[key][0] is None for key in sizes))


def _old_batch(before: Spec, after: Spec) -> int | None:
    if not before.shape or not after.shape or before.shape[0] == after.shape[0]:
        return None
    return size if (size := before.shape[0]) and size <= _LARGEST_BATCH else None


def _agree(before: Spec, after: Spec, start: int) -> bool:
    if before.shape is None or after.shape is None:
        return True
    pairs = zip(before.shape[start:], after.shape[start:], strict=False)
    return len(before.shape) == len(after.shape) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def compare(original: Subject, other: Subject, batch: NewBatch, task: Task, supplied: Supplied) -> Verification:
    """Raises Refusal if the original does not run."""
    endpoint, verdicts = batch.original, Verdicts()
    first = next(iter(batch.old_sizes))
    old_rows = batch.old_sizes[first]
    new_rows = batch.shapes[first][0] or (3 if old_rows != 3 else 4)
    # The examples are the first rows of the original's own requests, so a failure cannot be blamed on the inputs.
    shapes = batch.shapes | {key: (size, *batch.shapes[key][1:]) for key, size in batch.old_sizes.items()}
    chooser = Chooser(original, dataclasses.replace(task.selection, input_shapes=shapes), supplied)
    examples = chooser.examples(endpoint, _EXAMPLES)
    rows = np.arange(new_rows) % len(examples)
    values = examples[0] | {key: np.stack([examples[row][key][0] for row in rows]) for key in batch.old_sizes}
    judge = Judge(original, task, {endpoint.signature: rounding_of(endpoint.reach(original))})
    with loaders.start(SESSION, original, [endpoint]) as call:
        places = [*range(min(new_rows, _EXAMPLES) - 1), new_rows - 1]
        alone = [_alone(call, batch, values, place) for place in places]
        again = _alone(call, batch, values, 0)
    where = ", ".join(filter(None, (endpoint.signature, f"a batch of {new_rows} against one example at a time")))
    request = Request(endpoint, values | {key: values[key][places] for key in batch.old_sizes})
    try:
        with loaders.start(SESSION, other, [batch.other]) as call:
            together: Arrays | Refusal = call(batch.other, values)
    except Refusal as refusal:
        together = refusal
    for key in endpoint.outputs:
        if difference(alone[0][key], again[key], judge.default_tolerance(request, again[key]) / 10)[1]:
            judge.random.add(request.place(key))
        want, got = again, together
        if not isinstance(together, Refusal) and key in together:
            try:
                want = {key: np.stack([_share(each[key], together[key], old_rows, new_rows, 0) for each in alone])}
            except ValueError:
                detail = "it has no part for each example"
                verdicts.add(OutputCheck(name=key, status="unchecked", detail=detail, where=where))
                continue
            got = {key: np.stack([_share(together[key], again[key], new_rows, old_rows, at) for at in places])}
        verdicts.add(judge.check(request, key, want, got, where))
    return Verification(outputs=verdicts.checks)


def _alone(call: Caller, batch: NewBatch, values: Arrays, row: int) -> Arrays:
    """The original's answer to a batch that is all copies of one example."""
    copies = {key: np.repeat(values[key][row : row + 1], size, axis=0) for key, size in batch.old_sizes.items()}
    return call(batch.original, values | copies)


def _share(output: Array, other: Array, rows: int, other_rows: int, row: int) -> Array:
    """One example's part of an output. The batch is on the axis that is as much longer in `other` as the batch is."""
    axes = [axis for axis, sizes in enumerate(zip(output.shape, other.shape, strict=True)) if sizes[0] != sizes[1]]
    if len(axes) != 1 or output.shape[axes[0]] * other_rows != other.shape[axes[0]] * rows:
        raise ValueError("no axis follows the batch")
    part = np.split(output, rows, axes[0])[row]
    return part.squeeze(axes[0]) if part.shape[axes[0]] == 1 and part.ndim > 1 else part
