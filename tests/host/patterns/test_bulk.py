"""A rule is called once for each group of alike matches where nobody can tell, and for each match where they can."""

import itertools
import random
import sys
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from support import check

import optihost
from optihost.ir.graph.counter import RewriteCounter
from optihost.patterns import bulk, const, decline, op, rule, rules, scalar, var
from optihost.patterns.purity import Reading
from optihost.patterns.rules import Rule
from optihost.patterns.together import Each, Group, NotTogether

LAYERS = 75
FEEDS = {"x": np.arange(6, dtype=np.float32).reshape(2, 3) / 8}


def chain(layer, start="Neg(x)"):
    body = [f"n{index + 1} = {layer(f'n{index}', index)}" for index in range(LAYERS)]
    return "\n".join(["x = Placeholder(dtype=float32, shape=<2, 3>)", f"n0 = {start}", *body, f"y = Neg(n{LAYERS})"])


TANHS = chain(lambda x, index: f"Tanh({x})")
SCALED = chain(lambda x, index: f"Mul({x}, float32[3]{{1, 0.5, {1 + index / 64}}})" if index % 2 else f"Sin({x})")


@pytest.fixture
def both_ways(monkeypatch):
    """Runs rules in bulk and for each match, holds the results to each other, and gives the graph and the bulk's calls."""
    calls, call = [], Rule._call
    monkeypatch.setattr(Rule, "_call", lambda *arguments: calls.append(1) or call(*arguments))

    monkeypatch.setattr(bulk, "_SLOWDOWN", 0)

    def run(text, *chosen, outputs=("y",)):
        plugin = type("Plugin", (), {"__name__": "ours", "optihost_optimize": staticmethod(rules(*chosen))})()
        outcomes = []
        for many in (10**9, 24):
            monkeypatch.setattr(bulk, "MANY", many)
            calls.clear()
            result = optihost.optimize(optihost.Graph.parse(text), outputs=outputs, passes=["ours"], plugins=[plugin])
            report = result.report
            outcomes.append((result.to_bytes(), report.rules, report.warnings, [p.rewrites for p in report.passes]))
        assert outcomes[0] == outcomes[1]
        return result.graph, len(calls)

    return run


@rule(op.Tanh(var.x))
def spell_out(build, x):
    return 2 * build.Sigmoid(2 * x) - 1


@rule(op.Tanh(var.x), same_values=False)
def clip_after(build, root):
    return build.Relu(root.output)


@rule(op.Tanh(op.Tanh(var.x)), same_values=False)
def once(build, x):
    return build.Tanh(x)


@rule(op.Tanh(var.x), same_values=False)
def drop(x):
    return x


@rule(op.Tanh(var.x))
def only_vectors(build, x):
    return build.Sin(x) if x.fact.rank == 1 else decline("it is no vector")


@pytest.mark.parametrize("start", ["Neg(x)", 'CheckNumerics(x, message="")'])
@pytest.mark.parametrize(
    ("chosen", "op_name", "count"),
    [(spell_out, "Sigmoid", LAYERS), (clip_after, "Relu", LAYERS), (drop, "Tanh", 0), (only_vectors, "Tanh", LAYERS)],
)
def test_a_rule_is_called_for_a_few_of_its_matches(both_ways, start, chosen, op_name, count):
    graph, calls = both_ways(chain(lambda x, index: f"Tanh({x})", start), chosen)
    assert graph.op_counts().get(op_name, 0) == count
    assert calls <= 6


def test_a_guarded_node_that_goes_with_the_root_leaves_no_control_edge(both_ways):
    @rule(op.Sin(op.Tanh(var.x)), same_values=False)
    def drop_both(x):
        return x

    text = chain(lambda x, index: f"{('Tanh', 'Sin', 'Cos')[index % 3]}({x})", 'CheckNumerics(x, message="")')
    graph, _ = both_ways(text, drop_both)
    assert not any(node.control_inputs for node in graph)


def test_matches_that_overlap_are_taken_in_the_same_order(both_ways):
    graph, _ = both_ways(TANHS, once)
    assert graph.op_counts()["Tanh"] == 1


