"""Runs a frozen graph in OpenCV and in TensorFlow.js."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

import optihost

TFJS = Path(__file__).parents[1] / "tfjs"


def run_opencv(data, x):
    """It takes and gives images with their channels first."""
    cv2 = pytest.importorskip("cv2")
    net = cv2.dnn.readNetFromTensorflow(np.frombuffer(data, np.uint8))
    net.setInput(x.transpose(0, 3, 1, 2).copy())
    y = net.forward()
    return y.transpose(0, 2, 3, 1) if y.ndim == 4 else y


def run_tfjs(data, x, output="Identity", rounds=1):
    """The output and the seconds of a run. The graph goes in as it is, with its constants as weights."""
    import tensorflow as tf

    if not (shutil.which("node") and (TFJS / "node_modules").exists()):
        pytest.skip("needs Node.js, and npm install in tests/tfjs")
    graph, specs, content = tf.compat.v1.GraphDef.FromString(data), [], []
    for node in graph.node:
        if node.op == "Const":
            array = optihost.Tensor.from_proto(node.attr["value"].tensor).numpy()
            array = array.astype(np.int32) if array.dtype == np.int64 else array
            specs.append({"name": node.name, "shape": array.shape, "dtype": array.dtype.name})
            content.append(array.tobytes())
            node.attr["value"].tensor.ClearField("tensor_content")
    model = {"modelTopology": MessageToDict(graph), "weightsManifest": [{"paths": [], "weights": specs}]}
    inputs = {"x": {"values": x.ravel().tolist(), "shape": x.shape, "dtype": x.dtype.name}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights.bin").write_bytes(b"".join(content))
        Path(folder, "job.json").write_text(json.dumps({"model": model, "inputs": inputs, "output": output}))
        done = subprocess.run(["node", TFJS / "run.js", folder, str(rounds)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        answer = json.loads(Path(folder, "result.json").read_text())
    return np.float32(answer["result"]), answer["seconds"]
