"""Shows optimizers the variables of a meta graph with their checkpoint values, and stores the values that they assign."""

import functools
import weakref
from collections.abc import Sequence

from optihost.errors import InputError
from optihost.io.formats.checkpoint import Checkpoint
from optihost.io.formats.checkpoint_writer import Revision
from optihost.io.formats.dtypes import DType
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node, Value
from optihost.kernels.tables import PURE
from optihost.models import collections
from optihost.models.freezing.handles import READS, VARIABLE_OPS, Handles, Variable, variable_nodes
from optihost.models.freezing.object_functions import ObjectFunctions
from optihost.models.freezing.reach import Reach
from optihost.models.freezing.saver import Origin, Saver
from optihost.models.meta_graph import MetaGraph


class CheckpointValues:
    """A graph's `VariableSource`. Nothing is analysed until an optimizer asks."""

    def __init__(self, meta: MetaGraph, checkpoint: Checkpoint, refusal: str) -> None:
        self._meta_ref = weakref.ref(meta)  # the graph holds this object, and a cycle would keep the weights in memory
        self._checkpoint, self.refusal = checkpoint, refusal
        self._tensors: dict[str, Tensor] = {}
        self._traced: _Trace | None = None

    @functools.cached_property
    def _saved(self) -> dict[Variable, Origin]:
        meta = self._meta_ref()
        origins = Saver(meta).origins if meta else {}
        return {variable: origin for variable, origin in origins.items() if origin.key in self._checkpoint.types}

    @functools.cached_property
    def _copies(self) -> dict[Variable, Variable]:
        meta = self._meta_ref()
        return ObjectFunctions(meta, self._checkpoint, self._saved).copies if meta else {}

    @functools.cached_property
    def origins(self) -> dict[str, Origin]:
        shown = {variable: origin for variable, origin in self._saved.items() if variable not in self._copies}
        return {name: origin for (container, name), origin in shown.items() if not container}

    def places(self) -> list[tuple[str, Origin]]:
        """Each variable's name, with each place in the checkpoint that holds its value."""
        copies = [(name, self._saved[copy]) for copy, (container, name) in self._copies.items() if not container]
        return [(name, place) for name, origin in (*self.origins.items(), *copies) for place in origin.places]

    def names(self) -> list[str]:
        return list(self.origins)

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._checkpoint.tensor(self.origins[name].key, self.origins[name].region)
        return self._tensors[name]

    def users(self, name: str) -> list[Node]:
        meta, trace = self._meta_ref(), self._trace(None)
        return list(map(meta.graph.node, trace.user_rows(("", name)))) if meta and trace else []

    def is_written(self, name: str) -> bool:
        return any(node.op not in READS and not node._form.traits & PURE for node in self.users(name))

    def behind(self, value: Value) -> str | None:
        while value.node.op in ("Identity", "ReadVariableOp") and not value.is_fed and value.node.inputs:
            value = value.node.inputs[0]
        is_handle = value.node.gives_reference or value.dtype is DType.resource
        trace = self._trace(value) if is_handle and not value.is_fed else None
        container, name = (trace and trace.variable(value)) or ("", "")
        return name if not container and name in self.origins else None

    def _trace(self, asked: Value | None) -> "_Trace | None":
        """Edits do not change which variable an old handle is, so within one optimizer only a new one is traced again."""
        if (meta := self._meta_ref()) is None:
            return None
        graph, trace = meta.graph, self._traced
        if trace is None or not trace.covers(graph, asked):
            self._traced = _Trace(meta, self._checkpoint, self._saved, self._copies)
        return self._traced


class _Trace:
    """Where the variables' handles go, as rows and ports."""

    def __init__(
        self, meta: MetaGraph, checkpoint: Checkpoint, saved: dict[Variable, Origin], copies: dict[Variable, Variable]
    ) -> None:
        graph, saver = meta.graph, meta.proto.saver_def
        ends = [name for name in meta.interface.outputs if name not in (saver.save_tensor_name, saver.restore_op_name)]
        roots = [*ends, *collections.nodes(meta.proto, graph, "train_op", "update_ops"), *meta.named.preserve]
        roots += [node.name for node in graph.nodes(*VARIABLE_OPS, top_level=True)]
        reach = Reach(graph, roots, meta.objects.concrete_functions)
        # The calls that showed the copies may have been inlined since.
        bound = {
            place: copies.get(each, each) for place, each in ObjectFunctions(meta, checkpoint, saved).bound.items()
        }
        handles = Handles(reach, variable_nodes(graph), bound, ())
        self._variables: dict[tuple[int, int], Variable] = {}
        self._users: dict[Variable, dict[int, None]] = {}
        routers = {node for web in handles.webs for node in web.routers}
        for node in handles.handlers():
            for value in (*node.inputs, *node.outputs):
                web = handles.web_of((value.node.row, value.port))
                if web is not None and len(web.variables) == 1:
                    self._variables[value.node.row, value.port] = next(iter(web.variables))
                for variable in web.variables if web and value.node != node and node not in routers else ():
                    self._users.setdefault(variable, {})[node.row] = None
        self._counter, self._stamp = weakref.ref(graph._counter), graph._stamp

    def covers(self, graph: Graph, asked: Value | None) -> bool:
        """Whether it still knows this handle, or without one, all users. Each run of an optimizer has its own counter."""
        then, now = self._stamp, graph._stamp
        is_current = then.store == now.store and self._counter() is graph._counter
        return is_current and (asked.node.row < then.rows if asked else then == now)

    def variable(self, value: Value) -> Variable | None:
        return self._variables.get((value.node.row, value.port))

    def user_rows(self, variable: Variable) -> list[int]:
        return list(self._users.get(variable, ()))


def with_assigned(metas: Sequence[MetaGraph], checkpoint: Checkpoint) -> Revision | None:
    """The checkpoint with the values that optimizers have assigned. None if they have assigned none."""
    if not any(meta.graph._assigned for meta in metas):
        return None
    sources = [meta.graph._variable_source for meta in metas]
    values: dict[Origin, Tensor | None] = {}
    for meta, source in zip(metas, sources, strict=True):
        assert isinstance(source, CheckpointValues)
        assigned = meta.graph._assigned
        for origin, tensor in ((origin, assigned.get(name)) for name, origin in source.places()):
            if values.setdefault(origin, tensor) != tensor:
                raise InputError(
                    f"the meta graphs share one checkpoint, and were given different values for {origin.key!r}. "
                    "Choose one with --tags."
                )
    added = {origin.key: tensor for origin, tensor in values.items() if tensor is not None and not origin.region}
    wholes: dict[str, Array] = {}
    for origin, tensor in values.items():
        if tensor is not None and origin.region:
            if origin.key not in wholes:
                wholes[origin.key] = checkpoint.read(origin.key).copy()
            place = tuple(slice(start, None if length < 0 else start + length) for start, length in origin.region)
            wholes[origin.key][place] = tensor.numpy()
    added |= {key: Tensor(whole, checkpoint.types[key][0]) for key, whole in wholes.items()}
    return Revision(checkpoint, checkpoint.types, added)
