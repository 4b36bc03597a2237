"""What to tell the user of a model from JAX."""

from optihost.ir.graph.graph import Graph

OP = "XlaCallModule"
_REMARK = (
    f"The model has an {OP}, which holds a program for XLA, as a model from JAX does. Nothing inside it is optimized or "
    "counted in the cost. To run it on a CPU, a server must be started with --xla_cpu_compilation_enabled."
)
NOT_CONVERTED = f"{_REMARK} To convert it, export it as TensorFlow's own ops, as Keras's TensorFlow backend does."


def remarks(graph: Graph) -> list[str]:
    return [_REMARK] if len(graph.rows(OP)) else []
