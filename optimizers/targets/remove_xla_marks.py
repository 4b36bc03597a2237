"""Take the marks for XLA off a frozen model, wherever every op under a mark has a CPU kernel that answers alike.

A stock TensorFlow Serving refuses to compile with XLA, and Keras marks every grouped convolution for it. A mark also
hides a function from the other optimizers. Where one has to stay, as for the random numbers of a seed, which differ under
XLA, the summary names the op that needs it. As under XLA, a gather and a loop's `x[i]` clamp their indices, a cast
to integers saturates, and half types are summed in float32. An Assert now runs, and other bad operands, such as an integer
divisor of 0, raise. `--enable compile_xla` keeps all marks. For a converter every mark goes, or the model is refused.

Flags: --target serving
Before:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&f, _XlaMustCompile=true)
    def f(a: float32, _XlaMustCompile=true, _noinline=true):
        r = Tanh(a)
        return r
After:
    x = Placeholder(dtype=float32)
    y = PartitionedCall(x, f=&f)
    def f(a: float32):
        r = Tanh(a)
        return r
"""

from collections.abc import Collection

from optihost import DType, Graph, InputError, Item, Node, Preference, Trait, op_info, shapes

from ..reading.cpu import WITHOUT_XLA_MARKS, XLA_MARKS
from ..reading.forms import nodes_by_form
from ..reading.repeats import TILED_TYPES
from ._xla_ops import answers_alike
from ._xla_ranges import GATHERS, Repair, is_made_of_sizes, repair_for

_INDEXED = ("ResourceGather", "ScatterNd", "TensorScatter")
"""XLA clamps or skips an index that is out of range, where the CPU kernels of these raise."""


def optihost_optimize(graph: Graph, item: Item) -> None:
    if item.profile.wants(Preference.INLINED_CALLS):
        # Inlining takes every mark off for this reader, which casts in its own way.
        names = (name for name in graph.call_graph.compiled if name in graph.functions)
        nodes = [node for name in sorted(names) for node in graph.functions[name].nodes()]
        nodes += nodes_by_form(graph, lambda node: node.attrs.get("_XlaCompile"))
        _refuse_other_answers(graph, item, nodes)
        _repair(graph, _repairs([node for node in nodes if node.op != "Cast"]))
    elif item.freeze:
        _unmark_functions(graph, item)
        _unmark_scopes(graph)


def _refuse_other_answers(graph: Graph, item: Item, compiled: list[Node]) -> None:
    """An op that is named after XLA has only one meaning, which the target's own lowering gives it or refuses."""
    if doubtful := [node for node in compiled if not (node.call or node.op.startswith("Xla") or answers_alike(node))]:
        needed = set(graph.upstream([graph[name] for name in item.fetch], lambda node: node.name not in item.feed))
        for name in graph.call_graph.reachable(name for node in needed for name in node.called_functions):
            needed.update(graph.upstream([value.node for value in graph.functions[name].results]))
        if node := next(filter(needed.__contains__, doubtful), None):
            raise InputError(
                f"the {node.op} {node.name!r} is marked for XLA, and may give another answer without it. "
                "Export the model with that op outside `jit_compile=True` and `jit_scope`."
            )


def _unmark_scopes(graph: Graph) -> None:
    """A `jit_scope` marks each of its nodes."""
    for node in nodes_by_form(graph, lambda node: node.attrs.get("_XlaCompile")):
        if not node.called_functions and _has_kernel(node):
            with graph.edit("remove_xla_mark", node) as edit:
                edit.change(node, attrs=dict.fromkeys(("_XlaCompile", "_XlaScope", "_XlaSeparateCompiledGradients")))
            if edit.done:
                _repair(graph, _repairs([node]))


