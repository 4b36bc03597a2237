"""Compiled kernels give the bytes of interpreted ones, and a wheel has all the machine code that this takes."""

import optihost
from optihost import warming
from optihost.kernels import jit
from random_graphs.generator import generate
from random_graphs.judge import optimize

COUNT = 60


def outcome(case):
    try:
        return optimize(case.graph, case).to_bytes()
    except optihost.InputError as error:
        return str(error)


def test_shipped_kernels_give_the_same_bytes(monkeypatch):
    monkeypatch.setenv("OPTIHOST_JIT", "always")
    warming.run_every_kernel()
    unshipped = set()

    def note(kernel, kinds, rows):
        unshipped.add((kernel.__name__, kinds))

    monkeypatch.setattr(jit.Kernel, "_code", note)
    for seed in range(COUNT):
        case, outcomes = generate(seed), []
        for mode in ("never", "always"):
            monkeypatch.setenv("OPTIHOST_JIT", mode)
            outcomes.append(outcome(case))
        assert outcomes[0] == outcomes[1], f"seed {seed}"
    assert not unshipped
