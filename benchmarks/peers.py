"""What optihost is measured against. As a program it is a peer's whole process, from file to file:

python peers.py IN OUT [INPUTS OUTPUTS]    a frozen graph with comma-separated names, or a SavedModel without
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.grappler import tf_optimizer

v1 = tf.compat.v1


def grappler(data: bytes, kept: Sequence[str]) -> Any:
    """Grappler at its defaults."""
    meta = v1.MetaGraphDef()
    meta.graph_def.ParseFromString(data)
    meta.collection_def["train_op"].node_list.value.extend(name.split(":")[0] for name in kept)
    config = v1.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.min_graph_nodes = rewrites.meta_optimizer_timeout_ms = -1
    return tf_optimizer.OptimizeGraph(config, meta)


def transform_tool(data: bytes, inputs: Sequence[str], outputs: Sequence[str], transforms: str) -> bytes:
    """The Graph Transform Tool's engine, which is still in the wheel."""
    from tensorflow.python.util import _pywrap_transform_graph as engine

    words = (",".join(inputs), ",".join(outputs), transforms)
    return bytes(engine.TransformGraphWithStringInputs(data, *(word.encode() for word in words)))


def main(source: str, out: str, *names: str) -> None:
    if names:
        data, kept = Path(source).read_bytes(), ",".join(names).split(",")
    else:
        loaded = tf.saved_model.load(source)
        frozen = convert_variables_to_constants_v2(loaded.signatures["serving_default"])
        data = frozen.graph.as_graph_def().SerializeToString()
        kept = [tensor.name for tensor in (*frozen.inputs, *frozen.outputs)]
    Path(out).write_bytes(grappler(data, kept).SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
