"""Pinning a meta graph's inputs to shapes or values, for both loaders: in the graph, the signatures and the objects."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optihost.errors import InputError, suggest
from optihost.io.formats.attrs import ShapeAttr
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.functions import Function
from optihost.ir.graph.handles import Value
from optihost.ir.graph.interface import find_value, hold, pin_inputs, split_name
from optihost.models import objects, signatures
from optihost.models.freezing.reach import Reach
from optihost.models.meta_graph import MetaGraph
from optihost.models.surgery.resizing import resize_inputs


def pin(
    metas: Sequence[MetaGraph], input_shapes: Mapping[str, Sequence[int | None]], input_values: Mapping[str, Any]
) -> None:
    """The names are signature keys or tensors."""
    for name in (*input_shapes, *input_values):
        if not any(has_input(meta, name) for meta in metas):
            keys = sorted({key for meta in metas for each in meta.signatures.values() for key in each.inputs})
            known = f" The signatures take: {', '.join(keys)}." if keys else ""
            hint = suggest(name, [*keys, *(node.name for node in metas[0].graph.nodes(top_level=True))])
            raise InputError(f"the input {name!r} is neither a signature's key nor in the graph.{known}{hint}")
    for meta in metas:
        shapes, values = _by_tensor(meta, input_shapes), _by_tensor(meta, input_values)
        if shapes and len(meta.graph.functions):
            _remove_idle_calls(meta)
        fetched = meta.signature_outputs()
        pinned = {find_value(meta.graph, name, "input") for name in shapes}
        reached = [meta.signatures[name] for name, _, _ in _signature_inputs(meta, pinned)]
        outputs = [spec.name for each in reached for spec in each.outputs.values()]
        resized = resize_inputs(meta.graph, shapes, outputs, [*fetched, *meta.named.outputs, *meta.named.preserve])
        meta.warnings += resized.warnings
        meta.is_altered |= bool(resized.inputs)
        inputs = pin_inputs(meta.graph, meta.named, shapes, values).inputs
        inputs = inputs if len(metas) == 1 else tuple(name for name in inputs if name in meta.named.inputs)
        meta.named = dataclasses.replace(meta.named, inputs=inputs)
        if shapes:
            _narrow(meta, {find_value(meta.graph, name, "input") for name in shapes})
        if resized.inputs:
            with meta.graph._trusting_variables():
                _describe_outputs(meta, resized.inputs)
        if values:
            _bind(meta, {find_value(meta.graph, name, "input") for name in values})


def _remove_idle_calls(meta: MetaGraph) -> None:
    """A function is inferred for all of its callers, so one that is left over from another signature would hide a change."""
    graph, kept = meta.graph, meta.signature_outputs()
    idle = {split_name(name)[0] for name in meta.dropped_outputs}
    idle -= {split_name(name)[0] for name in (*kept, *meta.named.inputs, *meta.named.outputs, *meta.named.preserve)}
    roots = [node.name for node in graph.nodes(top_level=True) if node.name not in idle or not node.call]
    Reach(graph, roots, meta.objects.concrete_functions).remove_the_rest()
    hold(graph, [])


def has_input(meta: MetaGraph, name: str) -> bool:
    return bool(_tensors(meta, name))


def _tensors(meta: MetaGraph, name: str) -> list[str]:
    keyed = [each.inputs[name].name for each in meta.signatures.values() if name in each.inputs]
    return keyed or ([name] if split_name(name)[0] in meta.graph else [])


def _by_tensor(meta: MetaGraph, given: Mapping[str, Any]) -> dict[str, Any]:
    return {tensor: value for name, value in given.items() for tensor in _tensors(meta, name)}


def _signature_inputs(meta: MetaGraph, pinned: set[Value]) -> Iterator[tuple[str, str, Value]]:
    for name, signature in meta.signatures.items():
        for key, spec in signature.inputs.items():
            if (value := find_value(meta.graph, spec.name, "input")) in pinned:
                if key not in meta.proto.signature_def[name].inputs:
                    raise InputError(f"cannot pin {key!r}: it is a part of a sparse or composite tensor")
                yield name, key, value


def _pinned_arguments(meta: MetaGraph, pinned: set[Value]) -> list[tuple[Function, int, Value]]:
    """The arguments of the object graph's functions that every call passes a pinned input for, callers first."""
    graph, call_graph = meta.graph, meta.graph.call_graph
    origin = {value: value for value in pinned}

    def passed_as(value: Value) -> Iterator[Value]:
        for user in value.users:
            name = user.called_functions[0] if user.call and user.call.kind == "call" else ""
            if name not in meta.objects.concrete_functions:
                continue
            sites = [node.inputs for node in call_graph.callers(name) if node.call and node.call.kind == "call"]
            for index, argument in enumerate(graph.functions[name].arguments):
                given = [origin.get(inputs[index]) for inputs in sites]
                if given[0] is not None and all(_alike(given[0], each) for each in given):
                    origin.setdefault(argument, given[0])
                    yield argument

    reached = closure(sorted(pinned, key=lambda value: value.name), passed_as)
    arguments = ((value, value.node.function) for value in reached)
    return [(function, function.arguments.index(value), origin[value]) for value, function in arguments if function]


