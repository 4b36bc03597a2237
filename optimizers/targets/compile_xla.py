"""Have XLA compile loops, and runs of small ops, where TensorFlow spends more time on each op than in it.

Each region becomes a function that is marked for XLA. Large products and convolutions stay with TensorFlow's own
kernels, which are quicker on a CPU. XLA rounds differently, and compiles again for each new shape of a region's
inputs, which makes that request slow. `optihost tune` measures whether it pays. Checks, random ops, lookups by index
and loops whose shapes change stay outside. XLA wants loops as they were exported, so it turns their rewrites off.

Flags: --set compile_xla.min_size=3
Before:
    x = Placeholder(dtype=float32, shape=<4>)
    a = Exp(x)
    b = Sin(a)
    y = Tanh(b)
After:
    x = Placeholder(dtype=float32, shape=<4>)
    compiled = PartitionedCall(x, f=&compiled, _XlaMustCompile=true)
    y = Identity(compiled)
    def compiled(compiled_0: float32, _XlaMustCompile=true, _noinline=true):
        a = Exp(compiled_0)
        b = Sin(a)
        y = Tanh(b)
        return y
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from optihost import DType, Effect, Fact, Graph, InputError, Node, Region, Size, Trait, Value, closure, ops_with

_KINDS = ("loops", "small_ops")
_TYPES = (DType.float32, DType.float64, DType.int32, DType.int64, DType.bool)
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "Pow", "RealDiv", "TruncateDiv", "TruncateMod")

_CANDIDATES = {
    *ops_with(Trait.ELEMENTWISE | Trait.PRODUCT | Trait.REDUCTION | Trait.MOVES_DATA | Trait.MEASURES),
    *("BiasAdd", "Const", "Einsum", "Fill", "LogSoftmax", "NoOp", "ReadVariableOp", "Select", "Softmax"),
    *(f"TensorList{name}" for name in ("FromTensor", "GetItem", "Reserve", "SetItem", "Stack")),
}
# XLA lacks some of these. In the others it clamps an index that TensorFlow would refuse, or cannot know a shape.
_LEFT_OUT = re.compile(r"String|Regex|Bessel|Gather|Dynamic|Roll|ReverseSequence|Bucketize")
COMPILED_OPS = frozenset(op for op in _CANDIDATES if not _LEFT_OUT.search(op))


@dataclass(frozen=True)
class Options:
    regions: tuple[str, ...] = _KINDS
    """What to compile: `loops`, `small_ops` or both."""
    fixed_shapes: bool = False
    """Compile only the regions whose inputs have static shapes, so that each is compiled once."""
    min_size: int = 8
    """The fewest nodes in a region without a loop."""
    max_elements: int = 65536
    """An op is small if none of its tensors has more elements, with 1 for an unknown size."""


def optihost_optimize(graph: Graph, options: Options) -> None:
    if unknown := set(options.regions) - set(_KINDS):
        raise InputError(f"regions has {min(unknown)!r}, but its choices are {' and '.join(_KINDS)}")
    chooser = _Chooser(graph, options)
    regions = [region for region in graph.partition(chooser.supports) if chooser.is_worth_it(region)]
    for region in regions:
        with graph.rewrite("compile_region", region.nodes[-1]) as allowed:
            if allowed and (call := region.outline("compiled", _XlaMustCompile=True)):
                function = graph.functions[call.called_functions[0]]
                with graph.edit("compile_region", call) as edit:
                    edit.mark(function, {"_XlaMustCompile": True, "_noinline": True})
                    # Grappler would turn a loop with this mark into Enter and Exit nodes, for which XLA has no kernels.
                    for loop in (node for node in function.nodes() if node.has(Trait.WHILE)):
                        edit.change(loop, attrs={"_lower_using_switch_merge": None})


class _Chooser:
    """Decides which nodes XLA may compile, and which regions of them are worth it."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._options, self._effects, calls = options, graph.effects, graph.call_graph
        found = graph.nodes(*ops_with(Trait.WHILE)) if "loops" in options.regions else []
        self._loops = {loop for loop in found if self._has_settled_shapes(loop)}
        # A tensor list cannot pass in or out of what XLA compiles, so its ops go with the loop.
        self._with_loops = closure(self._loops, _list_partners)
        self._inside = calls.reachable(name for loop in self._loops for name in loop.called_functions)

    def supports(self, node: Node) -> bool | str:
        if node.function and node.function.name in self._inside:
            return "in a loop that is compiled whole"
        if node in self._loops:
            return True
        if not self._compiles(node):
            return False
        if node in self._with_loops:
            return True
        values = [*node.inputs, *node.outputs]
        if "small_ops" not in self._options.regions or any(value.dtype not in _TYPES for value in values):
            return "not part of a loop"
        return all(_elements(value) <= self._options.max_elements for value in values) or "large, or of unknown rank"

    def is_worth_it(self, region: Region) -> bool:
        inputs, nodes = region.inputs, region.nodes
        if any(value.dtype is DType.variant for value in inputs) or any(v.dtype not in _TYPES for v in region.outputs):
            return False
        facts = [value.fact.content or value.fact for value in inputs]
        if self._options.fixed_shapes and any(fact.static_shape is None for fact in facts):
            return False
        computes = sum(value.dtype.is_float for node in nodes for value in node.outputs[:1])
        return not self._loops.isdisjoint(nodes) or (len(nodes) >= self._options.min_size and computes > 1)

    def _compiles(self, node: Node) -> bool:
        if node.op not in COMPILED_OPS or self._effects.of(node) == Effect.ACTS:
            return False
        if node.attrs.get("resize_if_index_out_of_bounds"):
            return False  # in XLA a list never grows
        if node.op in _DIVISIONS and not node.output.dtype.is_float:
            return False  # XLA does not raise for a division by zero
        facts = [value.fact for value in (*node.inputs, *node.outputs)]
        is_typed = all(fact.dtype in (*_TYPES, DType.variant, DType.resource) for fact in facts)
        return is_typed and all(node.attrs.get(name, DType.float32) in _TYPES for name in ("dtype", "element_dtype"))

    def _has_settled_shapes(self, loop: Node) -> bool:
        """Whether XLA has all of a loop's ops, and every shape in it is settled before it starts."""
        call = loop.call
        if call is None or any(function.is_unit for function in call.functions):
            return False
        given = {size for value in loop.inputs for size in _sizes(value.fact)}
        for node in (node for function in call.functions for node in function.nodes()):
            if not self._compiles(node):
                return False
            tensors = [value for value in (*node.inputs, *node.outputs) if value.dtype in _TYPES]
            if any(value.shape is None or not given.issuperset(_unknown(value.shape)) for value in tensors):
                return False
        return True


def _list_partners(node: Node) -> Iterator[Node]:
    yield from (value.node for value in node.inputs if value.dtype is DType.variant)
    yield from (user for value in node.outputs if value.dtype is DType.variant for user in value.users)


def _unknown(dims: tuple[int | Size | None, ...] | None) -> list[Size | None]:
    return [size for size in dims or () if not isinstance(size, int)]


def _sizes(fact: Fact) -> list[Size]:
    own = [size for size in (*_unknown(fact.shape), *_unknown(fact.elements)) if size is not None]
    return [*own, *(_sizes(fact.content) if fact.content else ())]


def _elements(value: Value) -> float:
    return math.inf if value.shape is None else math.prod(size for size in value.shape if isinstance(size, int))
