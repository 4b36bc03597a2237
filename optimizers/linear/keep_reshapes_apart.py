"""Keep TensorFlow from merging two reshapes where an empty batch would then get another shape.

As it loads a model, TensorFlow drops a Reshape that another one follows. But for an empty tensor, it works out a -1 beside
a 0 from the input's other sizes. Two such reshapes meet once a layer's bias has moved from between them.

Before:
    x = Placeholder(dtype=float32, shape=<?, 4>)
    sizes = Placeholder(dtype=int32, shape=<3>)
    batch = Placeholder(dtype=int32, shape=<>)
    whole = Reshape(x, sizes)
    heads = Pack(batch, -1, 2, 2)
    y = Reshape(whole, heads)
After:
    x = Placeholder(dtype=float32, shape=<?, 4>)
    sizes = Placeholder(dtype=int32, shape=<3>)
    batch = Placeholder(dtype=int32, shape=<>)
    whole = Reshape(x, sizes, _grappler_do_not_remove=true)
    heads = Pack(batch, -1, 2, 2)
    y = Reshape(whole, heads)
"""

from optihost import Graph, Trait


def optihost_optimize(graph: Graph) -> None:
    for node in graph.nodes("Reshape"):
        inner = node.inputs[0].node
        while inner.has(Trait.UNARY | Trait.IDENTITY) and inner.use_count == 1:  # TensorFlow looks past these
            inner = inner.inputs[0].node
        if inner.op != "Reshape" or not inner.is_pure or inner.use_count != 1:
            continue
        sizes, given = node.inputs[1].fact.elements, inner.inputs[0].fact.static_shape
        is_open = sizes is None or (-1 in sizes and not all(isinstance(size, int) for size in sizes))
        if is_open and 0 in (given or [0]):
            with graph.edit("keep_reshape", inner) as edit:
                edit.change(inner, attrs={"_grappler_do_not_remove": True})
