"""What `Item.samples` does: runs a model that is being optimized on the user's inputs, and reads its inner tensors."""

import contextlib
from collections.abc import Iterator, Sequence

from optihost.errors import InputError
from optihost.io.formats.dtypes import HANDLES
from optihost.io.formats.tensors import Array
from optihost.ir.graph.handles import Value
from optihost.models.base import GraphModel, Model, Part
from optihost.pipeline.reporting.progress import report_progress
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow import loaders, runtime, subjects
from optihost.runtimes.tensorflow.custom_ops import CustomOps
from optihost.runtimes.tensorflow.endpoints import endpoints
from optihost.runtimes.tensorflow.probes import Probes
from optihost.verification.inputs import read_supplied
from optihost.verification.quantizing.samples import split
from optihost.verification.requests import Chooser, Request


def samples(
    model: Model, part: Part, task: Task, values: Sequence[Value], batch_size: int, held_out: bool
) -> Iterator[tuple[Value, Array]]:
    if not task.checks.verify_inputs:
        raise InputError("it needs sample inputs. Give them with --verify-inputs FILE.")
    if handles := [value for value in values if value.dtype in HANDLES]:
        raise InputError(f"{handles[0].name} is a {handles[0].dtype} handle, which no array can hold")
    supplied, probes = read_supplied(task.checks.verify_inputs), Probes(part.graph, list(dict.fromkeys(values)))
    task = model.remaining(task)
    custom_ops = CustomOps(task)
    custom_ops.learn(part.graph)
    with contextlib.ExitStack() as stack:
        try:
            with runtime.quiet():
                source = part.graph if isinstance(model, GraphModel) else stack.enter_context(model.written())
                written = subjects.load(source, task)[list(model.parts).index(part)]
                plain, probed = map(custom_ops.runnable, (written, written.with_graph(probes.graph)))
                chooser = Chooser(plain, task.selection, supplied)
                found = [each for each in endpoints(plain, None, task.selection, list(supplied.names)) if each.outputs]
                chooser.check_names(found)
                call = stack.enter_context(loaders.start(loaders.SESSION, probed, found))
            if held_out:
                requests = (Request(each, batch) for each in found for batch in chooser.stream(each, batch_size))
            for count, request in enumerate(requests if held_out else split(plain, task).calibration, 1):
                report_progress(f"running the samples: batch {count}")
                yield from probes.run(call, request.endpoint, request.values)
        except Refusal as refusal:
            raise InputError(f"TensorFlow does not run the model on the sample inputs. {refusal}") from None
