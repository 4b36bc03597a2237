"""Time optihost beside its peers, in one run, and print Markdown tables. Use an otherwise idle machine.

python benchmarks/run.py [SUITE ...] [--models FOLDER] [--only NAME,NAME] [--rounds N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import growth_calls
import growth_layout
import growth_linear
import numpy as np
import peers
import plugin_rules
import production_models
import served_models
import serving
import shapes
import workloads
from workloads import Case

import optihost
from optihost.transform import TransformGraph

Row = dict[str, Any]
HERE = Path(__file__).resolve().parent
OPTIHOST = [sys.executable, "-P", "-m", "optihost"]
PEER = [sys.executable, str(HERE / "peers.py")]
RECIPE = "strip_unused_nodes remove_nodes(op=Identity, op=CheckNumerics) fold_constants(ignore_errors=true) "
RECIPE += "fold_batch_norms fold_old_batch_norms"
HEAVY = (*workloads.CNNS, "attention", "classifier", "next_token", "detector", "unet", "convnext", "quantization_aware")

# A child's peak memory starts at its parent's, so a small Python stands between TensorFlow and it.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)"""

# Prints the median seconds of a run on a file in a warm process, and that process's peak memory.
GROWTH = """import sys, time, optihost
optihost.warmup()
times = []
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    optihost.optimize(sys.argv[1], inputs="x", outputs="y").to_bytes()
    times.append(time.perf_counter() - start)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(sorted(times)[len(times) // 2], int(peak) / 1024)"""