def test_the_replayed_nodes_compute_the_same():
    graph = check(TANHS, FEEDS, plugins=[spell_out], passes=["spell_out"], tolerance=1e-4)
    assert "Tanh" not in graph.op_counts()


def test_control_edges_devices_and_fetched_nodes_are_looked_after(both_ways):
    def layer(x, index):
        return f"Tanh({x}{', ^guard' * (index % 7 == 3)})" + ' @ "/cpu:0"' * (index % 7 == 5)

    text = chain(layer).replace("n0 = ", 'guard = CheckNumerics(x, message="")\nn0 = ')
    for chosen in (spell_out, clip_after, drop, once):
        graph, _ = both_ways(text, chosen, outputs=["y", "n30", "n31"])
        assert graph["guard"].control_users
        assert "n30" in graph


IN_A_FUNCTION = "\n".join(
    [
        "x = Placeholder(dtype=float32, shape=<2, 3>)\ny = f(x)\ndef f(n0: float32):",
        *(f"    n{index + 1} = Tanh(n{index})" for index in range(LAYERS)),
        f"    return n{LAYERS}",
    ]
)
IN_A_LOOP = "\n".join(
    [
        'x = Placeholder(dtype=float32, shape=<>); enter = Enter(x, frame_name="loop"); head = Merge(enter, next)',
        "limit = Const(9.0, ^head); below = Less(head, limit); go = LoopCond(below); turn = Switch(head, go)",
        "n0 = Identity(turn:1)",
        *(f"n{index + 1} = Tanh(n{index})" for index in range(LAYERS)),
        f"next = NextIteration(n{LAYERS}); y = Exit(turn)",
    ]
)


@pytest.mark.parametrize("chosen", [spell_out, clip_after, drop])
def test_in_a_function_and_in_a_v1_loop(both_ways, chosen):
    assert both_ways(IN_A_FUNCTION, chosen)[1] <= 6
    graph, calls = both_ways(IN_A_LOOP, chosen)
    assert all(node.loop_depth == 1 for node in graph.nodes("Const"))
    assert calls >= LAYERS if chosen is spell_out else calls <= 6  # its constants need the editor, for their pivots


def test_a_wide_user_is_tried_once_at_the_end(both_ways):
    @rule(op.AddN(...), same_values=False)
    def first_only(root):
        return root.inputs[0] if all(value.node.op == "Sub" for value in root.inputs) else None

    names = [f"n{index}" for index in range(LAYERS)]
    text = (
        "x: float32<2>;"
        + "".join(f"{name} = Tanh(x);" for name in names)
        + f"all = AddN({', '.join(names)}); y = Neg(all)"
    )
    assert "AddN" not in both_ways(text, spell_out, first_only)[0].op_counts()


def test_shapes_and_numbers_keep_groups_apart(both_ways):
    @rule(op.Mul(var.x, scalar.s), same_values=False)
    def add_instead(x, s):
        return x + s if s > 1 else None

    graph, calls = both_ways(chain(lambda x, index: f"Mul({x}, {index % 3}.0)"), add_instead)
    assert graph.op_counts()["AddV2"] == LAYERS // 3
    assert calls < LAYERS / 2

    halves = chain(lambda x, index: f"Tanh({x})" if index != 40 else f"Reshape({x}, [6])")
    graph, calls = both_ways(halves, only_vectors)
    assert graph.op_counts()["Sin"] == LAYERS - 41
    assert calls < 12


def halved(x, c):
    return x * (c / 2)


def normalized(build, x, c):
    scale = np.sqrt((c**2).sum(keepdims=True)).astype(c.dtype)
    return build.Mul(x * scale, np.stack([c[::-1], 1 - c]) / scale)


def only_large(build, x, c):
    return build.RealDiv(x, 1 / c) if c.max() > 1.25 and isinstance(c, np.ndarray) else decline("it is small")


def as_constant(c):
    return np.broadcast_to(np.exp(c), (2, 3))


