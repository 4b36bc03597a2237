"""From a Keras model, or a .keras or .h5 file, to a SavedModel."""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import re
import runpy
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError, require_modules
from optihost.pipeline.task import Task
from optihost.runtimes.conversion import keras_code, worker
from optihost.runtimes.conversion.keras_inference import Inference, exported_from

_UNKNOWN_OBJECT = re.compile(r"(?:Could not locate \w+|Unknown [\w ]+:|activation function identifier:) '?([\w>.]+)")


@contextlib.contextmanager
def exported(path: Path, kind: str | None, folder: Path, task: Task) -> Iterator[None]:
    """Load a file of this kind, "keras" or "hdf5", in the worker, and write it into `folder`.

    For the length of the block, verification can ask the file's own model too.
    """
    what = "a .keras file" if kind == "keras" else "an HDF5 (.h5) file"
    require_modules(f"{path} is {what}, and reading it", "keras", "tensorflow", "keras", "h5py")
    # Keras picks its reader by the suffix, and a download or a cache's blob may have none.
    link = folder.with_name("model.keras" if kind == "keras" else "model.h5")
    try:
        link.symlink_to(path.resolve())
    except OSError:
        link.write_bytes(path.read_bytes())
    names = map(os.fspath, task.source.custom_objects)
    modules = [os.path.abspath(name) if name.endswith(".py") else name for name in names]
    loading = (link, task.source.allow_code, modules, os.getcwd())

    def call(method: str, argument: Any) -> Any:
        try:
            return worker.call(f"{__name__}:load_and_call", method, argument, *loading, clock=task.clock)
        finally:
            if task.source.allow_code or modules:
                worker.close()  # so that the model's code leaves nothing behind for the next one

    try:
        call("save", str(folder))
    except InputError as error:
        raise InputError(
            f"{path} is {what} that cannot be loaded: {str(error).replace(str(link), str(path))}"
        ) from None
    with exported_from(functools.partial(call, "answers"), str(folder)):
        yield


def load_and_call(
    method: str, argument: Any, path: Path, allow_code: bool, modules: Sequence[str], current: str
) -> Any:
    """The worker's side of `exported`. `method` is one of `Inference`."""
    version, config = _describe(path)
    if allow_code or modules:
        os.chdir(current)
        sys.path.append(current)
    objects = {name: each for module in modules for name, each in _contents(module).items()}
    if allow_code:
        named = {keras_code.foreign_module(entry) for entry in keras_code.entries(config)}
        for module in sorted(filter(None, named)):
            with contextlib.suppress(ImportError):  # Keras then names what is missing
                objects = _contents(module) | objects
    elif hazard := keras_code.hazard(config, set(objects)):
        raise InputError(f"it needs its own code, for {hazard}. If you trust the file, add --allow-code.")
    is_old = not version.startswith("3") and importlib.util.find_spec("tf_keras") is not None
    keras = importlib.import_module("tf_keras" if is_old else "keras")
    keras.backend.clear_session()  # else the names of unnamed layers count on from the last model's
    try:
        model = keras.models.load_model(str(path), custom_objects=objects, compile=False, safe_mode=not allow_code)
    except Exception as error:
        if unknown := _UNKNOWN_OBJECT.search(str(error)):
            advice = "Name the file or module that defines it with --custom-objects."
            raise InputError(f"it needs its own code, for {unknown[1]!r}. {advice}") from None
        if "safe_mode" in str(error):
            raise InputError("it needs its own code. If you trust the file, add --allow-code.") from None
        if not is_old and not version.startswith("3"):
            # With its dependencies it would bring a second TensorFlow, beside tensorflow-cpu.
            release = importlib.import_module("tensorflow").__version__.rpartition(".")[0]
            advice = f"It was saved by Keras {version}, so try: pip install --no-deps 'tf-keras=={release}.*'"
            raise InputError(f"{worker.gist(str(error))}. {advice}") from None
        raise
    return getattr(Inference(keras, model), method)(argument)


def _describe(path: Path) -> tuple[str, Any]:
    """The version of Keras that saved a file, and the model's configuration."""
    h5py = importlib.import_module("h5py")
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            for name in (each for each in archive.namelist() if each.endswith(".h5")):
                with archive.open(name) as member, h5py.File(member, "r") as file:
                    _refuse_other_files(h5py, file)
            about = json.loads(archive.read("metadata.json")) if "metadata.json" in archive.namelist() else {}
            return str(about.get("keras_version", "3")), json.loads(archive.read("config.json"))
    with h5py.File(path, "r") as file:
        _refuse_other_files(h5py, file)
        if "model_config" not in file.attrs:
            raise InputError("it holds weights but no model. Build the model, load them, and call optihost.export().")
        version = file.attrs.get("keras_version", "2")
        return version.decode() if isinstance(version, bytes) else str(version), json.loads(file.attrs["model_config"])


def _refuse_other_files(h5py: Any, file: Any) -> None:
    """HDF5 can take a weight from any file on this machine, which would then be in OUT. Not every Keras checks that."""

    def outside(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        entry = file[name]
        return name if isinstance(entry, h5py.Dataset) and (entry.external or entry.is_virtual) else None

    if name := file.visititems_links(outside):
        raise InputError(f"its entry {name!r} is a link or is stored in another file, which Keras never does.")


def _contents(module: str) -> dict[str, Any]:
    """The classes and functions of a file or a module."""
    names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    return {name: each for name, each in names.items() if callable(each)}
