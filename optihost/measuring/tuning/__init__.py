"""`optihost.tune`: choosing rewrites by measuring them on this machine."""

import warnings
from typing import Any

from optihost import api
from optihost.errors import InputError, OptihostWarning
from optihost.io.formats import outputs
from optihost.measuring.speedups import require_speedup, spelled
from optihost.measuring.tuning import choices, metric
from optihost.measuring.tuning.search import Candidate, Search
from optihost.pipeline.options import RUN_BY_TENSORFLOW, SERVING, Options
from optihost.pipeline.reporting.tuning import Tuning, keywords
from optihost.pipeline.task import Task
from optihost.runtimes.tensorflow import runtime
from optihost.verification import keras_model


def tune(model: Any, **options: Any) -> api.Result:
    """Optimize a model for serving, try alternatives on this machine, and return the fastest result that verifies.

    It takes what `optimize` takes, and `budget`, `threads` and `max_memory` bound the search. `metric` is a function
    of the outputs for all of `verify_inputs`, higher for better, of which a candidate may lose `max_loss`. The result's
    `tuning` says what was tried. Raises what `optimize` does, and InputError if the model or the metric does not run.
    """
    return run(model, options)


def check_output(output: outputs.Format) -> None:
    if output.converter:
        raise InputError(f"tune measures in TensorFlow, so it cannot choose for {output.name}. Use optimize for that.")


def run(model: Any, given: dict[str, Any], output: outputs.Format = outputs.AS_READ) -> api.Result:
    check_output(output)
    options = Options._of({"target": SERVING} | given)
    if options.target not in RUN_BY_TENSORFLOW:
        raise InputError(f"tune measures in TensorFlow, so it cannot choose for --target {options.target}")
    runtime.require()
    function = metric.load(options)

    def choose(source: Any, task: Task) -> api.Result:
        with Search(source, options, task, function) as search:
            best = search.run(given)
            if best.result and (options.verify or len(best.result._model.parts) > 1):
                best.verification = search.verify(best)
        assert best.verification is not None
        require_speedup("the result", best.gains, options.min_speedup)
        keras_model.check(best.verification, source, task)
        return _concluded(search, best, task)

    return api.run(model, Task.of(vars(options), output), choose)


def _concluded(search: Search, best: Candidate, task: Task) -> api.Result:
    chosen = best.options
    result = best.result
    assert result is not None and best.verification is not None
    for message in best.warned:
        warnings.warn(message, OptihostWarning, stacklevel=7)
    if not best.verification.checked:
        warnings.warn("nothing was verified: no output could be compared", OptihostWarning, stacklevel=7)
    result._note(best.verification)
    # For saving in another format.
    result._task = result._task._replace(checks=task.checks).variant(warmup_requests=chosen.warmup_requests)
    api.add_warmup_requests(result._model, result._task, result.report.notes)
    repeating = keywords(chosen, is_calibrated=choices.quantizes(chosen.enable))
    result.tuning = Tuning(attempts=search.attempts, gain=best.gain, needs=best.needs, options=repeating)
    result.report.figures["Tuning"] = [attempt._row(search.metric is not None) for attempt in search.attempts]
    threads = "one thread" if chosen.threads == 1 else f"{chosen.threads} threads"
    result.report.notes.append(f"On this machine, with {threads}, the result is {spelled(best.gains)}")
    if search.metric:
        result.report.notes.append(
            f"Its metric is {best.score:.6g}, and the original's {search.metric.of_original:.6g}"
        )
    result.report.notes.append(f"The result needs {' and '.join(best.needs) or 'only TensorFlow, on any processor'}")
    if search.compile_seconds is not None and result.graph.call_graph.compiled:
        result.report.notes.append(
            f"XLA takes about {search.compile_seconds:.2f} s to compile, in the first request and for each new shape"
        )
    result.report.notes.extend(best.verification.lines())
    return result
