"""`Item`: what an optimizer is told about the model and the run. It mirrors Grappler's GrapplerItem."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from optihost.errors import InputError, OptihostWarning
from optihost.hooks import Quantization
from optihost.io.formats.tensors import Array
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import Interface, find_value, split_name
from optihost.ops.facts import Fact
from optihost.ops.signatures import Signature
from optihost.ops.targets.profile import TargetProfile
from optihost.pipeline.clock import Clock
from optihost.pipeline.options import Pipeline
from optihost.pipeline.reporting.figures import plain

_DEVICE_TYPE = re.compile(r"(?:^|/)(?:device:(\w+)|(cpu|gpu|tpu)\b)", re.IGNORECASE)


class Item:
    """What an optimizer is told about the model and the run, like Grappler's `GrapplerItem`."""

    feed: tuple[str, ...]
    """The names of the nodes that will be fed."""
    fetch: tuple[str, ...]
    """The names of the nodes that will be fetched or run."""
    nodes_to_preserve: tuple[str, ...]
    """All nodes that must still be there afterwards: the fed, the fetched and the preserved."""
    inputs: tuple[str, ...]
    """`feed` as it was given, with any ports."""
    outputs: tuple[str, ...]
    """`fetch` as it was given, with any ports."""
    functions_to_preserve: tuple[str, ...]
    """Functions that are called from outside the graph, and must keep their names and signatures."""
    target: str
    """The value of `--target`. For `serving` it is "tensorflow", and `freeze` is true."""
    profile: TargetProfile
    """What the target's reader takes and wants."""
    fast_math: bool
    freeze: bool
    """Whether the result is asked for frozen, as it is for serving."""
    trainable: bool
    """Whether gradients may yet be taken through the graph, so that what only they would notice must stay too."""
    has_samples: bool
    """Whether the user has given sample inputs, on which `samples` can run the model."""
    device_types: frozenset[str]
    """The kinds of device that the graph's nodes run on, such as "CPU"."""

    def __init__(
        self, graph: Graph, interface: Interface, options: Pipeline, profile: TargetProfile, clock: Clock | None = None
    ) -> None:
        self._describe(interface)
        self.target, self.fast_math, self.trainable = options.target, options.fast_math, interface.trainable
        self.freeze = options.freeze
        self.device_types = frozenset(_device_type(device, options.device_type) for device in graph._devices())
        self._graph, self._options = graph, options
        self._clock = clock or Clock()
        self._warnings: list[str] = []
        self._notes: list[str] = []
        self._figures: dict[str, Any] = {}
        self.profile = profile._for_model(graph.op_counts(), graph.producer)
        self._sampler: Callable[[Sequence[Value], int, bool], Iterator[tuple[Value, Array]]] | None = None
        self._quantizer: Callable[[Item, Sequence[Quantization], Sequence[str]], None] | None = None
        self.has_samples = False
        self._allow_present_ops()

    def _describe(self, interface: Interface) -> None:
        def nodes(*names: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(split_name(name)[0] for name in names))

        self._interface, self.inputs, self.outputs = interface, interface.inputs, interface.outputs
        self.feed, self.fetch = nodes(*interface.inputs), nodes(*interface.outputs)
        self.nodes_to_preserve = nodes(*interface.outputs, *interface.inputs, *interface.preserve)
        self.functions_to_preserve = interface.functions

    def _allow_present_ops(self) -> None:
        """Let the profile allow all that the graph now holds."""
        self.profile = self.profile._allowing((form.op, form.attrs) for form in self._graph._forms())

    def _input_types(self) -> dict[str, int]:
        return {name: int(find_value(self._graph, name, "input").dtype) for name in self.inputs}

    def lookup(self, op: str) -> Signature | None:
        """The signature of a function of the library, one of TensorFlow's ops, or a declared custom op."""
        return self._graph.signature(op)

    def device_type_of(self, node: Node) -> str:
        """The kind of device that a node runs on: the one that it asks for, or else that of `--device-type`."""
        return _device_type(node.placement, self._options.device_type)

    def input_properties(self, node: str) -> list[Fact]:
        """The inferred type, shape and elements of each data input of a top-level node."""
        return [value.fact for value in self._graph[node].inputs]

    def output_properties(self, node: str) -> list[Fact]:
        """The inferred type, shape and elements of each output of a top-level node."""
        return [value.fact for value in self._graph[node].outputs]

    def samples(
        self, values: Sequence[Value], batch_size: int = 16, *, held_out: bool = True
    ) -> Iterator[tuple[Value, Array]]:
        """Run the graph as it is now on the inputs of `--verify-inputs`, and yield each of these values with its array.

        Only one batch's arrays exist at a time. A value in a loop comes once for each iteration. With `held_out=False`,
        the samples on which the 8-bit search measures the error are left out.
        """
        if self._sampler is None:
            raise InputError("item.samples cannot run the model under --isolate or inside TensorFlow")
        for sample in self._sampler(values, batch_size, held_out):
            self.check_cancelled()
            yield sample

    def quantize(self, ways: Sequence[Quantization], exclude: Sequence[str] = ()) -> None:
        """Rewrite the graph in the fastest of these ways, with as many layers as the tolerance allows, and report that.

        Candidates are run and timed in TensorFlow. If none is faster than float, the graph stays as it is. Layers whose
        names match a glob of `exclude` stay too.
        """
        if self._quantizer is None:
            raise InputError("item.quantize cannot run the model under --isolate or inside TensorFlow")
        self._quantizer(self, ways, exclude)

    @property
    def seconds_left(self) -> float | None:
        """The time until the deadline, if there is one."""
        return self._clock.seconds_left

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the run should stop. Every edit calls this; so should a long loop that makes none."""
        self._clock.check()

    def warn(self, message: str) -> None:
        """Tell the user of a problem, once, and record it in the report."""
        if message not in self._warnings:
            self._warnings.append(message)
            warnings.warn(message, OptihostWarning, stacklevel=2)

    def note(self, message: str) -> None:
        """Add a line to the summary and the report."""
        if message not in self._notes:
            self._notes.append(message)

    def figure(self, title: str, value: Any) -> None:
        """Add data to the summary and the reports: a number, text, a list, a dict, or a table as a list of dicts.

        A later figure with the same title replaces it.
        """
        self._figures[str(title)] = plain(value)


def _device_type(device: str, default: str) -> str:
    match = _DEVICE_TYPE.search(device)
    return ((match[1] or match[2]) if match else default).upper()
