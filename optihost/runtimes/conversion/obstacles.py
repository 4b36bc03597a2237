"""The nodes that keep a model from being converted, and the cut that would leave a part without them."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from optihost import composites
from optihost.io.formats.dtypes import HANDLES
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node, Value
from optihost.models.freezing.reach import Reach
from optihost.ops.targets.profile import TargetProfile
from optihost.ops.traits import Trait

_BEYOND_ARITHMETIC = re.compile(
    r"""Sinh|Cosh|A(sin|cos|tan)h?|Erf(c|inv)?|Ndtri|Digamma|Lgamma|Polygamma|Igammac?|Zeta|Betainc|Bessel.*
    |Dawsn|Expint|Fresnel.*|Spence|Cholesky|Eig|SelfAdjointEigV2|Lu|Qr|Svd|(Log)?MatrixDeterminant|Tridiagonal.*
    |Matrix(Inverse|Solve|SolveLs|TriangularSolve|SquareRoot|Logarithm)|Decode(?!Padded|Raw).*|Encode.*|Parse.*|ReadFile
    |String.*|(Static)?Regex.*|Unicode.*|Substr|AsString|ReduceJoin|Fingerprint|EditDistance|CTC.*|(Eager)?PyFunc.*
    |Sparse(Cross.*|FillEmptyRows|Reorder|Slice|Split|Concat)|.*SetOperation|Adjust(Hue|Saturation)|HSVToRGB|RGBToHSV
    |ImageProjectiveTransform.*|Resize(Area|Bicubic)|ScaleAndTranslate|CropAndResize|CombinedNonMaxSuppression
    |ExtractGlimpse.*|Fractional(Avg|Max)Pool|Dilation2D|UniqueWithCounts.*|IsotonicRegression|NthElement""",
    re.VERBOSE,
)
"""Ops that a converter has by name or not at all. Any other it may write with simpler ones, so it is left to say."""
_READS_ONLY_SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_MOST_TENSORS = 6


def lacking(reach: Reach, profile: TargetProfile) -> list[Node]:
    """The nodes that the converter surely has to convert, and surely cannot."""
    ops = [op for op in reach.graph.op_counts() if _BEYOND_ARITHMETIC.fullmatch(op) and not profile.reads(op)]
    if not ops:
        return []
    needed = closure(reach.roots, _sources)
    return [node for node in reach.nodes(*ops) if node in needed and _varies(node) and not composites.Gelu.around(node)]


def _operands(node: Node) -> list[Node]:
    return [] if node.op in _READS_ONLY_SIZES else [value.node for value in node.inputs]


def _sources(node: Node) -> Iterator[Node]:
    """Where its values surely come from. A converter has its own code for a function that says what it implements."""
    call = node.call
    if node.has(Trait.MERGE) or (call and call.selector is not None and not _varies(call.selector.node)):
        return  # a branch may be dropped
    yield from _operands(node)
    for function in call.callees if call else ():
        if not any(name.endswith("_implements") for name in function.attrs):
            pairs = zip(function.results, node.outputs, strict=False)
            yield from (result.node for result, output in pairs if output.users or output.is_fetched)


def _is_input(node: Node) -> bool:
    return node.has(Trait.PLACEHOLDER) or node.op == "_Arg"


def _varies(node: Node) -> bool:
    """What does not may be computed ahead of time."""

    def sources(each: Node) -> list[Node]:
        if each.op != "_Arg" or each.function is None:
            return _operands(each)
        at = each.function.arguments.index(each.output)
        calls = (caller.call for caller in each.graph.call_graph.callers(each.function.name))
        return [value.node for call in calls if call for value in call.arguments[at : at + 1]]

    return any(each.has(Trait.PLACEHOLDER) for each in closure([node], sources))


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
