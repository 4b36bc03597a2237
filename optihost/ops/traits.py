"""The kinds of op that passes ask about. Each family declares them beside its shape rules."""

import enum
import functools
from enum import auto


class Trait(enum.Flag):
    """Something that is true of an op. Where a question takes several traits it asks for all, and `A | B` for either.

    So `node.has(Trait.UNARY | Trait.BINARY, Trait.EXACT)` is true for Neg and Mul, and false for Exp. A trait such as
    SWITCH or CONCAT covers each variant of its op, such as RefSwitch or ConcatV2.
    """

    ELEMENTWISE = auto()
    """Each element of the output follows from the inputs' elements at the same place, after broadcasting."""
    UNARY = auto()
    """Elementwise, with one input."""
    BINARY = auto()
    """Elementwise, with two inputs that broadcast as in NumPy."""
    EXACT = auto()
    """Elementwise, and a real element gets the same bits wherever it stands and whether or not it is broadcast."""
    APPROXIMATE = auto()
    """Its vector code, and the scalar code that takes a tensor's last elements, may round differently."""
    COMPARISON = auto()
    COMMUTATIVE = auto()
    """Its two inputs may change places, unless they are strings or complex."""
    ACTIVATION = auto()
    INCREASING = auto()
    """Unary, and a larger real number gives a larger result."""
    DECREASING = auto()
    ROUNDING = auto()
    """Unary, and gives whole numbers, which it leaves as they are."""

    LINEAR = auto()
    """Each channel of its output is a weighted sum of its input's elements, perhaps with a shift."""
    PRODUCT = auto()
    """A matrix product of two inputs over their last two axes, with a flag to transpose each."""
    CONVOLUTION = auto()
    """It slides a filter, its second input, over its first."""
    POOL = auto()
    BATCH_NORM = auto()
    FUSED = auto()
    """A product or a convolution together with the ops after it."""
    REDUCTION = auto()
    """It combines its first input along the axes in its second, has `keep_dims`, and leaves a lone element as it is."""

    MOVES_DATA = auto()
    """It copies, drops or rearranges elements, and does no arithmetic on them."""
    IDENTITY = auto()
    """Its output has the value of its only input."""
    RESHAPE = auto()
    """It gives the elements of its first input, in their order, under another shape."""
    PAD = auto()
    MEASURES = auto()
    """It looks only at its inputs' shapes."""
    DEBUG = auto()
    """It checks, prints or records its first input, and hands that on."""
    STOPS_GRADIENT = auto()
    """It has no gradient, though it takes and gives floats."""
    SWITCH = auto()
    MERGE = auto()
    VARIABLE = auto()

    CAN_RAISE = auto()
    """It raises for some values or shapes of its inputs. Every op has this until it is known not to."""
    SHARES_MEMORY = auto()
    """An output may be an input's memory. Every op has this until it is known not to."""

    ADD = auto()
    """Add or AddV2."""
    SELECT = auto()
    """Select or SelectV2, which broadcast differently."""
    SLICE = auto()
    """Slice or StridedSlice."""
    CONCAT = auto()
    SPLIT = auto()
    TRANSPOSE = auto()
    """Transpose or ConjugateTranspose."""
    TRANSPOSED_CONVOLUTION = auto()
    """The gradient of a convolution for its input. It takes the result's sizes, a filter and then the data."""

    WHILE = auto()
    CONDITIONAL = auto()
    """An If or a Case: it calls one of several functions."""
    ROUTES = auto()
    """It is a part of a v1 branch or loop: Switch, Merge, Enter, Exit, NextIteration, LoopCond or ControlTrigger."""
    ENTER = auto()
    NEXT_ITERATION = auto()
    EXIT = auto()
    FORWARDS = auto()
    """It is a Switch, a Merge, an Enter, an Exit or a NextIteration: it passes a tensor on unchanged, or not at all."""
    PLACEHOLDER = auto()
    """It has a value only if it is fed. PlaceholderWithDefault is not one."""


NO_TRAITS = Trait(0)
CAREFUL = Trait.CAN_RAISE | Trait.SHARES_MEMORY
"""What is assumed of an op that nobody has vouched for."""


@functools.cache
def with_implied(traits: Trait) -> Trait:
    """These traits, and the wider ones that follow from them."""
    for narrow, wide in (
        (Trait.ACTIVATION | Trait.INCREASING | Trait.DECREASING | Trait.ROUNDING, Trait.UNARY),
        (Trait.COMPARISON, Trait.BINARY),
        (Trait.UNARY | Trait.BINARY | Trait.EXACT, Trait.ELEMENTWISE),
        (Trait.PRODUCT | Trait.CONVOLUTION, Trait.LINEAR),
        (Trait.IDENTITY | Trait.RESHAPE | Trait.PAD, Trait.MOVES_DATA),
        (Trait.SWITCH | Trait.MERGE | Trait.ENTER | Trait.EXIT | Trait.NEXT_ITERATION, Trait.FORWARDS),
    ):
        if traits & narrow:
            traits |= wide
    return traits


def satisfies(traits: Trait, wanted: tuple[Trait, ...]) -> bool:
    """Whether `traits` has one of each of the wanted alternatives."""
    for alternatives in wanted:  # noqa: SIM110 (rules ask this often, and a generator takes twice as long)
        if not traits._value_ & alternatives._value_:
            return False
    return True
