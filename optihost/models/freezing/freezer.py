"""Decides which variables to freeze, and takes out of a meta graph all that refers to them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from optihost.errors import InputError
from optihost.io.formats import protos, wire
from optihost.io.formats.checkpoint import OBJECT_GRAPH_KEY, Checkpoint
from optihost.io.formats.dtypes import REF
from optihost.io.formats.tensors import Array, Tensor
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.graph import Graph
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import find_node, hold, split_name
from optihost.models import collections, objects, signatures
from optihost.models.freezing import liveness
from optihost.models.freezing.account import Account, names
from optihost.models.freezing.captures import embed_captures
from optihost.models.freezing.constants import Rewriter, is_used
from optihost.models.freezing.handles import VARIABLE_OPS, Handles, Variable, Web, variable_nodes, variable_of
from optihost.models.freezing.object_functions import ObjectFunctions
from optihost.models.freezing.reach import Reach
from optihost.models.freezing.saver import Saver
from optihost.models.freezing.traces import share_traces
from optihost.models.meta_graph import MetaGraph
from optihost.models.signatures import fits
from optihost.models.tables import table_nodes

_NO_CHECKPOINT = "freezing needs the variables' values. Name the checkpoint with --checkpoint PREFIX."
_HALVES = ("forward_function_name", "backward_function_name")


@dataclass(frozen=True)
class Leftovers:
    """What a frozen meta graph still needs from a checkpoint."""

    keys: frozenset[str]
    object_graph: bytes

    def without(self, keys: Collection[str]) -> "Leftovers":
        """These keys go, unless an object is still restored from them. Those of a table end in "-keys" and "-values"."""
        nodes = protos.message_class("TrackableObjectGraph").FromString(self.object_graph).nodes
        held = tuple(each.checkpoint_key for node in nodes for each in node.attributes)
        return Leftovers(self.keys - {key for key in keys if not key.startswith(held)}, self.object_graph)


class Freezer:
    """One round of freezing."""

    def __init__(self, meta: MetaGraph, checkpoint: Checkpoint | None, to_checkpoint: bool, account: Account) -> None:
        self.account = account
        self.meta, self.graph, self.checkpoint, self.to_checkpoint = meta, meta.graph, checkpoint, to_checkpoint
        if not (meta.named.outputs or meta.signatures or meta.objects.nodes):
            raise InputError("this model has no signature, so name the tensors to freeze it for with --outputs")
        served = meta.served()
        for role, listed in (("input", served.inputs), ("output", served.outputs), ("preserved node", served.preserve)):
            for name in listed:
                find_node(self.graph, name, role)
        self.roots = [*served.outputs, *served.inputs, *served.preserve]
        self.untouchable = [split_name(name)[0] for name in (*served.inputs, *meta.named.preserve)]
        _forget_gradients(self.graph, meta.objects.concrete_functions)
        share_traces(meta)
        self.variables = variable_nodes(self.graph)
        self.saver = Saver(meta)
        if checkpoint is None and self.saver.origins and meta.objects.nodes:
            raise InputError(_NO_CHECKPOINT)
        self.functions = ObjectFunctions(meta, checkpoint, self.saver.origins)
        self.entries = self.functions.required()
        self.state: dict[Variable, str] = {}
        """The variables that stay, and why."""

    def run(self) -> Leftovers:
        meta, saver = self.meta, self.saver
        reach, handles = self._decide()
        gone = saver.origins.keys() - self.state.keys()
        webs = [web for web in handles.webs if self.state.keys().isdisjoint(web.variables)]
        tensors = self._read([web for web in webs if _is_read(web, reach)])
        self._record(reach, webs, tensors)
        changed = gone | {variable for web in webs for variable in web.variables}
        self._filter_collections(reach, changed)
        keeps_saver = saver.is_needed(gone)
        if keeps_saver:
            saver.forget(gone)
            self.roots += saver.names()
            reach, handles = self._analyse()
            webs = [web for web in handles.webs if not changed.isdisjoint(web.variables)]
            for web in webs:
                if web.obstacle or not changed.issuperset(web.variables):
                    raise InputError(f"cannot freeze {names(web.variables)[0]!r}: the saver uses it in an unknown way")
        else:
            meta.proto.ClearField("saver_def")
        self._prune([node.name for web in webs for nodes in web.variables.values() for node in nodes])
        Rewriter(reach, tensors, meta.objects, may_copy=self.to_checkpoint).rewrite(webs, self._bound())
        self.account.lost_methods += self.functions.restrict(self.entries, gone)
        if self.to_checkpoint and meta.objects.nodes:
            embed_captures(meta, Reach(self.graph, self.roots, self.entries))
        self._prune([])
        hold(self.graph, [])
        self._drop_reference_types()
        return self._leftovers(gone, keeps_saver)

    def _analyse(self) -> tuple[Reach, Handles]:
        reach = Reach(self.graph, self.roots, self.entries)
        return reach, Handles(reach, self.variables, self._bound(), self.untouchable)

    def _bound(self) -> dict[tuple[str, int], Variable]:
        return {place: variable for place, variable in self.functions.bound.items() if place[0] in self.entries}

    def _prune(self, held: list[str]) -> None:
        constants = [node.constant.operation for node in self.meta.objects.nodes if node.HasField("constant")]
        roots = [*self.roots, *held, *filter(self.graph.__contains__, constants)]
        Reach(self.graph, roots, self.entries).remove_the_rest()

    def _decide(self) -> tuple[Reach, Handles]:
        """Find the state. What stays for its sake, such as an initializer, may make more variables state."""
        graph, methods = self.graph, self.functions.methods()
        if methods:
            reached = Reach(graph, self.roots, self.entries).callees
            self.entries = sorted({*self.entries, *(name for name in methods if name in reached)})
        # Whoever names an op that gives nothing wants what it does.
        targets = [name for name in self.meta.named.outputs if not graph[split_name(name)[0]].outputs]
        demanded = (
            Reach(graph, [*targets, *self.meta.named.preserve]).effects() if targets or self.meta.named.preserve else []
        )
        while True:
            reach, handles = self._analyse()
            written = [web for web in handles.webs if web.writes and not web.obstacle]
            live = liveness.observed(reach, handles, demanded) if written else set()
            for web in handles.webs:
                if reason := web.obstacle or (self._why_written(web) if web.writes and web in live else ""):
                    self.state = dict.fromkeys(web.variables, reason) | self.state
                elif _is_read(web, reach) and not self.saver.origins.keys() >= web.variables.keys():
                    self.state = dict.fromkeys(web.variables, "the saver does not simply restore it") | self.state
            for pair in self.functions.copies.items():  # each loader restores only one of the two
                if reasons := [self.state[variable] for variable in pair if variable in self.state]:
                    self.state = dict.fromkeys(pair, reasons[0]) | self.state
            gone = self.saver.origins.keys() - self.state.keys()
            entries = [
                name for name in methods if name not in self.entries and not self.functions.needs_any(name, gone)
            ]
            roots = [name for name in self._definitions() if name not in self.roots]
            if not entries and not roots:
                return reach, handles
            self.entries, self.roots = sorted([*self.entries, *entries]), [*self.roots, *roots]

    def _why_written(self, web: Web) -> str:
        paths = {split_name(each.tensor_info.name)[0] for each in collections.assets(self.meta.proto)}
        is_path = all(node.function is None and node.inputs[-1].node.name in paths for node in web.writes)
        return "it holds an asset's path" if is_path else "it is written"

    def _definitions(self) -> list[str]:
        """The nodes that the collections list for the variables that stay."""
        graph, found = self.graph, []
        for each in collections.variables(self.meta.proto, *collections.VARIABLES) if self.state else ():
            name = split_name(each.variable_name)[0]
            if name in graph and variable_of(graph[name]) in self.state:
                found += collections.nodes_of(each.SerializeToString(), graph)
        return list(dict.fromkeys(found))

    def _read(self, webs: list[Web]) -> dict[Variable, Tensor]:
        origins, checkpoint = self.saver.origins, self.checkpoint
        wanted = {variable: origins[variable] for web in webs for variable in web.variables if variable in origins}
        if not wanted:
            return {}
        if checkpoint is None:
            raise InputError(_NO_CHECKPOINT)
        size = 0
        for origin in wanted.values():
            dtype, shape = checkpoint.describe(origin.key)
            lengths = [
                whole if part < 0 else part for (_, part), whole in zip(origin.region or (), shape, strict=False)
            ]
            size += math.prod(lengths or shape) * (dtype.numpy.itemsize if dtype.is_float or dtype.is_integer else 1)
        if size > wire.MAX_MESSAGE and not self.to_checkpoint:
            raise InputError(
                f"the frozen weights would take {size:,} bytes, which is past protobuf's limit of 2 GiB. "
                "Write a SavedModel with --weights checkpoint, or optimize the model without --freeze."
            )
        tensors = {}
        for variable, origin in wanted.items():
            node, tensor = self.variables[variable][0], checkpoint.tensor(origin.key, origin.region)
            dtype, declared = tensor.dtype, node.output.declared_shape
            declared = getattr(node.attrs.get("shape"), "dims", None) if node.op == "VarHandleOp" else declared
            if dtype is not node.attrs["dtype"] or not fits(tensor.shape, declared):
                raise InputError(
                    f"the checkpoint {checkpoint.prefix} does not fit the model: it has {dtype}{list(tensor.shape)} "
                    f"for {origin.key!r}, and the variable is {node.attrs['dtype']}{list(declared or ())}"
                )
            tensors[variable] = tensor
        return tensors

    def _record(self, reach: Reach, webs: list[Web], tensors: dict[Variable, Tensor]) -> None:
        account = self.account
        account.state = self.state
        account.dropped += [variable for web in webs if web.writes for variable in web.variables]
        account.frozen |= {each: tensor.size for each, tensor in tensors.items() if each not in account.dropped}
        found = [node for node in table_nodes(self.graph) if reach.mask[node.row]]
        # In a TF2 model, a function opens each table a second time.
        account.tables = [node.name for node in found if node.function is None] or [node.name for node in found]

    def _filter_collections(self, reach: Reach, gone: set[Variable]) -> None:
        """Keep the entries that name only nodes which are needed in any case, and which freezing leaves alone."""
        graph = self.graph
        cuts = [graph[split_name(name)[0]] for name in self.meta.always_fed()]
        needed = _before_feeds(reach, cuts) if any(node.inputs for node in cuts) else reach.mask

        def is_wanted(key: str, entry: Any) -> bool:
            nodes = [graph[name] for name in collections.nodes_of(entry, graph)]
            changed = any(node.op in VARIABLE_OPS and variable_of(node) in gone for node in nodes)
            return key not in collections.CONTEXTS and not changed and all(needed[node.row] for node in nodes)

        collections.keep(self.meta.proto, is_wanted)
        self.meta.proto.signature_def.pop(signatures.TRAIN_KEY, None)

    def _drop_reference_types(self) -> None:
        for definition in self.meta.proto.signature_def.values():
            for info in definition.outputs.values():
                if info.dtype > REF and info.name and not self.graph[split_name(info.name)[0]].gives_reference:
                    info.dtype -= REF

    def _leftovers(self, gone: set[Variable], keeps_saver: bool) -> Leftovers:
        origins, found = self.saver.origins, self.meta.objects
        keys = set(self.checkpoint.types if self.checkpoint and (keeps_saver or found.nodes) else ())
        keys -= {place.key for variable in gone for place in origins[variable].places}
        keys |= {place.key for variable in origins.keys() - gone for place in origins[variable].places}
        if not found.nodes:
            return Leftovers(frozenset(keys), b"")
        return Leftovers(frozenset(keys - {OBJECT_GRAPH_KEY}), objects.checkpoint_graph(found, self.functions.records))


def _is_read(web: Web, reach: Reach) -> bool:
    """Any op can read a v1 variable, and so can a fetch, also through what a write gives."""
    givers = [node for node in chain(*web.variables.values(), web.writes) if node.gives_reference]
    users = [user for node in givers for user in node.users if reach.mask[user.row] and user not in web.writes]
    return (
        bool(users)
        or any(node in reach.roots for node in givers if node not in web.writes)
        or any(map(is_used, web.reads))
    )


def _before_feeds(reach: Reach, feeds: list[Node]) -> Array:
    """A mask of what the roots need when these nodes are fed."""
    needed = np.zeros_like(reach.mask)
    needed[[node.row for node in closure(reach.roots, lambda node: () if node in feeds else node.predecessors)]] = True
    return needed


def _forget_gradients(graph: Graph, described: Collection[str]) -> None:
    """A gradient takes the same arguments as its function, and would keep those from changing."""
    library = graph.functions
    library.remove_gradients(registered_only=bool(len(graph.rows("SymbolicGradient"))))
    halves = [each for each in library.values() if not each.attrs.keys().isdisjoint(_HALVES)]
    called = set(chain(*graph.call_graph.callees.values())) if halves else set()
    for function in halves:
        if function.name not in called and function.name not in described:
            library.remove([function.name])
        elif "api_implements" not in function.attrs:
            function.update(attrs=dict.fromkeys(_HALVES))