def as_attribute(build, x, c):
    return build.LeakyRelu(x, alpha=float(c[-1]))


def as_array(build, x, c):
    return build.Sub(build.Sub(x, 1.0) + 2.0, np.array(c))


def in_place(build, x, c):
    c = c.copy()
    c *= 3
    return x - c


def into_a_buffer(build, x, c):
    return x - np.clip(c, 0, 9, np.zeros(c.shape, c.dtype))


def catches_everything(build, x, c):
    try:
        return x - np.array(c)
    except:  # noqa: E722
        return x + c


def catches_around_divmod(build, x, c):
    try:
        return x - divmod(c, 2)[1] - divmod(2, c)[1]
    except:  # noqa: E722
        return x + c


def read_again(build, root, x, c):
    return x - (c + root.inputs[1].constant)


def of_another_size(build, x, c):
    return x - (c[c > 1.25] if c[2] > 1.25 else c)


@pytest.mark.parametrize(
    ("function", "is_together"),
    [
        *((each, True) for each in (halved, normalized, only_large, as_constant, of_another_size)),
        *((each, False) for each in (as_attribute, as_array, in_place, into_a_buffer, catches_everything, read_again)),
        (catches_around_divmod, False),
    ],
)
def test_the_constants_of_alike_layers_are_computed_in_one_call(both_ways, function, is_together):
    _, calls = both_ways(SCALED, rule(op.Mul(var.x, const.c), same_values=False)(function))
    assert (calls < 10) == is_together


def test_each_layer_is_sliced_by_its_own_bounds(both_ways):
    @rule(op.Slice(const.w, const.begin, const.size))
    def fold_slice(w, begin, size):
        return w[begin[0] : begin[0] + size[0]]

    layers = [f"s{index} = Slice(float32[4]{{1, 2, 3, {index}}}, [{index % 3}], [2])" for index in range(LAYERS)]
    graph, calls = both_ways("\n".join([*layers, f"y = AddN({', '.join(f's{n}' for n in range(LAYERS))})"]), fold_slice)
    assert [value.constant.tolist() for value in graph["y"].inputs[-3:]] == [[1, 2], [2, 3], [3, LAYERS - 1]]
    assert calls < 10


def test_a_constant_that_is_out_of_sight_in_an_argument_ends_the_group():
    group = Group(2)
    lengths, arrays = Each(group, {0: np.int32(1), 1: np.int32(2)}), Each(group, {0: np.ones(3), 1: np.ones(3)})
    with pytest.raises(NotTogether):
        group.apply(lambda array, given: array[: given["length"]], arrays, {"length": lengths})


def test_large_results_are_not_held_for_all_layers_at_once(both_ways):
    @rule(op.Mul(var.x, const.c))
    def by_one(x, c):
        return x if (c - 1).max() == 0 else None

    text = chain(lambda x, index: f"Mul({x}, float32[256, 1024]{{{index + 1}}})").replace("<2, 3>", "<256, 1024>")
    tracemalloc.start()
    try:
        assert both_ways(text, by_one)[0].op_counts()["Mul"] == LAYERS - 1
        assert tracemalloc.get_traced_memory()[1] < LAYERS / 2 * 2**20
    finally:
        tracemalloc.stop()


def test_a_condition_on_a_constant_is_asked_for_each_layer(both_ways):
    graph, _ = both_ways(
        SCALED, rule(op.Mul(var.x, const.c.where(lambda c: c[2] < 1.5)), same_values=False)(as_constant)
    )
    assert graph.op_counts()["Mul"] == LAYERS // 2 - 16


def test_large_constants_that_were_made_ahead_have_their_shapes(both_ways):
    @rule(op.Mul(var.x, const.c))
    def widen(build, x, c):
        return build.Maximum(x * np.tile(c, (40, 1, 1)), x)

    @rule(op.Sin(var.x))
    def by_name(build, root, x):
        return build.Cos(x) if root.name and x.shape == (40, 2, 3) else None

    text = SCALED.replace("shape=<2, 3>", "shape=<40, 2, 3>")
    graph, _ = both_ways(text, widen, by_name)
    assert "Sin" not in graph.op_counts()


