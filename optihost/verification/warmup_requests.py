"""Gives a result the requests that TensorFlow Serving runs as it loads. One that fails stops the load, so each is tried."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator

from optihost.errors import InputError, OptihostWarning
from optihost.io import locations
from optihost.io.formats.protos import Message
from optihost.io.formats.warmup_requests import PredictionLog
from optihost.models.saved import SavedModel
from optihost.models.signatures import DEFAULT_KEY
from optihost.models.wording import counted, listed
from optihost.pipeline.options import Selection
from optihost.pipeline.task import Task
from optihost.runtimes import Arrays, Refusal
from optihost.runtimes.tensorflow import loaders, runtime, subjects
from optihost.runtimes.tensorflow.custom_ops import CustomOps
from optihost.runtimes.tensorflow.endpoints import Endpoint, endpoints
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.inputs import read_supplied
from optihost.verification.requests import Chooser

_MOST_FOR_A_SIGNATURE = 16
_MOST_IN_A_FILE = 1000  # a server refuses a longer file
_CHANGES_STATE = re.compile(
    r"(Resource)?(Assign|StridedSliceAssign|Scatter(?!Nd$)|(Sparse)?Apply|CountUpTo)"
    r"|LookupTable(Insert|Remove|Import)|Queue(En|De)queue|WriteFile|Save"
)
"""How the names of ops start that would make a later answer depend on the warm-up."""


def add(model: SavedModel, task: Task, notes: list[str]) -> None:
    """Supplied inputs replace the model's own requests to their signature. Drawn ones are for a signature that has none."""
    runtime.require()
    locations.note_inputs(task.checks.verify_inputs)
    supplied, task = read_supplied(task.checks.verify_inputs), model.remaining(task)
    logs: dict[str, list[Message]] = {}
    for log in model.warmup_requests():
        logs.setdefault(_signature_of(log), []).append(log)
    left_out: dict[str, str] = {}
    with _loaded(model, task) as (subject, found):
        chooser = Chooser(subject, Selection(), supplied)
        chooser.check_names(found)
        for name, endpoint in zip(subject.signatures, found, strict=True):
            given = chooser.given(endpoint, chooser.specs(endpoint))
            count = sum(map(bool, itertools.islice(given, _MOST_FOR_A_SIGNATURE)))
            try:
                if count or name not in logs:
                    logs[name] = [_log(name, each) for each in _answered(subject, endpoint, chooser, max(count, 1))]
            except Refusal as refusal:
                left_out[name] = f"the signature {name} got no warm-up request: {refusal}"
                if count and refusal.depends_on_inputs:
                    raise InputError(left_out[name]) from None
    reasons = list(left_out.values())
    if logs.keys() <= left_out.keys():
        raise InputError(reasons[0] if reasons else "the model has no signature to write warm-up requests for")
    for reason in reasons:
        warnings.warn(reason, OptihostWarning, stacklevel=2)
    kept = [log for each in logs.values() for log in each][:_MOST_IN_A_FILE]
    model.set_warmup_requests(kept)
    notes.append(f"The warm-up file has {counted(len(kept), 'request')}, for {listed(list(logs))}.")


@contextlib.contextmanager
def _loaded(model: SavedModel, task: Task) -> Iterator[tuple[Subject, list[Endpoint]]]:
    """The result itself is asked, so that the requests have its keys and pass its guards."""
    custom_ops = CustomOps(task)
    custom_ops.learn(model.graph)
    with runtime.quiet(), model.written() as path:
        try:
            subject = custom_ops.runnable(subjects.serving(subjects.load(path, task)))
            yield subject, endpoints(subject, None, Selection(), []) if subject.signatures else []
        except Refusal as refusal:
            raise InputError(
                f"cannot write warm-up requests, as TensorFlow does not load the result: {refusal}"
            ) from None


def _answered(subject: Subject, endpoint: Endpoint, chooser: Chooser, count: int) -> list[Arrays]:
    """Raises Refusal if the signature cannot be warmed up."""
    definition = subject.signatures[endpoint.signature or ""]
    if endpoint.left_out or not all(info.name for info in (*definition.inputs.values(), *definition.outputs.values())):
        raise Refusal("a request takes and gives only plain tensors", False)
    if writers := sorted(filter(_CHANGES_STATE.match, endpoint.reach(subject).ops)):
        raise Refusal(f"a request would change the model's state, in {listed(writers)}", False)
    requests = chooser.examples(endpoint, count)[:count]
    with loaders.start(loaders.SESSION, subject, [endpoint]) as call:
        for values in requests:
            call(endpoint, values)
    return requests


def _signature_of(log: Message) -> str:
    request = getattr(getattr(log, log.WhichOneof("log_type") or "predict_log"), "request", None)
    return getattr(getattr(request, "model_spec", None), "signature_name", "") or DEFAULT_KEY


def _log(signature: str, values: Arrays) -> Message:
    log: Message = PredictionLog()
    request = log.predict_log.request
    request.model_spec.signature_name = signature
    for key, array in values.items():
        request.inputs[key].ParseFromString(runtime.tensorflow().make_tensor_proto(array).SerializeToString())
    return log
