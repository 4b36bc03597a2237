"""A MetaGraphDef: a graph, and the signatures, collections, saver and objects that say what of it must stay."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Sequence

from google.protobuf.message import DecodeError

from optihost.errors import InputError, suggest
from optihost.io.formats import files, protos, wire
from optihost.io.formats.protos import Message
from optihost.io.formats.scaling import Chunk
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface, release, split_name
from optihost.models import collections, objects, signatures
from optihost.models.skimming import Skipped
from optihost.ops import signatures as op_table

MetaGraphDef = protos.message_class("MetaGraphDef")

_GRAPH_FIELD = 2


def split(data: Piece, number: int) -> tuple[bytes, list[memoryview]]:
    """A message without one of its fields, and that field's values, which are not copied."""
    view, rest, values = memoryview(data), [], []
    for tag, start, payload, end in wire.fields(view):
        if tag == number << 3 | wire.LENGTH:
            values.append(view[payload:end])
        else:
            rest.append(view[start:end])
    return b"".join(rest), values


def parse(data: Piece) -> tuple[Message, Piece]:
    """A binary MetaGraphDef without its graph, and the graph's bytes."""
    try:
        rest, graphs = split(data, _GRAPH_FIELD)
        return MetaGraphDef.FromString(rest), graphs[0] if len(graphs) == 1 else b"".join(graphs)
    except DecodeError:
        raise InputError(
            "it does not parse as a meta graph: it is truncated, corrupt, or another kind of file"
        ) from None


