"""Finds the arguments and results that a family of functions does not need."""

from collections.abc import Collection

from optihost import Effects, Family, Node, closure


def used_results(family: Family) -> set[int]:
    """The positions that some call needs. A fetched output keeps its number, and so do those before it."""
    outputs = [value for call in family.calls for value in call.node.outputs]
    last_fetched = max((value.port for value in outputs if value.is_fetched), default=-1)
    return {value.port for value in outputs if value.port <= last_fetched or value.users}


def unused_ends(family: Family, effects: Effects, used: Collection[int]) -> tuple[set[int], set[int]]:
    """The positions of the arguments and of the results that can go, if the results `used` stay."""
    conditions, graph = set(family.conditions), family.functions[0].graph
    arguments = [[value.node for value in function.arguments] for function in family.functions]
    results = [function.result_nodes for function in family.functions if function not in conditions]
    roots = [nodes[index] for nodes in results for index in used]
    for function in family.functions:
        roots += [*function.control_results, *(node for node in effects.acting(function) if node.is_alive)]
        roots += function.result_nodes if function in conditions else []
        # An effect that is not listed runs only for the sake of the results behind it.
        roots += [node for node in graph.downstream(effects.unlisted(function)) if node.op == "_Retval"]
    # All branches return the same positions, and a loop's argument is the result of the iteration before.
    tied: dict[Node, tuple[Node, ...]] = {}
    for ends in zip(*results, *(arguments if conditions else ()), strict=True):
        tied |= dict.fromkeys(ends, ends[:1])  # by way of the first, because a family may have thousands
        tied[ends[0]] = ends[: len(results)]
    needed = closure(roots, lambda node: (*node.predecessors, *tied.get(node, ())))
    idle_results = {index for index, node in enumerate(results[0]) if node not in needed}
    idle_arguments = {index for index, ends in enumerate(zip(*arguments, strict=True)) if needed.isdisjoint(ends)}
    return idle_results if conditions else idle_arguments, idle_results
