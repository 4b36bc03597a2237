"""What `optihost tune` tries beside the default optimizers. The likeliest gains come first, in case time runs out."""

from collections.abc import Iterator

from optihost import Alternative, Graph, Item, Phase, Preference, Report

from .schedule import SCHEDULE
from .targets import use_onednn

_NEEDS_ONEDNN = "an x86 build of TensorFlow with oneDNN"
_NEEDS_XLA = "XLA, which TensorFlow Serving has only with --xla_cpu_compilation_enabled"
_FOR_SPEED_ALONE = {
    name
    for each in SCHEDULE
    for *_, folder, name in [str(each.module).split(".")]
    if each.phase in (Phase.LOWER, Phase.FINISH) and folder in ("batching", "layout", "linear", "recurrent")
}
"""The optimizers that pick among equally simple forms, by what is usually fastest."""


def offer(graph: Graph, item: Item, report: Report) -> Iterator[Alternative]:
    if item.profile.wants(Preference.CPU_KERNELS) and not item.trainable:
        yield from _onednn(graph, report)
        yield from _xla(report)
        if item.has_samples:
            yield Alternative("8-bit arithmetic", enable=["int8_arithmetic"], lossy=True, needs=_NEEDS_ONEDNN, order=90)
    changed = dict.fromkeys(record.name for record in report.passes if record.status == "changed")
    for name in changed:
        if name in _FOR_SPEED_ALONE:
            yield Alternative(f"without {name}", disable=[name], order=600)
    yield Alternative("fast math", options={"fast_math": True}, lossy=True, order=400)
    for dtype, order in (("bfloat16", 410), ("float16", 700)):
        settings = {"mixed_precision.dtype": dtype}
        yield Alternative(f"{dtype} precision", enable=["mixed_precision"], settings=settings, lossy=True, order=order)
    if len(graph.rows("ReadVariableOp")):
        yield Alternative("weights as constants", options={"weights": "graph"}, order=500)


def _was_named(optimizer: str, report: Report) -> bool:
    return any(record.name == optimizer for record in report.passes)


def _onednn(graph: Graph, report: Report) -> Iterator[Alternative]:
    for order, (kind, ops) in enumerate(use_onednn.KINDS.items(), 100):
        if len(graph.rows(*ops)) or _was_named("use_onednn", report):
            settings = {"use_onednn.kinds": [kind]}
            name = f"oneDNN for {kind.replace('_', ' ')}"
            yield Alternative(name, enable=["use_onednn"], settings=settings, needs=_NEEDS_ONEDNN, order=order)


def _xla(report: Report) -> Iterator[Alternative]:
    """A stock server refuses to compile with XLA, so it is tried only if the user has named it."""
    if not _was_named("compile_xla", report):
        return
    for kind, order in (("loops", 50), ("small_ops", 200)):
        settings = {"compile_xla.regions": [kind], "compile_xla.fixed_shapes": False}
        name = f"XLA for {kind.replace('_', ' ')}"
        yield Alternative(name, enable=["compile_xla"], settings=settings, needs=_NEEDS_XLA, order=order)
