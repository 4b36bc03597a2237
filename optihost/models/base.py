"""A model is one or more graphs, the interface to keep of each, and whatever has to be written back around them."""

import abc
import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from optihost.errors import InputError
from optihost.io.formats import files, outputs
from optihost.io.formats.scaling import Chunk
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.interface import Interface, pin_inputs
from optihost.models.tables import table_initializers
from optihost.models.wording import listed
from optihost.pipeline.options import Selection, Source, flag_of
from optihost.pipeline.task import Task

# A plain GraphDef is spared the import of what only meta graphs and surgery need.
if TYPE_CHECKING:
    from optihost.models.meta_graph import MetaGraph
    from optihost.models.saved import SavedModel
    from optihost.models.signatures import Signature
    from optihost.models.skimming import Skipped


class Part(Protocol):
    """A graph that is optimized on its own."""

    graph: Graph
    interface: Interface
    notes: list[str]
    warnings: list[str]
    is_altered: bool
    """Whether it was given an interface that the original cannot be run with: cut, resized or renamed."""


class Break(NamedTuple):
    """The model on each side of an optimizer that changed its interface. Neither has been finished."""

    optimizer: str
    before: "Model"
    after: "Model"
    keeps_old: bool
    """Whether it only added outputs, so that the old ones can still be compared."""


