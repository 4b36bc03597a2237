"""Which written variables an output, or an effect other than writing such a variable, can depend on."""

from collections.abc import Collection, Iterator

from optihost.ir.analysis.closure import closure
from optihost.ir.graph.handles import Node
from optihost.kernels import tables as c
from optihost.models.freezing.handles import READS, VARIABLE_OPS, Handles, Web
from optihost.models.freezing.reach import Reach


def observed(reach: Reach, handles: Handles, demanded: Collection[Node]) -> set[Web]:
    """The webs whose content matters. `demanded` are nodes that are run for their effect."""
    sources_of, library = reach.graph._sources, reach.graph.functions
    optional = {node for web in handles.webs if not web.obstacle for node in web.writes}.difference(demanded)
    calls = {node.row: call for node, call in reach.calls.items()}
    givers: dict[int, list[tuple[int, int]]] = {}  # for each argument's row, all that may be passed as it
    seen = [(value.node.row, value.port) for node in reach.roots for value in node.outputs]
    for row, call in calls.items():
        sources = sources_of(row)
        seen += sources[: call.skipped]
        fed_back = [(result, 0) for result in call.callees[0]._record.results] if call.condition else []
        seen += [(result, 0) for result in call.condition._record.results] if call.condition else []
        for function in call.functions:
            for index, argument in enumerate(function._record.arguments):
                givers.setdefault(argument, []).extend([sources[call.skipped + index], *fed_back[index : index + 1]])
    for name in (*reach.entries, *reach.hidden):
        seen += [(result, 0) for result in library[name]._record.results]
    seen += [(node.row, 0) for node in reach.effects() if node not in optional and node.op not in VARIABLE_OPS + READS]
    # A v1 branch decides what runs through control edges too.
    seen += [slot for node in reach.where(c.SWITCH) for slot in sources_of(node.row)[1:]]
    seen += [(node.row, 0) for node in reach.nodes("LoopCond")]
    live: set[Web] = set()

    def causes(slot: tuple[int, int]) -> Iterator[tuple[int, int]]:
        row, port = slot
        if (web := handles.web_of(slot)) and web not in live:
            live.add(web)
            yield from ((node.row, 0) for node in web.writes)
        if row in calls:
            yield from ((function._record.results[port], 0) for function in calls[row].callees)
            yield from [sources_of(row)[port]] if calls[row].condition else []
        else:
            yield from givers.get(row) or sources_of(row)

    closure(seen, causes)
    return live
