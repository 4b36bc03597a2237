"""An .onnx file in ONNX Runtime."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats.tensors import Array
from optihost.runtimes import Arrays, Dims, Refusal

CHANNELS_FIRST = "optihost.channels_first"
"""The key in a file's metadata that lists the inputs and outputs whose last axis has moved to second place."""

_FATAL_ONLY = 4


def channels_first_order(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def load(path: Path, threads: int | None = None) -> "OnnxProgram":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read as the library starts
    try:
        import onnxruntime
    except ImportError:
        raise InputError("running an ONNX model needs ONNX Runtime. Run: pip install 'optihost[onnx]'") from None
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = threads or 0
    try:
        return OnnxProgram(onnxruntime.InferenceSession(str(path), settings, ["CPUExecutionProvider"]))
    except Exception as error:  # its exceptions have no common base
        raise Refusal(_reason(error).replace(str(path), path.name), False) from None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ")[:600]


class OnnxProgram:
    """It takes and gives tensors as the original model does, also where the file has their channels first."""

    runtime = "ONNX Runtime"
    signatures = ()

    def __init__(self, session: Any) -> None:
        self._session = session
        self._turned = set(json.loads(session.get_modelmeta().custom_metadata_map.get(CHANNELS_FIRST, "[]")))

    def inputs(self, signature: str | None) -> Mapping[str, Dims]:
        shapes = {}
        for each in self._session.get_inputs():
            sizes = [size if isinstance(size, int) and size >= 0 else None for size in each.shape]
            if each.name in self._turned:
                sizes = [*sizes[:1], *sizes[2:], *sizes[1:2]]
            shapes[each.name] = tuple(sizes) or None  # ONNX Runtime shows a scalar and an unknown rank alike
        return shapes

    def feeds(self, values: Mapping[str, Array]) -> Arrays:
        """The values as the file takes them."""
        arrays = {name: _to_text(np.asarray(value)) for name, value in values.items()}
        return arrays | {name: np.moveaxis(arrays[name], -1, 1) for name in self._turned.intersection(arrays)}

    def run(self, signature: str | None, values: Mapping[str, Array]) -> Arrays:
        try:
            results = self._session.run(None, self.feeds(values))
        except Exception as error:
            raise Refusal(_reason(error)) from None
        return {
            each.name: _to_bytes(np.moveaxis(result, 1, -1) if each.name in self._turned else np.asarray(result))
            for each, result in zip(self._session.get_outputs(), results, strict=True)
        }


def _to_text(array: Array) -> Array:
    """ONNX's strings are UTF-8 text, where TensorFlow's are bytes."""
    if array.dtype.kind not in "OS":
        return array
    return np.array([each.decode() if isinstance(each, bytes) else each for each in array.flat], object).reshape(
        array.shape
    )


def _to_bytes(array: Array) -> Array:
    if array.dtype.kind not in "OU":
        return array
    return np.array([each.encode() for each in array.flat], object).reshape(array.shape)
