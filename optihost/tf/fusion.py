"""When Grappler fuses ops. It calls a plugin only after its own passes, and by then a dense layer would be one node."""

import enum
from collections.abc import Sequence
from typing import Any

from optihost.hooks import Phase
from optihost.pipeline.plan import Plan


class Fusion(enum.IntEnum):
    """Of several blocks' wishes, the highest holds."""

    FIRST = 0
    AFTERWARDS = 1
    NEVER = 2

    @classmethod
    def wanted_by(cls, plan: Plan) -> "Fusion":
        if "remapping" in plan.disabled_roles:
            return cls.NEVER
        steps, _ = plan.steps([plan.options.device_type.upper()])
        early = (Phase.PREPARE, Phase.SIMPLIFY, Phase.REWRITE)
        return (
            cls.AFTERWARDS if any(each.phase in early and not each.plugin.is_builtin for each in steps) else cls.FIRST
        )


def fused(graph: Any, kept: Sequence[str], config: bytes) -> Any:
    """What Grappler's remapper makes of a GraphDef without a library, under a call's configuration. `kept` are its nodes."""
    import tensorflow as tf
    from tensorflow.core.protobuf import device_properties_pb2
    from tensorflow.python.grappler import cluster, tf_optimizer

    model = tf.compat.v1.MetaGraphDef()
    model.graph_def.ParseFromString(graph.SerializeToString())
    # Grappler drops the shapes that are noted on nodes, and a function's arguments have no others.
    arguments = {node.name: node for node in graph.node if node.op == "_Arg"}
    for node in model.graph_def.node:
        if node.op == "_Arg" and "_output_shapes" in node.attr and node.attr["T"].type != tf.resource.as_datatype_enum:
            dtype, shape = node.attr["T"].type, node.attr["_output_shapes"].list.shape[0]
            node.op, node.attr["dtype"].type = "Placeholder", dtype
            node.attr["shape"].shape.CopyFrom(shape)
    model.collection_def["train_op"].node_list.value.extend(kept)
    settings = tf.compat.v1.ConfigProto.FromString(config)
    rewriter = settings.graph_options.rewrite_options
    rewriter.ClearField("custom_optimizers")
    rewriter.optimizers[:], rewriter.min_graph_nodes = ["remap"], -1
    rewriter.use_plugin_optimizers, rewriter.disable_tfg_optimizer = rewriter.OFF, True
    # A cluster that is only described starts no session.
    cpu = device_properties_pb2.NamedDevice(name="/device:CPU:0", properties={"type": "CPU"})
    machine = cluster.Cluster(devices=[cpu])
    try:
        result = tf_optimizer.OptimizeGraph(settings, model, verbose=False, cluster=machine)
    finally:
        machine.Shutdown()
    result = type(graph).FromString(result.SerializeToString())
    for node in result.node:
        if node.name in arguments:
            node.CopyFrom(arguments[node.name])
    return result