def race(ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> tuple[Row, Any, Any]:
    """Median seconds of two calls, made in turn after one untimed call of ours, and their last results."""
    ours()
    times: tuple[list[float], list[float]] = ([], [])
    results = [None, None]
    for _ in range(rounds):
        for side, call in enumerate((ours, theirs)):
            results[side] = None
            start = time.perf_counter()
            results[side] = call()
            times[side].append(time.perf_counter() - start)
    mine, peer = map(median, times)
    return {"optihost (s)": mine, "peer (s)": peer, "times as fast": peer / mine}, results[0], results[1]


def ends(case: Case) -> tuple[list[str], list[str]]:
    return [spec["name"] for spec in case["inputs"]], case["outputs"]


def nodes(ours: bytes, theirs: bytes) -> Row:
    return {"nodes left": len(optihost.Graph(ours)), "by peer": len(optihost.Graph(theirs))}


def library(case: Case, rounds: int) -> Row:
    """Bytes to bytes in a warm process, beside Grappler."""
    data, (inputs, outputs) = case["path"].read_bytes(), ends(case)
    row, ours, theirs = race(
        lambda: optihost.optimize(data, inputs=inputs, outputs=outputs).to_bytes(),
        lambda: peers.grappler(data, inputs + outputs).SerializeToString(),
        rounds,
    )
    return row | nodes(ours, theirs)


def processes(ours: list[Any], theirs: list[Any], rounds: int) -> Row:
    def launch(words: list[Any]) -> Callable[[], int]:
        return lambda: int(subprocess.check_output([sys.executable, "-S", "-c", PEAK, *map(str, words)]))

    row, mine, peer = race(launch([*OPTIHOST, "optimize", *ours]), launch([*PEER, *theirs]), rounds)
    return row | {"peak (MB)": mine, "peer's peak (MB)": peer}


def command(case: Case, rounds: int) -> Row:
    """File to file, whole process, beside Grappler."""
    inputs, outputs = map(",".join, ends(case))
    with tempfile.TemporaryDirectory() as folder:
        path, out = case["path"], Path(folder, "out.pb")
        return processes(
            [path, "-o", out, "--inputs", inputs, "--outputs", outputs], [path, out, inputs, outputs], rounds
        )


def freeze(case: Case, rounds: int) -> Row:
    """SavedModel to optimized frozen graph, whole process, beside convert_variables_to_constants_v2 and Grappler."""
    with tempfile.TemporaryDirectory() as folder:
        path, out = case["path"].with_suffix(""), Path(folder, "out.pb")
        return processes([path, "-o", out, "--freeze", "--signature", "serving_default"], [path, out], rounds)


def transform(case: Case, rounds: int) -> Row:
    """The Graph Transform Tool's recipe for deployment, beside its own engine."""
    inputs, outputs = ([name.split(":")[0] for name in names] for names in ends(case))
    graph = peers.v1.GraphDef.FromString(case["path"].read_bytes())
    row, ours, theirs = race(
        lambda: TransformGraph(graph, inputs, outputs, [RECIPE]),
        lambda: peers.v1.GraphDef.FromString(peers.transform_tool(graph.SerializeToString(), inputs, outputs, RECIPE)),
        rounds,
    )
    return row | nodes(ours.SerializeToString(), theirs.SerializeToString())


def scaling(folder: Path, names: list[str], rounds: int) -> Iterator[Row]:
    """From 100,000 to 1,000,000 nodes, with the default passes, in a warm process."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        measured = []
        for size in (100_000, 1_000_000):
            path = folder / f"{name}_{size}.pb"
            if not path.exists():
                path.write_bytes(shapes.SHAPES[name](size))
            words = subprocess.check_output([sys.executable, "-P", "-c", GROWTH, path, str(rounds)]).split()
            measured.append(list(map(float, words)))
        (small_time, small_memory), (time_, memory) = measured
        yield {"model": name, "100k (s)": small_time, "1M (s)": time_, "time grows": time_ / small_time} | {
            "100k (MB)": round(small_memory),
            "1M (MB)": round(memory),
            "memory grows": memory / small_memory,
        }


GROWING = growth_layout.SHAPES | growth_calls.SHAPES | growth_linear.SHAPES


def growth(names: list[str], rounds: int) -> Iterator[Row]:
    """From 100 to 1,000 repeats of a shape that tempts a pass to be quadratic. CPU time, with the default passes."""
    for name in names:
        times = []
        for count in (100, 1000):
            graph, outputs = GROWING[name](count)
            data, runs = graph.to_bytes(), []
            for _ in range(rounds):
                start = time.process_time()
                notes = optihost.optimize(data, outputs=outputs).report.notes
                runs.append(time.process_time() - start)
            times.append(median(runs))
        settles = not any("fixed point" in note for note in notes)
        yield {"model": name, "100 (s)": times[0], "1,000 (s)": times[1], "time grows": times[1] / times[0]} | {
            "fixed point": "yes" if settles else "no"
        }


def rules(names: list[str], rounds: int) -> Iterator[Row]:
    """A plugin rewrites 25,000 of 100,000 nodes, bytes to bytes, beside a loop over the protobuf that checks nothing."""
    for name in names:
        yield {"model": name} | plugin_rules.compare(name, rounds)


def _at_large_batch(case: Case, other: Path, rounds: int) -> Row:
    """128 examples, as a server makes of many requests, or 16 of a heavy model."""
    if case["name"] == "interest":  # its request is one user's candidates
        return {}
    size = 16 if case["name"] in HEAVY else 128
    rows = {key: np.resize(x, (size, *x.shape[1:])) for key, x in np.load(case["request"]).items()}
    np.savez(request := other.with_name("batch.npz"), **rows)
    return {"large batch": serving.compare(case["path"], other, request, rounds)["times as fast"]}


def served(case: Case, rounds: int) -> Row:
    """`--target serving` beside the original SavedModel: one thread, Grappler on, CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        optihost.optimize(case["path"], target="serving").save(out := Path(folder, "model"))
        row = serving.compare(case["path"], out, case["request"], 10 * rounds)
        return row | _at_large_batch(case, out, rounds if case["name"] in HEAVY else 5 * rounds)


def production(case: Case, rounds: int) -> Row:
    """The same for models with preprocessing, retrieval, detection and audio."""
    return served(case, rounds)


def _in_eight_bits(case: Case, folder: str) -> list[Any]:
    """The flags. The request is random numbers, so each of the 32 samples is a shuffle of it."""
    shuffle = np.random.default_rng(0).permutation
    request = np.load(case["request"]).items()
    samples = {key: np.concatenate([shuffle(x.ravel()).reshape(x.shape) for _ in range(32)]) for key, x in request}
    np.savez(path := Path(folder, "samples.npz"), **samples)
    return ["--enable", "int8_arithmetic", "--verify-inputs", path, "--tolerance", "0.1"]


def eight_bits(case: Case, rounds: int) -> Row:
    """`--target serving --enable int8_arithmetic`, with a tolerance of 0.1, beside the original SavedModel."""
    with tempfile.TemporaryDirectory() as folder:
        out, flags = Path(folder, "model"), _in_eight_bits(case, folder)
        subprocess.run([*OPTIHOST, "optimize", case["path"], "-o", out, "-q", "--target=serving", *flags], check=True)
        row = serving.compare(case["path"], out, case["request"], 10 * rounds)
        return row | _at_large_batch(case, out, rounds)


def ceiling(case: Case, rounds: int) -> Row:
    """The same models converted and run in ONNX Runtime and LiteRT, beside the original SavedModel."""
    row: Row = {}
    for suffix, runtime in ((".onnx", "ONNX Runtime"), (".tflite", "LiteRT")):
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, f"model{suffix}")
            pins = [f"--input-shape={key}={','.join(map(str, x.shape))}" for key, x in np.load(case["request"]).items()]
            done = subprocess.run([*OPTIHOST, "optimize", case["path"], "-o", out, *pins], capture_output=True)
            ratios = None if done.returncode else serving.compare(case["path"], out, case["request"], 10 * rounds)
            row[runtime] = "does not convert" if ratios is None else ratios["times as fast"]
    return row


