"""Compute spectrograms and MFCCs in real arithmetic, for audio of any length, since the converters lack complex numbers.

A Fourier transform of a fixed length becomes a product with a matrix, or two steps of smaller ones if it is long. TFLite
keeps an RFFT whose length is a power of two. AudioSpectrogram and Mfcc become the steps that they stand for.

Flags: --target onnx
Before:
    x = Placeholder(dtype=float32, shape=<?, 4>)
    spectrum = RFFT(x, [4])
    y = Real(spectrum)
After:
    x = Placeholder(dtype=float32, shape=<?, 4>)
    y = MatMul(x, float32[4, 3]{1, 1, 1, 1, 0, -1, 1, -1, 1, 1, 0, -1})
"""

import contextlib

import numpy as np

from optihost import Array, Builder, DType, Graph, Item, Node, Value
from optihost.patterns import const, op, rule, rules, var

from ._complex import NotReal, Parts, Splitter, has_builtin
from ._windows import size_of, window_count, window_places

_LEAST_ENERGY = 1e-12
"""Mfcc takes the logarithm of no less."""


@rule(op.AudioSpectrogram(var.x))
def spectrogram(build: Builder, root: Node, x: Value) -> Value | None:
    """The samples come with their channels last, and the frames have them first."""
    size, stride = root.attrs["window_size"], root.attrs["stride"]
    if size < 2 or stride < 1 or len(x.shape or ()) != 2:
        return None
    length = 1 << (size - 1).bit_length()
    places = window_places(build, window_count(build, size_of(build, x, 0), size, stride), size, stride)
    hann = (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)).astype(np.float32)
    frames = build.GatherV2(build.Transpose(x, [1, 0]), places, 1) * hann
    magnitudes = build.ComplexAbs(build.RFFT(build.Pad(frames, [[0, 0], [0, 0], [0, length - size]]), [length]))
    return build.Square(magnitudes) if root.attrs["magnitude_squared"] else magnitudes


@rule(op.Mfcc(var.power, const.rate))
def mfcc(build: Builder, root: Node, power: Value, rate: Array) -> Value | None:
    """Triangles that are evenly spaced in mels add up the magnitudes. A cosine transform of their logarithms follows."""
    low, high = root.attrs["lower_frequency_limit"], root.attrs["upper_frequency_limit"]
    bands, count = root.attrs["filterbank_channel_count"], root.attrs["dct_coefficient_count"]
    bins = power.shape[2] if power.shape and len(power.shape) == 3 else None
    if not (isinstance(bins, int) and bins > 1 and rate.shape == () and 0 <= low < high and 0 < count <= bands):
        return None
    width, places = int(rate) / 2 / (bins - 1), np.arange(bins)
    if width <= 0 or int(high / width) >= bins:
        return None
    peaks, spacing = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, retstep=True)
    bank = np.maximum(0, 1 - np.abs(np.log1p(places * width / 700)[:, None] - peaks[1:-1]) / spacing)
    bank[(places < int(1.5 + low / width)) | (places > int(high / width))] = 0
    cosines = np.sqrt(2 / bands) * np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands)
    energies = build.BatchMatMulV2(build.Sqrt(power), bank.astype(np.float32))
    return build.BatchMatMulV2(build.Log(build.Maximum(energies, _LEAST_ENERGY)), cosines.astype(np.float32))


_apply_rules = rules(spectrogram, mfcc)
_MAGNITUDE = op.ComplexAbs(var.z).shared()
_POWER = op.Square(_MAGNITUDE) | _MAGNITUDE**2


def _magnitude(build: Builder, z: Parts) -> Value:
    """The root of the summed squares would overflow."""
    sizes = [build.Abs(each) for each in z]
    larger = build.Maximum(*sizes)
    ratio = build.Minimum(*sizes) / build.Maximum(larger, np.finfo(larger.dtype.numpy).tiny)
    return larger * build.Sqrt(ratio * ratio + 1.0)


def _in_real_arithmetic(node: Node, z: Value, item: Item) -> None:
    """`node` makes something real of `z`."""
    is_tflite = item.target == "tflite"
    is_builtin = is_tflite and has_builtin(z.node) and node.op != "IRFFT"
    if z.dtype not in (DType.complex64, DType.complex128) or not node.is_pure or is_builtin:
        return
    with contextlib.suppress(NotReal), node.graph.edit("real_arithmetic", node) as edit:
        build = edit.build
        splitter = Splitter(build, keeps_builtins=is_tflite)
        match node.op:
            case "IRFFT":
                edit.replace(node, splitter.signal(node))
            case "Real" | "Imag":
                edit.replace(node, splitter.parts(z)[node.op == "Imag"])
            case "Shape":
                edit.replace(node, build.Shape(splitter.parts(z).real, out_type=node.output.dtype))
            case "ComplexAbs":
                edit.replace(node, _magnitude(build, splitter.parts(z)))
            case _:
                edit.replace(node, splitter.parts(z).power())


def optihost_optimize(graph: Graph, item: Item) -> None:
    _apply_rules(graph, item, None)
    for match in _POWER.find(graph):
        _in_real_arithmetic(match.root, match["z"], item)
    for node in sorted(graph.nodes("Real", "Imag", "ComplexAbs", "IRFFT", "Shape"), key=lambda node: node.position):
        if node.is_alive:
            _in_real_arithmetic(node, node.inputs[0], item)
