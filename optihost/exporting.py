"""`optihost.export`: from a model in a running program to an optimized one on disk. Nothing else here needs TensorFlow."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import importlib
import inspect
import json
import logging
import math
import os
import re
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from optihost import api
from optihost.errors import InputError, require_modules, without_secrets
from optihost.io import locations
from optihost.io.formats import files, outputs, provenance
from optihost.pipeline.options import SERVING
from optihost.pipeline.reporting.report import Report
from optihost.pipeline.task import Task
from optihost.runtimes.conversion import keras_inference

log = logging.getLogger("optihost")
_KERAS_PACKAGES = ("keras", "tf_keras")
_EPOCH = re.compile(r"\{epoch(:[^{}]*)?\}")
_DIRECTIONS = {"min": r"loss|error|entropy|(^|_)r?m[as]p?e$", "max": r"acc|auc|precision|recall|f1|iou"}
_SAVING = threading.RLock()
"""TensorFlow swaps the warning filters as it saves. Two threads that do so at once leave all warnings off."""


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    save_options: Any = None,
    tune: bool = False,
    **options: Any,
) -> Report:
    """Export a Keras 3 or tf-keras model or `ExportArchive`, a `tf.Module` or a `tf.function`, and optimize it.

    The suffix picks the format. `save_options` is a `tf.saved_model.SaveOptions` for the export. The other keywords are
    those of `optimize`, but `freeze` is on by default, and a SavedModel then keeps its large weights in its checkpoint.
    `signatures` may also be what `tf.saved_model.save` takes: a function, or functions by name. `input_signature` lists
    a `tf.TensorSpec` for each argument, and is needed where the model does not know its inputs. With `tune`, the model
    goes through `optihost.tune` in place of `optimize`. Returns the `Report`.
    """
    functions = options.pop("signatures") if _holds_functions(options.get("signatures")) else None
    options = {"freeze": True} | options
    output = _checked(path, options).output
    is_for_serving = options.get("target", SERVING if tune else None) == SERVING  # there `tune` may try both places
    if options["freeze"] and not (output.holds is outputs.Holds.GRAPH or is_for_serving or options.get("weights")):
        options["weights"] = "checkpoint"  # TensorFlow copies a graph's constants many times as it loads
    if tune:
        from optihost.measuring import tuning

        tuning.check_output(output)
    with contextlib.ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory(prefix="optihost-", ignore_cleanup_errors=True))
        folder = os.path.join(private, "model")  # a result is as private as its source's own folder
        with _SAVING:
            original = _save(model, folder, input_signature, functions, save_options)
        if original:
            stack.enter_context(keras_inference.exported_from(original, folder))
        stack.enter_context(provenance.reading(mapped=True))  # nobody else can change this source
        result = tuning.run(folder, options, output) if tune else api.run(folder, Task.of(options, output))
        result.save(path)
    name = getattr(model, "name", None) or getattr(model, "__name__", None)  # the folder was only a stop on the way
    return dataclasses.replace(result.report, model=name if isinstance(name, str) else type(model).__name__)


def _holds_functions(signatures: Any) -> bool:
    return isinstance(signatures, Mapping) or callable(signatures)


def _checked(path: str | os.PathLike[str], options: dict[str, Any]) -> Task:
    """Find what is wrong with the arguments before the slow work starts."""
    task = Task.of(options, outputs.for_destination(path))
    task.planned()
    locations.check_destination(os.fspath(path))
    return task


def _save(
    model: Any, folder: str, input_signature: Any, signatures: Any, options: Any
) -> keras_inference.Original | None:
    """Write a SavedModel. Of a Keras model, return how to ask the model itself."""
    try:
        tf = importlib.import_module("tensorflow")
    except ImportError:
        raise InputError("export needs TensorFlow. Run: pip install 'optihost[tensorflow]'") from None
    if not isinstance(options, tf.saved_model.SaveOptions | None):
        raise InputError(f"save_options takes a tf.saved_model.SaveOptions, not {type(options).__name__}")
    packages = [sys.modules[name] for name in _KERAS_PACKAGES if name in sys.modules]
    keras = next((each for each in packages if isinstance(model, each.layers.Layer)), None)
    if keras is not None and signatures is None:
        inference = keras_inference.Inference(keras, model, _listed(input_signature))
        inference.save(folder, options)
        return inference.answers
    if (package := _archive_package(model)) is not None:
        if input_signature is not None or signatures is not None:
            raise InputError("an ExportArchive has its own endpoints. Leave out input_signature and signatures.")
        try:
            keras_inference.write_archive(package, model, folder, options)
        except ValueError as error:
            raise InputError(f"Keras cannot export this archive: {error}") from error
    elif isinstance(model, tf.types.experimental.Callable):
        function = _typed(tf, model, input_signature)
        root = tf.Module()
        root.serve = function
        concrete = function.get_concrete_function() if hasattr(function, "get_concrete_function") else function
        root.captured = _captured(concrete)
        tf.saved_model.save(root, folder, signatures or function, options)
    elif isinstance(model, tf.__internal__.tracking.Trackable):
        if signatures is None and input_signature is not None:
            model = copy.copy(model)  # it is about to get a typed method
        tf.saved_model.save(model, folder, signatures or _default_signature(tf, model, input_signature), options)
    else:
        raise InputError(
            f"export takes a Keras model or archive, a tf.Module or a tf.function, not {type(model).__name__}"
        )
    return None


def _archive_package(model: Any) -> Any:
    """The Keras whose ExportArchive this is, if it is one. In Keras 3 its class depends on the backend."""
    names = (kind.__module__.partition(".")[0] for kind in type(model).__mro__ if hasattr(kind, "write_out"))
    return next((sys.modules[name] for name in names if name in _KERAS_PACKAGES), None)


def _listed(input_signature: Any) -> Any:
    return (
        input_signature if input_signature is None or isinstance(input_signature, list | tuple) else [input_signature]
    )


def _typed(tf: Any, function: Any, input_signature: Any) -> Any:
    """A function that knows its inputs."""
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return function
    if input_signature is not None:
        return tf.function(getattr(function, "python_function", function), input_signature=_listed(input_signature))
    if getattr(function, "input_signature", None) is None:
        raise InputError("this function has no input signature. Pass input_signature=[tf.TensorSpec(...), ...].")
    return function


def _default_signature(tf: Any, module: Any, input_signature: Any) -> Any:
    """The signatures that a loaded model came with, or else its `serve` or `__call__`, or else its typed functions."""
    if input_signature is None and getattr(module, "signatures", None):
        return dict(module.signatures)
    methods = {name: getattr(module, name, None) for name in dir(module) if name == "__call__" or name[0] != "_"}
    functions = {name: each for name, each in methods.items() if isinstance(each, tf.types.experimental.Callable)}
    if input_signature is None:
        functions = {
            name: each
            for name, each in functions.items()
            if isinstance(each, tf.types.experimental.ConcreteFunction) or each.input_signature is not None
        }
    elif not functions.keys() & {"serve", "__call__"} and callable(module):
        functions = {"__call__": module.__call__}
    main: str | None = next((name for name in ("serve", "__call__") if name in functions), None)
    main = main or (next(iter(functions)) if len(functions) == 1 else None)
    if main is None and (input_signature is not None or not functions):
        raise InputError("cannot tell what to serve of this module. Pass input_signature=[...] or signatures={...}.")
    if input_signature is not None and main is not None:
        # The method and the signature have to be one trace for freezing to keep both.
        vars(module)[main] = tf.function(functions[main], input_signature=_listed(input_signature))
        return vars(module)[main]
    return {"serving_default" if name == main else name: each for name, each in functions.items()}


def _captured(concrete: Any) -> list[Any]:
    """The variables and tables that a function uses. TensorFlow saves only those that an object holds."""
    owners = [getattr(each, "_parent_trackable", None) for each in concrete.captured_inputs]
    return [*concrete.variables, *(owner() for owner in owners if owner is not None and owner() is not None)]


def ExportCallback(
    path: str | os.PathLike[str],
    *,
    save_best_only: bool = False,
    monitor: str = "val_loss",
    mode: str = "auto",
    **options: Any,
) -> Any:
    """A callback for Keras 3 or tf-keras that calls `export`. Its `report` is that of the last export.

    By default it exports the weights that `fit` leaves, after all other callbacks. If the path has `{epoch}`, it exports
    after each epoch, which counts from 1. With `save_best_only`, it does so after each epoch in which the metric `monitor`
    is the best so far: the "min" or the "max", as `mode` or else the metric's name says. That goes on across restarts.
    Weights that are not finite are never exported.
    """
    best = _Best(monitor, mode, path) if save_best_only else None
    ours = {
        name: value
        for name, value in options.items()
        if name not in ("input_signature", "save_options", "tune") and not _holds_functions(value)
    }
    _checked(_for_epoch(path, 1), ours)
    # tf-keras accepts only callbacks with its own private methods, while Keras 3 needs a model property.
    packages = tuple(name for name in _KERAS_PACKAGES if name in sys.modules) or _KERAS_PACKAGES[:1]
    return _callback_class(packages)(path, options, best)


def _for_epoch(path: str | os.PathLike[str], epoch: int) -> str:
    try:
        return _EPOCH.sub(lambda found: found[0].format(epoch=epoch), os.fspath(path))
    except ValueError as error:
        raise InputError(f"cannot put the epoch into {path}: {error}") from None


class _Best:
    """Follows a metric from epoch to epoch, and through a hidden file beside the export from one training to the next."""

    def __init__(self, monitor: str, mode: str, path: str | os.PathLike[str]) -> None:
        if mode == "auto":
            mode = next((name for name, words in _DIRECTIONS.items() if re.search(words, monitor.lower())), mode)
        if mode not in _DIRECTIONS:
            raise InputError(f'say whether the best {monitor} is the lowest or the highest, with mode="min" or "max"')
        self._monitor, self._sign, self._path = monitor, 1 if mode == "min" else -1, path
        before, *after = _EPOCH.split(os.fspath(path).rstrip("/"))[::2]
        name = os.path.basename(before)
        self._record = f"{before.removesuffix(name)}.{'epoch'.join([name, *after]).replace('/', '-')}.best.json"
        self._lowest = math.inf

    def resume(self) -> None:
        """Take up the score of an earlier training's export, if that is still there."""
        self._lowest = math.inf
        if not locations.existing([self._record]):
            return
        with locations.localize(self._record) as local:
            try:
                record = json.loads(Path(local).read_bytes())
                epoch, score = int(record["epoch"]), float(record["scores"].get(self._monitor, math.nan))
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise InputError(f"cannot read the best score from {without_secrets(self._record)}: {error}") from None
        if math.isfinite(score) and locations.existing([kept := _for_epoch(self._path, epoch)]):
            if "digest" in record and record["digest"] != _digest(kept):
                raise InputError(
                    f"{without_secrets(kept)} has changed since it was exported with a {self._monitor} of {score:g}. "
                    "Move it away to start afresh."
                )
            self._lowest = self._sign * score
            message = "%s stays until its %s of %g is beaten. Remove it to start afresh."
            log.warning(message, without_secrets(kept), self._monitor, score)

    def is_beaten(self, logs: Mapping[str, Any]) -> bool:
        if self._monitor not in logs:
            if self._monitor.startswith("val_") and not any(name.startswith("val_") for name in logs):
                return False  # validation may come in a later epoch
            raise InputError(f"there is no metric {self._monitor!r} to monitor. There are: {', '.join(logs)}")
        return -math.inf < self._sign * float(logs[self._monitor]) < self._lowest

    def note_exported(self, epoch: int, logs: Mapping[str, Any]) -> None:
        score = float(logs[self._monitor])
        record = {"epoch": epoch, "scores": {self._monitor: score}, "digest": _digest(_for_epoch(self._path, epoch))}
        self._lowest, text = self._sign * score, json.dumps(record)
        locations.publish(lambda local: files.write(Path(local), [text.encode()]), self._record)

    def check_seen(self) -> None:
        if self._lowest == math.inf:
            raise InputError(f"nothing was exported, because no epoch gave a finite {self._monitor}")


