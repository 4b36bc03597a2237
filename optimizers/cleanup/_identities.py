"""Turns a node into an Identity where the editor would refuse, or would keep the old ops to wait for them."""

from optihost import Node, Value


def make_identity(node: Node, value: Value, *, after: list[Node] | None = None, same_values: bool = True) -> None:
    """The node keeps its name and its users. `after` replaces its control inputs. The caller knows that this is right."""
    attrs = {"T": value.dtype or node.output.dtype}
    node.graph.update(
        node,
        op="Identity",
        inputs=[value],
        control_inputs=after,
        attrs=attrs,
        keep_attrs=False,
        same_values=same_values,
    )
