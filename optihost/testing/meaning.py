"""Holds a rewrite to its meaning, on the values, types, shapes and constants that its example does not have."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from optihost import api
from optihost.errors import InputError, OptihostWarning, OptimizerError
from optihost.hooks import Role
from optihost.io.formats import protos
from optihost.io.formats.dtypes import DType
from optihost.ir.graph.graph import Graph
from optihost.ops.traits import Trait
from optihost.pipeline.options import RUN_BY_TENSORFLOW
from optihost.pipeline.task import Task
from optihost.runtimes import Refusal
from optihost.testing import hard_inputs, neighbours, variants
from optihost.testing.counterexamples import Counterexample, Search, program
from optihost.testing.hard_inputs import Feeds
from optihost.testing.neighbours import Neighbour

_GRADIENTS = "gradients"
_MOST_TRIALS = {"other shapes": 3, "other constants": 12, "other attributes": 3, "other types": 34}
"""How many feeds each such graph gets. The example itself gets all that there are."""


class Meaning:
    """`options` run the optimizer, and name the example's inputs and outputs. `feeds` are inputs that it accepts."""

    def __init__(self, example: Graph, feeds: Feeds, options: dict[str, Any]) -> None:
        self._example, self._keywords, self._task = example, options, Task.of(options).planned()
        self._plain = Neighbour("hard values", "the example itself", example.to_bytes(), (feeds,))
        self._outputs = [name for name in self._task.selection.outputs if example[name.partition(":")[0]].outputs]
        self._is_converted = self._task.pipeline.target not in RUN_BY_TENSORFLOW
        self._steering = hard_inputs.steering(example)
        plan = self._task.plan
        self._custom_ops = plan.custom_ops()
        self._keeps_checks = not any(map(plan.chosen_for, (Role.REMOVES_CHECKS, Role.MAY_LOSE_CHECKS)))
        is_fast = self._task.pipeline.fast_math or any(plugin.description.fast_math for plugin in plan.given)
        self._tolerance = 0.0 if is_fast and self._task.checks.tolerance is None else self._task.checks.tolerance

    def outcomes(self, *, gradients: bool = True) -> Iterator[tuple[Neighbour, Counterexample | None]]:
        """Each graph that the optimizer changed and TensorFlow ran, with its smallest counterexample if it has one."""
        plain, failed = self._plain, set[str]()
        optimized = api.optimize(plain.data, **self._keywords).graph
        touched = [node.name for node in variants.touched(self._example, optimized)]
        data = [name for name in touched if f"{name}:0" not in self._steering]
        # A counter of another type, or with another step, may never reach its limit.
        has_loop = any(node.has(Trait.WHILE | Trait.NEXT_ITERATION) for node in self._example.nodes())
        slopes = dataclasses.replace(plain, kind=_GRADIENTS, description="the example is a model that can be trained")
        for neighbour in (
            plain,
            *neighbours.with_other_shapes(plain, self._steering),
            *neighbours.with_other_constants(plain, data, hard=self._tolerance is None),
            *(() if has_loop else neighbours.with_other_integers(plain, touched)),
            *neighbours.with_other_attributes(plain, self._example, touched),
            *(() if has_loop else neighbours.with_other_types(plain)),
            *([slopes] if gradients and not (self._is_converted or self._task.pipeline.freeze) else []),
        ):
            if neighbour.kind not in failed and (plain.kind not in failed or neighbour is slopes):
                with contextlib.suppress(_NotCompared):
                    found = self._search(neighbour)
                    if found:
                        failed.add(neighbour.kind)
                    yield self._smallest(neighbour, found) if found else (neighbour, None)

    def _smallest(self, neighbour: Neighbour, found: Counterexample) -> tuple[Neighbour, Counterexample]:
        shapes = {name: array.shape for name, array in found.feeds.items() if name not in self._steering}
        for largest in (0, 1, 2):
            smaller = {name: tuple(min(n, largest) for n in shape) if largest else () for name, shape in shapes.items()}
            with contextlib.suppress(_NotCompared):
                other = neighbours.declared(neighbour, smaller)
                if (better := self._search(other)) and better.size < found.size:
                    return other, better
        return neighbour, found

    def _search(self, neighbour: Neighbour) -> Counterexample | None:
        feeds, trains = neighbour.feeds, neighbour.kind == _GRADIENTS
        sources = [name for name, array in feeds[0].items() if DType.of(array.dtype).is_float] if trains else []
        if not feeds or (trains and not sources):
            raise _NotCompared
        try:
            graph = Graph(neighbour.data, self._custom_ops)
            try:
                optimized = self._optimize(neighbour, trains)
            except OptimizerError as error:
                with program(graph, self._outputs, self._task) as before:
                    before(feeds[0])
                return Counterexample(feeds[0], str(error))
            with program(graph, self._outputs, self._task, sources) as before:
                return self._compare(graph, before, optimized, neighbour, sources)
        except (InputError, Refusal):  # such as a type for which an op has no kernel
            raise _NotCompared from None

    def _optimize(self, neighbour: Neighbour, trains: bool) -> Graph:
        model = protos.message_class("MetaGraphDef")(graph_def=neighbour.proto) if trains else neighbour.data
        with warnings.catch_warnings(action="ignore", category=OptihostWarning):
            result = api.optimize(model, **self._keywords)
        last = {record.name for record in result.report.passes if record.status == "changed"}
        pruning = {step.name for step in self._task.plan.all_for(Role.PRUNES)}
        if last <= pruning and set(self._task.pipeline.passes or ()) != pruning:
            raise _NotCompared
        # A back end's own op has no gradient, and no model that holds one is meant to be trained.
        if trains and {op.name for op in self._custom_ops} & result.graph.op_counts().keys():
            raise _NotCompared
        return result.graph

    def _compare(
        self, graph: Graph, before: Any, optimized: Graph, neighbour: Neighbour, sources: list[str]
    ) -> Counterexample | None:
        feeds = [each for each in neighbour.feeds if _runs(before, each)]
        if not feeds:
            raise _NotCompared
        try:
            with program(optimized, self._outputs, self._task, sources) as after:
                search = Search(
                    graph, before, after, self._tolerance, _MOST_TRIALS.get(neighbour.kind), self._keeps_checks
                )
                # What another runtime makes of NaN and infinity is its own affair.
                values = functools.partial(search.values, only_finite=self._is_converted)
                return next(filter(None, map(search.gradients if sources else values, feeds)), None)
        except Refusal as refusal:
            return Counterexample(feeds[0], f"TensorFlow does not take the result: {refusal}")


def _runs(before: Any, feeds: Feeds) -> bool:
    with contextlib.suppress(Refusal):
        before(feeds)
        return True
    return False


class _NotCompared(Exception):
    pass
