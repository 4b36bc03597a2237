"""Puts the constants that a function captured, and that the object graph passes to it, into its body."""

from optihost.models import objects
from optihost.models.freezing.reach import Reach
from optihost.models.meta_graph import MetaGraph


def embed_captures(meta: MetaGraph, reach: Reach) -> None:
    """Each function gets its own constant to fold. Equal ones are joined when they move to the checkpoint."""
    graph, found = meta.graph, meta.objects
    families = reach.families(reach.entries)
    for name in sorted(set(reach.entries) - reach.hidden - set(objects.resource_functions(found, filling=False))):
        function, bound, family = graph.functions[name], found.concrete_functions[name].bound_inputs, families[name]
        if len(family.functions) > 1 or family.conditions:
            continue
        arguments, embedded = function.arguments, set[int]()
        first = len(arguments) - len(bound)
        for index, each in enumerate(bound, first):
            source, argument = found.nodes[each].constant.operation, arguments[index]
            tensor = graph[source].tensor if source in graph else None
            if tensor is None or tensor.dtype is not argument.dtype or argument.node.control_users:
                continue
            graph.reroute(argument, graph.builder(function).constant(tensor, name=source), same_values=True)
            embedded.add(index)
        if embedded and graph.change_signature(family, drop_arguments=embedded, external=True):
            bound[:] = [each for index, each in enumerate(bound, first) if index not in embedded]
    used = {each for function in found.concrete_functions.values() for each in function.bound_inputs}
    used |= {child.node_id for node in found.nodes if not objects.functions_of(node) for child in node.children}
    objects.remove(found, {index for index, node in enumerate(found.nodes) if node.HasField("constant")} - used)
