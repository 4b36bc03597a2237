"""Gives a SavedModel the `serve` tag and a signature, without which a server has no way in."""

from collections.abc import Sequence

from optihost.errors import InputError
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.dtypes import HANDLES
from optihost.io.formats.protos import Message
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.ir.graph.interface import Interface, find_node, find_value, split_name, terminal_nodes
from optihost.models import signatures
from optihost.models.meta_graph import MetaGraph
from optihost.models.serving import methods
from optihost.models.wording import listed
from optihost.ops.traits import Trait
from optihost.pipeline.options import Selection

TAG = "serve"
_TRAINING_TAGS = frozenset({"train", "eval"})


def make_servable(metas: list[MetaGraph], checkpoint: Checkpoint | None, selection: Selection) -> list[MetaGraph]:
    """The meta graphs to keep. Raises InputError, with the choices, if there is more than one sensible way to serve."""
    if not any(TAG in each.tags for each in metas):
        metas = [_tagged(metas)]
    for meta in metas:
        if meta.signatures or TAG not in meta.tags:
            continue
        if meta.objects.nodes and not selection.outputs:
            methods.add_signatures(meta, checkpoint, selection.signatures)
        else:
            outputs = tuple(selection.outputs) or _only_output(meta)
            with meta.graph._trusting_variables():
                add_signature(meta, Interface(inputs=tuple(selection.inputs), outputs=outputs))
            meta.notes.append(f"The model had no signature. {signatures.DEFAULT_KEY} gives {listed(outputs)}.")
        meta.is_altered = True
    return metas


def _tagged(metas: Sequence[MetaGraph]) -> MetaGraph:
    candidates = [each for each in metas if _TRAINING_TAGS.isdisjoint(each.tags)] or metas
    if len(candidates) > 1:
        tag_sets = "; ".join(",".join(each.tags) or "(no tags)" for each in metas)
        raise InputError(f"no meta graph has the tag {TAG}, which a server loads. Choose with --tags from: {tag_sets}")
    [meta] = candidates
    meta.notes.append(f"The meta graph now has the tag {TAG}, in place of {','.join(meta.tags) or 'none'}.")
    if len(metas) > 1:
        meta.notes.append("The meta graphs for training were left out.")
    meta.proto.meta_info_def.tags[:] = [TAG]
    meta.is_altered = True
    return meta


def _only_output(meta: MetaGraph) -> tuple[str]:
    """The one terminal node that is computed from an input."""
    saver = meta.proto.saver_def
    path = {meta.graph[split_name(name)[0]] for name in meta.present([saver.filename_tensor_name])}
    ends = [node for node in terminal_nodes(meta.graph) if node.inputs and node.outputs and not node.gives_reference]
    names = [node.name for node in ends if placeholders([node], path)]
    if len(names) != 1:
        choices = f" Its terminal nodes are: {listed(names, 20)}" if names else ""
        raise InputError(f"the model has no signature, which a server needs. Name its tensors with --outputs.{choices}")
    return (names[0],)


def add_signature(meta: MetaGraph, ends: Interface) -> None:
    """Make the default signature of these tensors, and of the placeholders that they need."""
    graph = meta.graph
    fetched = [value for name in ends.outputs for value in output_values(graph, name) if value.dtype not in HANDLES]
    if not fetched:
        raise InputError("a SavedModel needs a signature, so name the tensors that it gives with --outputs")
    named = [find_value(graph, name, "input") for name in ends.inputs]
    needed = placeholders([value.node for value in fetched], {value.node for value in named})
    definition = meta.proto.signature_def[signatures.DEFAULT_KEY]
    definition.Clear()
    definition.method_name = "tensorflow/serving/predict"
    for infos, values in (
        (definition.inputs, [*named, *(node.output for node in needed)]),
        (definition.outputs, fetched),
    ):
        for value in values:
            _describe(infos[value.name.removesuffix(":0")], value)
    meta.optional_inputs = {node.output.name for node in needed}


def output_values(graph: Graph, name: str) -> list[Value]:
    """The tensor of this name, or all outputs of the node."""
    has_port = split_name(name)[1] is not None
    return [find_value(graph, name, "output")] if has_port else find_node(graph, name, "output").outputs


def placeholders(roots: Sequence[Node], fed: set[Node]) -> list[Node]:
    """Those that the roots need besides these fed nodes."""
    starts = [node for node in roots if node not in fed]
    needed = starts[0].graph.upstream(starts, lambda node: node not in fed) if starts else ()
    return [node for node in needed if node.has(Trait.PLACEHOLDER)]


def _describe(info: Message, value: Value) -> None:
    if not value.dtype:
        raise InputError(f"a signature needs the type of {value.name!r}. Declare its op with optihost_ops.")
    info.name, info.dtype = value.name, int(value.dtype)
    signatures.set_shape(info.tensor_shape, value.shape)
