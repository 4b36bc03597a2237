"""The object graph, from which `tf.saved_model.load` builds a TF2 model.

Objects keep their ids through every change but `compact`, because files beside the model refer to them.
"""

import copy
from collections.abc import Collection, Iterator

from google.protobuf.message import DecodeError

from optihost.errors import InputError
from optihost.io.formats import protos
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Checkpoint
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message, filter_list
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.graph import Graph
from optihost.models.signatures import dims, set_shape

PLAIN_OBJECT = {"identifier": "_generic_user_object", "version": {"producer": 1, "min_consumer": 1}}
_SEQUENCES = ("trackable_list_wrapper", "trackable_tuple_wrapper")
_CONTAINERS = (*_SEQUENCES, "trackable_dict_wrapper", "signature_map")


def check(objects: Message, graph: Graph) -> None:
    """Raise InputError if anything that the object graph refers to is missing."""
    for node in objects.nodes:
        for name in functions_of(node):
            if name not in objects.concrete_functions:
                raise InputError(f"the object graph does not describe its function {name!r}")
    for name, function in objects.concrete_functions.items():
        if name not in graph.functions or len(function.bound_inputs) > len(graph.functions[name].signature.inputs):
            raise InputError(f"the object graph's function {name!r} is not in the library, or does not fit it")
    named = [other for node in objects.nodes for other in _references(node)]
    named += [other for function in objects.concrete_functions.values() for other in function.bound_inputs]
    if not all(0 <= other < len(objects.nodes) for other in named):
        raise InputError("the object graph refers to an object that does not exist")


def functions_of(node: Message) -> list[str]:
    if node.HasField("bare_concrete_function"):
        return [node.bare_concrete_function.concrete_function_name]
    return list(node.function.concrete_functions)


def resource_functions(objects: Message, *, filling: bool = True) -> list[str]:
    """The functions that create, fill, save and restore tables and the like. The loader runs them itself.

    Only those that fill one run after the variables are restored.
    """
    ids: list[int] = []
    for node in objects.nodes:
        if node.HasField("resource"):
            ids += [child.node_id for child in node.children if filling or child.local_name != "_initialize"]
        for saveable in () if node.HasField("variable") else node.saveable_objects.values():
            ids += [saveable.save_function, saveable.restore_function]
    return [name for each in ids for name in functions_of(objects.nodes[each])]


def rename_function(objects: Message, old: str, new: str) -> None:
    """Have the objects that ran one function of the library run another."""
    objects.concrete_functions[new].CopyFrom(objects.concrete_functions[old])
    del objects.concrete_functions[old]
    for node in objects.nodes:
        if old in (names := functions_of(node)):
            if node.HasField("function"):
                node.function.concrete_functions[:] = [new if name == old else name for name in names]
            else:
                node.bare_concrete_function.concrete_function_name = new


def signatures(objects: Message) -> dict[str, int]:
    """The id of each signature's object."""
    holders = [
        child.node_id for root in objects.nodes[:1] for child in root.children if child.local_name == "signatures"
    ]
    return {child.local_name: child.node_id for holder in holders for child in objects.nodes[holder].children}


def drop_signatures(objects: Message, keys: Collection[str]) -> None:
    for child in objects.nodes[0].children if objects.nodes else ():
        if child.local_name == "signatures":
            filter_list(objects.nodes[child.node_id].children, lambda entry: entry.local_name not in keys)
    remove(objects)


def remove(objects: Message, ids: Collection[int] = (), functions: Collection[str] = ()) -> None:
    """Take out objects and concrete functions, and then all that the root no longer leads to."""
    gone = set(ids)
    for index, node in enumerate(objects.nodes):
        if names := functions_of(node):
            if all(name in functions for name in names):
                gone.add(index)
            elif node.HasField("function"):
                node.function.concrete_functions[:] = [name for name in names if name not in functions]
    for node in objects.nodes if gone else ():
        _detach(node, gone)

    def leads_to(index: int) -> Iterator[int]:
        yield from _references(objects.nodes[index])
        for name in functions_of(objects.nodes[index]):
            yield from objects.concrete_functions[name].bound_inputs

    reached = set(closure([0][: len(objects.nodes)], leads_to))
    named = {name for index in reached for name in functions_of(objects.nodes[index])}
    # A gradient has no object, and is kept as long as the caller does not say otherwise.
    owned = {name for node in objects.nodes for name in functions_of(node)}
    for name in list(objects.concrete_functions):
        if name in functions or (name in owned and name not in named):
            del objects.concrete_functions[name]
        else:
            reached.update(objects.concrete_functions[name].bound_inputs)
    for index, node in enumerate(objects.nodes):
        if index not in reached:
            node.CopyFrom(type(node)(user_object=PLAIN_OBJECT))


