"""Compute in float32 whatever a model computes in float16 or bfloat16, and remove the casts between the two.

A model that was trained in mixed precision then runs at full speed on a CPU, and the TFLite converter takes it. Its results
gain digits, so they differ from the original's by the rounding that it had. Inputs, outputs and variables keep their types,
and so do a weight that is only stored in a half type and a random draw, whose numbers depend on its type.

Before:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    narrow = Cast(x, DstT=float16)
    product = MatMul(narrow, float16[2, 2]{1, 2, 3, 4})
    wide = Cast(product, DstT=float32)
    y = Softmax(wide)
After:
    x = Placeholder(dtype=float32, shape=<?, 2>)
    product = MatMul(x, float32[2, 2]{1, 2, 3, 4})
    y = Softmax(product)
"""

from typing import Any

import numpy as np

from optihost import DType, Edit, Family, Graph, Item, Node, Trait, Value, op_info

from ..reading.forms import nodes_by_form

_HALVES = (DType.float16, DType.bfloat16)


def _wider(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_wider, value))
    return DType.float32 if isinstance(value, DType) and value in _HALVES else value


def _changes(node: Node) -> dict[str, Any]:
    """The attributes that name a half type, with float32 in its place."""
    return {
        name: wider for name, value in node.attrs.items() if (wider := _wider(value)) is not value and wider != value
    }


def _is_fetched(node: Node) -> bool:
    """In a function, a preserved node is one that must run, and its type is nobody's concern."""
    return node.is_preserved and node.function is None


def _depends_on_bits(node: Node) -> bool:
    """Whether it would give other numbers in another type. A seeded draw makes its numbers from the type's bits."""
    signature = node.graph.signature(node.op)
    is_seeded = signature is not None and any(each.name in ("seed", "counter") for each in signature.inputs)
    return is_seeded or node.op in ("Bitcast", "NextAfter")


def _can_widen(node: Node, with_lists: bool) -> bool:
    """Whether it means the same in float32. Whatever has state or holds other tensors does not."""
    routes = node.has(Trait.IDENTITY | Trait.FORWARDS) or node.op in ("EnsureShape", "CheckNumerics")
    if node.is_opaque or node.gives_reference or _depends_on_bits(node) or not (node.is_pure or routes):
        return False
    if any(value.dtype in (DType.variant, DType.string) for value in (*node.inputs, *node.outputs)):
        return with_lists and ("TensorList" in node.op or routes)
    return (
        node.op in ("Const", "Cast") or routes or op_info(node.op).runs_on_cpu(None, **{**node.attrs, **_changes(node)})
    )


def _families(graph: Graph, item: Item) -> list[Family]:
    """The functions whose ends may change their types, because no call of them is fetched or out of sight."""
    calls = graph.call_graph
    families = calls.families()
    # The implementations of a recurrent layer change together. Only its gradient would need the old types.
    layers = [name for name, function in graph.functions.items() if "api_implements" in function.attrs]
    for name in () if item.trainable else filter(calls.callers, layers):
        family = calls.family(graph.functions[name])
        if family.is_known and not any(family.functions[0] in each.functions for each in families):
            families.append(family)
    return [each for each in families if not any(_is_fetched(call.node) for call in each.calls)]


def _lists_stay_inside(graph: Graph, families: list[Family]) -> bool:
    """Whether all the lists of tensors may change their element type, because only list ops look into them."""
    inner = {function for family in families for function in family.functions}
    for function in set(graph.functions.values()) - inner:
        if any(value.dtype is DType.variant for value in (*function.arguments, *function.results)):
            return False
    holders = [node for node in graph.nodes() if any(x.dtype is DType.variant for x in (*node.inputs, *node.outputs))]
    return all(not _is_fetched(node) and (node.call or _can_widen(node, True)) for node in holders)


def _wider_ends(family: Family) -> list[dict[int, tuple[DType, None]]]:
    """The new types of its half arguments, and of its half results."""
    function = next(function for function in family.functions if function not in family.conditions)
    return [
        {index: (DType.float32, None) for index, value in enumerate(ends) if value.dtype in _HALVES}
        for ends in (function.arguments, function.results)
    ]


