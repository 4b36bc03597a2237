"""Renames a model's inputs and outputs: the nodes of a GraphDef, and the keys of signatures."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optihost.errors import EditError, InputError, suggest
from optihost.io.formats import protos
from optihost.io.formats.protos import Message
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface, find_value, release, split_name
from optihost.models import objects
from optihost.models.meta_graph import MetaGraph
from optihost.models.wording import listed


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        hint = suggest(name, known) or f" Those are: {listed(sorted(known)) or 'none'}."
        raise InputError(f"cannot rename {name!r}: it is not an input or an output of the result.{hint}")


def _check_distinct(old: Collection[str], names: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for name in sorted(old):
        if (other := seen.setdefault(names.get(name, name), name)) != name:
            raise InputError(f"cannot rename: {other!r} and {name!r} would both be {names.get(name, name)!r}")


def rename_nodes(graph: Graph, interface: Interface, names: Mapping[str, str]) -> Interface:
    """Any other node that has one of the new names gets out of the way. Returns the interface under the new names."""
    names = {old.removesuffix(":0"): new.removesuffix(":0") for old, new in names.items()}
    placeholders = [node.name for node in graph.nodes("Placeholder", "PlaceholderWithDefault", top_level=True)]
    inputs = {name.removesuffix(":0") for name in (*interface.inputs, *placeholders)}
    ends = inputs | {name.removesuffix(":0") for name in interface.outputs}
    refuse_unknown(sorted(names.keys() - ends), ends)
    _check_distinct({*ends, *interface.preserve}, names)
    release(graph)
    nodes = {}
    for old in names:
        value = find_value(graph, old, "tensor") if ":" in old else None
        if value is not None and old in inputs:
            raise InputError(f"cannot rename {old!r}: only a node's first output can be an input under another name")
        nodes[old] = graph[old] if value is None else graph.builder(value.node).Identity(value).node
    moved = {old: new for old, new in names.items() if ":" not in old}
    for node in (*nodes.values(), *(graph[new] for new in names.values() if new in graph)):
        spare = f"{node.name}/inner"
        while spare in graph or spare in names.values():
            spare += "_"
        moved.setdefault(node.name, spare)
        # A resource without a shared name goes by its node's name, which only has to stay its own.
        graph.update(node, name=spare, same_values=True)
    for old, node in nodes.items():
        try:
            graph.update(node, name=names[old], same_values=True)
        except EditError as error:
            raise InputError(f"cannot rename {old!r}: {error}") from None

    def renamed(given: Sequence[str]) -> tuple[str, ...]:
        parts = ((name, *split_name(name)) for name in given)
        return tuple(names.get(name) or moved.get(node, node) + name[len(node) :] for name, node, _ in parts)

    fed = [name for name in names if name in inputs and name not in (n.removesuffix(":0") for n in interface.inputs)]
    return Interface(
        inputs=renamed([*interface.inputs, *fed]),
        outputs=renamed(interface.outputs),
        preserve=renamed(interface.preserve),
    )


def keys_of(metas: Sequence[MetaGraph]) -> set[str]:
    definitions = [meta.proto.signature_def[name] for meta in metas for name in meta.signatures]
    return {key for definition in definitions for key in (*definition.inputs, *definition.outputs)}


def rename_keys(meta: MetaGraph, names: Mapping[str, str]) -> None:
    """Rename these keys wherever a signature has them, for both loaders."""
    ids, done = objects.signatures(meta.objects), set()
    for name in meta.signatures:
        definition = meta.proto.signature_def[name]
        if names.keys().isdisjoint([*definition.inputs, *definition.outputs]):
            continue
        for entries in (definition.inputs, definition.outputs, definition.defaults):
            _rekey(entries, names)
        if name in ids and ids[name] not in done:
            done.add(ids[name])
            _rename_in_object(meta, meta.objects.nodes[ids[name]].bare_concrete_function, names, name)


def _rekey(entries: Any, names: Mapping[str, str]) -> list[int]:
    """Returns, for each new key in sorted order, the place that it had among the old ones."""
    old = sorted(entries)
    _check_distinct(old, names)
    values = {names.get(key, key): entries[key].SerializeToString() for key in old}
    entries.clear()
    for key, value in values.items():
        entries[key].ParseFromString(value)
    return sorted(range(len(old)), key=lambda index: names.get(old[index], old[index]))


def _rename_in_object(meta: MetaGraph, bare: Message, names: Mapping[str, str], signature: str) -> None:
    """The loader lays a function's arguments and results out by their sorted keys, so new keys may need a new order."""
    name = bare.concrete_function_name
    described, ends = meta.objects.concrete_functions[name], meta.graph.functions[name].signature
    parts = described.canonicalized_input_signature.tuple_value.values
    taken, given = parts[1].dict_value.fields if len(parts) == 2 else {}, described.output_signature.dict_value.fields
    arguments, results = list(range(len(ends.inputs))), list(range(len(ends.outputs)))
    if not names.keys().isdisjoint(bare.argument_keywords):
        if sorted(taken) != list(bare.argument_keywords) or len(taken) + len(described.bound_inputs) != len(arguments):
            raise InputError(f"cannot rename the inputs of {signature!r} as tf.saved_model.load sees them")
        if invalid := [names[key] for key in taken if not re.fullmatch(r"(?!\d)\w+", names.get(key, "x"))]:
            raise InputError(f"cannot rename an input to {invalid[0]!r}: tf.saved_model.load needs a Python name")
        arguments[: len(taken)] = _rekey(taken, names)
        bare.argument_keywords[:] = sorted(taken)
        bare.ClearField("function_spec")  # the loader can do without it, as it does for older models
    if not names.keys().isdisjoint(given):
        if len(given) != len(results):
            raise InputError(f"cannot rename the outputs of {signature!r}: one is a sparse or composite tensor")
        results = _rekey(given, names)
    for fields in (taken, given):
        for key in set(names.values()).intersection(fields):
            fields[key].tensor_spec_value.name = key
    if arguments != sorted(arguments) or results != sorted(results):
        wrapper = add_wrapper(meta.graph, name, f"{name}_renamed", arguments, results)
        objects.rename_function(meta.objects, name, wrapper)


def add_wrapper(graph: Graph, name: str, new_name: str, arguments: list[int], results: list[int]) -> str:
    """Add a function that calls another, with its arguments and results in these orders. Returns its name."""
    old = graph.functions[name].signature.proto
    wrapper = protos.FunctionDef(signature={"name": new_name, "is_stateful": True, "control_output": ["call"]})
    wrapper.control_ret["call"] = "call"
    call = wrapper.node_def.add(name="call", op="StatefulPartitionedCall", input=[f"in_{i}" for i in sorted(arguments)])
    call.attr["f"].func.name = name
    call.attr["Tin"].list.type[:] = [each.type for each in old.input_arg]
    call.attr["Tout"].list.type[:] = [each.type for each in old.output_arg]
    for index in arguments:
        wrapper.signature.input_arg.append(old.input_arg[index])
        wrapper.signature.input_arg[-1].name = f"in_{index}"
    for index in results:
        wrapper.signature.output_arg.add(name=f"out_{index}", type=old.output_arg[index].type)
        wrapper.ret[f"out_{index}"] = f"call:output:{index}"
    return graph.functions.add(wrapper).name
