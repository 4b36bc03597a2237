"""Checks an optimizer against the host's rules, on variants of its author's own examples."""

import contextlib
import hashlib
import os
import pickle
import subprocess
import sys
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from optihost import api
from optihost.errors import InputError, OptimizerError
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import split_name, terminal_nodes
from optihost.pipeline.options import Options
from optihost.pipeline.task import Task
from optihost.runtimes import as_array
from optihost.runtimes.tensorflow import runtime
from optihost.runtimes.tensorflow.survey import tensor_name
from optihost.testing import variants
from optihost.testing.graphs import alone, as_graph
from optihost.testing.meaning import Meaning
from optihost.testing.numbers import run
from optihost.testing.variants import GUARD, Variant
from optihost.verification.reference import Reference
from optihost.verification.results import is_inexact

__tracebackhide__ = True

_HASH_SEEDS = ("1", "2")
# The reply is the last line, because a plugin may print.
_IN_NEW_PROCESS = """
import hashlib, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import optihost
data, options = pickle.load(sys.stdin.buffer)
print("\\n" + hashlib.sha256(optihost.optimize(data, **options).to_bytes()).hexdigest())
"""


def check_conformance(
    optimizer: Any,
    /,
    *examples: Any,
    feeds: Mapping[str, Any] | None = None,
    numbers: bool = True,
    gradients: bool = True,
    **options: Any,
) -> list[str]:
    """Assert that an optimizer keeps a graph's meaning, and print the smallest counterexample if it does not.

    Each example is a graph that it changes. It runs on variants of them, with hard values, other types, shapes and
    constants, preserved nodes, control edges, shared values and function bodies. It must give valid graphs, the same
    numbers and gradients, and the same bytes every time. With `fast_math` or a `tolerance`, only ordinary values are tried.
    Pass `gradients=False` for an optimizer that is only for inference, and `numbers=False` if TensorFlow cannot run its
    results, as with a custom op that has neither a reference nor an evaluate function.
    The other keywords are those of `optihost.optimize`. Returns a line for each check that was made.
    """
    if not examples:
        raise InputError("check_conformance needs at least one example: a graph that the optimizer changes")
    options = alone(optimizer, options)
    made: list[str] = []
    faults: dict[str, str] = {}
    for number, example in enumerate(examples, 1):
        checker = _Checker(as_graph(example, options), feeds or {}, numbers, options)
        for variant, fault in checker.outcomes(gradients):
            made.append(f"{variant.kind}: {variant.description} (example {number})")
            if fault:
                text = textwrap.indent(as_graph(variant.data, options).to_text(), "    ")
                ends = f"  fed: {', '.join(variant.inputs)}; fetched: {', '.join(variant.outputs)}"
                faults.setdefault(variant.kind, f"{made[-1]}\n{textwrap.indent(fault, '  ')}\n{ends}\n{text}")
    if faults:
        raise AssertionError(
            f"the optimizer does not conform in: {', '.join(faults)}\n\n" + "\n\n".join(faults.values())
        )
    return made


