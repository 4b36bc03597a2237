"""Compute convolutions and products in 8 bits: in stock x86 TensorFlow, in an .onnx file or in a .tflite file.

The samples of `--verify-inputs` calibrate it, unless the model was trained with ranges of its own. The most sensitive
layers stay in float, so that the error on other samples is within `--tolerance`. If the result would be slower than float
on this processor, all of it stays in float. A converted file is quantized by its runtime's own tools, so its graph
stays as it is.

Flags: --target onnx --verify-inputs samples.npz
Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = Relu(x)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    y = Relu(x)
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from optihost import Graph, InputError, Item, Preference, Quantization, composites

from ..reading.cpu import cpu_nodes
from ._int8_kernels import Rewriter
from ._int8_layers import MARKS, Survey
from .use_onednn import KINDS, name_kernels


@dataclass(frozen=True)
class Options:
    exclude: tuple[str, ...] = ()
    """Glob patterns for the names of layers that stay in float."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    if not item.has_samples and not len(graph.rows(*MARKS, "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")):
        raise InputError("it needs sample inputs. Give 32 or more with --verify-inputs FILE.")
    if item.target in ("onnx", "tflite"):
        return
    if not item.profile.wants(Preference.CPU_KERNELS) or item.trainable or item.device_types != {"CPU"}:
        raise InputError("it needs --target serving and a model for CPUs alone, or an .onnx or a .tflite file to write")
    survey = Survey(graph, item)
    rewrite = functools.partial(_rewrite, survey)
    ways = [Quantization(name, layers, unsuited, rewrite) for name, layers, unsuited in survey.ways()]
    item.quantize(ways, options.exclude)


def _rewrite(survey: Survey, graph: Graph, item: Item, chosen: Collection[str]) -> None:
    Rewriter(survey, graph, item, chosen).run()
    # A NaN does not survive 8 bits, so the kernels that differ for one may run too.
    name_kernels(graph, item, KINDS, fast_math=True)
    for gelu in map(composites.Gelu.around, cpu_nodes(graph, item, "Erfc")):
        if gelu and gelu.is_private:
            # Erfc is ten times as slow as Erf, for digits that 8 bits do not have.
            with graph.edit("int8_layer", gelu.output.node) as edit:
                build = edit.build
                gate = build.AddV2(build.Mul(build.Erf(build.Mul(gelu.x, 0.5**0.5)), 0.5), 0.5)
                edit.replace(gelu.output.node, build.Mul(gelu.x, gate))
