"""Graphs that make the passes over concats, slices and transposes quadratic, unless they take care.

Each function takes a number of repeats, and returns a graph with the names of its outputs.
"""

from collections.abc import Callable

from optihost import Graph

Built = tuple[Graph, list[str]]


def _parts(count: int) -> list[str]:
    lines = ["p0 = Placeholder(dtype=float32, shape=<?, 4>)"]
    return lines + [f"p{index + 1} = Tanh(p{index})" for index in range(count)]


def _listed(prefix: str, count: int) -> str:
    return ", ".join(f"{prefix}{index}" for index in range(count))


def appended_concat(count: int) -> Built:
    """A concat that a loop has appended to, one part at a time."""
    lines = [*_parts(count), "c0 = Exp(p0)", *(f"c{i + 1} = ConcatV2(c{i}, p{i + 1}, 1)" for i in range(count))]
    return Graph.parse("\n".join(lines)), [f"c{count}"]


def sliced_concat(count: int) -> Built:
    """One wide concat, and a slice that takes each part out again."""
    lines = [*_parts(count), f"wide = ConcatV2({_listed('p', count)}, 1)"]
    lines += [f"s{index} = Slice(wide, [0, {4 * index}], [-1, 4])" for index in range(count)]
    return Graph.parse("\n".join([*lines, f"y = AddN({_listed('s', count)})"])), ["y"]


def sliced_pack(count: int) -> Built:
    """The same with a Pack."""
    lines = [*_parts(count), f"wide = Pack({_listed('p', count)})"]
    lines += [f"s{i} = StridedSlice(wide, [{i}], [{i + 1}], [1], shrink_axis_mask=1)" for i in range(count)]
    return Graph.parse("\n".join([*lines, f"y = AddN({_listed('s', count)})"])), ["y"]


def transposed_convolutions(count: int) -> Built:
    """Channels first, with a transpose before and after each convolution, as a converter from PyTorch writes it."""
    lines = ["r0 = Placeholder(dtype=float32, shape=<?, 2, 8, 8>)"]
    for i in range(count):
        lines += [
            f"t{i} = Transpose(r{i}, [0, 2, 3, 1])",
            f'c{i} = Conv2D(t{i}, float32[3, 3, 2, 2]{{{i + 1}.5}}, strides=[1, 1, 1, 1], padding="SAME")',
            f"u{i} = Transpose(c{i}, [0, 3, 1, 2])",
            f"r{i + 1} = Relu(u{i})",
        ]
    return Graph.parse("\n".join(lines)), [f"r{count}"]


SHAPES: dict[str, Callable[[int], Built]] = {
    each.__name__: each for each in (appended_concat, sliced_concat, sliced_pack, transposed_convolutions)
}
