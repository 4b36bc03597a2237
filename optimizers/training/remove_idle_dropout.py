"""Remove a dropout whose rate is zero, such as one whose `keep_prob` is pinned to 1.

It needs `--fast-math`, because the old form, floor(1 + random), is 2 about once in ten million.

Flags: --passes remove_idle_dropout,remove_controls,remove_identities,prune
Before:
    x = Placeholder(dtype=float32, shape=<2>)
    draw = RandomUniform([2], dtype=float32)
    kept = GreaterEqual(draw, 0.0)
    dropped = SelectV2(kept, x, 0.0)
    y = Relu(dropped)
After:
    x = Placeholder(dtype=float32, shape=<2>)
    y = Relu(x)
"""

from optihost import Graph, Item, Node, Value
from optihost.patterns import rule, rules

from ._layers import DRAWS, dropout, known_number, remove_unread_draws


@rule(dropout)
def keeps_everything(root: Node, scaled: Value, rate: Value | None, keep: Value | None) -> Value | None:
    keeps_all = (rate and known_number(rate.node) == 0) or (keep and known_number(keep.node) == 1)
    is_broadcast = scaled.shape is None or scaled.shape != root.output.shape
    return scaled if keeps_all and not is_broadcast else None


_apply_rules = rules(keeps_everything)


def optihost_optimize(graph: Graph, item: Item) -> None:
    if len(graph.rows(*DRAWS)):
        _apply_rules(graph, item, None)
        remove_unread_draws(graph)
