"""Convert every op that a converter accepts, and compare it with TensorFlow on hard finite values in the real runtime.

python scripts/probe_converters.py onnx|tflite [OP ...]    # an OP may have wildcards, as in "Resize*"

The calls come from tests/host/ops/, and go through the same optimizers, refusals and converters as a user's model. It
prints each call that comes out wrong, and then exits with status 1. Repair such an op in optimizers/targets/, or list it
in optihost/ops/targets/faults.py so that it is refused. OPTIHOST_TEST_SEED draws other calls.
"""

import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from fnmatch import fnmatch
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/host"))

from ops import converted_calls

from optihost import InputError, runtimes
from optihost.runtimes.conversion import worker

SECONDS_FOR_AN_OP = 120


def verdicts(target, calls, folder, is_whole=False):
    """For each call "right", "refused" or what is wrong. They share one model, which is halved if that is refused."""
    try:
        answers = converted_calls.answers(target, calls, folder)
    except (InputError, runtimes.Refusal):
        if len(calls) == 1:
            return ["refused"]
        # If both ends are refused alone, the reader is taken to lack the op in this type.
        if is_whole and all(verdicts(target, [call], folder) == ["refused"] for call in (calls[0], calls[-1])):
            return ["refused"] * len(calls)
        half = len(calls) // 2
        return verdicts(target, calls[:half], folder) + verdicts(target, calls[half:], folder)
    return [converted_calls.mistake(call, answer) or "right" for call, answer in zip(calls, answers, strict=True)]


def groups(target, op):
    """The calls of an op by their type, since a reader that lacks a type refuses them all."""
    by_type = defaultdict(list)
    for call in converted_calls.calls(target, op):
        by_type[call.dtype].append(call)
    return list(by_type.values())


def work(target, ops, groups_done, sender):
    """Sends (op, its group's number, None) before each group and the verdicts after it, so that a crash has a name."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    # This process can be lost already, so the converters run in it.
    worker.call = lambda function, *arguments, **_: worker.serve(function, arguments)
    with tempfile.TemporaryDirectory() as folder:
        for op in ops:
            for number, calls in list(enumerate(groups(target, op)))[groups_done:]:
                sender.send((op, number, f"{op} in {calls[0].dtype}", None))
                found = verdicts(target, calls, Path(folder), is_whole=calls[0].dtype != "float32")
                sender.send((op, number, None, list(zip(map(str, calls), found, strict=True))))
            groups_done = 0


def probe(target, ops):
    counts, groups_done = Counter(), 0
    while ops:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=work, args=(target, ops, groups_done, sender))
        process.start()
        sender.close()
        op, number, running = ops[0], None, None
        try:
            while receiver.poll(SECONDS_FOR_AN_OP):
                op, number, running, found = receiver.recv()
                for call, verdict in found or ():
                    counts[verdict if verdict in ("right", "refused") else "wrong"] += 1
                    if verdict not in ("right", "refused"):
                        print(f"WRONG {call}: {verdict}", flush=True)
            process.kill()
        except EOFError:
            pass
        process.join()
        if process.exitcode == 0:
            break
        if running is None:
            sys.exit(f"the calls of {op}, or of the op after it, cannot be made")
        print(f"the converter or the runtime dies of {running}", flush=True)
        ops, groups_done = ops[ops.index(op) :], number + 1
    return counts


if __name__ == "__main__":
    target, *named = sys.argv[1:]
    importlib.import_module(f"{worker.__package__}.to_{target}")  # once, before the workers are forked
    ops = [op for op in converted_calls.ops(target) if not named or any(fnmatch(op, each) for each in named)]
    counts = probe(target, ops)
    print(f"{len(ops)} ops: {counts['right']} calls right, {counts['refused']} refused, {counts['wrong']} wrong")
    sys.exit(bool(counts["wrong"]) or not counts["right"])