seen, count, LIMITS, counter = [], 0, {"Tanh": 1}, itertools.count()


def appends(build, x):
    seen.append(1)


def counts(build, x):
    global count
    count += 1


def calls_what_counts(build, x):
    return counts(build, x)


def writes_a_table(root):
    table = LIMITS
    table[root.op] += 1


def advances(build, x):
    return next(counter) < 0 or None


def keeps_a_list_on_itself(x):
    keeps_a_list_on_itself.items.append(1)


keeps_a_list_on_itself.items = []


@dataclass(frozen=True)
class Dice:
    def __call__(self):
        return random.random()


DICE = Dice()


def calls_an_object(x):
    DICE()


def prints(x):
    print(end="")


def draws(x):
    return None if random.random() + np.random.rand() < 3 else x


def imports(x):
    import os  # noqa: F401


def writes(x):
    sys.stdout.write("")


def reads_a_name(build, root, x):
    return build.Sin(x) if root.name.endswith("7") else None


def formats_a_handle(build, root, x):
    return build.Sin(x) if "7" in f"{root}" else None


def reads_a_name_by_string(build, root, x):
    return build.Sin(x) if getattr(root, "name").endswith("7") else None  # noqa: B009


def reads_users(build, root, x):
    return build.Sin(x) if root.users[0].op == "Neg" else None


def reads_the_graph(build, x):
    return build.Sin(x) if "n3" in build.graph else None


def names_its_node(build, x):
    return build.Sin(build.Cos(x, name="inner"))


def notes(item):
    item.note("seen")


@pytest.mark.parametrize(
    "function",
    [
        *(appends, counts, calls_what_counts, writes_a_table, advances, prints, draws, imports, writes, notes),
        *(keeps_a_list_on_itself, calls_an_object),
        *(reads_a_name, formats_a_handle, reads_a_name_by_string, reads_users, reads_the_graph, names_its_node),
    ],
)
def test_a_rule_that_could_tell_is_called_for_each_match(both_ways, function):
    _, calls = both_ways(TANHS, rule(op.Tanh(var.x), same_values=False)(function))
    assert calls >= LAYERS


def test_a_condition_with_a_side_effect_is_asked_at_each_match(both_ways):
    asked = []
    both_ways(TANHS, rule(op.Tanh(var.x.where(asked.append)))(spell_out._function))
    assert {value.node.name for value in asked} == {f"n{index}" for index in range(LAYERS)}


def test_a_name_that_another_rule_assigns_is_read_again(both_ways):
    is_on = False

    @rule(op.Sin(var.x))
    def switch(root):
        nonlocal is_on
        is_on = root.name > "n4"

    @rule(op.Mul(var.x, var._), same_values=False)
    def when_on(build, x):
        return build.Cos(x) if is_on else None

    graph, _ = both_ways(SCALED, switch, when_on)
    assert 0 < graph.op_counts()["Cos"] < LAYERS / 2


@pytest.mark.parametrize("limit", [0, 1, 17, LAYERS + 1])
def test_bisecting_counts_each_replayed_rewrite(limit):
    graph = optihost.Graph.parse(TANHS)
    graph._counter = RewriteCounter(limit=limit)
    rules(spell_out)(graph, None, None)
    done = min(limit, LAYERS)
    assert [node.name for node in graph.nodes("Tanh")] == [f"n{index + 1}" for index in range(done, LAYERS)]
    assert graph._counter.total == done
    assert graph._counter.last == (("spell_out", "", f"n{done}") if done else None)


def test_options_are_read_only_if_they_cannot_change():
    @dataclass(frozen=True)
    class Options:
        slope: object

    @rule(op.Tanh(var.x), same_values=False)
    def leaky(build, options, x):
        return build.LeakyRelu(x, alpha=options.slope)

    assert Reading(leaky, {"options": Options(0.5)}).is_repeatable
    assert not Reading(leaky, {"options": Options(random.Random())}).is_repeatable
