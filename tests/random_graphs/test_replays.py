"""Replaying rules in a kernel gives what calling them for each match gives, and compiling kernels changes nothing."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

import optihost
from optihost import Trait
from optihost.patterns import bulk, const, decline, layers, op, rest, rule, rules, scalar, var
from random_graphs.generator import generate
from random_graphs.judge import optimize

COPIES = 4
x, y = var.x, var.y


# Only bytes are compared, so these need not be right. Between them they read and build each thing that a trace holds.


@rule(op(Trait.ELEMENTWISE)(op(Trait.ELEMENTWISE)(x, ...), rest.others))
def skip_inner(build, root, x, others):
    return build.copy(root, [x, *others]) if x.fact == root.inputs[0].fact else None


@rule(op("Neg", "Abs", "Relu", "Identity", "Tanh")(x))
def bypass(x):
    return x if x.fact.rank != 1 else decline("it is a vector")


@rule(op("Sub", "Mul", "Maximum", "BiasAdd")(x, y))
def spelled_out(x, y):
    return x + 2 * y * 0.5 if x.dtype.is_float and x.node.use_count < 3 else None


@rule(op(Trait.BINARY)(x, const.c), same_values=False)
def doubled(build, root, x, c):
    return build.copy(root, [x, c * 2]) if c.dtype.kind == "f" and c.size and c.max() != 1 else None


@rule(op("Mul", "AddV2", "Sub", "BiasAdd")(x, const.c), same_values=False)
def rescaled(build, x, c):
    return build.RealDiv(x, 1 / (np.abs(c) + 1)) if x.dtype.is_float else None


@rule(op("Maximum", "Minimum", "RealDiv")(x, const.c), same_values=False)
def up_to_the_largest(build, root, x, c):
    return build.copy(root, [x, c.ravel()[: c.argmax() + 1].sum() + 0 * c]) if c.dtype.kind == "f" and c.size else None


@rule(op("AddV2", "MatMul", "Tanh", "Cast", "Reshape", "ConcatV2")(...), same_values=False)
def wrapped(build, root):
    return build.Identity(root.output)


@rule(op("Maximum", "Minimum", "RealDiv", "Mul", "AddV2")(x, scalar.s))
def shifted(build, x, s):
    return build.AddV2(x, np.array(s, x.dtype.numpy))


@rule(op("Exp", "Sigmoid", "Square", "Sqrt")(x), same_values=False)
def zeros(x):
    return None if x.fact.static_shape is None else np.zeros(x.fact.static_shape, x.dtype.numpy)


@rule(op("Reshape", "Transpose")(x, y))
def by_name(build, root, x, y):
    return build.copy(root, [build.Identity(x), y]) if len(root.name) % 2 and x.node.op != "Identity" else None


def plugin(name, *chosen):
    attributes = {"__name__": name, "optihost_optimize": staticmethod(rules(*chosen))}
    return type("Plugin", (), attributes)()


PLUGINS = [
    [],
    [plugin("same", skip_inner, bypass, spelled_out, shifted, by_name)],
    [plugin("other", doubled, wrapped)],
    [plugin("mixed", rescaled, up_to_the_largest, spelled_out, bypass, zeros, wrapped)],
]


def repeated(case, seed):
    """The graph several times side by side, so that each match has others like it. Some get other constants."""
    graph, whole, random = (
        optihost.GraphDef.FromString(case.graph),
        optihost.GraphDef.FromString(case.graph),
        np.random.default_rng(seed),
    )
    prefixes = ["", *(f"copy{index}/" for index in range(1, COPIES))]
    for prefix in prefixes[1:]:
        for original in graph.node:
            node = whole.node.add()
            node.CopyFrom(original)
            node.name = prefix + node.name
            node.input[:] = [f"^{prefix}{each[1:]}" if each[0] == "^" else prefix + each for each in node.input]
            if "_class" in node.attr:
                names = node.attr["_class"].list.s
                names[:] = [name.replace(b"@", f"@{prefix}".encode()) for name in names]
            if "frame_name" in node.attr:
                node.attr["frame_name"].s += prefix.encode()
            if node.op == "Const" and node.attr["dtype"].type == 1 and random.random() < 0.3:
                tensor = node.attr["value"].tensor
                tensor.float_val[:] = [value * 3 for value in tensor.float_val]
                tensor.tensor_content = np.roll(np.frombuffer(tensor.tensor_content, np.float32), 1).tobytes()

    def each(names):
        return [prefix + name for prefix in prefixes for name in names]

    lists = {name: each(getattr(case, name)) for name in ("outputs", "targets", "initializers", "preserve")}
    return dataclasses.replace(case, graph=whole.SerializeToString(), feeds=[each(case.feeds[0])], **lists)


def outcome(case, **more):
    try:
        result = optimize(case.graph, case, **more)
    except optihost.OptihostError as error:
        return str(error)
    report = result.report
    passes = [(each.name, list(each.rewrites.items()), each.first_rewrites) for each in report.passes]
    return result.to_bytes(), passes, report.notes, report.warnings, report.rules


def replay_whatever_it_costs(monkeypatch):
    for name, value in {"MANY": 1, "_FREE_RECORDINGS": 1000, "_CALLS_FOR_A_TRACE": 0, "_SLOWDOWN": 0}.items():
        monkeypatch.setattr(bulk, name, value)
    monkeypatch.setattr(layers, "FEW", 2)


def compare_with_each_match(seeds, monkeypatch):
    replays, note = Counter(), bulk.BulkSweep._note_replays

    def counted(sweep, number, log):
        column, trace = sweep._traces[number]
        replays[sweep._rules[column].name, trace.fires] += len(log)
        note(sweep, number, log)

    monkeypatch.setattr(bulk.BulkSweep, "_note_replays", counted)
    replay_whatever_it_costs(monkeypatch)
    for seed in seeds:
        case, outcomes = repeated(generate(seed), seed), []
        plugins = PLUGINS[seed % len(PLUGINS)]
        # Half of the time the plugin meets the graph as it was drawn, with all of its control edges.
        passes = {"passes": [each.__name__ for each in plugins]} if plugins and seed % 8 < 4 else {}
        if passes:
            case = dataclasses.replace(case, options={"target": case.options["target"]})
        for many in (1, 10**9):
            monkeypatch.setattr(bulk, "MANY", many)
            outcomes.append(outcome(case, plugins=plugins, **passes))
        assert outcomes[0] == outcomes[1], f"seed {seed}"
    return replays


def test_replaying_gives_the_bytes_and_the_report_of_calling_for_each_match(monkeypatch):
    replays = compare_with_each_match(range(48), monkeypatch)
    fired = {name for name, has_fired in replays if has_fired}
    assert fired >= {"skip_inner", "bypass", "spelled_out", "doubled", "wrapped"}
    assert len(fired) > 10
    assert len(replays) - len(fired) > 10
    assert not any(name == "by_name" for name, _ in replays)


@pytest.mark.parametrize("in_bulk", [False, True])
def test_compiled_and_interpreted_runs_give_the_same_bytes(monkeypatch, in_bulk):
    if in_bulk:
        replay_whatever_it_costs(monkeypatch)
    for seed in range(100, 112) if in_bulk else range(200, 240):
        case, outcomes = repeated(generate(seed), seed) if in_bulk else generate(seed), []
        for mode in ("always", "never"):
            monkeypatch.setenv("OPTIHOST_JIT", mode)
            outcomes.append(outcome(case, plugins=PLUGINS[seed % len(PLUGINS)] if in_bulk else []))
        assert outcomes[0] == outcomes[1], f"seed {seed}"
