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
    names = Path(options.labels).read_text(encoding="utf-8").splitlines()
    for signature in model.signatures.values():
        [image], [scores], build = signature.inputs.values(), signature.outputs.values(), signature.build
        _, height, width, channels = image.declared_shape or ()

        jpeg = build.Placeholder(dtype=optihost.DType.string, shape=(), name="jpeg")
        pixels = build.ExpandDims(build.DecodeJpeg(jpeg, channels=channels), 0)
        resized = build.ResizeBilinear(pixels, [height, width], half_pixel_centers=True)
        graph.reroute(image, build.Mul(resized, options.scale))
        signature.inputs = {"jpeg": jpeg}

        best, classes = build.node("TopKV2", scores, min(options.top, len(names))).outputs
        signature.outputs = {"labels": build.GatherV2(build.constant(names), classes, 0), "scores": best}
