"""Takes out the lookup tables and assets whose last user was a signature that has been dropped.

A loader fills every table, used or not, so pruning alone would keep them all. Each loader has its own account of them:
the initializers and the saver at the top level, and the object graph.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from optihost.io.formats.protos import filter_list
from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node
from optihost.ir.graph.interface import split_name
from optihost.models import collections, objects, signatures
from optihost.models.freezing.reach import Reach
from optihost.models.freezing.saver import Saver
from optihost.models.meta_graph import MetaGraph
from optihost.models.tables import table_nodes

Holder = tuple[str, str]
"""A table, a variable or an asset's path: what kind of thing it is, and its name."""


@dataclass(frozen=True)
class Uses:
    """What some signatures use, for each loader."""

    holders: frozenset[Holder] = frozenset()
    objects: frozenset[int] = frozenset()


def uses(meta: MetaGraph, keys: Collection[str]) -> Uses:
    """Call this before the signatures are dropped."""
    outputs = [spec.name for key in keys for spec in meta.signatures[key].outputs.values()]
    ids = [index for key, index in objects.signatures(meta.objects).items() if key in keys]
    return Uses(frozenset(_holders(meta, outputs)), frozenset(_captured(meta, ids)))


def all_tables(meta: MetaGraph) -> Uses:
    """A GraphDef has only its outputs, so a table that they do not use has no user."""
    return Uses(frozenset(map(_holder, table_nodes(meta.graph))))


def asset_files(meta: MetaGraph, used: Uses) -> set[str]:
    """The assets behind these uses."""
    holders = _spread(used.holders, _steps(meta).values())
    return {each.filename for each in collections.assets(meta.proto) if _asset(each.tensor_info.name) in holders}


def _served(meta: MetaGraph) -> list[str]:
    return [*meta.signature_outputs(), *meta.named.outputs, *meta.named.preserve]


def stop_restoring(meta: MetaGraph, dropped: Uses) -> set[str]:
    """Have the saver forget the mutable tables that only the dropped signatures used. Returns their checkpoint keys."""
    if not dropped.holders or not (saver := Saver(meta)).tables:
        return set()
    idle = dropped.holders - _spread(_holders(meta, _served(meta)), _steps(meta).values())
    return saver.forget_tables([node for node, (table, _) in saver.tables.items() if _holder(table) in idle])


def drop(meta: MetaGraph, dropped: Uses) -> bool:
    """Forget what only the dropped signatures used. Returns whether there was any, and the graph needs pruning."""
    roots = [*_served(meta), meta.proto.saver_def.restore_op_name]
    used = _holders(meta, roots) if dropped.holders or dropped.objects else set()
    if dropped.holders <= used and not dropped.objects:
        return False
    steps = _steps(meta)
    suspects, needed = _spread(dropped.holders, steps.values()), _spread(used, steps.values())
    idle = {node for node, holders in steps.items() if holders & suspects and not holders & needed}
    has_lost_objects = _drop_objects(meta, dropped.objects)
    listed = meta.proto.asset_file_def
    held = {node.asset.asset_file_def_index for node in meta.objects.nodes if node.HasField("asset")}
    needed |= {_asset(each.tensor_info.name) for index, each in enumerate(listed) if index in held}
    paths = {name for kind, name in suspects - needed if kind == "asset"}
    _drop_steps(meta, idle)
    _drop_assets(meta, paths)
    return bool(idle or paths or has_lost_objects)


def _asset(tensor: str) -> Holder:
    return "asset", split_name(tensor)[0]


def _holder(node: Node) -> Holder:
    return "resource", str(node.attrs.get("shared_name") or "") or node.name


