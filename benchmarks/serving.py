"""Serves two models in turn, each in a process of its own with one thread, and compares what they cost."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

Run = Callable[[], Any]


def _peak_megabytes() -> float:
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) / 1024


def _tensorflow() -> Callable[[str, dict[str, Any]], Run]:
    """As TensorFlow Serving does: the v1 loader, Grappler on, and a callable for the signature."""
    import tensorflow.compat.v1 as v1
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    v1.Session(config=config).close()

    def load(path: str, request: dict[str, Any]) -> Run:
        with v1.Graph().as_default():
            session = v1.Session(config=config)
            signature = v1.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
        feed = [signature.inputs[key].name for key in request]
        fetch = [signature.outputs[key].name for key in sorted(signature.outputs)]
        call = session._make_callable_from_options(CallableOptions(feed=feed, fetch=fetch))
        return lambda: (session, call(*request.values()))[1]  # the callable needs its session alive

    return load


def _onnx_runtime() -> Callable[[str, dict[str, Any]], Run]:
    import onnxruntime

    def load(path: str, request: dict[str, Any]) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, request)

    return load


def _litert() -> Callable[[str, dict[str, Any]], Run]:
    import tensorflow as tf

    def load(path: str, request: dict[str, Any]) -> Run:
        runner = tf.lite.Interpreter(path, num_threads=1).get_signature_runner()
        return lambda: list(runner(**request).values())

    return load


def _serve(path: str, request_file: str) -> None:
    """Prints the seconds to a first answer, then those of a request for each line that it reads, then peak and floats."""
    load = {".onnx": _onnx_runtime, ".tflite": _litert}.get(Path(path).suffix, _tensorflow)()
    request = {key: x.astype(object) if x.dtype.kind == "S" else x for key, x in np.load(request_file).items()}
    idle, start = _peak_megabytes(), time.process_time()
    run = load(path, request)
    answers = run()
    print(time.process_time() - start, flush=True)
    for _ in sys.stdin:
        run()  # the other model has just had the caches
        start = time.process_time()
        run()
        print(time.process_time() - start, flush=True)
    print(_peak_megabytes() - idle, *(x for each in answers if each.dtype.kind == "f" for x in each.ravel().tolist()))


def compare(original: Path, other: Path, request: Path, rounds: int) -> dict[str, Any]:
    """oneDNN is off, unless TF_ENABLE_ONEDNN_OPTS says otherwise."""
    env, servers, starts = {"TF_ENABLE_ONEDNN_OPTS": "0", **os.environ}, [], []
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    for path in original, other:
        servers.append(subprocess.Popen([sys.executable, "-P", __file__, path, request], env=env, **pipes))
        starts.append(float(servers[-1].stdout.readline()))

    def ask(server: Any) -> float:
        server.stdin.write(b"\n")
        server.stdin.flush()
        return float(server.stdout.readline())

    before, after = map(median, zip(*([ask(server) for server in servers] for _ in range(rounds)), strict=True))
    old, new = (np.array(server.communicate()[0].split(), float) for server in servers)
    return {
        "request (ms)": f"{before * 1e3:.3g} → {after * 1e3:.3g}",
        "times as fast": before / after,
        "first answer (s)": f"{starts[0]:.2f} → {starts[1]:.2f}",
        "times as soon": starts[0] / starts[1],
        "peak (MB)": f"{old[0]:.0f} → {new[0]:.0f}",
        "error": f"{np.abs(new[1:] - old[1:]).max() / np.abs(old[1:]).max():.0e}",
    }


if __name__ == "__main__":
    _serve(*sys.argv[1:])
