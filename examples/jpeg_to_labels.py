"""Have an image classifier take the bytes of a JPEG file, and give its best labels with their scores."""

from dataclasses import dataclass
from pathlib import Path

import optihost


@dataclass(frozen=True)
class Options:
    labels: str = "labels.txt"  # a file with the name of each class on a line
    top: int = 5
    scale: float = 1.0  # what the model wants the pixels, from 0 to 255, multiplied by


def optihost_describe() -> optihost.Optimizer:
    return optihost.Optimizer(options=Options)


def optihost_optimize(graph: optihost.Graph, model: optihost.ModelEditor, options: Options) -> None:
    names = Path(options.labels).read_text(encoding="utf-8-sig").rstrip().splitlines()
    for signature in model.signatures.values():
        [image], [scores], build = signature.inputs.values(), signature.outputs.values(), signature.build
        batch, height, width, channels = image.declared_shape or ()
        if batch not in (None, 1) or None in (height, width) or channels not in (1, 3) or not image.dtype.is_float:
            raise ValueError(f"it needs float images of one size, channels last: {image.dtype} {image.declared_shape}")
        if (shape := model.shapes([scores])[scores] or ())[1:] != (len(names),):  # one line more would shift them all
            raise ValueError(f"{options.labels} has {len(names)} labels, but the scores have the shape {shape}")

        jpeg = build.Placeholder(dtype=optihost.DType.string, shape=(), name="jpeg")
        pixels = build.ExpandDims(build.DecodeJpeg(jpeg, channels=channels), 0)
        resized = build.ResizeBilinear(pixels, [height, width], half_pixel_centers=True)
        graph.reroute(image, build.Mul(resized, options.scale))
        signature.inputs = {"jpeg": jpeg}

        best, classes = build.node("TopKV2", scores, min(options.top, len(names))).outputs
        signature.outputs = {"labels": build.GatherV2(build.constant(names), classes, 0), "scores": best}
