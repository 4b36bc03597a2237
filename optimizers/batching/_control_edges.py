"""Moves the control edges that leave a node to its heir: the op that takes over its work.

A lookup may be a check, or be ordered before a write, and its heir must be so too.
"""

from collections.abc import Mapping

from optihost import Function, Graph, Node


def move_control_users(graph: Graph, heirs: Mapping[Node, Node]) -> None:
    """Give each node's control users, and its place as a control result, to its heir. No heir may depend on those users."""
    for waiter in dict.fromkeys(user for node in heirs for user in node.control_users):
        awaited = dict.fromkeys(heirs.get(each, each) for each in waiter.control_inputs)
        graph.update(waiter, control_inputs=list(awaited), same_values=True)
    listed: dict[Function, list[Node]] = {}
    for node in heirs:
        if node.is_preserved and node.function:
            listed.setdefault(node.function, []).append(node)
    for function, nodes in listed.items():
        for heir in dict.fromkeys(heirs[node] for node in nodes):
            function.add_control_result(heir)
        function.trim(control_results={node.name for node in nodes})
