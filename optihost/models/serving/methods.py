"""Makes a signature of a traced function, for a TF2 model that was saved without any."""

from collections.abc import Sequence

from optihost.errors import InputError
from optihost.io.formats.attrs import ShapeAttr
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.ir.graph.handles import Value
from optihost.models import objects
from optihost.models.freezing.handles import variable_of
from optihost.models.freezing.object_functions import ObjectFunctions
from optihost.models.freezing.saver import Saver
from optihost.models.meta_graph import MetaGraph
from optihost.models.signatures import DEFAULT_KEY, dims
from optihost.models.surgery.renaming import add_wrapper
from optihost.models.wording import listed

_MAIN_METHODS = ("serve", "__call__")
_TRAINING_FLAGS = ("training", "is_training")
_EXPORT_AGAIN = "Save it again with signatures=..."


def add_signatures(meta: MetaGraph, checkpoint: Checkpoint | None, asked: Sequence[str]) -> None:
    """Each method that is asked for gets a signature of its name. Otherwise the main one becomes the default."""
    found = meta.objects
    children = {child.local_name: found.nodes[child.node_id] for child in found.nodes[0].children}
    methods = {name: node for name, node in children.items() if objects.functions_of(node)}
    if not methods:
        raise InputError(f"the model has no signature, and no traced function to make one of. {_EXPORT_AGAIN}")
    main = [name for name in _MAIN_METHODS if name in methods][:1] or list(methods)
    chosen = {name: name for name in asked if name != DEFAULT_KEY}
    if not methods.keys() >= chosen.keys() or (len(main) > 1 and (DEFAULT_KEY in asked or not asked)):
        raise InputError(
            "the model has no signature, which a server needs. "
            f"Choose with --signature from its functions: {listed(sorted(methods), 20)}"
        )
    if DEFAULT_KEY in asked or not asked:
        chosen[DEFAULT_KEY] = main[0]
    for key, method in chosen.items():
        _add(meta, checkpoint, key, method, _inference_trace(found, methods[method], method))
        meta.notes.append(f"The model had no signature. The signature {key} calls its function {method}.")


def _inference_trace(found: Message, method: Message, name: str) -> str:
    traces = objects.functions_of(method)
    traces = [each for each in traces if not _trains(method, found.concrete_functions[each])] or traces
    if len(traces) > 1:
        calls = "; ".join(str(objects.positional_names(found, each)) for each in traces)
        raise InputError(
            f"the model has no signature, and its function {name} has {len(traces)} traces, of the tensors {calls}. "
            + _EXPORT_AGAIN
        )
    return traces[0]


def _trains(method: Message, trace: Message) -> bool:
    """Whether it was traced with `training=True`."""
    spec = method.function.function_spec
    lists = (pair.value.list_value.values for pair in spec.fullargspec.named_tuple_value.values if pair.key == "args")
    names = [each.string_value for each in next(lists, ())][spec.is_method :]
    parts = trace.canonicalized_input_signature.tuple_value.values
    if len(parts) != 2:
        return False
    given = dict(zip(names, parts[0].tuple_value.values, strict=False)) | dict(parts[1].dict_value.fields)
    return any(given[name].bool_value for name in _TRAINING_FLAGS if name in given)


def _add(meta: MetaGraph, checkpoint: Checkpoint | None, key: str, method: str, trace: str) -> None:
    graph, found = meta.graph, meta.objects
    taken, given = objects.argument_specs(found, graph, trace), objects.result_specs(found, trace)
    if taken is None or None in given or not given or len(given) != len(graph.functions[trace].results):
        raise InputError(
            f"the model has no signature, and its function {method} does not take and give plain tensors. {_EXPORT_AGAIN}"
        )
    captured = _captured(meta, checkpoint, trace)
    if captured is None:
        raise InputError(f"the model has no signature, and a server lacks what {method} captures. {_EXPORT_AGAIN}")
    named = sorted(found.concrete_functions[trace].output_signature.dict_value.fields)
    inputs = _by_key([spec.name if spec.name.isidentifier() else "" for spec in taken], "input", len(taken))
    outputs = _by_key(named, "output", len(given))
    arguments = [*inputs.values(), *range(len(taken), len(taken) + len(captured))]
    wrapper = add_wrapper(graph, trace, f"{trace}_signature_{len(meta.signatures)}", arguments, list(outputs.values()))
    input_specs = {name: taken[index] for name, index in inputs.items()}
    output_specs = {name: given[index] for name, index in outputs.items()}
    _add_call(meta, key, wrapper, input_specs, output_specs, captured)
    add_object(found, key, wrapper, input_specs, output_specs, found.concrete_functions[trace].bound_inputs)


