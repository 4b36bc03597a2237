"""Apply a layer's bias and activation before the reshape that follows its product or its convolution.

It does so where that reshape then meets another, as between two dense layers with leading axes, and for TensorFlow's CPU
kernels also after a 1-D convolution, which they can then fuse. No bit of any value changes.

Before:
    x = Placeholder(dtype=float32, shape=<6, 1>)
    product = MatMul(x, float32[1, 2]{1.0, 2.0})
    whole = Reshape(product, [2, 3, 2])
    biased = BiasAdd(whole, float32[2]{1.0, -1.0})
    y = Reshape(biased, [2, 6])
After:
    x = Placeholder(dtype=float32, shape=<6, 1>)
    product = MatMul(x, float32[1, 2]{1.0, 2.0})
    biased = BiasAdd(product, float32[2]{1.0, -1.0})
    whole = Reshape(biased, [2, 3, 2])
    y = Reshape(whole, [2, 6])
"""

from optihost import Graph, Item, Node, Preference, Trait, shapes
from optihost.patterns import op, var

from ..reading.operands import sole_user

_MAX_NODES = 12
_PRODUCT = op.Reshape(op.MatMul(...), var._)
_CONVOLUTION = op.Squeeze(op.Conv2D(..., data_format="NHWC"))


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.profile.wants(Preference.BROADCAST_PRODUCTS):
        return  # the converters know a layer as it was exported
    # For TensorFlow's kernels a dense layer loses its reshapes altogether.
    fuses = item.profile.wants(Preference.CPU_KERNELS)
    matches = (_CONVOLUTION if fuses else _PRODUCT).find(graph)
    for reshape in graph.worklist("reshapes", [match.root for match in matches]):
        tail = _tail(reshape) if reshape.is_alive else []
        if tail and (fuses or ((user := sole_user(tail[-1])) and user.has(Trait.RESHAPE))):
            build, moved = graph.builder(tail[-1]), {reshape.output: reshape.inputs[0]}
            for node in tail:
                moved[node.output] = build.copy(node, [moved.get(each, each) for each in node.inputs]).output
            last = moved[tail[-1].output]  # a cast or a comparison has another type than the reshape had
            result = build.copy(reshape, [last, *reshape.inputs[1:]], T=last.dtype)
            graph.replace(tail[-1], result, rule="past_activation")
            build.discard()


def _tail(reshape: Node) -> list[Node]:
    """The most nodes after a reshape that do not care for its shape, and of which only the last is used elsewhere."""
    inside, count, unread = [reshape], 1, reshape.use_count
    while len(inside) <= _MAX_NODES and 0 < unread <= _MAX_NODES:
        users = (user for node in inside for user in node.users if user not in inside)
        user = next((user for user in users if _ignores_shape(user, inside)), None)
        if user is None:
            break
        unread += user.use_count - sum(value.node in inside for value in user.inputs)
        inside.append(user)
        count = len(inside) if unread == user.use_count else count
    return inside[1:count]


def _ignores_shape(node: Node, inside: list[Node]) -> bool:
    others = [value for value in node.inputs if value.node not in inside]
    if node.op != "BiasAdd":
        return (
            node.is_pure
            and node.has(Trait.ELEMENTWISE)
            and all(each.tensor is not None and shapes.fits(each, ()) for each in others)
        )
    before, after = inside[0].inputs[0].shape or (), inside[0].output.shape or ()
    is_last = node.is_pure and node.attrs["data_format"] == "NHWC" and 2 <= len(after) <= 5
    return is_last and others == node.inputs[1:] and shapes.same(before[-1:], after[-1:])