def compact(objects: Message) -> dict[int, int]:
    """Drop the objects that nothing refers to. Returns the new id of each other one."""
    functions = [objects.concrete_functions[name] for name in sorted(objects.concrete_functions)]
    bound = [other for function in functions for other in function.bound_inputs]
    order = closure([0, *bound], lambda index: _references(objects.nodes[index]))
    ids = {old: new for new, old in enumerate(order)}
    nodes = [copy.deepcopy(objects.nodes[index]) for index in order]
    for node in nodes:
        for entry in (*node.children, *node.dependencies):
            entry.node_id = ids[entry.node_id]
        for slot in node.slot_variables:
            slot.original_variable_node_id = ids[slot.original_variable_node_id]
            slot.slot_variable_node_id = ids[slot.slot_variable_node_id]
        for each in node.saveable_objects.values():
            each.save_function, each.restore_function = ids[each.save_function], ids[each.restore_function]
    for function in functions:
        function.bound_inputs[:] = [ids[other] for other in function.bound_inputs]
    del objects.nodes[:]
    objects.nodes.extend(nodes)
    return ids


def _detach(node: Message, gone: set[int]) -> None:
    count = len(node.children)
    for references in (node.children, node.dependencies):
        filter_list(references, lambda entry: entry.node_id not in gone)
    if len(node.children) < count and node.user_object.identifier in _SEQUENCES:
        items = (child for child in node.children if child.local_name.isdecimal())
        for position, child in enumerate(items):
            child.local_name = str(position)
    for slot in node.slot_variables:
        if slot.original_variable_node_id in gone and slot.slot_variable_node_id not in gone:
            node.children.add(node_id=slot.slot_variable_node_id, local_name=f"slot_{slot.slot_variable_node_id}")
    filter_list(
        node.slot_variables, lambda slot: not gone & {slot.original_variable_node_id, slot.slot_variable_node_id}
    )
    for name, saveable in list(node.saveable_objects.items()):
        if gone & {saveable.save_function, saveable.restore_function}:
            del node.saveable_objects[name]


def _references(node: Message) -> Iterator[int]:
    yield from (entry.node_id for entry in (*node.children, *node.dependencies))
    for slot in node.slot_variables:
        yield from (slot.original_variable_node_id, slot.slot_variable_node_id)
    for saveable in node.saveable_objects.values():
        yield from (saveable.save_function, saveable.restore_function)


def forget_classes(objects: Message) -> None:
    """Make every object but the containers a plain one.

    Once a library such as Keras is imported, the loader revives its layers, metrics and optimizers as their classes, and
    those make variables that the frozen checkpoint lacks.
    """
    for node in objects.nodes:
        if node.HasField("user_object") and node.user_object.identifier not in _CONTAINERS:
            node.user_object.CopyFrom(type(node.user_object)(**PLAIN_OBJECT))
            for slot in node.slot_variables:  # only an optimizer can have slots
                node.children.add(node_id=slot.slot_variable_node_id, local_name=f"slot_{slot.slot_variable_node_id}")
            node.ClearField("slot_variables")


def read_saved(checkpoint: Checkpoint) -> Message:
    """The checkpoint's own object graph."""
    saved = protos.message_class("TrackableObjectGraph")()
    try:
        if checkpoint.describe(OBJECT_GRAPH_KEY) == (DType.string, ()):
            saved.ParseFromString(checkpoint.read(OBJECT_GRAPH_KEY).item())
            return saved
    except DecodeError:
        pass
    raise InputError(f"the object graph in the checkpoint {checkpoint.prefix} is corrupt")


def match_checkpoint(objects: Message, saved: Message) -> dict[int, Message]:
    """Each object's record in the checkpoint's own object graph. The loader pairs them by name, from the roots down."""
    matched: dict[int, Message] = {}
    pending = [(0, 0)][: len(objects.nodes)]
    pairs: dict[int, int] = {}
    for ours, theirs in pending:
        if ours not in matched and 0 <= theirs < len(saved.nodes):
            matched[ours], pairs[ours] = saved.nodes[theirs], theirs
            children = {child.local_name: child.node_id for child in saved.nodes[theirs].children}
            pending += [(child.node_id, children.get(child.local_name, -1)) for child in objects.nodes[ours].children]
    for ours, record in list(matched.items()):
        slots = {(s.original_variable_node_id, s.slot_name): s.slot_variable_node_id for s in record.slot_variables}
        for slot in objects.nodes[ours].slot_variables:
            theirs = slots.get((pairs.get(slot.original_variable_node_id), slot.slot_name), -1)
            if 0 <= theirs < len(saved.nodes):
                matched[slot.slot_variable_node_id] = saved.nodes[theirs]
    return matched


