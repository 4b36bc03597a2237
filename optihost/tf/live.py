"""Runs a plan on one graph that Grappler has handed over, and makes the result safe to hand back."""

from collections.abc import Sequence
from typing import Any

from tensorflow.python.framework import op_def_registry

from optihost.errors import OptimizerError
from optihost.io.formats import protos
from optihost.io.formats.protos import Message
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface, split_name
from optihost.ir.graph.model_editor import ModelEditor
from optihost.ops.custom import DefinedOp
from optihost.ops.info import ops_with
from optihost.ops.traits import Trait
from optihost.pipeline.plan import Plan
from optihost.pipeline.reporting.report import PassRecord
from optihost.pipeline.runner import Runner, Step
from optihost.tf.fusion import fused

_ARGUMENTS = ("_Arg", "_DeviceArg")
_ENDS = (*_ARGUMENTS, "_Retval", "_DeviceRetval")
_DONE = "_optihost_done"
"""Marks a changed function body. TensorFlow may optimize one again when it is called, and the plan must not run twice."""


class _Declared(DefinedOp):
    """A function of the library. Grappler gives a plugin only the signatures, and each body as a graph of its own."""


class _LiveRunner(Runner):
    """Also holds each result to what Grappler's later passes take for granted, on pain of an abort."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._known = self._faults()

    def _attempt(self, step: Step, model: ModelEditor | None = None) -> bool:
        changed = super()._attempt(step, model)
        if changed and (faults := self._faults() - self._known):
            raise OptimizerError(step.name, min(faults))
        return changed

    def _faults(self) -> set[str]:
        graph, faults = self.graph, set()
        if graph.functions:
            faults.add("it added a function, which Grappler does not take from a plugin")
        for op, *attrs in {(node.op, *node.attrs, *["value"] * (node.tensor is not None)) for node in graph}:
            signature = op_def_registry.get(op)
            if signature is not None:
                required = (each.name for each in signature.attr if not each.HasField("default_value"))
                faults.update(f"a {op} node lacks the attribute {name!r}" for name in required if name not in attrs)
            elif not isinstance(graph._store.custom_ops.get(op), _Declared):
                faults.add(f"TensorFlow has no op {op!r}. Load its library with tf.load_op_library first")
        return faults


def optimize(
    data: bytes,
    preserve: Sequence[str],
    fetch: Sequence[str],
    plans: Sequence[tuple[Plan, list[PassRecord]]],
    postponed: bytes | None = None,
) -> bytes | None:
    """Run each plan in turn, adding to its records. None if nothing has changed the graph.

    `postponed` is the configuration under which Grappler would have fused ops before, and is now to do so afterwards.
    """
    given = protos.GraphDef.FromString(data)
    if any(_DONE in node.attr for node in given.node):
        return None
    library = protos.FunctionDefLibrary()
    library.CopyFrom(given.library)
    given.ClearField("library")
    functions = [_Declared(f.signature.name, op_def=f.signature.SerializeToString()) for f in library.function]
    interface = _interface(given, preserve, fetch)
    data, changed = given.SerializeToString(deterministic=True), False
    for plan, records in plans:
        runner = _LiveRunner(
            Graph(data, [*plan.custom_ops(), *functions]), interface, plan.options, plan.profile, plan.plugins
        )
        plan.run(runner)
        records += runner.records
        if any(record.status == "changed" for record in runner.records):
            data, changed = runner.graph.to_bytes(), True
    if not changed and postponed is None:
        return None
    result = protos.GraphDef.FromString(data)
    _complete(result, given, changed)
    if postponed is not None and (kept := [*interface.outputs, *interface.preserve]):
        result = fused(result, kept, postponed)
        _complete(result, given, changed)
    result.library.CopyFrom(library)
    answer: bytes = result.SerializeToString(deterministic=True)
    return answer


def _interface(graph: Message, preserve: Sequence[str], fetch: Sequence[str]) -> Interface:
    """Grappler does not say what is fed. A function is fed its arguments; a Session may be fed anything it preserves."""
    ops = {node.name: node.op for node in graph.node}
    outputs = tuple(name for name in fetch if split_name(name)[0] in ops)
    fetched = {split_name(name)[0] for name in outputs}
    kept = [name for name in preserve if name in ops]
    is_function = any(op in _ENDS for op in ops.values())
    if is_function:
        inputs, maybe_fed = [name for name, op in ops.items() if op in _ARGUMENTS], []
    else:
        read = {split_name(name)[0] for node in graph.node for name in node.input if not name.startswith("^")}
        inputs = [name for name in kept if ops[name] in ops_with(Trait.PLACEHOLDER)]
        maybe_fed = [name for name in kept if name in read]
    return Interface(
        inputs=tuple(inputs),
        outputs=outputs,
        preserve=tuple(name for name in kept if name not in fetched),
        maybe_fed=tuple(maybe_fed),
        trainable=True,
    )


def _complete(result: Message, given: Message, changed: bool) -> None:
    """Give every node its default attributes and a device: TensorFlow is past the stage at which it adds them."""
    is_function = any(node.op in _ENDS for node in given.node)
    before = {node.name: node.device for node in given.node}
    fallback = next(filter(None, before.values()), "")
    devices: dict[str, str] = {}
    for node in result.node:
        if not node.device and before.get(node.name) != "":
            nearby = (devices.get(split_name(name)[0]) for name in node.input)
            node.device = before.get(node.name) or next(filter(None, nearby), fallback)
        devices[node.name] = node.device
        signature = op_def_registry.get(node.op)
        for attr in signature.attr if signature else ():
            if attr.name not in node.attr and attr.HasField("default_value"):
                node.attr[attr.name].ParseFromString(attr.default_value.SerializeToString())
        if changed and is_function and node.op not in _ENDS:
            node.attr[_DONE].b = True
    result.versions.CopyFrom(given.versions)
