"""Add the bias of a grouped convolution with an op that TensorFlow does not fuse into it.

As it loads a model, TensorFlow fuses a Conv2D with the BiasAdd or the batch norm after it, and the fused CPU
kernel then refuses groups. Keras avoids that with its mark for XLA, and other exporters by their spelling.
Both may have gone by now.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 4>)
    grouped = Conv2D(x, float32[1, 1, 2, 2]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="SAME")
    y = BiasAdd(grouped, float32[2]{1.0, -1.0})
After:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 4>)
    grouped = Conv2D(x, float32[1, 1, 2, 2]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="SAME")
    y = AddV2(grouped, float32[2]{1.0, -1.0})
"""

from optihost import Graph, Item, Node, shapes


def optihost_optimize(graph: Graph, item: Item) -> None:
    for conv in filter(_is_grouped, graph.nodes("Conv2D")):
        squeezes = [user for user in conv.users if user.op == "Squeeze"]
        for node in (user for each in (conv, *squeezes) for user in each.users):
            if node.op == "BiasAdd" and node.is_pure and node.attrs["data_format"] == "NHWC":
                x, bias = node.inputs
                if shapes.same(bias.shape, (x.shape or ())[-1:]):
                    graph.become(node, "AddV2" if item.profile.allows("AddV2") else "Add", [x, bias], rule="plain_bias")
            elif node.op.startswith("FusedBatchNorm") and node.inputs[0].node == conv and _is_plain_norm(node):
                _spell_out(graph, node)


def _is_plain_norm(node: Node) -> bool:
    is_for_inference = not node.attrs["is_training"] and node.attrs["data_format"] == "NHWC"
    has_one_type = len({value.dtype for value in node.inputs}) == 1
    return is_for_inference and has_one_type and not any(each.users or each.is_fetched for each in node.outputs[1:])


def _spell_out(graph: Graph, norm: Node) -> None:
    x, scale, offset, mean, variance = norm.inputs
    with graph.edit("plain_norm", norm) as edit:
        factor = edit.build.Rsqrt(variance + norm.attrs["epsilon"]) * scale
        edit.replace(norm, [(x - mean) * factor + offset, *[None] * (len(norm.outputs) - 1)])


def _is_grouped(conv: Node) -> bool:
    if len(conv.inputs) != 2 or conv.attrs["data_format"] != "NHWC":
        return False
    sizes = (*(conv.inputs[0].shape or ())[3:4], *(conv.inputs[1].shape or ())[2:3])
    return len(sizes) == 2 and all(isinstance(size, int) for size in sizes) and sizes[0] != sizes[1]