class Model(abc.ABC):
    parts: Sequence[Part]
    original_bytes: int
    """The size of all that holds its graphs and weights, as it was read."""
    format: outputs.Format
    """What `save` writes."""
    origin: "SavedModel | None" = None
    """The SavedModel that it was taken from, which has its assets."""
    skipped: Sequence["Skipped"] = ()
    """What its graphs were read without."""
    breaks: Sequence["Break"] = ()
    """Each time that an optimizer gave it another interface."""

    @property
    def graph(self) -> Graph:
        """The first graph, which in most models is the only one."""
        return self.parts[0].graph

    @property
    def interface(self) -> Interface:
        return self.parts[0].interface

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for part in self.parts for note in part.notes))

    @property
    def signatures(self) -> dict[str, "Signature"]:
        """The first graph's signatures."""
        return {}

    def main_signature(self) -> str | None:
        """The key of the default signature, or else of the first. None for a model without any."""
        if not self.signatures:
            return None
        from optihost.models.signatures import DEFAULT_KEY

        return (
            DEFAULT_KEY if DEFAULT_KEY in self.signatures else next((k for k in self.signatures if k[:2] != "__"), None)
        )

    def main_outputs(self) -> list[str] | None:
        """The tensors of the main signature."""
        key = self.main_signature()
        names = [] if key is None else [spec.name for spec in self.signatures[key].outputs.values()]
        return [name for name in names if name.partition(":")[0] in self.graph] or None

    @abc.abstractmethod
    def prepare(self, task: Task) -> "Model":
        """Select, pin and freeze, and work out the interfaces. The model that it returns is ready to be optimized."""

    def finish(self, task: Task) -> None:
        """Do what has to wait until the optimizers have run."""
        return

    @abc.abstractmethod
    def remaining(self, task: Task) -> Task:
        """The task for a run that starts from this prepared model, which has been cut, pinned and renamed already."""

    @abc.abstractmethod
    def copy(self) -> "Model":
        """One that can be prepared for another format, and leaves this one as it is."""

    def snapshot(self) -> "Model":
        """The prepared model as it is now. It shares the weights, and can be finished and written on its own."""
        return self.copy()

    @abc.abstractmethod
    def to_meta_graph(self) -> "MetaGraph":
        """For writing, so it may share the graph."""

    @abc.abstractmethod
    def pieces(self) -> list[Chunk]:
        """The binary form of its main file."""

    def size(self) -> int:
        """What `original_bytes` has become."""
        return sum(map(len, self.pieces()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model in its own format. A failure leaves the path as it was."""
        files.write(Path(path), self.pieces())

    @contextlib.contextmanager
    def written(self) -> Iterator[Path]:
        """A temporary copy on disk, for what reads only files."""
        import tempfile

        with tempfile.TemporaryDirectory(prefix="optihost-") as folder:
            self.save(path := Path(folder, f"model{self.format.suffix}"))
            yield path


class Plain:
    """The only part of a GraphDef."""

    def __init__(self, graph: Graph, interface: Interface, notes: Sequence[str] = ()) -> None:
        self.graph, self.interface, self.notes = graph, interface, list(notes)
        self.keys: dict[str, list[str]] = {}
        """If it was a signature, the keys of each input and output node, whose name may have had to differ."""
        self.signature: str | None = None
        """The key by which that signature was asked for."""
        self.joined: dict[str, tuple[str, str]] = {}
        """If it was several signatures, the signature and the key that each of its keys stands for."""
        self.assets: dict[str, str] = {}
        """The name of the asset whose path each of these inputs takes."""
        self.warnings: list[str] = []
        self.is_altered = False


class GraphModel(Model):
    """A GraphDef on its own."""

    format = outputs.GRAPH
    parts: list[Plain]

    def __init__(self, part: Plain, original_bytes: int, origin: "SavedModel | None" = None) -> None:
        self.parts, self.original_bytes, self.origin = [part], original_bytes, origin

    def prepare(self, task: Task) -> Model:
        part, graph, selection = self.parts[0], self.graph, task.selection
        refuse(selection, "a GraphDef", "tags", "signatures")
        if task.pipeline.freeze and len(graph.rows("Variable", "VariableV2", "VarHandleOp")):
            part.notes.append("Nothing was frozen: a GraphDef has no values for its variables. Add --checkpoint.")
        named = named_in(selection)
        interface = named.with_default_outputs(graph)
        if interface.outputs != named.outputs:
            part.notes.append(f"No outputs were named, so every terminal node is kept: {listed(interface.outputs, 20)}")
        if fills := table_initializers(graph, interface):
            interface = dataclasses.replace(interface, preserve=(*interface.preserve, *fills))
            part.notes.append(f"Before first use, fill the lookup tables by running: {listed(fills)}")
        part.warnings, part.is_altered = [], False
        if selection.input_shapes:
            from optihost.models.surgery.resizing import resize_inputs

            resized = resize_inputs(graph, selection.input_shapes, interface.outputs, interface.preserve)
            part.warnings, part.is_altered = resized.warnings, bool(resized.inputs)
        part.interface = pin_inputs(graph, interface, selection.input_shapes, selection.input_values)
        return self.rename(selection.rename)

    def rename(self, names: Mapping[str, str]) -> "GraphModel":
        if names:
            from optihost.models.surgery.renaming import rename_nodes

            part = self.parts[0]
            part.interface, part.is_altered = rename_nodes(part.graph, part.interface, names), True
        return self

    def remaining(self, task: Task) -> Task:
        return task.variant(checkpoint=None)._replace(selection=selection_of(self.interface))

    def copy(self) -> "GraphModel":
        part = copy.copy(self.parts[0])
        part.graph, part.notes = part.graph.copy(), []
        return GraphModel(part, self.original_bytes, self.origin)

    def to_meta_graph(self) -> "MetaGraph":
        from optihost.models.meta_graph import MetaGraph, MetaGraphDef

        return MetaGraph(MetaGraphDef(), self.graph)

    def pieces(self) -> list[Chunk]:
        """They are asked for twice, for the report's size and to be written, so they are kept until the next edit."""
        return self.graph._pieces(keep=True)


class ConvertedModel(GraphModel):
    """A file for another runtime, with the graph that it was made of."""

    def __init__(self, model: GraphModel, output: outputs.Format, content: bytes) -> None:
        super().__init__(model.parts[0], model.original_bytes, model.origin)
        self.format, self._content, self.breaks = output, content, model.breaks

    def pieces(self) -> list[Chunk]:
        return [self._content]


def refuse(record: Selection | Source, kind: str, *names: str) -> None:
    for name in names:
        if getattr(record, name):
            raise InputError(f"{flag_of(name)} does not apply to {kind}")


def named_in(selection: Selection) -> Interface:
    return Interface(
        inputs=tuple(selection.inputs), outputs=tuple(selection.outputs), preserve=tuple(selection.preserve)
    )


def selection_of(named: Interface, **others: Any) -> Selection:
    return Selection(inputs=named.inputs, outputs=named.outputs, preserve=named.preserve, **others)
