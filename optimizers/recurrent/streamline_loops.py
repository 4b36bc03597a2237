"""Leave in a loop over a sequence only what depends on its state, and run that with little overhead.

What a step computes from its input alone, such as a GRU's product with it, is computed for many steps at once before
they run: for as many as keep each temporary within a megabyte, which is worked out from each request's sizes. A loop
whose steps are that large by themselves stays as it is. A GRU's step is written in fewer ops. The loop then has one
counter and no lists but those of its outputs. If its steps are small, TensorFlow is asked to run their ops in order on
one thread, which spares it their scheduling. A short loop of fixed sizes is unrolled, and one that has no state left
goes.

It takes a While or a v1 loop that counts its steps and has no side effects. A model that can still be trained stays
as it is.

Before:
    x = Placeholder(dtype=float32, shape=<2, 3>)
    start = Placeholder(dtype=float32, shape=<3>)
    loop = StatelessWhile(int32[]{0}, x, start, cond=&more, body=&step)
    y = Neg(loop:2)
    def more(t: int32, xs: float32, h: float32):
        r = Less(t, int32[]{2})
        return r
    def step(t: int32, xs: float32, h: float32):
        now = GatherV2(xs, t, int32[]{0})
        squashed = Tanh(now)
        new_h = Mul(squashed, h)
        later = AddV2(t, int32[]{1})
        return later, xs, new_h
After:
    x = Placeholder(dtype=float32, shape=<2, 3>)
    start = Placeholder(dtype=float32, shape=<3>)
    squashed = Tanh(x)
    steps = Unpack(squashed, num=2)
    first = Mul(steps, start)
    second = Mul(steps:1, first)
    y = Neg(second)
"""

from dataclasses import dataclass

from optihost import Graph, Item, Trait

from ._chunks import fits_at_once, run_in_chunks, steps_in_a_chunk
from ._gru import gru_shortcuts
from ._loops import replace_loop, rewritable_loops
from ._rebuilding import Step, rebuild, unroll
from ._steps import AllSteps
from ._whiles import SMALL_STEP_EXECUTOR

_MAX_SMALL_WEIGHTS = 4 << 20
"""The bytes of constants up to which a step counts as small."""


@dataclass(frozen=True)
class Options:
    unroll: int = 200
    """Unroll a loop of a fixed length if all its steps together have at most this many ops."""
    one_thread: bool = True
    """Run the ops of a small step in order on one thread."""


def optihost_optimize(graph: Graph, item: Item, options: Options) -> None:
    for loop in rewritable_loops(graph, item):
        steps = AllSteps(loop)
        step = _plan(steps)
        if step is not None and not _fits_at_once(step):
            # Steps that are large by themselves gain nothing together, and may have been made so to save memory.
            is_worthwhile = steps_in_a_chunk(steps) > 1
            steps.build.discard()
            step = _plan(steps := AllSteps(loop, in_chunks=True)) if is_worthwhile else None
        if step is not None:
            _streamline(step, options)
        steps.build.discard()


def _plan(steps: AllSteps) -> Step | None:
    steps.advance()
    return Step(steps, gru_shortcuts(steps)) if steps.stacked else None


def _fits_at_once(step: Step) -> bool:
    steps, loop = step.steps, step.steps.loop
    only_reads = steps.as_given.issuperset(step.sequences) and len(step.collections) == len(loop.collections)
    return only_reads or fits_at_once(steps)


def _streamline(step: Step, options: Options) -> None:
    steps, loop = step.steps, step.steps.loop
    is_left = bool(step.states or step.collections)
    if not all(node.is_pure for node in step.nodes) or (is_left and not step.states):
        return  # TensorFlow runs steps side by side where none depends on another
    is_small = options.one_thread and _is_small(step)
    is_short = _is_short(step, options.unroll)
    if is_left and not is_short and not _gains(step, is_small):
        return
    rule = "loop_without_state" if not is_left else "unrolled_loop" if is_short else "lean_loop"
    # The trial takes back a new loop's functions if the editor refuses.
    with loop.node.graph.trial() as trial, loop.node.graph.edit(rule, loop.node, same_values=False) as edit:
        results = steps.plain_finals()
        for each in loop.collections:
            if step.is_precomputed(each.item):
                results[each.stacked] = steps.collected(each, steps.stacked[each.item])
        if is_left:
            results |= unroll(step) if is_short else rebuild(edit, step, is_small=is_small)
        if (whole := run_in_chunks(edit, steps, results, in_order=is_small)) is not None:
            replace_loop(edit, loop, whole)
            if edit.commit():
                trial.keep()


def _gains(step: Step, is_small: bool) -> bool:
    body = step.steps.loop.node.attrs.get("body")
    is_scheduled = body is None or dict(body.attrs) != SMALL_STEP_EXECUTOR
    has_less_work = step.shortcuts or len(step.collections) < len(step.steps.loop.collections)
    return bool(has_less_work or step.steps.computed.intersection(step.uses) or (is_small and is_scheduled))


def _is_small(step: Step) -> bool:
    """Whether no step has ops that would gain from running side by side."""
    weights = sum(each.tensor.stored_bytes for node in step.steps.loop.nodes for each in node.inputs if each.tensor)
    weights += sum(each.initial.tensor.stored_bytes for each in step.steps.loop.invariants if each.initial.tensor)
    has_images = any(node.has(Trait.CONVOLUTION | Trait.POOL) for node in step.nodes)
    return weights <= _MAX_SMALL_WEIGHTS and not has_images


def _is_short(step: Step, limit: int) -> bool:
    length = step.steps.length
    if not isinstance(length, int) or not 0 < length * max(len(step.nodes), 1) <= limit:
        return False
    return all(each.keeps_last or each.size.fact.ints == (length,) for each in step.collections)
