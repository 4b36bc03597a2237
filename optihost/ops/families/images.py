"""Ops that resize, decode or search images, and their counterparts for sound."""

from optihost.ops.facts import Fact, Shape
from optihost.ops.registry import Attrs, keeps_shape, shape_rule
from optihost.ops.sizes import listed_exactly, ranked


@shape_rule("ResizeArea", "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor", "ScaleAndTranslate")
def _resized_shape(attrs: Attrs, images: Fact, size: Fact, *_: Fact) -> Shape:
    shape = ranked(images, 4)
    return (shape[0], *listed_exactly(size, 2), shape[3])


@shape_rule("CropAndResize")
def _crops_shape(attrs: Attrs, images: Fact, boxes: Fact, indices: Fact, size: Fact) -> Shape:
    # With no boxes, the kernel takes empty tensors of any shape.
    count = boxes.shape[0] if boxes.shape and boxes.shape[1:] == (4,) else None
    return (count, *listed_exactly(size, 2), ranked(images, 4)[3])


keeps_shape("AdjustContrastv2", "AdjustHue", "AdjustSaturation", "HSVToRGB", "RGBToHSV")


@shape_rule("DecodeJpeg", "DecodePng")
def _decoded_shape(attrs: Attrs, contents: Fact) -> Shape:
    # Either op decodes any format, and gives a GIF three channels whatever was asked for.
    return (None, None, 3 if attrs["channels"] == 3 else None)


@shape_rule("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3")
def _selected_shape(attrs: Attrs, *_: Fact) -> Shape:
    return (None,)


@shape_rule("DecodeWav")
def _wav_shapes(attrs: Attrs, contents: Fact) -> list[Shape]:
    return [tuple([attrs[name] if attrs[name] >= 0 else None for name in ("desired_samples", "desired_channels")]), ()]


@shape_rule("AudioSpectrogram")
def _spectrogram_shape(attrs: Attrs, samples: Fact) -> Shape:
    (length, channels), window = ranked(samples, 2), attrs["window_size"]
    slices = max(0, 1 + (length - window) // attrs["stride"]) if isinstance(length, int) else None
    return (channels, slices, 1 + (1 << (window - 1).bit_length()) // 2)


@shape_rule("RFFT")
def _real_spectrum_shape(attrs: Attrs, signal: Fact, lengths: Fact) -> Shape:
    [length] = listed_exactly(lengths, 1)
    bins = length // 2 + 1 if isinstance(length, int) and length > 0 else None
    return (*signal.shape[:-1], bins) if signal.shape else None


@shape_rule("IRFFT")
def _real_signal_shape(attrs: Attrs, spectrum: Fact, lengths: Fact) -> Shape:
    [length] = listed_exactly(lengths, 1)
    return (
        (*spectrum.shape[:-1], length if isinstance(length, int) and length > 0 else None) if spectrum.shape else None
    )


keeps_shape("FFT", "IFFT")


@shape_rule("Mfcc")
def _mfcc_shape(attrs: Attrs, spectrogram: Fact, rate: Fact) -> Shape:
    return (*ranked(spectrogram, 3)[:2], attrs["dct_coefficient_count"])
