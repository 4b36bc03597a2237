"""Warn of the ops that the target's reader will reject, or that have no CPU kernel. It changes nothing.

A model that the reader would take, and then give wrong results for, is refused.

Before:
    x = Placeholder(dtype=float32)
    y = Lgamma(x)
After:
    x = Placeholder(dtype=float32)
    y = Lgamma(x)
"""

from collections.abc import Callable

from optihost import DType, Graph, InputError, Item, Node, Preference, Trait, composites, op_info

from ..reading.cpu import CpuKernels
from ..reading.forms import nodes_by_form

_ONLY_IN_V1_LOOPS = ("Enter", "Exit", "LoopCond", "NextIteration", "TensorArray")
_LACKS = {
    "onnx": "tf2onnx cannot convert {op} ({where}), though it may exit as if it had.",
    "tflite": "TFLite has no builtin for {op} ({where}). Convert with tf.lite.OpsSet.SELECT_TF_OPS, or replace it.",
    "tfjs": "TensorFlow.js has no {op} ({where}). Replace it, or register it with tf.registerOp.",
    "opencv": "OpenCV has no layer for {op} ({where}). Pin the inputs with --input-shape, or cut the model before it.",
}


def _where(nodes: list[Node]) -> str:
    return f"node {nodes[0].name!r}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")


def _kinds(graph: Graph, is_lacking: Callable[[Node], object]) -> list[list[Node]]:
    """The nodes that a reader lacks, by op and type."""
    kinds: dict[object, list[Node]] = {}
    for node in nodes_by_form(graph, lambda node: node.op not in graph.functions and is_lacking(node)):
        kinds.setdefault((node.op, node.attrs.get("T")), []).append(node)
    return list(kinds.values())


def _named(kind: Node, with_type: bool) -> str:
    return f"{kind.op!r} in {kind.attrs['T']}" if with_type and "T" in kind.attrs else repr(kind.op)


def _check_cpu_kernels(graph: Graph, item: Item) -> None:
    def is_lacking(node: Node) -> bool:
        # XLA's and oneDNN's kernels are registered by the builds that have them.
        is_stock = not node.op.startswith(("Xla", "_")) and graph.signature(node.op) is not None
        return is_stock and not op_info(node.op).runs_on_cpu(**node.attrs)

    kernels = CpuKernels(graph, item)
    for kind in _kinds(graph, is_lacking):
        if nodes := list(filter(kernels.run, kind)):
            op = _named(nodes[0], bool(op_info(nodes[0].op).cpu_kernels))
            item.warn(f"TensorFlow has no CPU kernel for {op} ({_where(nodes)}), so the model cannot run on a CPU.")


def _check_ops(graph: Graph, item: Item, message: str) -> None:
    profile, loops = item.profile, graph.nodes("LoopCond")
    if loops and profile.wants(Preference.EXPORTED_FRAMES):
        item.warn(
            f"{profile.reader} fails on most loops made of Switch and Merge ({_where(loops)}). "
            "Start from the SavedModel, or freeze with lower_control_flow=False."
        )

    def is_lacking(node: Node) -> bool:
        dtype = node.attrs.get("T")
        is_in_loop = loops and node.op.startswith(_ONLY_IN_V1_LOOPS)
        return not (is_in_loop or profile.reads(node.op, dtype if isinstance(dtype, DType) else None))

    for nodes in _kinds(graph, is_lacking):
        kind = nodes[0]
        if graph.signature(kind.op) is None:
            item.warn(f"{profile.reader} does not know the custom op {kind.op!r} ({_where(nodes)}).")
            continue
        if profile.wants(Preference.FUNCTIONAL_CONTROL_FLOW):  # the converters drop a node such as an Assert
            nodes = [node for node in nodes if node.use_count and node.outputs]
        if item.target == "tflite":  # its converter has a body of its own for a marked layer
            nodes = [node for node in nodes if not (node.function and "api_implements" in node.function.attrs)]
        if profile.wants(Preference.ERFC_GELU) and kind.op in ("Erf", "Erfc"):
            nodes = [node for node in nodes if not composites.Gelu.around(node)]
        if nodes:
            item.warn(
                message.format(reader=profile.reader, op=_named(kind, profile.reads(kind.op)), where=_where(nodes))
            )


def _check_mistakes(graph: Graph, item: Item) -> None:
    wrong: dict[tuple[str, str], list[Node]] = {}
    for node in graph.nodes():
        if when := item.profile.mistake(node):
            wrong.setdefault((node.op, when), []).append(node)
    for (op, when), nodes in wrong.items():
        item.warn(f"{item.profile.reader} gets {op!r} wrong {when} ({_where(nodes)}).")


def _check_lists(graph: Graph, item: Item) -> None:
    made = graph.nodes("TensorListReserve", "EmptyTensorList")
    if lists := [node for node in made if (sizes := node.inputs[0].fact.ints) is None or min(sizes, default=0) < 0]:
        item.warn(
            f"the TFLite converter needs a static shape for the elements of a tensor list ({_where(lists)}). "
            "Pin the inputs' sizes, the batch included, with --input-shape."
        )


def _check_inputs(graph: Graph, item: Item) -> None:
    def may_vary(node: Node) -> bool:
        signature = graph.signature(node.op)
        is_source = node.op == "PlaceholderWithDefault" or node.has(Trait.PLACEHOLDER)
        return is_source or signature is None or signature.is_stateful

    if constants := [graph[name] for name in item.feed if not any(map(may_vary, graph.upstream([graph[name]])))]:
        raise InputError(
            f"tf2onnx may ignore what is fed to a constant ({_where(constants)}), and give wrong results. "
            "Make it a placeholder with --input-shape, or write the .onnx file with -o."
        )


def _check_layers(graph: Graph, item: Item) -> None:
    if dilated := [node for node in graph.nodes("Conv2D", "DepthwiseConv2dNative") if max(node.attrs["dilations"]) > 1]:
        raise InputError(
            f"OpenCV ignores the dilations of a convolution ({_where(dilated)}), and would give wrong results. "
            "A Conv2D with a stride of 1 is rewritten if you pin its input's height and width with --input-shape."
        )
    if controlled := [node for node in graph.nodes() if node.control_inputs]:
        item.warn(
            f"OpenCV cannot read control edges ({_where(controlled)}). Add --enable strip_debug if they are for checks."
        )


def optihost_optimize(graph: Graph, item: Item) -> None:
    target = item.target
    if target == "tensorflow":
        _check_cpu_kernels(graph, item)
    elif target != "portable":
        _check_ops(graph, item, _LACKS.get(target, "{reader} has no {op} ({where})."))
    if target in ("onnx", "tflite"):
        _check_mistakes(graph, item)
    if target == "onnx":
        _check_inputs(graph, item)
    elif target == "tflite":
        _check_lists(graph, item)
    elif target == "opencv":
        _check_layers(graph, item)