def _holders(meta: MetaGraph, names: Iterable[str]) -> set[Holder]:
    """All that running these nodes touches."""
    graph = meta.graph
    reach = Reach(graph, meta.present(names))
    known = filter(None, map(graph.signature, graph.op_counts()))
    shared = [each.proto.name for each in known if any(attr.name == "shared_name" for attr in each.proto.attr)]
    paths = map(_asset, meta.present(each.tensor_info.name for each in collections.assets(meta.proto)))
    found = {path for path in paths if reach.mask[graph[path[1]].row]}
    return found | {_holder(node) for node in (reach.nodes(*shared) if shared else ())}


def _groups(meta: MetaGraph) -> list[Node]:
    """The initializers, and all that they depend on through NoOps."""
    starts = [meta.graph[split_name(name)[0]] for name in meta.present(meta.initializers())]
    return list(closure(starts, lambda node: node.control_inputs if node.op == "NoOp" else ()))


def _steps(meta: MetaGraph) -> dict[Node, set[Holder]]:
    """Each step of initializing the model, and what it touches."""
    return {node: _holders(meta, [node.name]) for node in _groups(meta) if node.op != "NoOp"}


def _spread(holders: Iterable[Holder], steps: Collection[set[Holder]]) -> set[Holder]:
    """These, and all that it takes to initialize them."""
    return set(closure(holders, lambda holder: (other for step in steps if holder in step for other in step)))


def _drop_steps(meta: MetaGraph, idle: set[Node]) -> None:
    for node in _groups(meta):
        if node.op == "NoOp" and not idle.isdisjoint(node.control_inputs):
            kept = [each for each in node.control_inputs if each not in idle]
            meta.graph.update(node, control_inputs=kept, same_values=True)
    names = {node.name for node in idle}
    _forget(meta, collections.INITIALIZERS, names)
    if signatures.INIT_KEY in meta.proto.signature_def:
        outputs = meta.proto.signature_def[signatures.INIT_KEY].outputs.values()
        if all(split_name(info.name)[0] in names for info in outputs):
            del meta.proto.signature_def[signatures.INIT_KEY]


def _drop_assets(meta: MetaGraph, paths: set[str]) -> None:
    listed = meta.proto.asset_file_def
    kept = [index for index, each in enumerate(listed) if split_name(each.tensor_info.name)[0] not in paths]
    for node in meta.objects.nodes:
        if node.HasField("asset") and node.asset.asset_file_def_index in kept:
            node.asset.asset_file_def_index = kept.index(node.asset.asset_file_def_index)
    filter_list(listed, lambda each: split_name(each.tensor_info.name)[0] not in paths)
    _forget(meta, collections.ASSETS, paths)


def _forget(meta: MetaGraph, keys: Collection[str], names: set[str]) -> None:
    graph = meta.graph
    collections.keep(
        meta.proto, lambda key, entry: key not in keys or not names & {*collections.nodes_of(entry, graph)}
    )


def _captured(meta: MetaGraph, ids: Iterable[int]) -> list[int]:
    """These objects, and all that they hold or their functions are passed."""
    found = meta.objects

    def leads_to(index: int) -> Iterator[int]:
        node = found.nodes[index]
        yield from (entry.node_id for entry in (*node.children, *node.dependencies))
        for saveable in () if node.HasField("variable") else node.saveable_objects.values():
            yield from (saveable.save_function, saveable.restore_function)
        for name in objects.functions_of(node):
            yield from found.concrete_functions[name].bound_inputs

    return list(closure(ids, leads_to))


def _drop_objects(meta: MetaGraph, suspects: Collection[int]) -> bool:
    nodes = meta.objects.nodes
    users = [
        index
        for index, node in enumerate(nodes)
        if index not in suspects and (node.saveable_objects or objects.functions_of(node) or node.HasField("resource"))
    ]
    needed = set(_captured(meta, [*users, *objects.signatures(meta.objects).values()]))
    kinds = ("resource", "asset", "constant")
    gone = [index for index in suspects if index not in needed and nodes[index].WhichOneof("kind") in kinds]
    if gone:
        objects.remove(meta.objects, gone)
    return bool(gone)