def _unmark_functions(graph: Graph, item: Item) -> None:
    calls, library = graph.call_graph, graph.functions
    obstacles = {name: _first_without_kernel(library[name].nodes()) for name in calls.compiled if name in library}
    repairs = {name: _repairs(library[name].nodes()) for name in obstacles}
    for name in _also_run_plainly(graph, obstacles) if any(repairs.values()) else ():
        obstacles[name] = obstacles[name] or next(iter(repairs[name]), None)
    due: dict[Node, Repair] = {}
    for name in obstacles:
        callers = [node for node in calls.callers(name) if any(map(node.attrs.get, XLA_MARKS))]
        if not callers and not any(map(library[name].attrs.get, XLA_MARKS)):
            continue
        # The branches of one If, or the body and the condition of one loop, are compiled together.
        inside = calls.reachable([name, *(other for node in callers for other in node.called_functions)])
        if obstacle := next(filter(None, map(obstacles.get, inside)), None):
            item.note(
                f"A mark for XLA stays, because no CPU kernel is sure to do the same for {obstacle.op} {obstacle.name!r}"
            )
        elif nodes := callers or library[name].nodes():
            with graph.edit("remove_xla_mark", nodes[0]) as edit:
                edit.mark(library[name], WITHOUT_XLA_MARKS)
                for node in callers:
                    edit.change(node, attrs=WITHOUT_XLA_MARKS)
            if edit.done:
                due |= {node: repair for each in inside for node, repair in repairs[each].items()}
    _repair(graph, due)


def _repair(graph: Graph, repairs: dict[Node, Repair]) -> None:
    for node, repair in repairs.items():
        with graph.edit("remove_xla_mark", node) as edit:
            repair(edit, node)


def _repairs(nodes: list[Node]) -> dict[Node, Repair]:
    return {node: repair for node in nodes if (repair := repair_for(node))}


def _also_run_plainly(graph: Graph, compiled: Collection[str]) -> set[str]:
    """The compiled functions that have a caller without XLA too, for which an index must go on raising."""
    calls, library, plain = graph.call_graph, graph.functions, set[str]()
    external = library.external()

    def is_plain(call: Node) -> bool:
        is_outside = call.function is None or call.function.name not in compiled or call.function.name in plain
        return is_outside and not any(map(call.attrs.get, XLA_MARKS))

    for name in calls.order:
        is_unmarked = name in compiled and not any(map(library[name].attrs.get, XLA_MARKS))
        if is_unmarked and (name in external or any(map(is_plain, calls.callers(name)))):
            plain.add(name)
    return plain


def _first_without_kernel(nodes: list[Node]) -> Node | None:
    return next((node for node in nodes if node.call is None and not _has_kernel(node)), None)


def _has_kernel(node: Node) -> bool:
    info = op_info(node.op)
    rank = max((value.fact.rank or 0 for value in node.outputs), default=0) if info.max_rank else None
    if not (answers_alike(node) and info.runs_on_cpu(rank, **node.attrs)):
        return False
    if node.op.startswith(_INDEXED):
        return is_made_of_sizes(node.inputs[node.op != "ScatterNd"])
    if node.op in (*GATHERS, "GatherNd"):
        return node.inputs[1].dtype in (DType.int32, DType.int64)
    if node.op == "Tile":
        return node.output.dtype in TILED_TYPES
    if not node.has(Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION | Trait.POOL):
        return True
    if not node.attrs.get("data_format", "NHWC").endswith("C"):
        return False
    if node.has(Trait.POOL):
        windows = [node.attrs.get("ksize"), node.attrs.get("strides")] if len(node.inputs) == 1 else []
        windows += [value.fact.ints for value in node.inputs[1:]]
        return all(each and each[0] == each[-1] == 1 for each in windows)
    image = node.inputs[0] if node.has(Trait.CONVOLUTION) else node.output
    channels, depth = (image.shape or ())[-1:], (node.inputs[1].shape or ())[-2:-1]
    if node.op == "Conv2D":
        # Groups must be seen, or `keep_groups_unfused` could not keep them from the fused kernel.
        return [type(size) for size in (*channels, *depth)] == [int, int]
    # The other convolutions neither dilate nor have groups on a CPU, and a depthwise one has one stride.
    if max(node.attrs.get("dilations", ()), default=1) > 1:
        return False
    if node.op.startswith("Depthwise") and len(set(node.attrs["strides"][1:3])) > 1:
        return False
    return bool(channels) and shapes.same(channels, depth)
