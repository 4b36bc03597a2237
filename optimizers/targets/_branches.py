"""tf2onnx has no Case, and can convert a function for only one If or While."""

from optihost import DType, FunctionRef, Graph, Node, ShapeAttr, Trait, Value, ops_with

_FUNCTIONS = ("then_branch", "else_branch", "body", "cond")
_MOST_COPIES = 2000
"""Nested sharing doubles the copies with each level."""


def chain_cases(graph: Graph) -> None:
    """Each If takes one branch for its index, and else goes on to the next If. The last branch takes any other index."""
    done: set[Node] = set()
    while cases := [each for each in graph.nodes("Case", "StatelessCase") if each not in done]:
        if len(done) > _MOST_COPIES:
            return
        done.add(cases[0])
        _chain(cases[0])


def _chain(case: Node) -> None:
    graph, (index, *given) = case.graph, case.inputs
    op, arguments = case.op.replace("Case", "If"), [*given, index]
    declared = [_declared(each) for each in arguments]
    branches = [_with_index(graph, each) for each in case.attrs["branches"]]
    kept = {name: case.attrs[name] for name in ("Tout", "output_shapes")}
    with graph.edit("chain_cases", case) as edit:
        otherwise = branches[-1]
        for number in range(len(branches) - 2, 0, -1):
            place = edit.build.constant(number)
            is_chosen = edit.build.Equal(index, place)
            inner = edit.build.node(
                op, is_chosen, arguments, then_branch=branches[number], else_branch=otherwise, **kept
            )
            nodes, effects = [place.node, is_chosen.node, inner], [inner] * (op == "If")
            function = graph.functions.define(
                "later_cases", nodes, arguments, inner.outputs, control_results=effects, shapes=declared
            )
            otherwise = FunctionRef(function.name)
        attrs = {"then_branch": branches[0], "else_branch": otherwise, "Tin": [each.dtype for each in arguments]}
        is_first = edit.build.Equal(index, 0)
        edit.change(
            case, op=op, inputs=[is_first, *arguments], attrs=attrs | {"Tcond": is_first.dtype, "branches": None}
        )


def _declared(value: Value) -> ShapeAttr:
    shape = value.shape
    return ShapeAttr(None if shape is None else tuple(each if isinstance(each, int) else None for each in shape))


def _with_index(graph: Graph, branch: FunctionRef) -> FunctionRef:
    """A copy that also takes the index, as both sides of an If get the same arguments."""
    proto = graph.functions[branch.name].to_proto()
    taken = {each.name for each in (*proto.signature.input_arg, *proto.signature.output_arg, *proto.node_def)}
    name = "index"
    while name in taken:
        name += "_"
    proto.signature.input_arg.add(name=name, type=int(DType.int32))
    if "_input_shapes" in proto.attr:
        proto.attr["_input_shapes"].list.shape.add()
    return FunctionRef(graph.functions.add(proto).name, branch.attrs)


def separate_functions(graph: Graph) -> None:
    """A copy's own Ifs and Whiles share their functions with the original's, so they join the queue."""
    traits = Trait.CONDITIONAL | Trait.WHILE
    calls = graph.call_graph
    live = calls.reachable(calls.callees[""])
    queue = [node for node in graph.nodes(*ops_with(traits)) if node.function is None or node.function.name in live]
    used, copies = set[str](), 0
    for node in queue:
        for key in _FUNCTIONS:
            if (reference := node.attrs.get(key)) is None or reference.name not in graph.functions:
                continue
            if reference.name in used and copies < _MOST_COPIES:
                copy, copies = graph.functions.add(graph.functions[reference.name].to_proto()), copies + 1
                with graph.edit("separate_functions", node) as edit:
                    edit.change(node, attrs={key: FunctionRef(copy.name, reference.attrs)})
                queue += [each for each in copy.nodes() if each.has(traits)]
            used.add(reference.name)
