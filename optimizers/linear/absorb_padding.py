"""Let a convolution do the zero padding that a Pad before it does.

The padding becomes SAME where that is provably equal. Otherwise it becomes EXPLICIT for the targets `tensorflow` and
`onnx`, and stays a Pad for the others, whose importers may not read that, and where TensorFlow would be slower.

Before:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 1>)
    padded = Pad(x, int32[4, 2]{0, 0, 0, 1, 0, 1, 0, 0})
    y = Conv2D(padded, float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="VALID")
After:
    x = Placeholder(dtype=float32, shape=<?, 8, 8, 1>)
    y = Conv2D(x, float32[2, 2, 1, 1]{1.0, 2.0, 3.0, 4.0}, strides=[1, 1, 1, 1], padding="SAME")
"""

from typing import Any

from optihost import Builder, Item, Node, Preference, Trait, Value
from optihost.patterns import const, op, rule, rules, var

from ._padding import Pairs, has_finite_weights, own_padding, read_pairs, spans

_FEW_CHANNELS = 8
_ZERO_PAD = op.Pad(var.x, var.amounts) | op.PadV2(var.x, var.amounts, const._.where(lambda c: c.shape == () and c == 0))


@rule(op(Trait.CONVOLUTION)(_ZERO_PAD, var.weights))
def pad_into_convolution(
    build: Builder, root: Node, item: Item, x: Value, amounts: Value, weights: Value
) -> Node | None:
    """Padding with zeros and then convolving is convolving with that much more padding."""
    covered = spans(root)
    if covered is None or (root.op != "Conv2D" and max(root.attrs["dilations"]) > 1):
        return None  # the other ops' CPU kernels ignore dilations, or refuse them
    added, own = read_pairs(amounts, len(covered)), own_padding(root, covered)
    layout, strides = root.attrs["data_format"], root.attrs["strides"]
    if added is None or own is None or any(any(added[layout.index(axis)]) for axis in "NC"):
        return None
    total: Pairs = [(one[0] + other[0], one[1] + other[1]) for one, other in zip(added, own, strict=True)]
    sizes = x.shape or (None,) * len(covered)
    if len(sizes) != len(covered) or not has_finite_weights(root):
        return None
    axes = list(zip(sizes, covered, strides, total, strict=True))
    # Where the windows leave pixels over, SAME comes to a negative padding, which Conv3D's kernel does not clamp at zero.
    is_sound = root.op != "Conv3D" or all(_covers(size, span, stride) for size, span, stride, _ in axes)
    if is_sound and all(_is_same(*axis) for axis in axes):
        cleared: dict[str, Any] = {"explicit_paddings": []} if root.attrs.get("explicit_paddings") else {}
        return build.copy(root, [x, weights], padding="SAME", **cleared)
    # With few channels, TensorFlow's checks for the border cost more than the padded copy.
    is_narrow = root.op == "Conv2D" and (weights.fact.static_shape or (0, 0))[-2] < _FEW_CHANNELS
    if root.op == "Conv3D" or (is_narrow and item.profile.wants(Preference.CPU_KERNELS)):
        return None
    # Kernels do not expect windows that lie wholly in the padding, or an output for an empty input.
    for size, span, _, pair in axes:
        if max(pair) >= span or (sum(pair) >= span and not (isinstance(size, int) and size > 0)):
            return None
    return build.copy(root, [x, weights], padding="EXPLICIT", explicit_paddings=[n for pair in total for n in pair])


def _covers(size: object, span: int, stride: int) -> bool:
    """Whether the last window that SAME places reaches the end of an axis."""
    return span >= stride or (isinstance(size, int) and (size - 1) % stride < span)


def _is_same(size: object, span: int, stride: int, pair: tuple[int, int]) -> bool:
    """Whether SAME puts the windows in the same places along one axis, and as many of them."""
    if stride == 1 or span == 1:
        return pair == ((span - 1) // 2, span // 2)
    if not isinstance(size, int) or size < 1:
        return False
    count = -(-size // stride)
    needed = max((count - 1) * stride + span - size, 0)
    return pair[0] == needed // 2 and (size + sum(pair) - span) // stride + 1 == count


optihost_optimize = rules(pad_into_convolution)
