"""A .tflite file in LiteRT, or in the same interpreter as TensorFlow ships it."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from optihost.io.formats import files
from optihost.io.formats.tensors import Array
from optihost.pipeline.workers.importing import no_stderr
from optihost.pipeline.workers.process_state import no_warnings
from optihost.runtimes import Arrays, Dims, Refusal, as_array
from optihost.runtimes.tensorflow import runtime


def load(path: Path, threads: int | None = None) -> "LiteProgram":
    if importlib.util.find_spec("ai_edge_litert"):
        interpreter = importlib.import_module("ai_edge_litert.interpreter").Interpreter
    else:
        interpreter = runtime.tensorflow().lite.Interpreter
    content = bytes(files.read(path))
    with _refusals(depends_on_inputs=False), no_warnings():
        return LiteProgram(interpreter(model_content=content, num_threads=threads))


@contextlib.contextmanager
def _refusals(*, depends_on_inputs: bool) -> Iterator[None]:
    try:
        with no_stderr():  # the interpreter announces its delegate there
            yield
    except (ValueError, RuntimeError) as error:
        raise Refusal(" ".join(str(error).split())[:600], depends_on_inputs) from None


def _in_steps(value: Array, details: Any) -> Array:
    """A float for an input that takes 8 bits, and a single text as the interpreter needs it."""
    array, (step, zero) = np.asarray(value), details["quantization"] if details else (0, 0)
    if not array.ndim and array.dtype.kind in "OU":  # it copies a scalar's memory, which would hold a pointer
        text = item.encode() if isinstance(item := array.item(), str) else item
        return np.ndarray((), f"S{len(text)}", text)
    if not step or array.dtype.kind != "f" or np.dtype(details["dtype"]).kind == "f":
        return array
    limits = np.iinfo(details["dtype"])
    return np.asarray(np.clip(np.rint(array / step) + zero, limits.min, limits.max), details["dtype"])


def _in_floats(value: Array, details: Any) -> Array:
    array, (step, zero) = as_array(value), details["quantization"]
    return (
        np.asarray((array.astype(np.float32) - zero) * step, np.float32) if step and array.dtype.kind in "iu" else array
    )


class LiteProgram:
    """It is called with floats and answers with them, also where the file's ends are in 8 bits."""

    runtime = "LiteRT"
    resets_state = False
    """Whether each call starts afresh, as the user of a fused LSTM has to arrange."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter, self._has_run = interpreter, False
        self.signatures = list(interpreter.get_signature_list())
        # An open size starts at 1, which may be too small for the model. Its kernels are then prepared at the first call.
        if all(size >= 0 for each in interpreter.get_input_details() for size in each["shape_signature"]):
            interpreter.allocate_tensors()

    def _details(self, signature: str | None) -> dict[str, Any]:
        if signature is None:
            return {each["name"]: each for each in self._interpreter.get_input_details()}
        return dict(self._interpreter.get_signature_runner(signature).get_input_details())

    def inputs(self, signature: str | None) -> Mapping[str, Dims]:
        return {
            name: tuple(None if size < 0 else int(size) for size in each["shape_signature"]) or None
            for name, each in self._details(signature).items()
        }

    def _call(self, runner: Any, values: Arrays) -> Arrays:
        try:
            return dict(runner(**values))
        except ValueError as error:
            if "Invalid tensor size" not in str(error):  # the model has run, but Python cannot fetch an empty output
                raise
        return {name: self._fetch(each, runner._subgraph_index) for name, each in runner.get_output_details().items()}

    def _fetch(self, details: Any, subgraph: int = 0) -> Array:
        if 0 in details["shape"]:
            return np.empty(details["shape"], details["dtype"])
        return np.asarray(self._interpreter.get_tensor(details["index"], subgraph))

    def run(self, signature: str | None, values: Mapping[str, Array]) -> Arrays:
        interpreter = self._interpreter
        with _refusals(depends_on_inputs=True):
            if self._has_run and self.resets_state:
                interpreter.reset_all_variables()
            self._has_run = True
            if signature is not None:
                runner = interpreter.get_signature_runner(signature)
                inputs, outputs = runner.get_input_details(), runner.get_output_details()
                results = self._call(runner, {name: _in_steps(each, inputs.get(name)) for name, each in values.items()})
                return {name: _in_floats(result, outputs[name]) for name, result in results.items()}
            inputs = self._details(None)
            indices = {name: each["index"] for name, each in inputs.items()}
            for name, index in indices.items():
                interpreter.resize_tensor_input(index, np.shape(values[name]))
            interpreter.allocate_tensors()
            for name, index in indices.items():
                interpreter.set_tensor(index, _in_steps(values[name], inputs[name]))
            interpreter.invoke()
            return {each["name"]: _in_floats(self._fetch(each), each) for each in interpreter.get_output_details()}
