"""The nodes that keep a model from being converted, and the cut that would leave a part without them."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from optihost import composites
from optihost.io.formats.dtypes import HANDLES
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.models.freezing.reach import Reach
from optihost.ops.targets.profile import TargetProfile
from optihost.ops.traits import Trait

_TAKEN_IN_SOME_FORMS = frozenset(
    """AccumulateNV2 ApproximateEqual AvgPool3D BatchToSpace CheckNumericsV2 ClipByValue ConjugateTranspose Conv DeepCopy
    Dequantize Empty FusedBatchNormV2 GuaranteeConst InplaceUpdate LinSpace MatrixDiagV2 MatrixSetDiagV2 MaxPool3D MaxPoolV2
    Mod NonMaxSuppressionV3 Print QuantizeAndDequantizeV2 Rank SpaceToBatch SparseSoftmaxCrossEntropyWithLogits
    TensorStridedSliceUpdate XlaCallModule""".split()  # noqa: SIM905
)
"""A converter may write these with other ops, given the right shapes or constants. So it is left to say."""
_MOST_TENSORS = 6


def lacking(reach: Reach, profile: TargetProfile) -> list[Node]:
    """The nodes that the converter surely has to convert, and surely cannot."""
    graph = reach.graph
    if not (ops := {op for op in graph.op_counts() if not profile.reads(op)} - _TAKEN_IN_SOME_FORMS):
        return []
    needed = closure(reach.roots, _sources)
    return [
        node
        for node in reach.nodes(*ops)
        if node in needed and _only_computes(node) and _varies(node) and not composites.Gelu.around(node)
    ]


def _sources(node: Node) -> Iterator[Node]:
    """Where its values come from. A converter has its own code for a function that says what it implements."""
    yield from (value.node for value in node.inputs)
    for function in node.call.callees if node.call else ():
        if not any(name.endswith("_implements") for name in function.attrs):
            yield from (value.node for value in function.results)


def _only_computes(node: Node) -> bool:
    """Whether it is no part of control flow or state, which a converter recognises as a whole."""
    if node.called_functions or not node.inputs or node.op.startswith(("Ref", "TensorArray", "LoopCond")):
        return False
    is_structure = any(node.has(each) for each in (Trait.ENTER, Trait.EXIT, Trait.NEXT_ITERATION, Trait.MERGE))
    return not is_structure and all(each.dtype not in HANDLES for each in (*node.inputs, *node.outputs))


def _is_input(node: Node) -> bool:
    return node.has(Trait.PLACEHOLDER) or node.op == "_Arg"


def _varies(node: Node) -> bool:
    """What does not is computed ahead of time."""
    return any(map(_is_input, closure([node], lambda each: (value.node for value in each.inputs))))


def _can_be_an_end(value: Value) -> bool:
    return not value.node.loop_depth and value.dtype not in HANDLES


def cut(reach: Reach, nodes: Sequence[Node]) -> str:
    """Advice: the options that leave the part before all of these nodes, and the part after them."""
    graph = reach.graph
    callers = closure(nodes, lambda node: graph.call_graph.callers(node.function.name) if node.function else ())
    in_the_way = [node for node in callers if node.function is None]
    needed = closure(reach.roots, lambda node: (value.node for value in node.inputs))
    varying = set(closure(filter(_is_input, needed), lambda node: filter(needed.__contains__, node.users)))
    later = closure(in_the_way, lambda node: filter(needed.__contains__, node.users))
    earlier = closure(in_the_way, lambda node: (value.node for value in node.inputs))

    def entering(users: Iterable[Node], sources: set[Node]) -> list[Value]:
        found = (value for user in users for value in user.inputs if value.node in sources)
        return [value for value in dict.fromkeys(found) if not _is_input(value.node)]

    before, after = varying - set(later), varying - set(earlier)
    unaffected = [value for root in reach.roots if root in before for value in root.outputs[:1]]
    ends = [value for value in entering(later, before) if value.fact.elements is None] + unaffected
    starts = entering(filter(after.__contains__, needed), varying - after)
    parts = [
        (sum(not (node.op == "Identity" or _is_input(node)) for node in part), flag, side, values)
        for part, flag, side, values in ((before, "--outputs", "before", ends), (after, "--inputs", "after", starts))
    ]
    choices = [
        f"{flag} {shlex.quote(','.join(each.name.removesuffix(':0') for each in values))} leaves the part {side} that"
        for size, flag, side, values in sorted(parts, key=lambda part: -part[0])
        if size and 0 < len(values) <= _MOST_TENSORS and all(map(_can_be_an_end, values))
    ]
    if not choices:
        return "No simple cut with --inputs or --outputs avoids that. Replace the op with a --plugin."
    return f"{', and '.join(choices)}. Or replace the op with a --plugin."
