"""Warn of a dropout or a batch norm that is left in training mode in a model for inference. It changes nothing.

Before:
    x = Placeholder(dtype=float32, shape=<2>)
    draw = RandomUniform([2], dtype=float32)
    kept = GreaterEqual(draw, 0.5)
    y = SelectV2(kept, x, 0.0)
After:
    x = Placeholder(dtype=float32, shape=<2>)
    draw = RandomUniform([2], dtype=float32)
    kept = GreaterEqual(draw, 0.5)
    y = SelectV2(kept, x, 0.0)
"""

from optihost import Graph, Item, Node

from ._layers import DRAWS, alpha_dropout, dropout, known_number, only_drops, spelled_out_norm, training_norms

_REMOVE = "add --enable remove_training."
_EXPORT = "export it again with training=False."


def _always_runs(node: Node) -> bool:
    """Whether no flag can turn it off."""
    graph, function = node.graph, node.function
    callers = graph.call_graph.callers(function.name) if function else ()
    return not graph.branches.decisions(node) and not any(
        each.call and each.call.kind in ("if", "case") for each in callers
    )


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.trainable:
        return
    dropouts: list[Node] = []
    entangled: list[Node] = []
    if len(graph.rows(*DRAWS)):
        alphas = {match["draw"] for match in alpha_dropout.find(graph)}
        for match in dropout.find(graph):
            number = known_number((match["rate"] or match["keep"]).node)
            if number is not None and 0 < number < 1:
                (dropouts if match["draw"] in alphas or only_drops(match["draw"]) else entangled).append(match.root)
    norms = training_norms(graph) + [match.root for match in spelled_out_norm.find(graph, shared=True)]
    for what, nodes, advice in (
        ("dropout", dropouts, _REMOVE),
        ("dropout", entangled, f"{_EXPORT} Its mask has other uses, so remove_training leaves it."),
        ("batch norm", norms, f"{_REMOVE} That needs the moving statistics: if the model has lost them, {_EXPORT}"),
    ):
        if found := list(filter(_always_runs, nodes)):
            others = f" and {len(found) - 1} more are" if len(found) > 1 else " is"
            item.warn(f"the {what} {found[0].name!r}{others} in training mode. If the model is for inference, {advice}")
