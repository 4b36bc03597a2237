"""Print the outputs of top-level nodes to standard error whenever another node uses them.

Flags: --set insert_logging.op=Relu
Before:
    x = Placeholder(dtype=float32)
    r = Relu(x)
    y = Tanh(r)
After:
    x = Placeholder(dtype=float32)
    r = Relu(x)
    r__print__ = Print(r, r, summarize=1024)
    y = Tanh(r__print__)
"""

from dataclasses import dataclass

from optihost import DType, Graph, Trait

_UNPRINTABLE = (DType.unknown, DType.resource, DType.variant)


@dataclass(frozen=True)
class Options:
    op: tuple[str, ...] = ()
    """Log only nodes with one of these ops."""
    prefix: tuple[str, ...] = ()
    """Log only nodes whose names start with one of these."""
    show_op: bool = False
    """Start each message with the node's op."""
    show_name: bool = False
    """Start each message with the node's name."""
    message: str = ""
    """Text to print before the values."""
    first_n: int = -1
    """Print only in this many runs. -1 is for all."""
    summarize: int = 1024
    """The most elements to print of each tensor."""

    def __post_init__(self) -> None:
        if max(abs(self.first_n), abs(self.summarize)) >= 2**31:
            raise ValueError("first_n and summarize must fit an int32")


def optihost_optimize(graph: Graph, options: Options) -> None:
    # A Print would make a function stateful, and tf.data, for one, relies on some that are not.
    for node in graph.nodes(*options.op, top_level=True):
        # A Print cannot be assigned to, nor stand between the parts of a v1 loop.
        if node.has(Trait.ROUTES) or node.gives_reference:
            continue
        values = [value for value in node.outputs if value.dtype not in _UNPRINTABLE and value.users]
        if not values or not node.name.startswith(options.prefix or ""):
            continue
        name = f"{node.name}__print__"
        message = f";{node.op};" * options.show_op + f";{name};" * options.show_name + options.message
        build = graph.builder(node)
        tap = build.Print(
            values[0], values, name=name, message=message, first_n=options.first_n, summarize=options.summarize
        )
        graph.reroute(values[0], tap, rule="print", same_values=True)
        build.discard()
