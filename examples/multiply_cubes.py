"""Write `x ** 3` as two products, which round a little differently: a pass with its own numba kernel."""

import optihost
from optihost.kernels import (
    Batch,
    Ints,
    Tables,
    add_node,
    attribute_of,
    code_of,
    constant_element,
    constant_rank,
    input_of,
    kernel,
    replace,
)

MUL, SQUARE, T = code_of("Mul"), code_of("Square"), code_of("T")
FLOAT32 = int(optihost.DType.float32)


@kernel
def find_cubes(t: Tables, batch: Batch, powers: Ints) -> None:
    for node in powers:
        x, exponent = input_of(t, node, 0), input_of(t, node, 1)
        is_cube = constant_rank(t, batch, exponent) == 0 and constant_element(t, batch, exponent, 0) == 3
        if is_cube and attribute_of(t, batch, node, T) == FLOAT32:
            replace(batch, node, add_node(batch, MUL, add_node(batch, SQUARE, x), x))


@optihost.hookimpl
def optihost_optimize(graph: optihost.Graph) -> None:
    graph.run_kernel(find_cubes, graph.rows("Pow"), rule="cube")
