"""Writes what is left of a loop once all that can be is computed before it: as a lean While, or step after step."""

from collections.abc import Mapping, Sequence

from optihost import Builder, Edit, Value, closure
from optihost.composites import Collection, State

from ._gru import Shortcut
from ._needs import is_used
from ._steps import AllSteps, given_shape, is_zeros
from ._whiles import counted_while


class Step:
    """The part of a body that depends on the state."""

    def __init__(self, steps: AllSteps, shortcuts: Mapping[Value, Shortcut]) -> None:
        self.steps, self.shortcuts, loop = steps, shortcuts, steps.loop
        self.starts = {each: steps.initial_value(each.initial) for each in loop.states}
        # Under a mask Keras keeps the last output beside the state, which is the same if both start the same.
        firsts: dict[object, State] = {}
        self._same: dict[Value, Value] = {}
        self.finals: dict[Value, State] = {}
        for each in sorted(loop.states, key=lambda state: state.following.node.position):
            key = (self.starts[each], each.update, each.mask, each.holds_on, each.following.node.op)
            first = firsts.setdefault(key, each)
            twins = ((each.current, first.current), (each.following, first.following))
            self._same |= {own: other for own, other in twins if own != other}
            if each.final is not None and is_used(each.final):
                self.finals[each.final] = first
        collections = [each._replace(item=self._first(each.item)) for each in loop.collections]
        self.collections = [each for each in collections if not self.is_precomputed(each.item)]
        self._followers = {each.current: each for each in firsts.values()}
        self._times = [each.current for each in loop.counters]
        roots = [each.item for each in self.collections] + [each.current for each in self.finals.values()]
        needed = closure(roots, lambda value: map(self._first, self._sources(value)))
        self.states = [each for each in firsts.values() if each.current in needed]
        self.uses = [each for each in needed if each in steps.stacked or each in steps.fixed]
        """The values of the body that now come from outside."""
        inner = {each.node for each in needed if not self._is_given(each)}
        self.nodes = [node for node in loop.nodes if node in inner]
        sequences = [steps.stacked[each] for each in self.uses if each in steps.stacked]
        sequences += [value for each in needed if each in shortcuts for value in shortcuts[each].sequences]
        self.sequences = list(dict.fromkeys(sequences))
        fixed = [steps.fixed[each] for each in self.uses if each in steps.fixed]
        self.invariants = list(dict.fromkeys(each for each in fixed if each.tensor is None))

    def _first(self, value: Value) -> Value:
        while value in self._same:
            value = self._same[value]
        return value

    def is_precomputed(self, value: Value) -> bool:
        return value in self.steps.stacked and self.steps.stacked[value].shape is not None

    def _is_given(self, value: Value) -> bool:
        return (
            value in self.steps.stacked or value in self.steps.fixed or value in self._followers or value in self._times
        )

    def _sources(self, value: Value) -> Sequence[Value]:
        if value in self._followers:
            return [self._followers[value].following]
        if self._is_given(value):
            return []
        return self.shortcuts[value].operands if value in self.shortcuts else value.node.inputs

    def write(
        self, build: Builder, time: Value, given: Mapping[Value, Value], rows: Mapping[Value, Value]
    ) -> dict[Value, Value]:
        """Build one step. `given` has each state's `current` and each invariant, and `rows` each sequence's row.

        One tensor may be both an invariant and a sequence.
        """
        steps = self.steps
        values = {each.current: given[each.current] for each in self.states}
        values |= {
            each: time if each.dtype is time.dtype else build.Cast(time, DstT=each.dtype) for each in self._times
        }
        for each in self.uses:
            if each in steps.stacked:
                values[each] = rows[steps.stacked[each]]
            else:
                values[each] = given.get(steps.fixed[each]) or build.constant(steps.fixed[each].tensor)
        for node in self.nodes:
            if shortened := [each for each in node.outputs if each in self.shortcuts]:
                operands, sequences, make = self.shortcuts[shortened[0]]
                values[shortened[0]] = make(
                    build, *(values[self._first(each)] for each in operands), *map(rows.get, sequences)
                )
            else:
                copy = build.copy(node, [values[self._first(each)] for each in node.inputs])
                values.update(zip(node.outputs, copy.outputs, strict=True))
        return values | {each.following: values[self._first(each.following)] for each in self.states}


