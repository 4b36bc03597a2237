"""Splits the user's samples into those that calibrate, those that choose the layers, and those that give the error."""

import random
from typing import NamedTuple

from optihost.errors import InputError
from optihost.models.wording import counted, listed
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.runtimes.tensorflow.endpoints import Endpoint, endpoints
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.verification.inputs import read_supplied
from optihost.verification.quantizing.errors import Layout
from optihost.verification.requests import Chooser, Request

_WANTED, _MOST, _MOST_ROWS = 32, 64, 16
"""Rows are grouped to make about 32 requests of a signature. Of more than 64 requests, so many are taken."""
_HELD_OUT_OF = 4
_SET_ASIDE_OF, _FEWEST_SET_ASIDE = 8, 2
_PROBES = 4
_DRAWN = 8


class Split(NamedTuple):
    calibration: list[Request]
    held_out: list[Request]
    probes: list[Request]
    """A few of the calibration samples, on which the layers' sensitivities are measured."""
    unreached: list[Request]
    """Drawn for the signatures that no sample fits. They may share layers with the others, so their error counts too."""
    set_aside: list[Request]
    """The layers are chosen to suit the held-out samples, whose error is therefore too good. These have no say in that."""
    are_drawn: bool

    @property
    def tried(self) -> list[Request]:
        """What each candidate answers."""
        return [*self.held_out, *self.unreached, *self.probes, *self.unreached, *self.set_aside]

    @property
    def layout(self) -> Layout:
        signatures = [each.endpoint.signature for each in self.tried]
        return Layout(signatures, len(self.held_out) + len(self.unreached), self.are_drawn, len(self.set_aside))

    @property
    def timed(self) -> list[int]:
        """The position in `tried` of the first request to each signature."""
        return list({each.endpoint.signature: at for at, each in reversed(list(enumerate(self.held_out)))}.values())

    @property
    def held_out_as(self) -> str:
        """What the layers are chosen on, for the summary."""
        kind = "drawn request" if self.are_drawn else "held-out request"
        others = listed(list(dict.fromkeys(str(each.endpoint.signature) for each in self.unreached)), 4)
        return counted(len(self.held_out), kind) + (f", and on drawn ones for {others}" if self.unreached else "")


def split(subject: Subject, task: Task) -> Split:
    """Without samples, inputs are drawn, which suits only a model that has its own ranges. Raises Refusal."""
    supplied = read_supplied(task.checks.verify_inputs)
    chooser = Chooser(subject, task.selection, supplied)
    found = [each for each in endpoints(subject, None, task.selection, list(supplied.names)) if each.outputs]
    chooser.check_names(found)
    result = Split([], [], [], [], [], are_drawn=not supplied)
    for endpoint in found:
        if supplied:
            requests = _supplied(chooser, endpoint)
        else:
            requests = [Request(endpoint, values) for values in chooser.examples(endpoint, _DRAWN)]
        if not requests:
            result.unreached.extend(_unreached(chooser, endpoint))
        if len(requests) == 1 and supplied:
            raise InputError(
                "8-bit arithmetic needs at least two samples in --verify-inputs, to calibrate on and to check on. "
                f"Give {_WANTED} or more."
            )
        count = -(-len(requests) // _HELD_OUT_OF)
        if supplied and (aside := len(requests) // _SET_ASIDE_OF) >= _FEWEST_SET_ASIDE:
            result.set_aside.extend(requests[-aside:])
            del requests[-aside:]
        calibration = requests[count:] or requests
        result.calibration.extend(calibration)
        result.held_out.extend(requests[:count])
        result.probes.extend(calibration[:_PROBES])
    if not result.held_out:
        raise InputError("8-bit arithmetic needs samples, and none of those in --verify-inputs fits an input")
    return result


def _unreached(chooser: Chooser, endpoint: Endpoint) -> list[Request]:
    try:
        return [Request(endpoint, values) for values in chooser.examples(endpoint, _PROBES)]
    except Refusal as refusal:
        raise InputError(
            f"8-bit arithmetic cannot be checked for {endpoint.signature or 'this model'}: no sample fits it, and it "
            f"refuses drawn inputs. Add samples to --verify-inputs, or keep only others with --signature. {refusal}"
        ) from None


def _supplied(chooser: Chooser, endpoint: Endpoint) -> list[Request]:
    """In a random order that is always the same. Samples are often sorted, or come in groups of a fixed size."""

    def count(rows: int) -> int:
        return sum(1 for _ in chooser.given(endpoint, chooser.specs(endpoint), rows))

    rows = min(max(count(1) // _WANTED, 1), _MOST_ROWS)
    total = count(rows)
    order = random.Random(0).sample(range(total), min(total, _MOST))
    taken = {at: values for at, values in enumerate(chooser.stream(endpoint, rows)) if at in order}
    return [Request(endpoint, taken[at]) for at in order if at in taken]
