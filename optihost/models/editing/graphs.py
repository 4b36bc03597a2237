"""New inputs and outputs for a graph on its own, whose nodes are named by their keys."""

import dataclasses

from optihost.errors import InputError
from optihost.ir.graph.handles import Value
from optihost.ir.graph.interface import Interface, find_node, find_value, release
from optihost.ir.graph.model_editor import ModelEditor, SignatureEditor
from optihost.models.base import Break, Model, Plain
from optihost.models.editing import ends
from optihost.models.extraction import Namer
from optihost.models.serving.entry import output_values, placeholders
from optihost.models.signatures import DEFAULT_KEY


class GraphChanges:
    def __init__(self, model: Model, part: Plain, optimizer: str) -> None:
        self._model, self._part, self._optimizer = model, part, optimizer
        self._before, self._stamp = model.snapshot(), part.graph._stamp
        graph, interface = part.graph, part.interface
        self._targets = [name for name in interface.outputs if not find_node(graph, name, "output").outputs]
        fetched = [value for name in interface.outputs for value in output_values(graph, name)]
        named = [find_value(graph, name, "input") for name in interface.inputs]
        needed = placeholders([value.node for value in fetched], {value.node for value in named})
        fed = [value for value in (*named, *(node.output for node in needed)) if _name(value) not in part.assets]
        self._signature = SignatureEditor(graph, self._by_key(fed), self._by_key(fetched))
        self._name = part.signature or DEFAULT_KEY
        self.editor = ModelEditor(graph, {self._name: self._signature}, is_frozen=True)

    def _by_key(self, values: list[Value]) -> dict[str, Value]:
        return {self._part.keys.get(_name(value), [_name(value)])[0]: value for value in values}

    def commit(self) -> Interface | None:
        part, graph, signature = self._part, self._part.graph, self._signature
        if not ends.has_new_ends(signature):
            return None
        if graph._stamp.store != self._stamp.store:
            raise InputError("it changed a signature, so it must edit the graph in place and return None")
        assets = [graph[name] for name in part.assets if name in graph]
        ends.check(self._name, signature, assets)
        release(graph)
        old_inputs, old_outputs = (each.original for each in signature._ends)
        unchanged = [
            *(old_inputs.items() & signature.inputs.items()),
            *(old_outputs.items() & signature.outputs.items()),
        ]
        preserved = [find_node(graph, name, "node") for name in (*part.interface.preserve, *self._targets)]
        notes: list[str] = []
        namer = Namer(graph, notes, [*preserved, *assets, *(value.node for _, value in unchanged)])
        inputs = {
            key: value if (key, value) in unchanged else namer.input(key, value, value.dtype)
            for key, value in signature.inputs.items()
        }
        outputs = {
            key: value if old_outputs.get(key) == value else namer.output(key, value, value.dtype).output
            for key, value in signature.outputs.items()
        }
        part.interface = dataclasses.replace(
            part.interface,
            inputs=(*map(_name, inputs.values()), *part.assets),
            outputs=(*map(_name, outputs.values()), *self._targets),
        )
        part.interface.bind(graph)
        graph._count("signature", [value.node.row for value in outputs.values()])
        if part.keys:
            part.keys = {_name(value): [key] for key, value in (*inputs.items(), *outputs.items())}
        part.notes += [*notes, ends.described(self._name, signature)]
        made = Break(self._optimizer, self._before, self._model.snapshot(), ends.only_adds_outputs(signature))
        self._model.breaks = [*self._model.breaks, made]
        return part.interface


def _name(value: Value) -> str:
    return value.name if len(value.node.outputs) > 1 else value.node.name
