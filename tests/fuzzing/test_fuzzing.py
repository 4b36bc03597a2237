from fuzzing import run


def test_mutated_inputs_are_read_right_or_refused_cleanly(monkeypatch):
    monkeypatch.setenv("OPTIHOST_JIT", "never")  # memoryviews check their bounds
    outcomes, faults = run.fuzz(2000)
    assert not faults, "\n".join(faults.values())
    names = [name for shares in run.SHARES.values() for name in shares]
    assert not [(name, end) for name in names for end in ("accepted", "refused") if not outcomes[name, end]]
