"""Optimize a SavedModel of 3 GB for serving, and show the time and the peak memory that this takes.

    python benchmarks/large_model.py FOLDER

One embedding table is itself past protobuf's 2 GiB, and each dense layer has a scale to fold into its weights.
FOLDER needs room for the model twice. Exits 1 if an answer differs, or the peak is over the model's size plus 500 MB.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

WIDTH, ROWS, LAYERS = 4096, 135_000, 12
IDS = [0, 77, ROWS - 1]
ALLOWANCE = 500e6


def build(path):
    import tensorflow as tf

    def variable(*shape):
        return tf.Variable(tf.random.uniform(shape, -1, 1))

    model = tf.Module()
    model.table = variable(ROWS, WIDTH)
    model.layers = [[variable(WIDTH, WIDTH), variable(WIDTH)] for _ in range(LAYERS)]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def serve(ids):
        x = tf.gather(tf.identity(model.table), ids)
        for weights, scale in model.layers:
            x = tf.tanh(x @ weights * (scale / WIDTH**0.5 * 3))
        return x

    model.serve = serve
    tf.saved_model.save(model, path, serve)
    return serve(IDS).numpy()


def answer(path):
    import tensorflow as tf

    return tf.saved_model.load(path).serve(IDS).numpy()


def apart(function, path):
    """A process of its own gives the memory back before the next step."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, str(path)).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        original, optimized = Path(folder, "original"), Path(folder, "optimized")
        expected = apart(build, original)
        size = sum(file.stat().st_size for file in original.rglob("*") if file.is_file())
        started = time.monotonic()
        command = [sys.executable, "-m", "optihost", "optimize", original, "-o", optimized, "--target", "serving"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        seconds, peak = time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if status:
            return 1
        error = np.abs(apart(answer, optimized) - expected).max() / np.abs(expected).max()
    print(f"model {size / 1e6:,.0f} MB, peak {peak / 1e6:,.0f} MB, {seconds:.1f} s, relative error {error:.1g}")
    return int(peak > size + ALLOWANCE or not error < 1e-3)


if __name__ == "__main__":
    sys.exit(main())
