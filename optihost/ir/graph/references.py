"""A custom op's reference: the standard ops that it stands for. They give its shapes, and let TensorFlow run it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optihost.errors import Cancelled, EditError, OptimizerError
from optihost.io.formats.attrs import ShapeAttr
from optihost.ir.graph.builder import Builder
from optihost.ir.graph.handles import Node, Value
from optihost.ops.custom import CustomOp
from optihost.ops.facts import Dim, Fact, Size, known_sizes

if TYPE_CHECKING:
    from optihost.ir.graph.graph import Graph


def with_shape_rule(op: CustomOp, declared: Sequence[CustomOp]) -> CustomOp:
    """The op, with the shapes of its reference if it has no rule of its own. A reference may use the other ops."""
    if op.shape is not None or op.reference is None:
        return op
    others = tuple(other for other in declared if other.name != op.name)
    return dataclasses.replace(op, shape=functools.partial(_shapes, op, others))


def outputs_of(op: CustomOp, build: Builder, attrs: Mapping[str, Any], inputs: Sequence[Value]) -> list[Value]:
    """Build the reference on these inputs."""
    assert op.reference is not None
    with build:
        answer = op.reference(build, attrs, *inputs)
    values = answer.outputs if isinstance(answer, Node) else answer if isinstance(answer, list | tuple) else [answer]
    if not all(isinstance(value, Value) for value in values):
        raise EditError(f"it returned {answer!r:.80}, where it should return a Value or a list of them")
    return list(values)


def example(op: CustomOp, others: Sequence[CustomOp], attrs: Mapping[str, Any], facts: Sequence[Fact]) -> "Graph":
    """The reference as a graph of its own, from the nodes input_0, input_1 and so on to the node `outputs`."""
    from optihost.ir.graph.graph import Graph

    build = Graph(custom_ops=others).builder()
    inputs = [_stand_in(build, fact, f"input_{index}") for index, fact in enumerate(facts)]
    build.node("IdentityN", outputs_of(op, build, attrs, inputs), name="outputs")
    return build.graph


def copy_example(graph: "Graph", build: Builder, inputs: Sequence[Value]) -> list[Value]:
    """Build what `example` made on other inputs, in another graph."""
    values = {graph[f"input_{index}"].output: value for index, value in enumerate(inputs)}
    for node in graph.nodes():
        if node.outputs and node.output in values:
            continue
        if node.tensor is not None:
            values[node.output] = build.constant(node.tensor)
        else:
            form = build.graph._store.form_row(node.op, node.stored_attrs)
            copy = build._add(form, [values[value] for value in node.inputs], None, ())
            values |= dict(zip(node.outputs, copy.outputs, strict=True))
    return [values[value] for value in graph["outputs"].inputs]


def _stand_in(build: Builder, fact: Fact, name: str) -> Value:
    if (array := fact.numpy()) is not None:
        return build.constant(array, name=name)
    return build.node("Placeholder", name=name, dtype=fact.dtype, shape=ShapeAttr(known_sizes(fact.shape))).output


def _shapes(op: CustomOp, others: Sequence[CustomOp], attrs: Mapping[str, Any], /, *facts: Fact) -> list[Any]:
    try:
        graph = example(op, others, attrs, facts)
    except (Cancelled, OptimizerError):
        raise
    except Exception:  # it may need a constant's value, which a fact does not have. Verification reports a real fault.
        return []
    outer: dict[Dim, Dim] = {}
    for index, fact in enumerate(facts):
        outer |= dict(zip(graph[f"input_{index}"].output.shape or (), fact.shape or (), strict=False))
    shapes = (value.shape for value in graph["outputs"].inputs)
    return [shape and tuple(outer.get(dim) if isinstance(dim, Size) else dim for dim in shape) for shape in shapes]