def _set_apart(graph: Graph, node: Node) -> Node:
    """A fetched node keeps its name and its type as an Identity. Returns the copy that does its work."""
    if not _is_fetched(node) or len(node.outputs) > 1 or node.output.dtype not in _HALVES or node.op == "Identity":
        return node
    with graph.edit("compute_in_float32", node) as edit:
        copy, attrs = edit.build.copy(node, node.inputs, after=node.control_inputs), {"T": node.output.dtype}
        edit.change(node, op="Identity", inputs=[copy.output], control_inputs=[], attrs=attrs, keep_attrs=False)
    return copy if edit.done else node


def _reconnect(edit: Edit, node: Node, types: list[DType], casts: dict[tuple[Value, DType], Value]) -> None:
    """Give a node inputs of these types, with a cast where one has another."""
    inputs = node.inputs
    for index, (value, dtype) in enumerate(zip(node.inputs, types, strict=True)):
        if value.dtype is not dtype:
            if (value, dtype) not in casts:
                casts[value, dtype] = node.graph.builder(value.node).Cast(value, DstT=dtype)
            inputs[index] = casts[value, dtype]
    if inputs != node.inputs:
        edit.change(node, inputs=inputs)


def _widen(graph: Graph, item: Item, candidates: list[Node]) -> bool:
    """False if the editor has refused a step. The types then disagree."""
    with_lists = _lists_stay_inside(graph, _families(graph, item))
    chosen = [_set_apart(graph, node) for node in candidates if _can_widen(node, with_lists)]
    chosen = [node for node in chosen if not (_is_fetched(node) and any(out.dtype in _HALVES for out in node.outputs))]
    chosen = [node for node in chosen if node.op != "Const" or any(user.op != "Cast" for user in node.users)]
    # All that needs a sound graph is asked now, because the types disagree until the last edit.
    ends = [(family, _wider_ends(family)) for family in _families(graph, item)]
    types = {node: [value.dtype for value in node.inputs] for node in map(graph.node, graph.order.tolist())}
    widened = set(chosen)
    for family, (arguments, results) in ends:
        if (arguments or results) and graph.change_signature(
            family, argument_types=arguments, result_types=results, external=True
        ):
            widened.update(call.node for call in family.calls)
            widened.update(end for function in family.functions for end in function.result_nodes)
    with graph.edit("compute_in_float32", candidates[0], same_values=False) as edit:
        for node in chosen:
            array = node.output.constant
            if array is not None:
                single = node.output.number
                array = array.astype(np.float32) if single is None else np.broadcast_to(np.float32(single), array.shape)
            edit.change(node, attrs=_changes(node), tensor=array)
    casts: dict[tuple[Value, DType], Value] = {}
    with graph.edit("compute_in_float32", candidates[0], same_values=False) as casting:
        for node, old in types.items():
            if node.op == "Cast" and node in widened:
                casting.change(node, attrs={"SrcT": node.inputs[0].dtype})
            elif any(dtype in _HALVES for dtype in old):
                _reconnect(casting, node, list(map(_wider, old)) if node in widened else old, casts)
    if edit.refused or casting.refused:
        return False
    for node in types:
        if node.is_alive and node.op == "Cast" and node.attrs["SrcT"] is node.attrs["DstT"]:
            graph.replace(node, node.inputs[0], same_values=False)
    return True


def optihost_optimize(graph: Graph, item: Item) -> None:
    candidates = nodes_by_form(graph, _changes)
    computing = [
        node for node in candidates if node.op not in ("Const", "Cast", "Identity") and _can_widen(node, False)
    ]
    # A fetched node with several outputs cannot be set apart, so it stays as it is.
    computing = [node for node in computing if not (_is_fetched(node) and len(node.outputs) > 1)]
    if computing:
        with graph.rewrite("compute_in_float32", computing[0]) as allowed, graph.trial() as trial:
            if allowed and _widen(graph, item, candidates):
                trial.keep()
