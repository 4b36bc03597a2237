"""A graph's lookup tables, which a converted model holds as constants. This module is imported only in the worker."""

from typing import Any

import tensorflow as tf


def contents(graph: Any, initializers: list[str]) -> dict[str, tuple[Any, Any]]:
    """The keys and values of each table, by its node's name, once the initializers have run."""
    tables = [node for node in graph.node if node.op == "HashTableV2"]
    if not tables or not initializers:
        return {}
    for node in tables:  # the converters know a table by this name
        node.attr["shared_name"].s = node.attr["shared_name"].s or node.name.encode()
    with tf.Graph().as_default() as imported, tf.compat.v1.Session() as session:
        tf.import_graph_def(needed(graph, [*initializers, *(node.name for node in tables)]), name="")
        session.run(initializers)
        exports = {
            node.name: tuple(
                tf.raw_ops.LookupTableExportV2(
                    table_handle=imported.get_tensor_by_name(f"{node.name}:0"),
                    Tkeys=tf.as_dtype(node.attr["key_dtype"].type),
                    Tvalues=tf.as_dtype(node.attr["value_dtype"].type),
                )
            )
            for node in tables
        }
        found = session.run(exports)
    # A hash table gives its entries in an order that changes from run to run.
    return {name: (keys[keys.argsort()], values[keys.argsort()]) for name, (keys, values) in found.items()}


def add_import(graph: Any, table: str, keys: Any, values: Any) -> str:
    """Add a node that fills a table from constants, and return its name."""
    name = f"{table}/filled"
    node = graph.node.add(name=name, op="LookupTableImportV2", input=[table, f"{name}/Tin", f"{name}/Tout"])
    for attr, array in (("Tin", keys), ("Tout", values)):
        constant = graph.node.add(name=f"{name}/{attr}", op="Const")
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
        node.attr[attr].type = constant.attr["dtype"].type = constant.attr["value"].tensor.dtype
    return name


def needed(graph: Any, names: list[str]) -> Any:
    """The part of a graph that these nodes or tensors need."""
    return tf.compat.v1.graph_util.extract_sub_graph(graph, [name.partition(":")[0] for name in names])
