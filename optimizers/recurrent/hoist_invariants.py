"""Compute once, before a While, what its body computes anew from values that never change.

It takes any While, such as a decoder that stops when it is done. A loop may take no step, so only ops that cannot raise
are moved: elementwise ops, products and transposes whose shapes are known to fit.

Before:
    x = Placeholder(dtype=float32, shape=<>)
    rate = Placeholder(dtype=float32, shape=<>)
    loop = StatelessWhile(x, rate, cond=&small, body=&step)
    y = Neg(loop)
    def small(a: float32, given: float32):
        r = Less(a, float32[]{100.0})
        return r
    def step(a: float32, given: float32):
        factor = Exp(given)
        r = Mul(a, factor)
        return r, given
After:
    x = Placeholder(dtype=float32, shape=<>)
    rate = Placeholder(dtype=float32, shape=<>)
    factor = Exp(rate)
    loop = StatelessWhile(x, rate, factor, cond=&small, body=&step)
    y = Neg(loop)
    def small(a: float32, given: float32, invariant: float32):
        r = Less(a, float32[]{100.0})
        return r
    def step(a: float32, given: float32, invariant: float32):
        r = Mul(a, invariant)
        return r, given, invariant
"""

from collections.abc import Callable

from optihost import Call, Family, Graph, Item, Trait, Value, ops_with

from ..reading.cpu import CpuKernels
from ._steps import hoisted


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.trainable or not len(graph.rows(*ops_with(Trait.WHILE))):
        return
    kernels = CpuKernels(graph, item)
    for family in graph.call_graph.families():
        # A loop with a name to keep may not gain outputs, and XLA moves what it can by itself.
        if [call.kind for call in family.calls] == ["while"] and len(family.functions) == 2:
            loop = family.calls[0].node
            if not (loop.is_preserved and loop.function is None) and not kernels.is_compiled(loop):
                _hoist(graph, family)


def _hoist(graph: Graph, family: Family) -> None:
    [call] = family.calls
    body, build = call.callees[0], graph.builder(call.node)
    ends = zip(body.arguments, body.results, call.arguments, strict=True)
    outer = {argument: given for argument, result, given in ends if argument == result}
    moved: dict[Value, Value] = {}
    for node in body.nodes():
        inputs = node.inputs
        is_free = node.is_pure and not (node.is_preserved or node.control_inputs or node.control_users)
        if is_free and any(each in outer for each in inputs) and all(_is_known(each, outer) for each in inputs):
            given = [outer.get(each) or build.constant(each.tensor) for each in inputs]
            if copy := hoisted(build, node, given):
                outer[node.output] = moved[node.output] = copy.output
    used = [value for value in moved if any(not user.outputs or user.output not in moved for user in value.users)]
    if used:
        with graph.rewrite("invariant_work", call.node) as allowed:
            arguments = [("invariant", value.dtype, _always(moved[value])) for value in used]
            if allowed and graph.change_signature(family, new_arguments=arguments):
                for value, argument in zip(used, body.arguments[-len(used) :], strict=True):
                    graph.replace(value.node, argument)
    build.discard()


def _is_known(value: Value, outer: dict[Value, Value]) -> bool:
    return value in outer or (value.tensor is not None and not value.node.control_inputs)


def _always(value: Value) -> Callable[[Call], Value]:
    return lambda call: value
