"""One optimizer's changes to a meta graph, made in the order in which they depend on each other."""

import copy
from collections.abc import Hashable

from optihost.errors import InputError
from optihost.io.formats.checkpoint_writer import Revision
from optihost.ir.graph.contract import check_variable_shapes
from optihost.ir.graph.handles import Value
from optihost.ir.graph.interface import Interface, find_node, find_value
from optihost.ir.graph.model_editor import ModelEditor, SignatureEditor
from optihost.models import collections, objects, signatures
from optihost.models.base import Break
from optihost.models.editing import ends, variables
from optihost.models.editing import signatures as signature_edits
from optihost.models.editing.binding import prune, rebind
from optihost.models.meta_graph import MetaGraph
from optihost.models.meta_model import MetaModel
from optihost.models.saved import SavedModel
from optihost.models.serving.methods import passed_objects
from optihost.models.signatures import TensorSpec
from optihost.models.wording import counted
from optihost.ops.facts import Shape


class MetaGraphChanges:
    def __init__(self, model: MetaModel, meta: MetaGraph, optimizer: str) -> None:
        self._model, self._meta, self._optimizer = model, meta, optimizer
        graph = meta.graph
        self._before, self._stamp = model.snapshot(), graph._stamp
        self._signatures = {
            name: SignatureEditor(graph, self._values(each.inputs), self._values(each.outputs))
            for name, each in meta.signatures.items()
        }
        self._wiring = {name: _wiring(each) for name, each in self._signatures.items()}
        self._passed = {value: index for index, value in passed_objects(meta)}
        refusal = model.checkpoint_refusal
        if len(model.parts) > 1:
            refusal = "the meta graphs share one checkpoint. Choose one with --tags"
        self.editor = ModelEditor(graph, self._signatures, is_frozen=not meta.interface.trainable, refusal=refusal)
        self._shapes = self._output_shapes()

    def _values(self, specs: dict[str, TensorSpec]) -> dict[str, Value]:
        return {key: find_value(self._meta.graph, spec.name, "tensor") for key, spec in specs.items()}

    def _output_shapes(self) -> dict[Value, Shape]:
        values = [value for each in self._signatures.values() for value in each.outputs.values()]
        return self.editor.shapes(value for value in values if value.node.is_alive)

    def commit(self) -> Interface | None:
        meta, graph = self._meta, self._meta.graph
        if graph._stamp.store != self._stamp.store:
            if self.editor._removed or any(map(ends.has_new_ends, self._signatures.values())):
                raise InputError("it changed the model, so it must edit the graph in place and return None")
            self._signatures = {}
        proto, interface = copy.deepcopy(meta.proto), meta.interface
        try:
            return meta.interface if self._commit() else None
        except BaseException:
            meta.proto, meta.interface = proto, interface
            graph._preserved_functions, graph._argument_shapes = (
                frozenset(interface.functions),
                interface.argument_shapes,
            )
            raise

    def _commit(self) -> bool:
        model, meta, graph = self._model, self._meta, self._meta.graph
        added, resized, removed = variables.added(graph), variables.resized(graph), list(self.editor._removed)
        slots = variables.slots(meta, model.checkpoint, [*resized, *removed])
        removed += [name for name in slots if name not in resized and name not in removed]
        checkpoint = variables.resize(meta, model.checkpoint, resized) if resized else model.checkpoint
        shapes = self._output_shapes()
        reshaped = {value for value, shape in shapes.items() if _clash(shape, self._shapes.get(value))}
        changed = {
            name: each
            for name, each in self._signatures.items()
            if ends.has_new_ends(each) or not reshaped.isdisjoint(each.outputs.values())
        }
        # A size that inference cannot confirm is no longer declared, since a loader would hold the output to it.
        doubted = {value for value, shape in shapes.items() if resized and (shape is None or None in shape[1:])}
        rewired = {
            name: each
            for name, each in self._signatures.items()
            if name in changed or _wiring(each) != self._wiring[name] or not doubted.isdisjoint(each.outputs.values())
        }
        if not (added or resized or removed or rewired):
            return False

        assets = [find_node(graph, each.tensor_info.name, "asset") for each in collections.assets(meta.proto)]
        kept = self._shapes.keys() - reshaped - doubted
        for name, signature in rewired.items():
            ends.check(name, signature, assets)
            signature_edits.declare(meta, name, signature, {v: s for v, s in shapes.items() if v not in kept})
        rebind(meta)
        if added:
            checkpoint = variables.add(meta, checkpoint, added)
        for name in sorted(rewired.keys() & objects.signatures(meta.objects).keys()):
            signature_edits.outline(meta, checkpoint, name, rewired[name], self._passed)
        prune(meta)
        if removed:
            checkpoint = variables.remove(meta, checkpoint, removed)
        if added or resized:
            check_variable_shapes(graph, self._before.graph)
        graph._count("model", graph.order[:1])

        # Nothing fails from here on.
        if added or resized or removed:
            assert isinstance(model, SavedModel) and isinstance(checkpoint, Revision)
            model.revise_variables(checkpoint)
            counts = {
                "Added": len({name for name, _ in added.values()}),
                "Resized": len(resized),
                "Removed": len(removed),
            }
            meta.notes += [f"{verb} {counted(count, 'variable')}." for verb, count in counts.items() if count]
        for name, signature in changed.items():
            self._follow_inputs(name, signature)
            meta.notes.append(ends.described(name, signature))
        if changed:
            keeps_old = not reshaped and all(map(ends.only_adds_outputs, changed.values()))
            model.breaks = [*model.breaks, Break(self._optimizer, self._before, model.snapshot(), keeps_old)]
        return True

    def _follow_inputs(self, name: str, signature: SignatureEditor) -> None:
        meta, keys = self._meta, {value: key for key, value in signature.inputs.items()}
        step = {key: keys.get(value) for key, value in signature._ends[0].original.items()}
        earlier = meta.moved_inputs.get(name, {key: key for key in step})
        meta.moved_inputs = meta.moved_inputs | {name: {old: key and step.get(key) for old, key in earlier.items()}}


def _wiring(signature: SignatureEditor) -> list[Hashable]:
    """Equal as long as the signature's top-level nodes are the same. `tf.saved_model.load` does not run those."""
    return [(node, node._form, node.tensor, *node.inputs, *node.control_inputs) for node in signature._nodes()]


def _clash(new: Shape, old: Shape) -> bool:
    return not signatures.fits(new, old) and not signatures.fits(old, new)
