"""The Python functions of TensorFlow's retired graph tools, with their arguments. See docs/migration.md."""

from collections.abc import Sequence
from typing import Any

from optihost.io.formats.outputs import GRAPH
from optihost.ir.graph.graph import Graph
from optihost.transform import freezing, inference, sequence

__all__ = ["TransformGraph", "freeze_graph", "optimize_for_inference"]


def TransformGraph(
    input_graph_def: Any, inputs: Sequence[str], outputs: Sequence[str], transforms: Sequence[str]
) -> Any:
    """Apply the Graph Transform Tool's transforms, in order. Returns a new GraphDef of the argument's class."""
    result = sequence.transform(input_graph_def, inputs, outputs, transforms)
    return _like(input_graph_def, result.graph)


def optimize_for_inference(
    input_graph_def: Any,
    input_node_names: Sequence[str],
    output_node_names: Sequence[str],
    placeholder_type_enum: int | Sequence[int] | None = None,
    toco_compatible: bool = False,
    placeholder_to_const_names: Sequence[str] | None = None,
) -> Any:
    """Cut a graph at its inputs, drop its numeric checks and optimize it. Returns a new GraphDef of the argument's class.

    `placeholder_type_enum` is a DataType number, or one for each input. By default each input keeps its type.
    `toco_compatible` optimizes for TensorFlow Lite, which has no fused resizing and padding.
    `placeholder_to_const_names` pins placeholders, each as "name=value".
    """
    result = inference.prepare(
        input_graph_def,
        input_node_names,
        output_node_names,
        placeholder_type_enum,
        toco_compatible,
        placeholder_to_const_names or (),
    )
    return _like(input_graph_def, result.graph)


def freeze_graph(
    input_graph: str,
    input_saver: str,
    input_binary: bool,
    input_checkpoint: str,
    output_node_names: str,
    restore_op_name: str,
    filename_tensor_name: str,
    output_graph: str,
    clear_devices: bool,
    initializer_nodes: str,
    variable_names_whitelist: str = "",
    variable_names_denylist: str = "",
    input_meta_graph: str | None = None,
    input_saved_model_dir: str | None = None,
    saved_model_tags: str = "serve",
    checkpoint_version: int = 2,
) -> Any:
    """Turn a graph's variables into constants. Returns the GraphDef, and writes it if `output_graph` is not empty.

    The formats are detected, so `input_binary` and `checkpoint_version` are not used. Nor were the two names of ops.
    """
    result = freezing.run(
        input_graph=input_graph,
        input_saver=input_saver,
        input_checkpoint=input_checkpoint,
        output_node_names=output_node_names,
        clear_devices=clear_devices,
        initializer_nodes=initializer_nodes or "",
        variable_names_whitelist=variable_names_whitelist,
        variable_names_denylist=variable_names_denylist,
        input_meta_graph=input_meta_graph,
        input_saved_model_dir=input_saved_model_dir,
        saved_model_tags=saved_model_tags,
    )
    if output_graph:
        result._write(output_graph, GRAPH)
    return result.to_proto()


def _like(original: Any, graph: Graph) -> Any:
    return type(original).FromString(graph.to_bytes()) if hasattr(original, "FromString") else graph.to_proto()
