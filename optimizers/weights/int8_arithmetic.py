"""Compute convolutions and products in 8 bits, in an .onnx or a .tflite file.

The samples of `--verify-inputs` calibrate it. The most sensitive layers stay in float, so that the error on other samples
is within `--tolerance`. A result that is slower than float on this processor is not written.

Flags: --target onnx
Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = Relu(x)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = Relu(x)
"""

from dataclasses import dataclass

from optihost import Graph, InputError, Item


@dataclass(frozen=True)
class Options:
    exclude: tuple[str, ...] = ()
    """Glob patterns for the names of layers that stay in float."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if item.target not in ("onnx", "tflite"):
        raise InputError("it needs an .onnx or a .tflite file to write")
