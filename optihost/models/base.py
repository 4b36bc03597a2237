"""A model is one or more graphs, the interface to keep of each, and whatever has to be written back around them."""

import abc
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from optihost.errors import InputError
from optihost.io.formats import files, protos
from optihost.io.formats.wire import Piece
from optihost.ir.graph.graph import Graph
from optihost.ir.store import writer
from optihost.ir.store.settle import settle
from optihost.models import destinations
from optihost.models.tables import table_initializers
from optihost.models.wording import listed
from optihost.pipeline.interface import Interface, pin_inputs
from optihost.pipeline.options import Options

# A plain GraphDef is spared the import of what only meta graphs and surgery need.
if TYPE_CHECKING:
    from optihost.models.meta_graph import MetaGraph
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


class Model(abc.ABC):
    parts: Sequence[Part]
    original_bytes: int
    """The size of all that holds its graphs and weights, as it was read."""
    is_folder = False
    """Whether it is a SavedModel."""
    skipped: Sequence["Skipped"] = ()
    """What its graphs were read without."""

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

    def main_outputs(self) -> list[str] | None:
        """The tensors of the default signature, or else of the first. None for a model without any."""
        if not self.signatures:
            return None
        from optihost.models.signatures import DEFAULT_KEY

        candidates = [self.signatures.get(DEFAULT_KEY), *(s for key, s in self.signatures.items() if key[:2] != "__")]
        names = next(([spec.name for spec in each.outputs.values()] for each in candidates if each), [])
        return [name for name in names if name.partition(":")[0] in self.graph] or None

    @abc.abstractmethod
    def prepare(self, options: Options) -> "Model":
        """Select, pin and freeze as the options say, and work out the interfaces. The model that it returns is ready."""

    def finish(self) -> None:
        """Do what has to wait until the optimizers have run."""
        return

    @abc.abstractmethod
    def pieces(self) -> list[Piece]:
        """The binary form of its main file."""

    def size(self) -> int:
        """What `original_bytes` has become."""
        return sum(map(len, self.pieces()))

    @abc.abstractmethod
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model in the format that the path names. A failure leaves it as it was."""


class Plain:
    """The only part of a GraphDef."""

    def __init__(self, graph: Graph, interface: Interface, notes: Sequence[str] = ()) -> None:
        self.graph, self.interface, self.notes = graph, interface, list(notes)
        self.keys: dict[str, list[str]] = {}
        """If it was a signature, the keys of each input and output node, whose name may have had to differ."""
        self.assets: dict[str, str] = {}
        """The name of the asset whose path each of these inputs takes."""
        self.warnings: list[str] = []
        self.is_altered = False


class GraphModel(Model):
    """A GraphDef on its own."""

    def __init__(self, part: Plain, original_bytes: int) -> None:
        self.parts, self.original_bytes = [part], original_bytes

    def prepare(self, options: Options) -> Model:
        part, graph = self.parts[0], self.graph
        refuse(options, "a GraphDef", "tags", "signatures")
        if options.freeze and len(graph.rows("Variable", "VariableV2", "VarHandleOp")):
            part.notes.append("Nothing was frozen: a GraphDef has no values for its variables. Add --checkpoint.")
        named = Interface(
            inputs=tuple(options.inputs), outputs=tuple(options.outputs), preserve=tuple(options.preserve)
        )
        interface = named.with_default_outputs(graph)
        if interface.outputs != named.outputs:
            part.notes.append(f"No outputs were named, so every terminal node is kept: {listed(interface.outputs, 20)}")
        if fills := table_initializers(graph, interface):
            interface = dataclasses.replace(interface, preserve=(*interface.preserve, *fills))
            part.notes.append(f"Before first use, fill the lookup tables by running: {listed(fills)}")
        part.warnings, part.is_altered = [], False
        if options.input_shapes:
            from optihost.models.surgery.resizing import resize_inputs

            resized = resize_inputs(graph, options.input_shapes, (*interface.outputs, *interface.preserve))
            part.warnings, part.is_altered = resized.warnings, bool(resized.inputs)
        part.interface = pin_inputs(graph, interface, options.input_shapes, options.input_values)
        return self.rename(options.rename)

    def rename(self, names: Mapping[str, str]) -> "GraphModel":
        if names:
            from optihost.models.surgery.renaming import rename_nodes

            part = self.parts[0]
            part.interface, part.is_altered = rename_nodes(part.graph, part.interface, names), True
        return self

    def pieces(self) -> list[Piece]:
        """They are asked for twice, for the report's size and to be written, so they are kept until the next edit."""
        settle(self.graph._store)
        return list(self.graph._store.derived(writer.pieces))

    def save(self, path: str | os.PathLike[str]) -> None:
        if destinations.is_meta(path):
            from optihost.models.meta_graph import MetaGraph, MetaGraphDef

            save_meta(MetaGraph(MetaGraphDef(), self.graph), path)
        elif Path(path).suffix.lower() in files.TEXT_SUFFIXES:
            self.graph.save(path)
        else:
            files.write(Path(path), self.pieces())


def save_meta(meta: "MetaGraph", path: str | os.PathLike[str]) -> None:
    pieces = meta.pieces()
    files.write(Path(path), as_text(pieces, "MetaGraphDef") if destinations.is_text(path) else pieces)


def as_text(pieces: Sequence[Piece], message: str) -> list[Piece]:
    return [files.format_text(protos.message_class(message).FromString(b"".join(pieces)))]


def refuse(options: Options, kind: str, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"--{name.replace('signatures', 'signature')} does not apply to {kind}")
