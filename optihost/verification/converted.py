"""Calling a converted model as the original is called, though its converter has spelled the names its own way."""

from collections.abc import Mapping

from optihost.io.formats.tensors import Array
from optihost.models.extraction import as_node_name
from optihost.runtimes import Arrays, Program, Refusal
from optihost.runtimes.tensorflow.endpoints import Endpoint
from optihost.runtimes.tensorflow.loaders import Caller


def caller(program: Program) -> Caller:
    def call(endpoint: Endpoint, values: Mapping[str, Array]) -> Arrays:
        results = program.run(*feeds(program, endpoint, values))
        return {_key(name, endpoint.outputs): array for name, array in results.items()}

    return call


def feeds(program: Program, endpoint: Endpoint, values: Mapping[str, Array]) -> tuple[str | None, Arrays]:
    """A call of the original, as the arguments of `Program.run`."""
    signature = signature_for(program, endpoint.signature)
    keys = {name: _key(name, endpoint.inputs) for name in program.inputs(signature)}
    if strange := [name for name, key in keys.items() if key not in values]:
        raise Refusal(f"it needs the input {strange[0]!r}, which the original does not have", False)
    return signature, {name: values[key] for name, key in keys.items()}


def signature_for(program: Program, wanted: str | None) -> str | None:
    if wanted in program.signatures or not program.signatures:
        return wanted if program.signatures else None
    if len(program.signatures) > 1:
        raise Refusal(f"it has no signature {wanted!r}, only {', '.join(program.signatures)}", False)
    return program.signatures[0]


def _key(name: str, tensors: Mapping[str, str]) -> str:
    """The original's key for a converted model's name, or else that name."""
    if name in tensors:
        return name
    bare = name.removesuffix(":0")
    by_key = (key for key in tensors if bare in (key, as_node_name(key)))
    by_tensor = (key for key, tensor in tensors.items() if bare == tensor.removesuffix(":0"))
    return next(by_key, None) or next(by_tensor, name)