SUITES: dict[Callable[..., Any], list[str]] = {
    library: [*workloads.MODELS, *workloads.LARGE],
    command: [*workloads.MODELS, *workloads.LARGE],
    freeze: ["ResNet50"],
    transform: list(workloads.CNNS),
    served: list(served_models.MODELS),
    production: list(production_models.MODELS),
    eight_bits: [*workloads.CNNS[:3], "attention", "classifier"],
    ceiling: list(served_models.MODELS),
    growth: list(GROWING),
    rules: list(plugin_rules.CASES),
    scaling: list(shapes.SHAPES),
}


def show(rows: Iterator[Row]) -> None:
    ratios: dict[str, list[float]] = {"times as fast": [], "times as soon": [], "large batch": []}
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row.values())
        print(f"| {' | '.join(cells)} |", flush=True)
        for name in ratios.keys() & row.keys():
            ratios[name].append(row[name])
    if means := [f"{geometric_mean(each):.3g} {name}" for name, each in ratios.items() if len(each) > 1]:
        print(f"\nGeometric mean: {', '.join(means)}.")


def main() -> None:
    by_name = {suite.__name__: suite for suite in SUITES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(by_name)}; default: all")
    parser.add_argument("--models", type=Path, default=HERE.parent / "build/models", help="where models are kept")
    parser.add_argument("--only", type=lambda text: text.split(","), help="names of models")
    parser.add_argument("--keras", choices=("keras", "tf_keras"), default="keras", help="builds the served models")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - by_name.keys():
        parser.error(f"there is no suite {min(unknown)!r}")
    optihost.warmup()
    for suite in map(by_name.__getitem__, arguments.suites or by_name):
        names = [name for name in SUITES[suite] if not arguments.only or name in arguments.only]
        print(f"\n### {suite.__name__}\n\n{suite.__doc__}\n")
        if suite is scaling:
            show(scaling(arguments.models, names, arguments.rounds))
        elif suite in (growth, rules):
            show(suite(names, arguments.rounds))
        else:
            is_served = suite in (served, production, eight_bits, ceiling)
            folder = arguments.models
            cases = served_models.cases(folder, names, arguments.keras) if is_served else workloads.cases(folder, names)
            show({"model": case["name"]} | suite(case, arguments.rounds) for case in cases)


if __name__ == "__main__":
    main()
