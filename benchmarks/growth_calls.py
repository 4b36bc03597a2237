"""Graphs whose calls, loops and branches repeat. Each function takes the count, and returns a graph and its outputs."""

from optihost import Graph

_X = "x = Placeholder(dtype=float32, shape=<4>)"
_TYPES = ("float32", "float64")


def _graph(*lines: str) -> tuple[Graph, list[str]]:
    return Graph.parse("\n".join((_X, *lines))), ["y"]


def wide_call(count: int) -> tuple[Graph, list[str]]:
    """Two calls of a function with many arguments and results of mixed types. Half of them are unused."""
    indices, used = range(count), range(0, count, 2)
    given = ", ".join(f"v{i}" for i in indices)
    return _graph(
        'checked = CheckNumerics(x, message="")',
        *(f"scaled{i} = Mul(checked, {i + 2}.0)\nv{i} = Cast(scaled{i}, DstT={_TYPES[i % 3 % 2]})" for i in indices),
        f"first = PartitionedCall({given}, f=&f)",
        f"second = f({', '.join(f'first:{i}' for i in indices)})",
        *(f"out{i} = Cast(second:{i}, DstT=float32)" for i in used),
        f"y = AddN({', '.join(f'out{i}' for i in used)})",
        f"def f({', '.join(f'a{i}: {_TYPES[i % 3 % 2]}' for i in indices)}):",
        *(f"    r{i} = Tanh(a{i})" for i in indices),
        f"    return {', '.join(f'r{i}' for i in indices)}",
    )


def many_loops(count: int) -> tuple[Graph, list[str]]:
    """A chain of While loops, each with its own functions, a constant to move in and a variable to lose."""
    loops, functions, last = [], [], "x"
    for i in range(count):
        loops.append(f"loop{i} = StatelessWhile({last}, float32[]{{{i + 2}.0}}, x, cond=&small{i}, body=&step{i})")
        functions += [
            f"def small{i}(a: float32, factor: float32, unused: float32):",
            "    total = Sum(a, 0)\n    r = Less(total, 100.0)\n    return r",
            f"def step{i}(a: float32, factor: float32, unused: float32):",
            "    r = Mul(a, factor)\n    s = Sin(unused)\n    return r, factor, s",
        ]
        last = f"loop{i}"
    return _graph(*loops, f"y = Neg({last})", *functions)


def dependent_ifs(count: int) -> tuple[Graph, list[str]]:
    """Ifs whose predicates each follow from a number that the one before returns."""
    lines, functions, number, value = ["start = Const(1.0)"], [], "start", "x"
    for i in range(count):
        lines.append(f"p{i} = Greater({number}, 0.0)")
        lines.append(f"if{i} = StatelessIf(p{i}, {number}, {value}, then_branch=&then{i}, else_branch=&else{i})")
        for name, op in (("then", "Tanh"), ("else", "Sin")):
            functions.append(
                f"def {name}{i}(n: float32, v: float32):\n    m = Neg(n)\n    w = {op}(v)\n    return m, w"
            )
        number, value = f"if{i}", f"if{i}:1"
    return _graph(*lines, f"y = Neg({value})", *functions)


def dependent_switches(count: int) -> tuple[Graph, list[str]]:
    """The same with Switch and Merge."""
    lines, number, value = ["start = Const(1.0)"], "start", "x"
    for i in range(count):
        lines.append(f"p{i} = Greater({number}, 0.0)")
        for name, source, ops in (("n", number, ("Neg", "Neg")), ("v", value, ("Sin", "Tanh"))):
            lines.append(f"{name}s{i} = Switch({source}, p{i})")
            lines += [f"{name}{port}_{i} = {op}({name}s{i}:{port})" for port, op in enumerate(ops)]
            lines.append(f"{name}{i}_out = Merge({name}0_{i}, {name}1_{i})")
        number, value = f"n{i}_out", f"v{i}_out"
    return _graph(*lines, f"y = Neg({value})")


def dependent_shapes(count: int) -> tuple[Graph, list[str]]:
    """Conditionals of Switch and Merge, each decided by the shape that the one before gives."""
    lines, value = [], "x"
    for i in range(count):
        lines += [f"size{i} = Size({value})", f"p{i} = Greater(size{i}, 2)", f"s{i} = Switch({value}, p{i})"]
        lines += [f"longer{i} = Tile(s{i}, [2])", f"same{i} = Tanh(s{i}:1)", f"out{i} = Merge(longer{i}, same{i})"]
        value = f"out{i}"
    return _graph(*lines, f"y = Neg({value})")


SHAPES = {
    shape.__name__: shape for shape in (wide_call, many_loops, dependent_ifs, dependent_switches, dependent_shapes)
}
