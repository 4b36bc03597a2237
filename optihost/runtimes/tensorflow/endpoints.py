"""The ways to call a model: its signatures, or the tensors that the options name."""

import dataclasses
import re
from dataclasses import dataclass, field

from optihost.errors import InputError, suggest
from optihost.io.formats.dtypes import HANDLES, DType
from optihost.io.formats.protos import Message
from optihost.ir.graph.interface import split_name
from optihost.models.extraction import INITIALIZE, RESTORE, as_node_name
from optihost.models.signatures import parts
from optihost.pipeline.options import Selection
from optihost.runtimes.tensorflow.subjects import Subject
from optihost.runtimes.tensorflow.survey import Reach, tensor_name

_WRITES_STATE = re.compile(r"Assign|Scatter(Add|Sub|Update)|Apply|CountUpTo|.*PartitionedCall")
_IDLE_TERMINALS = ("Const", "NoOp", "Placeholder", "PlaceholderWithDefault")
"""A node of these ops that nothing uses is no real output, so the second model may lack it."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    signature: str | None
    inputs: dict[str, str]
    """Tensor names, by the keys that users know them under."""
    outputs: dict[str, str]
    setup: tuple[str, ...] = ()
    """Nodes to run once in each session."""
    steps: tuple[str, ...] = ()
    """Nodes to run, with the inputs, before each fetch."""
    is_restored: bool = False
    """Whether its model's loader sets up the variables and tables."""
    pinned: frozenset[str] = frozenset()
    """The inputs that an optimized model has as constants. Feeding those would hide a wrong constant."""
    assets: dict[str, str] = field(default_factory=dict)
    """The path for each asset's tensor. A GraphDef has no loader to feed them."""
    timeout: float | None = None
    """Seconds after which a call in a session is given up, if that is sooner than usual."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Outputs that cannot be fetched, and why."""

    def reach(self, subject: Subject) -> Reach:
        return subject.survey.reach([*self.outputs.values(), *self.setup, *self.steps], set(self.inputs.values()))

    def key_for(self, name: str) -> str | None:
        """The input that a user means by a key, a tensor's name or a node's."""
        if name in self.inputs:
            return name
        return next((key for key, tensor in self.inputs.items() if tensor == tensor_name(name)), None)


def endpoints(original: Subject, other: Subject | None, selection: Selection, supplied: list[str]) -> list[Endpoint]:
    """What to call in the original. `supplied` are the names that the user has values for."""
    for key in selection.signatures:
        if key not in original.signatures:
            raise InputError(
                f"there is no signature {key!r}. The model has: {', '.join(original.signatures) or 'none'}"
            )
    keys = list(selection.signatures or original.signatures)
    if selection.outputs and not selection.signatures and (original.folder is None or not (other and other.signatures)):
        keys = []
    elif other is not None and not other.signatures and len(keys) > 1:
        if "serving_default" not in keys:
            raise InputError(f"a GraphDef stands for one signature. Name one with --signature: {', '.join(keys)}")
        keys = ["serving_default"]
    found = [_of_signature(original, key) for key in keys]
    if selection.outputs or not found:
        found.append(_of_names(original, other, selection, supplied))
    return [
        dataclasses.replace(
            each,
            is_restored=not original.is_bare,
            assets=original.assets,
            pinned=frozenset(filter(None, map(each.key_for, selection.input_values))),
        )
        for each in found
    ]


def counterpart(endpoint: Endpoint, other: Subject) -> Endpoint:
    """The same call on the other model. It lacks the inputs and outputs which that model lacks."""
    if endpoint.signature is not None and endpoint.signature in other.signatures:
        own = _of_signature(other, endpoint.signature)
        return dataclasses.replace(own, outputs={k: v for k, v in own.outputs.items() if k in endpoint.outputs})
    if endpoint.signature is not None and other.signatures:
        return Endpoint(signature=endpoint.signature, inputs={}, outputs={})

    def present(tensors: dict[str, str]) -> dict[str, str]:
        found = {}
        for key, tensor in tensors.items():
            names = [tensor] if endpoint.signature is None else [f"{as_node_name(key)}:0", tensor]
            if names := [name for name in names if split_name(name)[0] in other.survey.nodes]:
                found[key] = names[0]
        return found

    nodes = other.survey.nodes
    inputs = {
        key: name
        for key, name in present(endpoint.inputs).items()
        if key not in endpoint.pinned or nodes[split_name(name)[0]].op.startswith("Placeholder")
    }
    # A model with state or tables gains initializers when it becomes a GraphDef.
    gained = [name for name in (RESTORE, INITIALIZE) if name not in endpoint.setup] if endpoint.is_restored else []
    setup = tuple(name for name in (*(gained if other.is_bare else ()), *endpoint.setup) if name in nodes)
    assets = {tensor: path for tensor, path in endpoint.assets.items() if split_name(tensor)[0] in nodes}
    return dataclasses.replace(endpoint, inputs=inputs, outputs=present(endpoint.outputs), setup=setup, assets=assets)


