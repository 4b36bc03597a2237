"""`optihost.tune`: choosing rewrites by measuring them on this machine."""

import contextlib
import dataclasses
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from optihost import api
from optihost.errors import InputError, OptihostWarning
from optihost.io.formats import provenance
from optihost.measuring.tuning.record import Tuning, keywords
from optihost.measuring.tuning.search import Candidate, Search
from optihost.models import destinations
from optihost.pipeline.options import SERVING, Options
from optihost.runtimes.tensorflow import runtime
from optihost.verification import keras_model

_TENSORFLOW_TARGETS = ("tensorflow", "portable")


def tune(model: Any, **options: Any) -> api.Result:
    """Optimize a model for serving, try alternatives on this machine, and return the fastest result that verifies.

    It takes what `optimize` takes, and `budget`, `threads` and `max_memory` bound the search. The result's `tuning`
    says what was tried. Raises what `optimize` does, and InputError if TensorFlow cannot run the model.
    """
    return run(model, options, lambda step: None)


def check_destination(path: str | os.PathLike[str]) -> None:
    if destinations.converted_to(path):
        raise InputError(f"tune measures in TensorFlow, so it cannot choose for {path}. Use optimize for that.")


@provenance.tracked()
def run(model: Any, given: dict[str, Any], announce: Callable[[str], None]) -> api.Result:
    """`announce` is told of each step as it starts."""
    options = Options._of({"target": SERVING} | given)
    if options.target not in _TENSORFLOW_TARGETS:
        raise InputError(f"tune measures in TensorFlow, so it cannot choose for --target {options.target}")
    runtime.require()
    with contextlib.ExitStack() as copies:
        notes: list[str] = []
        source, local = api._fetch(model, options, copies, notes)
        with Search(source, local, announce) as search:
            best = search.run(given)
            if best.result and (options.verify or len(best.result._model.parts) > 1):
                best.verification = search.verify(best.result)
        result = _concluded(search, best, dataclasses.replace(best.options, checkpoint=options.checkpoint), notes)
        assert result.verification is not None
        keras_model.check(result.verification, source, local)
        result.report.notes.extend(result.verification.lines())
        result.report = dataclasses.replace(result.report, verification=result.verification.to_dict())
        weakref.finalize(result, copies.pop_all().close)
    return result


def _concluded(search: Search, best: Candidate, chosen: Options, notes: list[str]) -> api.Result:
    result = best.result
    assert result is not None and best.verification is not None
    for message in best.warned:
        warnings.warn(message, OptihostWarning, stacklevel=4)
    if not best.verification.checked:
        warnings.warn("nothing was verified: no output could be compared", OptihostWarning, stacklevel=4)
    result.verification = best.verification
    result.tuning = Tuning(attempts=search.attempts, gain=best.gain, needs=best.needs, options=keywords(chosen))
    result.report.figures["Tuning"] = [attempt._row() for attempt in search.attempts]
    threads = "one thread" if chosen.threads == 1 else f"{chosen.threads} threads"
    result.report.notes[:0] = notes
    result.report.notes.append(f"On this machine, with {threads}, the result is {best.gain:.2f} times as fast")
    result.report.notes.append(f"The result needs {' and '.join(best.needs) or 'only TensorFlow, on any processor'}")
    if search.compile_seconds is not None and result.graph.call_graph.compiled:
        result.report.notes.append(
            f"XLA takes about {search.compile_seconds:.2f} s to compile, in the first request and for each new shape"
        )
    return result
