"""What running some nodes involves. It reads TensorFlow's own messages, so that no fault of the host can mislead it."""

import re
from collections.abc import Collection, Iterable, Iterator

from optihost.formats.dtypes import DType
from optihost.formats.protos import Message
from optihost.pipeline.interface import split_name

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
        bodies = (node for function in self._functions.values() for node in function.node_def)
        self.is_harmless = Reach([], [*self.nodes.values(), *bodies], False).obstacle is None

    def terminals(self) -> list[str]:
        used = {split_name(name)[0] for node in self.nodes.values() for name in node.input}
        return [name for name in self.nodes if name not in used]

    def reach(self, names: Iterable[str], fed: Collection[str]) -> "Reach":
        """The nodes that run for these tensors or nodes, when the tensors in `fed` are fed."""
        fed_nodes = {split_name(name)[0] for name in fed}
        found: dict[str, Message] = {}
        pending, feeds = list(names), set()
        while pending:
            name = pending.pop()
            base = split_name(name)[0]
            if tensor_name(name) in fed or (name.startswith("^") and base in fed_nodes):
                feeds.add(name)
            elif base not in found and base in self.nodes:
                found[base] = self.nodes[base]
                pending += found[base].input
        every = list(found.values())
        called: set[str] = set()
        for node in every:  # the list grows by each function's body
            for name in _functions_named(node):
                if name in self._functions and name not in called:
                    called.add(name)
                    every += self._functions[name].node_def
        return Reach(list(found.values()), every, bool(feeds))


def _functions_named(node: Message) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func.name
        elif value.HasField("list"):
            yield from (function.name for function in value.list.func)


class Reach:
    def __init__(self, top_level: list[Message], every: list[Message], reads_feeds: bool) -> None:
        self.nodes = every
        self.placeholders = sorted(f"{n.name}:0" for n in top_level if n.op in ("Placeholder", "PlaceholderV2"))
        self.needs_inputs = reads_feeds or bool(self.placeholders)
        self._ops = sorted({node.op for node in every})

    @property
    def may_be_random(self) -> bool:
        return any(map(_RANDOM.match, self._ops))

    @property
    def obstacle(self) -> str | None:
        """Why verification will not run these nodes."""
        return next((f"it {why}" for kind, why in _OBSTACLES if any(map(kind.match, self._ops))), None)

    @property
    def types(self) -> set[DType]:
        """The types that anything is computed in."""
        return {DType.of(n.attr["T"].type) for n in self.nodes if "T" in n.attr and n.op != "Identity"}