def _by_key(names: list[str], prefix: str, count: int) -> dict[str, int]:
    """The position of each tensor, in the order of the keys, which is how the loader lays them out."""
    if len(set(names) - {""}) != count or len(names) != count:
        names = [f"{prefix}_{index}" for index in range(count)]
    return {name: names.index(name) for name in sorted(names)}


def passed_objects(meta: MetaGraph) -> list[tuple[int, Value]]:
    """The ids of the objects that top-level calls pass to functions, each with the tensor that stands for it."""
    graph, found = meta.graph, meta.objects
    pairs: list[tuple[int, Value]] = []
    for node in graph.nodes("StatefulPartitionedCall", "PartitionedCall", top_level=True):  # these fill the tables
        if (name := node.called_functions[0]) in found.concrete_functions:
            pairs += zip(reversed(found.concrete_functions[name].bound_inputs), reversed(node.inputs), strict=False)
    return pairs


def _captured(meta: MetaGraph, checkpoint: Checkpoint | None, trace: str) -> list[Value] | None:
    """The top-level tensors of the objects that a function is bound to. None if one has no such tensor."""
    graph, found, values = meta.graph, meta.objects, dict(passed_objects(meta))
    handles = {variable_of(node): node.output for node in graph.nodes("VarHandleOp", top_level=True)}
    variables = ObjectFunctions(meta, checkpoint, Saver(meta).origins).bound
    bound = list(found.concrete_functions[trace].bound_inputs)
    for position, index in enumerate(bound, len(graph.functions[trace].arguments) - len(bound)):
        if (variable := variables.get((trace, position))) in handles:
            values[index] = handles[variable]
        elif (name := found.nodes[index].constant.operation) in graph:
            values[index] = graph[name].output
    return [values[index] for index in bound] if values.keys() >= set(bound) else None


def _add_call(
    meta: MetaGraph,
    key: str,
    function: str,
    inputs: dict[str, Message],
    outputs: dict[str, Message],
    captured: list[Value],
) -> None:
    """The signature as a server sees it."""
    build, definition = meta.graph.builder(), meta.proto.signature_def[key]
    fed = [
        build.Placeholder(dtype=DType.of(spec.dtype), shape=ShapeAttr(dims(spec.shape)), name=f"serving_{name}")
        for name, spec in inputs.items()
    ]
    types = [DType.of(spec.dtype) for spec in outputs.values()]
    call = build.node("StatefulPartitionedCall", [*fed, *captured], name="serving_call", f=function, Tout=types)
    definition.method_name = "tensorflow/serving/predict"
    for infos, specs, values in ((definition.inputs, inputs, fed), (definition.outputs, outputs, call.outputs)):
        for (name, spec), value in zip(specs.items(), values, strict=True):
            infos[name].name, infos[name].dtype = f"{value.node.name}:{value.port}", spec.dtype
            infos[name].tensor_shape.CopyFrom(spec.shape)


def add_object(
    found: Message,
    key: str,
    function: str,
    inputs: dict[str, Message],
    outputs: dict[str, Message],
    bound: Sequence[int],
) -> None:
    """The signature as `tf.saved_model.load` sees it."""
    described = found.concrete_functions[function]
    described.bound_inputs.extend(bound)
    parts = described.canonicalized_input_signature.tuple_value.values
    parts.add().tuple_value.SetInParent()
    for side, specs in ((parts.add().dict_value, inputs), (described.output_signature.dict_value, outputs)):
        side.SetInParent()
        for name, spec in specs.items():
            side.fields[name].tensor_spec_value.CopyFrom(spec)
            side.fields[name].tensor_spec_value.name = name
    holder = next((child.node_id for child in found.nodes[0].children if child.local_name == "signatures"), None)
    if holder is None:
        found.nodes[0].children.add(node_id=(holder := len(found.nodes)), local_name="signatures")
        found.nodes.add(user_object=objects.PLAIN_OBJECT | {"identifier": "signature_map"})
    found.nodes[holder].children.add(node_id=len(found.nodes), local_name=key)
    bare = found.nodes.add().bare_concrete_function
    bare.concrete_function_name, bare.allowed_positional_arguments = function, int(len(inputs) == 1)
    bare.argument_keywords.extend(inputs)