def unroll(step: Step) -> dict[Value, Value]:
    """What the loop leaves, with its steps written one after another."""
    build, length = step.steps.build, step.steps.length
    assert isinstance(length, int)
    slices = {each: build.node("Unpack", each, num=length).outputs for each in step.sequences}
    given = {each: each for each in step.invariants} | {each.current: step.starts[each] for each in step.states}
    items: dict[Collection, list[Value]] = {each: [] for each in step.collections}
    for time in range(length):
        values = step.write(build, build.constant(time), given, {each: slices[each][time] for each in slices})
        given |= {each.current: values[each.following] for each in step.states}
        for collection, collected in items.items():
            collected.append(values[collection.item])
    results = {final: given[state.current] for final, state in step.finals.items()}
    for each, collected in items.items():
        results[each.stacked] = build.Pack(collected[-1:]) if each.keeps_last else build.Pack(collected)
    return results


def rebuild(edit: Edit, step: Step, *, is_small: bool) -> dict[Value, Value]:
    """What the loop leaves, from a While with one counter and no more variables than it needs."""
    steps, build, count = step.steps, step.steps.build, len(step.states)
    lasts = {each: state for each in step.collections if (state := _last_state(step, each)) is not None}
    listed = [each for each in step.collections if each not in lasts]
    lists = [
        build.TensorListReserve(
            given_shape(build, each.creation),
            steps.count if steps.chunk and not each.keeps_last else each.size,
            element_dtype=each.item.dtype,
        )
        for each in listed
    ]
    starts = [steps.start(step.starts[each]) for each in step.states]
    offsets = [steps.chunk.first] if steps.chunk else []

    def one_step(inner: Builder, variables: list[Value], invariants: list[Value]) -> list[Value]:
        (time, *currents), (_, *outer) = variables, invariants
        given = dict(zip([each.current for each in step.states], currents, strict=False))
        given |= zip(step.invariants, outer[len(step.sequences) :], strict=False)
        rows = {each: inner.GatherV2(whole, time, 0) for each, whole in zip(step.sequences, outer, strict=False)}
        values = step.write(inner, inner.AddV2(time, outer[-1]) if offsets else time, given, rows)
        written = [
            inner.TensorListSetItem(old, 0 if each.keeps_last else time, values[each.item])
            for each, old in zip(listed, currents[count:], strict=True)
        ]
        return [inner.AddV2(time, 1), *(values[each.following] for each in step.states), *written]

    variables = [build.constant(0), *starts, *lists]
    invariants = [steps.count, *step.sequences, *step.invariants, *offsets]
    like = [variables[0], *(each.current for each in step.states), *lists]
    loop = counted_while(
        edit, build, "step", variables, invariants, one_step, like=like, parallel_iterations=0 if is_small else 32
    )
    for start, end in zip(starts, loop.outputs[1:], strict=False):
        steps.hand_on(start, end)
    results = {final: loop.outputs[1 + step.states.index(state)] for final, state in step.finals.items()}
    for each, final in zip(listed, loop.outputs[1 + count :], strict=False):
        shape = given_shape(build, each.stacked.node)
        size = -1 if steps.chunk else each.stacked.node.attrs.get("num_elements", -1)
        results[each.stacked] = build.TensorListStack(final, shape, element_dtype=each.item.dtype, num_elements=size)
    for each, index in lasts.items():
        results[each.stacked] = build.ExpandDims(loop.outputs[1 + index], 0)
    return results


def _last_state(step: Step, collection: Collection) -> int | None:
    """The index of a state that can stand for a one-item list. Such a list starts as zeros, so the state must too."""
    for index, state in enumerate(step.states):
        if collection.keeps_last and state.following == collection.item and is_zeros(step.starts[state]):
            return index
    return None
