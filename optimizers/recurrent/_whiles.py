"""Writes a new While."""

from collections.abc import Callable, Sequence

from optihost import Builder, DType, Edit, Function, FunctionRef, GraphDef, Node, ShapeAttr, Value

from ..reading.operands import shape_attr

SMALL_STEP_EXECUTOR = {"_executor": "SINGLE_THREADED_EXECUTOR"}
"""This runs a function's ops in a fixed order on the caller's thread. Each op may still use all threads."""


def counted_while(
    edit: Edit,
    build: Builder,
    name: str,
    starts: Sequence[Value],
    invariants: Sequence[Value],
    step: Callable[[Builder, list[Value], list[Value]], list[Value]],
    *,
    like: Sequence[Value | None] | None = None,
    counter: int = 0,
    parallel_iterations: int = 0,
) -> Node:
    """A While that runs while the variable `counter` is less than its first invariant. Build it in a `Graph.trial`.

    `step` takes a builder, the variables and the invariants, and returns the next variables. Unless iterations may run
    in parallel, the ops run in order on the CPU. If variables may change their shapes, `like` has for each a value whose
    shape holds in every step, or None.
    """
    graph, types, count = build.graph, [each.dtype for each in (*starts, *invariants)], len(starts)
    condition = _new_function(build, f"more_{name}s", types, [DType.bool])
    _return(edit, condition, [graph.builder(condition).Less(condition.arguments[counter], condition.arguments[count])])
    body = _new_function(build, name, types, types)
    variables, given = list(body.arguments[:count]), list(body.arguments[count:])
    _return(edit, body, [*step(graph.builder(body), variables, given), *given])
    executor = {} if parallel_iterations else SMALL_STEP_EXECUTOR
    loop = build.node(
        "StatelessWhile",
        [*starts, *invariants],
        cond=FunctionRef(condition.name, executor),
        body=FunctionRef(body.name, executor),
        output_shapes=[
            ShapeAttr(None) if each is None else shape_attr(each) for each in (*(like or starts), *invariants)
        ],
        parallel_iterations=parallel_iterations or 1,
        _lower_using_switch_merge=bool(parallel_iterations),
    )
    if executor:
        edit.change(loop, device=loop.device or "/device:CPU:0")  # that executor cannot copy between devices
    return loop


def _new_function(build: Builder, name: str, arguments: list[DType], results: list[DType]) -> Function:
    """A function that returns its arguments as they are, until it is given a body."""
    definition = GraphDef().library.function.add()
    definition.signature.name = name
    for index, dtype in enumerate(arguments):
        definition.signature.input_arg.add(name=f"argument_{index}", type=dtype)
    for index, dtype in enumerate(results):
        definition.signature.output_arg.add(name=f"result_{index}", type=dtype)
        definition.ret[f"result_{index}"] = f"argument_{index}"
    return build.graph.functions.add(definition)


def _return(edit: Edit, function: Function, values: list[Value]) -> None:
    for node, value in zip(function.result_nodes, values, strict=True):
        edit.change(node, inputs=[value])