def _alike(one: Value, other: Value | None) -> bool:
    return other is not None and (one.declared_shape, one.node.tensor) == (other.declared_shape, other.node.tensor)


def _narrow(meta: MetaGraph, pinned: set[Value]) -> None:
    for name, key, value in _signature_inputs(meta, pinned):
        signatures.set_shape(meta.proto.signature_def[name].inputs[key].tensor_shape, value.declared_shape or ())
    for function, index, value in _pinned_arguments(meta, pinned):
        specs, shape = objects.argument_specs(meta.objects, meta.graph, function.name), value.declared_shape or ()
        if specs is None or index >= len(specs):
            meta.notes.append(f"tf.saved_model.load will not know the pinned shape in {function.name}.")
            continue
        signatures.set_shape(specs[index].shape, shape)
        objects.narrow_input_signatures(meta.objects, function.name, index, shape)
        meta.graph.change_signature(function, argument_types={index: (value.dtype, ShapeAttr(shape))}, external=True)


def _describe_outputs(meta: MetaGraph, resized: set[Value]) -> None:
    """Replace the shapes that signatures and objects promise for outputs, which were those for the old sizes."""
    changed = meta.graph.downstream(value.node for value in resized)
    for name in meta.signatures:
        for info in meta.proto.signature_def[name].outputs.values():
            if info.name and (value := find_value(meta.graph, info.name, "output")).node in changed:
                signatures.set_shape(info.tensor_shape, value.shape)
    for function in {function for function, _, _ in _pinned_arguments(meta, resized)}:
        specs = objects.result_specs(meta.objects, function.name)
        for spec, result in zip(specs, function.results, strict=False) if None not in specs else ():
            signatures.set_shape(spec.shape, result.shape)


def _bind(meta: MetaGraph, pinned: set[Value]) -> None:
    """Signatures lose the input. Any other function that takes it has to go."""
    graph, ids = meta.graph, objects.signatures(meta.objects)
    served = {name for each in ids.values() for name in objects.functions_of(meta.objects.nodes[each])}
    arguments = _pinned_arguments(meta, pinned)
    for name, key, value in list(_signature_inputs(meta, pinned)):
        del meta.proto.signature_def[name].inputs[key]
        meta.proto.signature_def[name].defaults.pop(key, None)
        if name in ids:
            bare = meta.objects.nodes[ids[name]].bare_concrete_function
            reached = any(f.name == bare.concrete_function_name and _alike(value, v) for f, _, v in arguments)
            if not reached or not objects.drop_keyword(meta.objects, bare, key):
                raise InputError(f"cannot pin {key!r} to a value in {name!r} as tf.saved_model.load sees it")
    for name in sorted(served):
        function, positions = graph.functions[name], {index: v for f, index, v in arguments if f.name == name}
        for index, value in positions.items():
            argument = function.arguments[index]
            graph.reroute(argument, graph.builder(function).constant(value.node.tensor, name=argument.node.name))
        if positions and not graph.change_signature(function, drop_arguments=positions.keys(), external=True):
            raise InputError(f"cannot pin an input of {name!r} to a value: the calls of that function cannot change")
    if others := {function.name for function, _, _ in arguments} - served:
        objects.remove(meta.objects, functions=others)
        meta.notes.append("Only the signatures have the pinned values, so the functions behind them are gone.")
