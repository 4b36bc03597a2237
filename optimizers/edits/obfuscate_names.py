"""Give every node that is not fed, fetched or preserved a short name that says nothing.

Before:
    x = Placeholder(dtype=float32)
    secret_gate = Tanh(x)
    y = Mul(x, secret_gate)
After:
    x = Placeholder(dtype=float32)
    a = Tanh(x)
    y = Mul(x, a)
"""

import itertools
import string
from collections.abc import Iterator

from optihost import Graph, Node, Trait


def optihost_optimize(graph: Graph) -> None:
    scopes: list[tuple[list[Node], list[str]]] = [(graph.nodes(top_level=True), [])]
    for function in graph.functions.values():
        if not function.is_generic:
            signature = function.signature
            scopes.append((function.nodes(), [end.name for end in (*signature.inputs, *signature.outputs)]))
    for nodes, ends in scopes:
        _shorten(graph, nodes, ends)


def _shorten(graph: Graph, nodes: list[Node], reserved: list[str]) -> None:
    # A placeholder is fed by its name, even if nobody has listed it as an input.
    free = [node for node in nodes if not node.is_preserved and not node.has(Trait.PLACEHOLDER)]
    holders = {node.name: node for node in nodes}
    fixed = holders.keys() - {node.name for node in free} | set(reserved)
    spare = (name for name in map("renaming_{}".format, itertools.count()) if name not in holders)
    for node, name in zip(free, (name for name in _short_names() if name not in fixed), strict=False):
        if node.name != name:
            with graph.rewrite("name", node) as allowed:
                if not allowed:
                    return
                if name in holders and holders[name].name == name:
                    graph.update(holders[name], name=next(spare), same_values=True)
                graph.update(node, name=name, same_values=True)


def _short_names() -> Iterator[str]:
    for length in itertools.count():
        for letters in itertools.product(string.ascii_letters, *[string.ascii_letters + string.digits] * length):
            yield "".join(letters)
