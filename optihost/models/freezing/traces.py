"""Gives a method and a signature one body, where TensorFlow traced the same Python function for each.

A signature that is saved from `get_concrete_function` calls a trace of its own. As one function, the two can hold the
weights once and still have them folded.
"""

from optihost.models import objects
from optihost.models.meta_graph import MetaGraph

# These differ from trace to trace, and say nothing about what a frozen function computes.
_LABELS = ("_gradient_op_type", "api_implements", "forward_function_name", "backward_function_name")


def share_traces(meta: MetaGraph) -> None:
    """Point each method at an equal function that a signature calls."""
    found = meta.objects
    wrappers = [name for each in objects.signatures(found).values() for name in objects.functions_of(found.nodes[each])]
    if not wrappers:
        return
    described, calls = found.concrete_functions, meta.graph.call_graph
    methods = [name for child in found.nodes[0].children for name in objects.functions_of(found.nodes[child.node_id])]
    served = {*wrappers, *(callee for wrapper in wrappers for callee in calls.callees[wrapper])}
    spare = [name for name in dict.fromkeys(methods) if name not in served]
    traces = [(wrapper, name) for wrapper in wrappers for name in calls.callees[wrapper] if name not in described]
    if not spare or not traces:
        return
    first = meta.graph.functions.equal(calls.reachable([*spare, *(name for _, name in traces)]), ignoring=_LABELS)
    for wrapper, trace in traces:
        alike = (name for name in spare if described[name].bound_inputs == described[wrapper].bound_inputs)
        if trace not in described and (method := next((name for name in alike if first[name] == first[trace]), None)):
            spare.remove(method)
            objects.rename_function(found, method, trace)