def _digest(path: str) -> str:
    """The same for a copy of this export, and another for another model. A checkpoint's index has its checksums."""
    inside = (f"{path.rstrip('/')}/{name}" for name in ("saved_model.pb", "variables/variables.index"))
    digest = hashlib.sha256()
    for part in [each for each in inside if locations.existing([each])] or [path]:
        with locations.localize(part) as local:
            digest.update(files.read(Path(local)) if os.path.isfile(local) else b"")
    return digest.hexdigest()


def _check_no_versions(path: str | os.PathLike[str]) -> None:
    """A new training would replace an earlier one's versions, while a server went on answering with the highest."""
    parts = _EPOCH.split(os.fspath(path))[::2]
    if len(parts) > 1 and (found := locations.existing(parts)):
        raise InputError(
            f"{without_secrets(found[-1])} is already there, and this training starts at epoch 1. "
            "Export to another folder, or give fit the initial_epoch to go on from."
        )


def _has_diverged(model: Any) -> bool:
    return not all(np.isfinite(each.numpy()).all() for each in model.trainable_weights if "float" in str(each.dtype))


@functools.cache
def _callback_class(packages: tuple[str, ...]) -> Any:
    require_modules("ExportCallback", "keras", *(name for name in packages if name not in sys.modules))
    bases = [importlib.import_module(name).callbacks.Callback for name in packages]

    class Callback(*dict.fromkeys(bases)):  # type: ignore[misc]
        model: Any = None

        def __init__(self, path: str | os.PathLike[str], options: dict[str, Any], best: _Best | None) -> None:
            for base in bases:
                base.__init__(self)
            self.path, self.options, self._best = path, options, best
            self._is_by_epoch = bool(best or _EPOCH.search(os.fspath(path)))
            self.report: Report | None = None

        def set_model(self, model: Any) -> None:
            self.model = model

        def on_train_begin(self, logs: Any = None) -> None:
            if self._best:
                self._best.resume()

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            if epoch == 0:
                _check_no_versions(self.path)

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            if not self._is_by_epoch or (self._best and not self._best.is_beaten(logs or {})):
                return
            if _has_diverged(self.model):  # another callback may yet restore it
                return log.warning("Epoch %d is not exported, because its weights are not finite.", epoch + 1)
            self.report = export(self.model, _for_epoch(self.path, epoch + 1), **self.options)
            if self._best:
                self._best.note_exported(epoch + 1, logs)

        def on_train_end(self, logs: Any = None) -> None:
            """Keras calls its callbacks in order, and a later one may still change the weights. So queue up last."""
            if self._best:
                self._best.check_seen()
            if self._is_by_epoch:
                return None
            owner = _running_callbacks()
            if owner is None or owner.callbacks[-1] is self:
                return self._export()

            def finish(logs: Any = None) -> None:
                # A new list, because Keras is going through the old one.
                owner.callbacks = [each for each in owner.callbacks if each is not last]
                self._export()

            last = bases[0]()
            last.on_train_end = finish
            owner.callbacks.append(last)

        def _export(self) -> None:
            if _has_diverged(self.model):
                raise InputError("nothing was exported, because training has left weights that are not finite")
            self.report = export(self.model, self.path, **self.options)

    return Callback


def _running_callbacks() -> Any:
    """The CallbackList that is ending a training in this thread, if any. Keras tells a callback nothing of it."""
    found, frame = None, inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "fit":
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "on_train_end" else None
        if any(kind.__name__ == "CallbackList" for kind in type(caller).__mro__):
            found = caller
        frame = frame.f_back
    return found