def _of_signature(subject: Subject, key: str) -> Endpoint:
    signature = subject.signatures[key]
    inputs, outputs = _tensors(signature.inputs), _tensors(signature.outputs)
    left_out = {
        name: why for name, tensor in outputs.items() if (why := _obstacle(subject, tensor, set(inputs.values())))
    }
    outputs = {name: tensor for name, tensor in outputs.items() if name not in left_out}
    return Endpoint(signature=key, inputs=inputs, outputs=outputs, left_out=left_out)


def _tensors(infos: Message) -> dict[str, str]:
    """A signature's side, with sparse and ragged tensors taken apart."""
    return {name: tensor_name(spec.name) for key in sorted(infos) for name, spec in parts(key, infos[key])}


def _obstacle(subject: Subject, tensor: str, fed: set[str]) -> str | None:
    if (found := subject.tensor(tensor)) is None:
        return "it is not a tensor of the graph"
    if DType.of(found.dtype.as_datatype_enum) in HANDLES:
        return "it is a handle, not a value"
    return None if subject.survey.is_harmless else subject.survey.reach([tensor], fed).obstacle


def _of_names(subject: Subject, other: Subject | None, selection: Selection, supplied: list[str]) -> Endpoint:
    survey = subject.survey
    for name in (*selection.inputs, *selection.outputs, *selection.preserve):
        if split_name(name)[0] not in survey.nodes:
            raise InputError(f"{name!r} is not in the graph.{suggest(split_name(name)[0], survey.nodes)}")
    # Only a placeholder is fed for being in the .npz: an optimizer was free to fold any other node.
    optional = [n for n in supplied if getattr(survey.nodes.get(split_name(n)[0]), "op", "").startswith("Placeholder")]
    pinned = [n for n in (*selection.input_shapes, *selection.input_values) if split_name(n)[0] in survey.nodes]
    fed = dict.fromkeys(map(tensor_name, (*selection.inputs, *pinned, *optional)))
    for name in fed:
        if _obstacle(subject, name, {name}):
            raise InputError(f"the input {name!r} cannot be fed: {_obstacle(subject, name, {name})}")
    kept = {split_name(name)[0] for name in (*fed, *selection.preserve)}
    names = selection.outputs or [name for name in survey.terminals() if name not in kept]
    if not selection.outputs and other is not None:
        names = [n for n in names if n in other.survey.nodes or survey.nodes[n].op not in _IDLE_TERMINALS] or names
    outputs, left_out = {}, {}
    targets = [n for n, _ in map(split_name, selection.preserve) if _is_target(subject, n)]
    for name in names:
        node, port = split_name(name)
        count = len(subject.graph.get_operation_by_name(node).outputs)
        targets += [node] if not count and port is None else []
        for each in range(count) if port is None else [port]:
            key = node if count == 1 and not each else f"{node}:{each}"
            if why := _obstacle(subject, f"{node}:{each}", set(fed)):
                left_out[key] = why
            else:
                outputs[key] = f"{node}:{each}"
    reaches = {name: survey.reach([f"^{name}"], fed) for name in targets}
    reaches = {name: reach for name, reach in reaches.items() if not reach.obstacle}
    if subject.checkpoint and not selection.outputs:  # an initializer would overwrite what was restored
        reaches = {name: reach for name, reach in reaches.items() if name in selection.preserve}
    fed |= dict.fromkeys(survey.reach([*outputs.values(), *(f"^{name}" for name in reaches)], fed).placeholders)
    return Endpoint(
        signature=None,
        inputs={name.removesuffix(":0"): name for name in fed},
        outputs=outputs,
        setup=tuple(name for name, reach in reaches.items() if not reach.needs_inputs),
        steps=tuple(name for name, reach in reaches.items() if reach.needs_inputs),
        left_out=left_out,
    )


def _is_target(subject: Subject, name: str) -> bool:
    """Whether a preserved node is there to be run, as an initializer is."""
    operation = subject.graph.get_operation_by_name(name)
    return not operation.outputs or bool(_WRITES_STATE.match(operation.type))