def checkpoint_graph(objects: Message, records: dict[int, Message]) -> bytes:
    """The checkpoint's object graph for these objects, with the values that `records` list."""
    saved = protos.message_class("TrackableObjectGraph")()
    for index, node in enumerate(objects.nodes):
        record = saved.nodes.add(children=node.children, slot_variables=node.slot_variables)
        if index in records:
            record.attributes.extend(records[index].attributes)
            if records[index].HasField("registered_saver"):
                record.registered_saver.CopyFrom(records[index].registered_saver)
    data: bytes = saved.SerializeToString(deterministic=True)
    return data


def argument_specs(objects: Message, graph: Graph, name: str) -> list[Message] | None:
    """The TensorSpecProto of each argument that a caller passes. None if some are parts of composite tensors."""
    function = objects.concrete_functions[name]
    specs = list(_specs(function.canonicalized_input_signature))
    arguments = graph.functions[name].signature.inputs[: len(specs)]
    count = len(graph.functions[name].signature.inputs) - len(function.bound_inputs)
    fits = count == len(specs) and all(
        s is not None and s.dtype == a.dtype for s, a in zip(specs, arguments, strict=True)
    )
    return specs if fits else None


def positional_names(objects: Message, name: str) -> list[str]:
    """The names of the tensors that a function takes by position, in order."""
    parts = objects.concrete_functions[name].canonicalized_input_signature.tuple_value.values
    return [spec.name for part in parts[:1] for spec in _specs(part) if spec is not None]


def result_specs(objects: Message, name: str) -> list[Message]:
    """The TensorSpecProto of each tensor that a function gives, and None for each composite."""
    return list(_specs(objects.concrete_functions[name].output_signature))


def argument_shapes(objects: Message, graph: Graph) -> dict[str, tuple[tuple[int | None, ...] | None, ...]]:
    """The shapes that the loader asks of the first arguments of each function of an object."""
    names = sorted({name for node in objects.nodes for name in functions_of(node)})
    specs = {name: argument_specs(objects, graph, name) for name in names}
    return {name: tuple(dims(spec.shape) for spec in found) for name, found in specs.items() if found}


def leaves(value: Message) -> Iterator[Message]:
    """The values in a StructuredValue's lists, tuples and dicts, in the order in which TensorFlow flattens them."""
    kind = value.WhichOneof("kind")
    inner: list[Message] = []
    if kind in ("list_value", "tuple_value"):
        inner = list(getattr(value, kind).values)
    elif kind == "dict_value":
        inner = [value.dict_value.fields[key] for key in sorted(value.dict_value.fields)]
    elif kind == "named_tuple_value":
        inner = [pair.value for pair in value.named_tuple_value.values]
    else:
        yield value
    for each in inner:
        yield from leaves(each)


def _specs(value: Message) -> Iterator[Message]:
    for leaf in leaves(value):
        if (kind := leaf.WhichOneof("kind")) in ("tensor_spec_value", "bounded_tensor_spec_value"):
            yield getattr(leaf, kind)
        elif kind in ("type_spec_value", "tensor_value", "numpy_value"):
            yield None


def narrow_input_signatures(objects: Message, name: str, index: int, shape: tuple[int | None, ...]) -> None:
    """Have the `input_signature` of a tf.function agree with its one trace, whose argument now has this shape."""
    for node in objects.nodes:
        if functions_of(node) == [name]:
            specs = list(_specs(getattr(node, node.WhichOneof("kind")).function_spec.input_signature))
            if index < len(specs) and all(spec is not None for spec in specs):
                set_shape(specs[index].shape, shape)


def follow_xla_marks(objects: Message, graph: Graph) -> None:
    """Stop the loader from compiling a tf.function whose traces have lost their marks for XLA."""
    for node in objects.nodes:
        spec = getattr(node, node.WhichOneof("kind")).function_spec if (names := functions_of(node)) else None
        if spec is not None and spec.jit_compile == spec.ON and graph.call_graph.compiled.isdisjoint(names):
            spec.ClearField("jit_compile")


def drop_keyword(objects: Message, bare: Message, key: str) -> bool:
    """Take a keyword argument out of what a signature's object accepts. False if it has no such argument."""
    parts = objects.concrete_functions[bare.concrete_function_name].canonicalized_input_signature.tuple_value.values
    if key not in bare.argument_keywords or len(parts) != 2 or key not in parts[1].dict_value.fields:
        return False
    del parts[1].dict_value.fields[key]
    bare.argument_keywords.remove(key)
    bare.allowed_positional_arguments = min(bare.allowed_positional_arguments, len(bare.argument_keywords))
    bare.ClearField("function_spec")  # the loader can do without it, as it does for older models
    return True
