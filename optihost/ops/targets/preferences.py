"""The ways of writing a computation on which readers disagree."""

import enum


class Preference(enum.Enum):
    """A way of writing a computation that some readers want. Ask for one with `item.profile.wants`."""

    CPU_KERNELS = enum.auto()
    """Whatever TensorFlow's own CPU kernels run fastest, such as an Einsum for a dense layer with leading axes."""
    FUSIBLE_LAYERS = enum.auto()
    """A bias and an activation stay directly after their product or convolution, where the reader fuses them."""
    BROADCAST_PRODUCTS = enum.auto()
    """A dense layer with leading axes is one BatchMatMulV2, with no reshapes around it."""
    PLAIN_PRODUCTS = enum.auto()
    """A transpose is not moved into the left operand of a product, or into the equation of an Einsum."""
    QUANTIZERS = enum.auto()
    """An op that quantizes a weight is not folded, because the reader learns the weight's range from it."""
    ERFC_GELU = enum.auto()
    """An exact GELU is written as Keras exports it, with Neg and Erfc."""
    EXPORTED_CONTROL_FLOW = enum.auto()
    """Recurrent layers and branches keep the structure that their exporter gave them, which the reader recognises."""
    EXPORTED_FRAMES = enum.auto()
    """A loop of Switch and Merge keeps all of its Enter nodes."""
    FUNCTIONAL_CONTROL_FLOW = enum.auto()
    """Loops and branches are While and If, not Switch and Merge."""
    LOOP_COUNTERS = enum.auto()
    """A While keeps the counter and the limit that `tf.while_loop` puts first, even if nothing uses them."""
    WEIGHTS_AS_LOOP_INPUTS = enum.auto()
    """A loop's weights stay among its inputs, where the reader looks for them to make a fused LSTM or GRU."""
    UNSHARED_BODIES = enum.auto()
    """No two loops or branches name the same function, because the reader rewrites a body in place."""
    FULL_CONSTANTS = enum.auto()
    """A constant stores every element, even if they are all the same."""
    INLINED_CALLS = enum.auto()
    """Every plain call is inlined, even one that is marked for XLA."""
