"""Optimizes many random graphs, and prints the faults by kind and the rules that never fired.

    python tests/random_graphs/run.py 20000 [--seed N] [--jobs N]

The graphs are those of the seeds from N on, so `run.py 1 --seed N` shows one fault again.
"""

import argparse
import gc
import multiprocessing
import signal
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import optihost
from optihost.runtimes.tensorflow import runtime
from random_graphs.generator import generate
from random_graphs.judge import judge
from random_graphs.rules import never_fired
from random_graphs.shrink import describe, shrink

_COMPILE_FROM = 2000
_CPU_SECONDS = 10


def _work(seeds, options, pipe):
    """Runs in a process of its own, because TensorFlow aborts on some graphs."""
    if options.count >= _COMPILE_FROM:
        optihost.warmup()
    runtime.tensorflow()
    gc.freeze()  # TensorFlow's million objects would be walked again and again
    gc.set_threshold(20_000)
    shown = Counter()
    for seed in seeds:
        pipe.send("begin")
        # A loop that never ends outlasts TensorFlow's own timeout. This signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS + options.shrink)
        case = generate(seed)
        verdict = judge(case, effort=(seed % 8 == 0) + (seed % 40 == 0))
        pipe.send((case.options["target"], verdict))
        shown[verdict.fault] += 1
        if verdict.fault:
            print(f"=== seed {seed}: {verdict.fault}: {verdict.detail.strip().rpartition(chr(10))[2]}", flush=True)
            if shown[verdict.fault] <= options.show:
                print(describe(*shrink(case, verdict, options.shrink)), flush=True)


@dataclass
class _Worker:
    process: multiprocessing.Process
    seeds: range
    """Those that it has not begun."""
    current: int | None = None
    has_begun: bool = False


def _verdicts(options):
    """Each seed with its target and its verdict, which are None if the process died."""
    context, workers = multiprocessing.get_context("spawn"), {}

    def start(seeds):
        if seeds:
            reader, writer = context.Pipe(duplex=False)
            workers[reader] = _Worker(context.Process(target=_work, args=(seeds, options, writer), daemon=True), seeds)
            workers[reader].process.start()
            writer.close()

    for job in range(options.jobs):
        start(range(options.seed + job, options.seed + options.count, options.jobs))
    while workers:
        for reader in connection.wait(workers):
            worker = workers[reader]
            try:
                message = reader.recv()
            except EOFError:
                workers.pop(reader).process.join()
                if worker.current is not None:
                    print(f"=== seed {worker.current}: the process died with status {worker.process.exitcode}")
                    yield worker.current, None, None
                elif not worker.has_begun:
                    sys.exit("a worker could not start")
                start(worker.seeds)
                continue
            if message == "begin":
                worker.current, worker.seeds, worker.has_begun = worker.seeds[0], worker.seeds[1:], True
            else:
                yield worker.current, *message
                worker.current = None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to run")
    parser.add_argument("--show", type=int, default=5, help="how many faults of each kind to shrink and print")
    parser.add_argument("--shrink", type=float, default=10, help="the seconds to spend on shrinking one")
    faults, rules, totals, targets = defaultdict(list), Counter(), Counter(), Counter()
    try:
        for seed, target, verdict in _verdicts(parser.parse_args()):
            if verdict is None or verdict.fault:
                faults[verdict.fault if verdict else "the process died"].append(seed)
            if verdict:
                rules.update(verdict.rules)
                targets[target] += 1
                totals.update(graphs=1, compared=min(verdict.compared, 1), inputs=verdict.compared)
            if seed % 500 == 499:
                print(f"{time.strftime('%X')}: up to seed {seed}", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted")
    print("{graphs} graphs, of which TensorFlow ran {compared}, on {inputs} inputs".format_map(totals))
    print(f"by target: {dict(targets.most_common())}")
    print(f"{rules.total()} rewrites by {len(rules)} rules. The rarest: {dict(rules.most_common()[-15:])}")
    print(f"never fired: {', '.join(never_fired(rules)) or 'none'}")
    for fault, seeds in faults.items():
        print(f"{fault}: {len(seeds)}, with the seeds {' '.join(map(str, seeds[:40]))}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
