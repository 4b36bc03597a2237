"""Leaving out what has not changed makes no difference to the result."""

import optihost
from optihost.ir.graph import worklist
from random_graphs.generator import generate
from random_graphs.judge import optimize


def outcome(case):
    try:
        result = optimize(case.graph, case)
    except optihost.InputError as error:
        return str(error)
    return result.to_bytes(), [(each.name, each.rewrites) for each in result.report.passes], result.report.notes


def test_the_journal_changes_no_pass_and_no_byte(monkeypatch):
    turns = {True: 0, False: 0}

    def counted(graph, name, nodes):
        for node in worklist.worklist(graph, name, nodes) if has_journal else nodes:
            turns[has_journal] += 1
            yield node

    monkeypatch.setattr(optihost.Graph, "worklist", counted)
    for seed in range(120):
        case, outcomes = generate(seed), []
        for has_journal in (True, False):  # noqa: B007
            outcomes.append(outcome(case))
        assert outcomes[0] == outcomes[1], f"seed {seed}"
    assert turns[True] < 0.9 * turns[False]
