"""What the summary and the report say of a search."""

import fnmatch
from collections.abc import Sequence

from optihost.models.wording import counted
from optihost.pipeline.item import Item
from optihost.pipeline.reporting.figures import EIGHT_BITS, FLOAT_LAYERS
from optihost.pipeline.task import Task
from optihost.verification.quantizing.search import Backend, Choice, search


def choose(backend: Backend, item: Item, task: Task, exclude: Sequence[str], held_out: str) -> Choice:
    """Search, and tell the user. `held_out` says what the layers were chosen on."""
    tolerance = task.checks.tolerance
    if tolerance is None:
        tolerance = (task.plan.lossiest or (0.0,))[0]
    names = [name for form in backend.forms for name in (*form.layers, *form.unsuited)]
    for pattern in exclude:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            item.warn(f"no layer that could compute in 8 bits is named like {pattern!r}")
    choice = search(backend, tolerance, exclude)
    method = backend.forms[choice.form].name if choice.chosen else None
    figures = {
        "method": method,
        "layers_in_8_bits": len(choice.chosen),
        "layers_in_float": len(choice.in_float),
        "speed": choice.speed,
        "size": choice.size,
        "error": choice.error,
        "error_is_unbiased": choice.is_unbiased,
        "tolerance": tolerance,
        "candidates": choice.candidates,
    }
    item.figure(EIGHT_BITS, figures)
    if choice.in_float:
        item.figure(FLOAT_LAYERS, [{"layer": name, "reason": why} for name, why in choice.in_float.items()])
    if choice.failure:
        item.warn(f"the model stays in float, because {choice.failure}")
    else:
        measured_on = f"{held_out}. The layers were chosen on those, so it may be larger on others"
        if choice.is_unbiased:
            measured_on = (
                f"{backend.layout.set_aside} requests that had no part in calibrating or in choosing the layers"
            )
        item.note(
            f"With {len(choice.chosen)} of {counted(len(choice.chosen) + len(choice.in_float), 'layer')} in 8 bits, "
            f"the model is {choice.speed:.2f} times as fast as optimized in float on this processor, and has "
            f"{choice.size:.0%} of its size. The error is {choice.error:.2g} on {measured_on}."
        )
    return choice
