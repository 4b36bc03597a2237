"""From a Keras model, or a .keras or .h5 file, to a SavedModel."""

import contextlib
import importlib
import importlib.util
import io
import json
import os
import re
import runpy
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optihost.errors import InputError
from optihost.pipeline.options import Options
from optihost.runtimes.conversion import keras_code, worker

_UNKNOWN_OBJECT = re.compile(r"(?:Could not locate \w+|Unknown [\w ]+:|activation function identifier:) '?([\w>.]+)")


def export_file(path: Path, kind: str | None, folder: Path, options: Options) -> None:
    """Load a file of this kind, "keras" or "hdf5", in the worker, and write it into `folder`."""
    what = "a .keras file" if kind == "keras" else "an HDF5 (.h5) file"
    worker.require(f"{path} is {what}, and reading it", "keras", "tensorflow", "keras", "h5py")
    # Keras picks its reader by the suffix, and a download or a cache's blob may have none.
    link = folder.with_name("model.keras" if kind == "keras" else "model.h5")
    try:
        link.symlink_to(path.resolve())
    except OSError:
        link.write_bytes(path.read_bytes())
    modules = [os.path.abspath(name) if name.endswith(".py") else name for name in options.custom_objects]
    try:
        worker.call("from_keras:load_and_save", link, folder, options.allow_code, modules, os.getcwd(), options=options)
    except InputError as error:
        raise InputError(
            f"{path} is {what} that cannot be loaded: {str(error).replace(str(link), str(path))}"
        ) from None
    finally:
        if options.allow_code or modules:
            worker.close()  # so that the model's code leaves nothing behind for the next one


def load_and_save(path: Path, folder: Path, allow_code: bool, modules: Sequence[str], current: str) -> None:
    """The worker's side of `export_file`."""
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
    save(keras, model, str(folder))


def _describe(path: Path) -> tuple[str, Any]:
    """The version of Keras that saved a file, and the model's configuration."""
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            about = json.loads(archive.read("metadata.json")) if "metadata.json" in archive.namelist() else {}
            return str(about.get("keras_version", "3")), json.loads(archive.read("config.json"))
    with importlib.import_module("h5py").File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise InputError("it holds weights but no model. Build the model, load them, and call optihost.export().")
        version = file.attrs.get("keras_version", "2")
        return version.decode() if isinstance(version, bytes) else str(version), json.loads(file.attrs["model_config"])


def _contents(module: str) -> dict[str, Any]:
    """The classes and functions of a file or a module."""
    names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    return {name: each for name, each in names.items() if callable(each)}


def save(keras: Any, model: Any, folder: str, input_signature: Any = None) -> None:
    """Write a model of the package `keras`, which is Keras 3 or tf-keras, as a SavedModel for serving."""
    if not model.built:
        raise InputError("this Keras model has no weights yet. Call it or build it first.")
    try:
        # Keras announces the folder, which is only a temporary one.
        with contextlib.redirect_stdout(io.StringIO()):
            if input_signature is None and hasattr(model, "export"):
                model.export(folder)
            else:
                archive = keras.export.ExportArchive()
                archive.track(model)
                archive.add_endpoint("serve", model.__call__, input_signature=input_signature)
                archive.write_out(folder)
    except ValueError as error:
        raise InputError(f"Keras cannot export this model: {error}") from error