class _Checker:
    def __init__(self, example: Graph, feeds: Mapping[str, Any], numbers: bool, options: dict[str, Any]) -> None:
        self._example, self._numbers, self._options = (
            Graph(example.to_bytes(), example._custom_ops),
            numbers,
            options,
        )
        given = Options._of(options)
        self._values = {tensor_name(name): value for name, value in feeds.items() if split_name(name)[0] in example}
        placeholders = [node.name for node in example.nodes("Placeholder", top_level=True)]
        self._inputs = list(dict.fromkeys(map(tensor_name, (*given.inputs, *self._values, *placeholders))))
        kept = {split_name(name)[0] for name in (*self._inputs, *given.preserve)}
        self._outputs = list(given.outputs) or [n.name for n in terminal_nodes(example) if n.name not in kept]
        self._targets = given.preserve

    def outcomes(self, gradients: bool) -> Iterator[tuple[Variant, str | None]]:
        example, inputs, outputs = self._example, self._inputs, self._outputs
        plain = Variant("the example itself", "as it was given", example.to_bytes(), inputs, outputs)
        if self._numbers:
            reference = Reference(example, self._verifying(plain, self._values), timed=False)
            if not reference.compare(example).checked:
                raise InputError("no output of the example can be compared, as happens when all of them are random")
            call = next(iter(reference.baselines.values())).requests[0]
            self._values = {call.endpoint.inputs[key]: value for key, value in call.values.items()}
        fault = self._fault(plain)
        if not fault and (optimized := self._optimize(plain)).to_proto() == example.to_proto():
            fault = "the optimizer does not change it, so its variants would show nothing"
        yield plain, fault
        if fault:
            return
        if self._numbers:
            feeds = {name: as_array(value) for name, value in self._values.items()}
            for other, found in Meaning(example, feeds, self._ends(plain)).outcomes(gradients=gradients):
                yield Variant(other.kind, other.description, other.data, inputs, outputs), str(found or "")
        several = variants.repeated(example, inputs, outputs)
        for variant in (*variants.derive(example, variants.touched(example, optimized), inputs, outputs), several):
            with contextlib.suppress(_NotRunnable):
                yield variant, self._fault(variant)
        with contextlib.suppress(OptimizerError):  # which has been reported above
            yield from self._determinism(several)

    def _ends(self, variant: Variant) -> dict[str, Any]:
        return self._options | {"inputs": variant.inputs, "outputs": variant.outputs}

    def _verifying(self, variant: Variant, values: Mapping[str, Any]) -> Task:
        return Task.of(self._ends(variant) | {"verify_inputs": values})

    def _optimize(self, variant: Variant, **more: Any) -> Graph:
        return api.optimize(variant.data, **self._ends(variant) | more).graph

    def _fault(self, variant: Variant) -> str | None:
        try:
            optimized = self._optimize(variant)
        except OptimizerError as error:
            return str(error)
        if GUARD in variant.inputs:
            before, after = (_guarded_outputs(graph, variant.outputs) for graph in (Graph(variant.data), optimized))
            if lost := before - after:
                return f"{min(lost)!r} no longer depends on the Assert"
        if not self._numbers:
            return None
        try:
            reference = Reference(variant.data, self._verifying(variant, self._feeds(variant)), timed=False)
            verification = reference.compare(optimized)
        except (InputError, runtime.Refusal):  # such as a variant that fetches from a branch which is not taken
            raise _NotRunnable from None
        return "\n".join(verification.lines()) if verification.failures else None

    def _feeds(self, variant: Variant) -> dict[str, Any]:
        feeds = dict(self._values) | ({GUARD: True} if GUARD in variant.inputs else {})
        for number, (name, like) in enumerate(variant.aliases.items(), 1):
            with runtime.refusals():
                value = as_array(run(self._example, self._values, [like], self._targets)[0])
            feeds[name] = _other_than(value, number)
        return feeds

    def _determinism(self, variant: Variant) -> Iterator[tuple[Variant, str | None]]:
        def outcome(description: str, same: bool) -> tuple[Variant, str | None]:
            about = Variant("determinism", description, variant.data, variant.inputs, variant.outputs)
            return about, None if same else "the same input gave other bytes"

        first = self._optimize(variant).to_bytes()
        yield outcome("it runs again", all(self._optimize(variant).to_bytes() == first for _ in range(3)))
        yield outcome("the graph is reparsed first", self._optimize(variant, serialize_each=True).to_bytes() == first)
        if digests := self._in_new_processes(variant):
            yield outcome("it runs with other hash seeds", digests == {hashlib.sha256(first).hexdigest()})

    def _in_new_processes(self, variant: Variant) -> set[str]:
        """The order of a set of strings is fixed for a process. Empty if another process cannot load the optimizer."""
        options = self._ends(variant)
        options["plugins"] = [
            getattr(plugin, "__file__", plugin) if isinstance(plugin, types.ModuleType) else plugin
            for plugin in options["plugins"]
        ]
        try:
            request = pickle.dumps(sys.path) + pickle.dumps((variant.data, options))
        except (pickle.PicklingError, AttributeError, TypeError):
            return set()
        digests = set()
        for seed in _HASH_SEEDS:
            command, env = [sys.executable, "-c", _IN_NEW_PROCESS], os.environ | {"PYTHONHASHSEED": seed}
            done = subprocess.run(command, input=request, env=env, capture_output=True, check=False)
            if done.returncode:
                return set()
            digests.add(done.stdout.split()[-1].decode())
        return digests


class _NotRunnable(Exception):
    pass


def _guarded_outputs(graph: Graph, outputs: list[str]) -> set[str]:
    """The outputs that cannot be computed without the guard."""
    rows = {name: graph[split_name(name)[0]].row for name in outputs}
    return {name for name, row in rows.items() if graph.reachable(np.array([row]))[graph[GUARD].row]}


def _other_than(value: Array, number: int) -> Array:
    """A different value that the graph is still likely to accept. Integers are often axes or sizes, so they only swap."""
    if is_inexact(value):
        return np.asarray(value * 0.5**number + 0.375).astype(value.dtype)
    return np.asarray(~value if value.dtype == bool else np.flip(value), value.dtype)
