"""What running some nodes involves. It reads TensorFlow's own messages, so that no fault of the host can mislead it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from optihost.io.formats.dtypes import DType
from optihost.io.formats.protos import Message
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.interface import split_name

PROBE = "optihost_probe"
"""In the names of the nodes by which optihost watches a model. They are no part of it."""

_RANDOM = re.compile(
    r"(?!Stateless).*(Random|TruncatedNormal|Multinomial|Sampler|SampleDistorted|Shuffle|Stateful(Uniform|Standard))"
    r"|Fractional(Avg|Max)Pool$|Timestamp|NonDeterministicInts|.*PyFunc|CudnnRNN"
)
_OBSTACLES = (
    (re.compile(r"Save(V2|Slices)?$|MergeV2Checkpoints|WriteFile|CreateSummary|DatasetToTFRecord"), "writes files"),
    (re.compile(r"Restore(V2|Slice)?$"), "restores a checkpoint"),
    (re.compile(r"Queue(De|En)queue|ReaderRead"), "waits for a queue. Name the tensors to feed with --inputs"),
)


def tensor_name(name: str) -> str:
    node, port = split_name(name)
    return f"{node}:{port or 0}"


class Survey:
    def __init__(self, graph_def: Message) -> None:
        self.nodes = {node.name: node for node in graph_def.node}
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        bodies = {name: function.node_def for name, function in self._functions.items()}
        self.is_harmless = Reach(list(self.nodes.values()), bodies, False).obstacle is None

    def terminals(self) -> list[str]:
        used = {split_name(name)[0] for node in self.nodes.values() for name in node.input}
        return [name for name in self.nodes if name not in used]

    def reach(self, names: Iterable[str], fed: Collection[str]) -> "Reach":
        """The nodes that run for these tensors or nodes, when the tensors in `fed` are fed."""
        fed_nodes = {split_name(name)[0] for name in fed}

        def is_fed(name: str) -> bool:
            return tensor_name(name) in fed or (name.startswith("^") and split_name(name)[0] in fed_nodes)

        def computed(inputs: Iterable[str]) -> Iterator[str]:
            return (node for name in inputs if (node := split_name(name)[0]) in self.nodes and not is_fed(name))

        def called(nodes: Iterable[Message]) -> Iterator[str]:
            return (name for node in nodes for name in _functions_named(node) if name in self._functions)

        wanted = list(names)
        top = [self.nodes[name] for name in closure(computed(wanted), lambda name: computed(self.nodes[name].input))]
        functions = closure(called(top), lambda name: called(self._functions[name].node_def))
        reads_feeds = any(map(is_fed, (*wanted, *(name for node in top for name in node.input))))
        return Reach(top, {name: self._functions[name].node_def for name in functions}, reads_feeds)


def _functions_named(node: Message) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func.name
        elif value.HasField("list"):
            yield from (function.name for function in value.list.func)


class Reach:
    def __init__(self, top_level: list[Message], bodies: Mapping[str, Iterable[Message]], reads_feeds: bool) -> None:
        self.top_level, self.functions = {node.name for node in top_level}, set(bodies)
        self.nodes = [*top_level, *(node for body in bodies.values() for node in body)]
        self.placeholders = sorted(f"{n.name}:0" for n in top_level if n.op in ("Placeholder", "PlaceholderV2"))
        self.needs_inputs = reads_feeds or bool(self.placeholders)
        self.ops = sorted({node.op for node in self.nodes if PROBE not in node.name})

    @property
    def may_be_random(self) -> bool:
        return any(map(_RANDOM.match, self.ops))

    @property
    def obstacle(self) -> str | None:
        """Why verification will not run these nodes."""
        return next((f"it {why}" for kind, why in _OBSTACLES if any(map(kind.match, self.ops))), None)

    @property
    def types(self) -> set[DType]:
        """The types that anything is computed in."""
        return {DType.of(n.attr["T"].type) for n in self.nodes if "T" in n.attr and n.op != "Identity"}
