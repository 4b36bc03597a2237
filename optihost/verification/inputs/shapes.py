"""The shapes of the inputs that the user has supplied, for a model's static cost. No model is run for them."""

from collections.abc import Mapping
from typing import Any

from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import find_value
from optihost.models.base import Model
from optihost.verification.inputs.drawing import Spec
from optihost.verification.inputs.supplied import read_supplied

Shapes = dict[str, tuple[int, ...]]


def of_model(given: Any, model: Model) -> Shapes:
    """By node, for the signature whose cost is shown, or else for the placeholders. Raises InputError."""
    key = model.main_signature()
    if key is None:
        inputs = {node.name: node.name for node in model.graph.nodes("Placeholder", top_level=True)}
    else:
        inputs = {name: spec.name for name, spec in model.signatures[key].inputs.items()}
    return {inputs[name]: shape for name, shape in by_key(given, model.graph, inputs, key).items()}


def by_key(given: Any, graph: Graph, inputs: Mapping[str, str], signature: str | None) -> Shapes:
    """Those of the first request. `inputs` has the tensors' names by key. Raises InputError."""
    values = {key: find_value(graph, name, "input") for key, name in inputs.items()}
    specs = {key: Spec(key, value.dtype, value.declared_shape) for key, value in values.items() if not value.port}
    keys = {name: key for key in specs for name in (values[key].node.name, f"{values[key].node.name}:0")}
    keys |= {key: key for key in specs}
    supplied = read_supplied(given).of_signature(signature)
    first = next(supplied.batches(specs, keys.get), {}) if supplied.keys(specs, keys.get) else {}
    return {key: array.shape for key, array in first.items()}