class MetaGraph:
    def __init__(self, proto: Message, graph: Graph, skipped: Skipped | None = None) -> None:
        self.skipped = skipped or Skipped()
        self.proto, self.graph = proto, graph
        """`proto` has all but the graph."""
        self.named = Interface()
        """The nodes and tensors that the user has named, as far as pins and cuts have left them."""
        self.interface = Interface()
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.is_altered = False
        self.dropped_outputs: list[str] = []
        """Those of the signatures that were not kept."""
        self.optional_inputs: set[str] = set()
        """Tensors that are in a signature only because its outputs seemed to need them."""
        self.moved_inputs: dict[str, dict[str, str | None]] = {}
        """For each signature that an optimizer has changed, the key that each old input has now, if it has one."""
        objects.check(self.objects, graph)

    def copy(self) -> "MetaGraph":
        other = copy.copy(self)
        other.proto, other.graph, other.notes = copy.deepcopy(self.proto), self.graph.copy(), []
        return other

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(self.proto.meta_info_def.tags)

    @property
    def signatures(self) -> dict[str, signatures.Signature]:
        return signatures.read(self.proto)

    def signature_inputs(self) -> list[str]:
        """The tensors that any signature takes. One may come twice."""
        return [spec.name for each in self.signatures.values() for spec in each.inputs.values()]

    def signature_outputs(self) -> list[str]:
        return [spec.name for each in self.signatures.values() for spec in each.outputs.values()]

    @property
    def objects(self) -> Message:
        return self.proto.object_graph_def

    def keep_signatures(self, keys: Sequence[str]) -> None:
        dropped = self.signatures.keys() - set(keys)
        self.dropped_outputs += [spec.name for key in dropped for spec in self.signatures[key].outputs.values()]
        for key in dropped:
            del self.proto.signature_def[key]
        if dropped:
            objects.drop_signatures(self.objects, dropped)

    def drop_idle_inputs(self) -> None:
        """Take out of the signatures each optional input that the optimizers have left without a use."""
        for definition in self.proto.signature_def.values() if self.optional_inputs else ():
            needed = self.graph.upstream(self.graph[split_name(info.name)[0]] for info in definition.outputs.values())
            for key, info in list(definition.inputs.items()):
                if info.name in self.optional_inputs and self.graph[split_name(info.name)[0]] not in needed:
                    del definition.inputs[key]

    def drop_idle_initializers(self) -> None:
        """A loader has the whole graph optimized for each op that it runs, even for one that does nothing."""
        nodes = {self.graph[split_name(name)[0]] for name in self.present(self.initializers())}
        named = {split_name(name)[0] for name in (*self.named.outputs, *self.named.preserve)}
        if nodes and all(n.op == "NoOp" and not (n.predecessors or n.successors or n.name in named) for n in nodes):
            self.proto.signature_def.pop(signatures.INIT_KEY, None)
            collections.keep(self.proto, lambda key, _: key not in collections.INITIALIZERS)
            release(self.graph)
            self.derive_interface(trainable=False)
            self.interface.bind(self.graph)
            self.graph.delete([node for node in nodes if not node.is_preserved])

    def initializers(self) -> list[str]:
        """The nodes that a loader may run once the variables are restored."""
        return [
            *self._op_signature(signatures.INIT_KEY),
            *collections.nodes(self.proto, self.graph, *collections.INITIALIZERS),
        ]

    def _op_signature(self, key: str) -> list[str]:
        definitions = self.proto.signature_def
        return (
            [spec.name for spec in signatures.flatten(definitions[key].outputs).values()] if key in definitions else []
        )

    def served(self) -> Interface:
        """What running the model takes: its signatures, initializers and assets, and whatever the user has named."""
        graph, feeds, fetches = self.graph, self.signature_inputs(), self.signature_outputs()
        for name in (*feeds, *fetches):
            if split_name(name)[0] not in graph:
                raise InputError(f"a signature names the tensor {name!r}, which is not in the graph")
        assets = [each.tensor_info.name for each in collections.assets(self.proto)]
        return Interface(
            inputs=_unique([*self.named.inputs, *feeds, *self.present(assets)]),
            outputs=_unique([*self.named.outputs, *fetches, *self.present(self.initializers())]),
            preserve=_unique([*self.named.preserve, *collections.nodes(self.proto, graph, *collections.ASSETS)]),
        )

    def always_fed(self) -> tuple[str, ...]:
        """The tensors that are fed whichever signature is run."""
        feeds = [{spec.name for spec in each.inputs.values()} for each in self.signatures.values()]
        return (*self.named.inputs, *sorted(set.intersection(*feeds) if feeds else ()))

    def derive_interface(self, trainable: bool) -> None:
        """Set `interface` to all that anything outside the graph refers to."""
        graph, proto, saver = self.graph, self.proto, self.proto.saver_def
        served = self.served()
        constants = [node.constant.operation for node in self.objects.nodes if node.HasField("constant")]
        collected = collections.nodes(proto, graph, *sorted(proto.collection_def.keys() - collections.INITIALIZERS))
        feeds = _unique([*served.inputs, *self.present([saver.filename_tensor_name])])
        runs = self.present([saver.save_tensor_name, saver.restore_op_name, *self._op_signature(signatures.TRAIN_KEY)])
        # Training or another signature may compute a tensor that is fed here, and then the graph is not cut at it.
        cuts = () if trainable else self.always_fed()
        inner = [name for name in self.present(feeds) if name not in cuts and _has_upstream(graph, name)]
        aliased = [
            name for name in sorted(proto.meta_info_def.function_aliases) if trainable and name in graph.functions
        ]
        self.interface = Interface(
            inputs=tuple(name for name in feeds if name not in inner),
            maybe_fed=tuple(inner),
            outputs=_unique([*served.outputs, *runs]),
            preserve=_unique([*served.preserve, *inner, *self.present(constants), *collected]),
            functions=_unique([*sorted(self.objects.concrete_functions), *aliased, *self._protect_captured_tensors()]),
            argument_shapes=objects.argument_shapes(self.objects, graph),
            trainable=trainable,
        )
        if not (self.named.outputs or self.signatures or self.objects.nodes):
            ends = Interface(inputs=feeds).with_default_outputs(graph).outputs
            self.interface = dataclasses.replace(self.interface, outputs=_unique([*self.interface.outputs, *ends]))
            self.notes.append("There is no signature and no outputs were named, so every terminal node is kept.")

    def _protect_captured_tensors(self) -> list[str]:
        """A custom gradient reads tensors from inside functions by name. Returns those functions."""
        captured = [node.captured_tensor for node in self.objects.nodes if node.HasField("captured_tensor")]
        for each in captured:
            with contextlib.suppress(KeyError):
                function = self.graph.functions[each.concrete_function]
                node = function[split_name(each.name)[0]]
                if node.op != "_Arg":
                    self.graph.update(node, attrs={"_grappler_do_not_remove": True}, same_values=True)
        return [each.concrete_function for each in captured]

    def present(self, names: Iterable[str]) -> list[str]:
        """Those of these nodes or tensors that are in the graph."""
        return [name for name in names if split_name(name)[0] in self.graph]

    def pieces(self) -> list[Chunk]:
        """The binary MetaGraphDef."""
        self._update_info()
        objects.follow_xla_marks(self.proto.object_graph_def, self.graph)
        graph = self.graph._pieces()
        rest = files.serialize(self.proto, "the result")
        # Other tools expect the fields in their usual order, in which only the info comes before the graph.
        cut = next(wire.fields(rest))[3] if self.proto.HasField("meta_info_def") else 0
        out = [rest[:cut], wire.header(_GRAPH_FIELD, sum(map(len, graph))), *graph, rest[cut:]]
        files.check_size(sum(map(len, out)), "the result")
        return out

    def _update_info(self) -> None:
        info, graph = self.proto.meta_info_def, self.graph
        for name in [name for name in info.function_aliases if name not in graph.functions]:
            del info.function_aliases[name]
        if not info.HasField("stripped_op_list"):
            return
        # An op that was listed keeps its entry, which says what the defaults were when its nodes were written.
        listed = {op.name: op for op in info.stripped_op_list.op}
        used = protos.OpList()
        for op in sorted(graph.op_counts()):
            if op in listed:
                used.op.append(listed[op])
            elif op not in graph.functions and (signature := op_table.standard(op) or graph.signature(op)):
                used.op.append(signature.proto)
        info.stripped_op_list.CopyFrom(used)


def select_signatures(metas: Sequence[MetaGraph], keys: Sequence[str]) -> list[MetaGraph]:
    """Keep only these signatures, and only the meta graphs that have one of them."""
    known = sorted({key for meta in metas for key in meta.signatures})
    for key in keys:
        if key not in known:
            listed = f"The signatures are: {', '.join(known)}." if known else "The model has none."
            raise InputError(f"there is no signature {key!r}. {listed}{suggest(key, known)}")
    for meta in metas if keys else ():
        meta.keep_signatures(keys)
    return [meta for meta in metas if meta.signatures or not keys]


def _has_upstream(graph: Graph, name: str) -> bool:
    node = graph[split_name(name)[0]]
    return node.op != "PlaceholderWithDefault" and bool(node.inputs or node.control_inputs)


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
