"""Exports many random models, optimizes each in every way, and prints what breaks the contract.

    python tests/random_models/run.py 3000 [--first SEED] [--jobs N]

The exit status is 1 if there is a finding. Each is printed with the command that shows it again.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from multiprocessing import connection
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

_SEEDS_FOR_A_PROCESS = 200  # Keras and TensorFlow keep something of every model
_COMPILE_FROM = 100
_CPU_SECONDS = 120


def _work(seeds, options, folder, pipe):
    """Runs in a process of its own, because TensorFlow aborts on some requests."""
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0", ORT_DISABLE_TELEMETRY="1")
    os.environ["OPTIHOST_STRICT"] = "1"  # a built-in that fails is not rolled back
    tempfile.tempdir = folder
    if not options.show:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    logging.disable(logging.ERROR)
    import keras  # noqa: F401
    import tf_keras  # noqa: F401

    import optihost
    from random_models.judge import judge
    from random_models.trials import TRIALS

    if options.count >= _COMPILE_FROM:
        optihost.warmup()
    trials = {name: TRIALS[name] for name in options.only or TRIALS}
    gc.freeze()  # TensorFlow's million objects would be walked again and again
    gc.set_threshold(50_000)
    for seed in seeds:
        pipe.send({"seed": seed, "trial": "export"})
        # A loop that never ends outlasts TensorFlow's own timeout. This signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            verdict = judge(
                seed, trials, forced=bool(options.only), motifs=options.motifs, announce=lambda **news: pipe.send(news)
            )
            pipe.send({"verdict": vars(verdict)})
        except Exception:
            pipe.send({"verdict": {"findings": [("export", "the generator failed", traceback.format_exc(-4))]}})


@dataclass
class _Worker:
    process: multiprocessing.Process
    seeds: range
    """Those that have no verdict yet."""
    state: dict = field(default_factory=dict)


def _verdicts(options, folder):
    """Each seed with its verdict, as a dict."""
    context, workers = multiprocessing.get_context("spawn"), {}

    def start(seeds):
        if seeds:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(seeds[:_SEEDS_FOR_A_PROCESS], options, folder, writer))
            workers[reader] = _Worker(process, seeds)
            process.start()
            writer.close()

    for job in range(options.jobs):
        start(range(options.first + job, options.first + options.count, options.jobs))
    while workers:
        for reader in connection.wait(workers):
            worker = workers[reader]
            try:
                worker.state |= reader.recv()
            except EOFError:
                workers.pop(reader).process.join()
                if not worker.state:
                    sys.exit("A worker could not start. Add --show to see why.")
                if worker.seeds and worker.state["seed"] == worker.seeds[0]:
                    yield worker.seeds[0], _death(worker)
                    worker.seeds = worker.seeds[1:]
                start(worker.seeds)
                continue
            if verdict := worker.state.pop("verdict", None):
                yield worker.seeds[0], verdict
                worker.seeds = worker.seeds[1:]


def _death(worker):
    if worker.state.get("blameless"):
        return {"counts": {("not judged", f"TensorFlow aborts on the original of seed {worker.seeds[0]}"): 1}}
    return {"findings": [(worker.state["trial"], "the process died", f"with status {worker.process.exitcode}")]}


def main():
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to run")
    parser.add_argument("--only", type=names, metavar="TRIALS", help="run these trials of trials.py, on every seed")
    parser.add_argument("--motifs", type=names, help="build each model of these motifs, in this order")
    parser.add_argument("--show", action="store_true", help="print each model's plan, and TensorFlow's messages")
    options = parser.parse_args()
    counts, rules, faults = Counter(), Counter(), defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="random-models-") as folder:
        for done, (seed, verdict) in enumerate(_verdicts(options, folder), 1):
            counts.update(verdict.get("counts", {}))
            rules.update(verdict.get("rules", {}))
            if options.show:
                print(f"seed {seed}: {verdict.get('plan', '')}")
            motifs = " ".join(name for group, name in verdict.get("counts", ()) if group in ("exporter", "motif"))
            for trial, kind, detail in verdict.get("findings", ()):
                faults[trial, kind].append(seed)
                again = f"run.py 1 --first {seed} --show" + f" --only {trial}" * (trial != "export")
                again += f" --motifs {','.join(options.motifs)}" if options.motifs else ""
                detail = detail if options.show else " ".join(detail.split())[:300]
                print(f"seed {seed} ({motifs}), {trial}: {kind}: {detail} [{again}]", flush=True)
            if done % 100 == 0:
                print(f"{done} models done", file=sys.stderr)
    for group in sorted({group for group, _ in counts} - {"motif"}):
        print(f"{group}: {', '.join(f'{name} {n}' for (each, name), n in sorted(counts.items()) if each == group)}")
    print(f"{rules.total()} rewrites by {len(rules)} rules")
    for (trial, kind), seeds in sorted(faults.items()):
        print(f"{trial}: {kind}: {len(seeds)}, with the seeds {' '.join(map(str, seeds[:30]))}")
    print(f"{len({seed for seeds in faults.values() for seed in seeds})} of {options.count} models have a finding")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
