"""A plugin's kernel reads ops, attributes and constants, and what it asks for goes through the editor's guards."""

import numpy as np
import pytest
from support import check

import optihost
from optihost import Graph
from optihost.errors import EditError
from optihost.ir.graph import requests
from optihost.ir.graph.counter import RewriteCounter
from optihost.kernels import (
    NONE,
    add_node,
    add_number,
    attribute_of,
    code_of,
    constant_element,
    constant_rank,
    input_of,
    is_same,
    kernel,
    node_of,
    op_of,
    replace,
    set_attribute,
)
from optihost.kernels.requests import FIRST_OLD

MUL, MAXIMUM, LEAKY_RELU, ALPHA, NEG, ADD_N = map(code_of, ["Mul", "Maximum", "LeakyRelu", "alpha", "Neg", "AddN"])
STRIDES, PADDING, SAME = map(code_of, ["strides", "padding", "SAME"])
CAST, DST_T, FLOAT32 = code_of("Cast"), code_of("DstT"), int(optihost.DType.float32)
LAYERS = 30
FEEDS = {"x": np.array([-3, -0.5, 0, 2, np.inf], np.float32)}


def chain(layer):
    body = [layer(f"n{index}", f"n{index + 1}", index) for index in range(LAYERS)]
    start = ["x = Placeholder(dtype=float32, shape=<5>)", 'guard = CheckNumerics(1.0, message="")', "n0 = Neg(x)"]
    return "\n".join([*start, *body, f"y = Neg(n{LAYERS})"])


def leaky(x, y, index):
    control, device = ", ^guard" * (index % 10 == 4), ' @ "/cpu:0"' * (index % 10 == 6)
    return f"{y} = LeakyRelu({x}{control}, alpha={0.5 + index // 15 / 4}){device}"


def spelled(x, y, index):
    return f"{y}_product = Mul({x}, {(0.25, 0.5, 2.0)[index % 3]}); {y} = Maximum({y}_product, {x})"


@kernel
def spell_out(t, batch, rows):
    for node in rows:
        if op_of(t, batch, node) == LEAKY_RELU:
            x, slope = input_of(t, node, 0), add_number(batch, attribute_of(t, batch, node, ALPHA))
            replace(batch, node, add_node(batch, MAXIMUM, add_node(batch, MUL, x, slope), x))


@kernel
def fuse(t, batch, rows):
    for node in rows:
        if op_of(t, batch, node) == MAXIMUM:
            product, x = node_of(t, input_of(t, node, 0)), input_of(t, node, 1)
            if op_of(t, batch, product) == MUL and is_same(t, input_of(t, product, 0), x):
                slope = constant_element(t, batch, input_of(t, product, 1), 0)
                if constant_rank(t, batch, input_of(t, product, 1)) == 0 and 0 < slope < 1:
                    new = add_node(batch, LEAKY_RELU, x)
                    set_attribute(batch, new, ALPHA, slope)
                    replace(batch, node, new)


@kernel
def take_input(t, batch, rows):
    for node in rows:
        if op_of(t, batch, node) == LEAKY_RELU:
            replace(batch, node, input_of(t, node, 0))


def plugin(chosen, **keywords):
    def optihost_optimize(graph):
        graph.run_kernel(chosen, graph.rows(), rule="ours", **keywords)

    return type("Plugin", (), {"__name__": "ours", "optihost_optimize": staticmethod(optihost_optimize)})()


@pytest.fixture
def by_the_editor(monkeypatch):
    made, make_one = [], requests._Replacements._make_one
    monkeypatch.setattr(requests._Replacements, "_make_one", lambda *given: made.append(1) or make_one(*given))
    return made


@pytest.mark.parametrize("mode", ["never", "always"])
def test_a_kernel_reads_a_constant_and_sets_an_attribute(monkeypatch, mode, by_the_editor):
    monkeypatch.setenv("OPTIHOST_JIT", mode)
    graph = check(chain(spelled), FEEDS, plugins=[plugin(fuse)], passes=["ours"])
    assert [node.attrs["alpha"] for node in graph.nodes("LeakyRelu")] == [0.25, 0.5] * (LAYERS // 3)
    assert graph.op_counts()["Maximum"] == LAYERS // 3
    assert len(by_the_editor) == 2 * 2  # the first of each slope, in the check's two runs


def test_a_kernel_reads_an_attribute_and_asks_for_a_constant():
    graph = check(chain(leaky), FEEDS, plugins=[plugin(spell_out)], passes=["ours"])
    assert "LeakyRelu" not in graph.op_counts()
    assert graph["n5"].control_inputs == [graph["guard"]]
    assert graph["n7"].device == graph["n7/Mul"].device == "/cpu:0"


@pytest.mark.parametrize(("chosen", "layer"), [(spell_out, leaky), (fuse, spelled), (take_input, leaky)])
def test_the_kernel_gives_the_bytes_that_the_editor_gives(monkeypatch, chosen, layer):
    def run():
        plugins = [plugin(chosen, same_values=chosen is not take_input)]
        graph = Graph.parse(chain(layer))
        return optihost.optimize(graph, outputs=["y", "n11"], preserve=["n20"], passes=["ours"], plugins=plugins)

    result = run()
    monkeypatch.setattr(requests.k, "follow_plans", lambda *given: given[-2])
    assert run().to_bytes() == result.to_bytes() != Graph.parse(chain(layer)).to_bytes()
    assert result.graph["n20"].op == Graph.parse(chain(layer))["n20"].op


def test_no_output_comes_to_need_a_further_input():
    @kernel
    def read_the_other(t, batch, rows, other):
        for node in rows:
            replace(batch, node, add_node(batch, NEG, input_of(t, other, 0)))

    text = "a: float32<2>; b: float32<2>; p = Tanh(a); q = Tanh(a); r = Tanh(b); y = Sin(p); z = Sin(q); w = Sin(r)"

    class Plugin:
        __name__ = "ours"

        def optihost_optimize(self, graph):
            graph.run_kernel(read_the_other, graph.rows("Tanh"), graph["y"].inputs[0].node.row)

    graph = optihost.optimize(Graph.parse(text), outputs=["y", "z", "w"], passes=["ours"], plugins=[Plugin()]).graph
    assert [graph[name].inputs[0].node.op for name in "yzw"] == ["Neg", "Neg", "Tanh"]


def test_bisecting_counts_each_replacement():
    graph = Graph.parse(chain(leaky))
    graph._counter = RewriteCounter(limit=13)
    assert graph.run_kernel(spell_out, graph.rows()) == graph._counter.total == 13
    assert graph.nodes("LeakyRelu")[0].name == "n14"


def test_lists_and_texts_are_read_and_missing_things_are_nan():
    @kernel
    def read(t, batch, node, out):
        out[0], out[1] = attribute_of(t, batch, node, STRIDES, 2), attribute_of(t, batch, node, PADDING) == SAME
        out[2], out[3] = (
            constant_rank(t, batch, input_of(t, node, 1)),
            constant_element(t, batch, input_of(t, node, 1), 1),
        )
        out[4], out[5] = attribute_of(t, batch, node, ALPHA), constant_element(t, batch, input_of(t, node, 1), 2)
        out[6], out[7] = constant_rank(t, batch, input_of(t, node, 0)), op_of(t, batch, node)

    text = 'x: float32; y = Conv2D(x, float32[1, 1, 1, 2]{1.0, 2.5}, strides=[1, 2, 3, 1], padding="SAME")'
    graph, out = Graph.parse(text), np.zeros(8)
    assert graph.run_kernel(read, graph["y"].row, out) == 0
    np.testing.assert_equal(out, [3, 1, 4, 2.5, np.nan, np.nan, NONE, NONE])


def test_a_list_takes_the_values_and_more_requests_than_nodes_get_room():
    @kernel
    def as_sum(t, batch, node):
        value = input_of(t, node, 0)
        for _ in range(9):
            value = add_node(batch, ADD_N, value, add_number(batch, 0), add_number(batch, 1.5))
        replace(batch, node, value)

    graph = Graph.parse("x: float64; t = Tanh(x); y = Sin(t)")
    assert graph.run_kernel(as_sum, graph["t"].row, same_values=False) == 1
    assert [value.number for value in graph["t"].inputs] == [None, 0, 1.5]
    assert graph.op_counts()["AddN"] == 9


@pytest.mark.parametrize(
    ("node", "what", "value", "message"),
    [
        *((99, NEG, FIRST_OLD, "not a row"), (1, 12345, FIRST_OLD, "comes from code_of")),
        *((1, NEG, value, "a value") for value in (FIRST_OLD + 99, -7, 0)),  # the last is a node's row
    ],
)
def test_a_wrong_request_is_named(node, what, value, message):
    @kernel
    def wrong(t, batch, node, what, value):
        replace(batch, node, add_node(batch, what, value))

    with pytest.raises(EditError, match=message):
        Graph.parse("x: float32; t = Tanh(x); y = Sin(t)").run_kernel(wrong, node, what, value)


@pytest.mark.parametrize("mode", ["never", "always"])
def test_what_is_no_node_and_no_input_is_not_read(monkeypatch, mode):
    @kernel
    def read(t, batch, node, wrong, out):
        out[0], out[1], out[2] = input_of(t, node, wrong), input_of(t, wrong, 0), node_of(t, wrong)
        out[3], out[4], out[5] = op_of(t, batch, wrong), constant_rank(t, batch, wrong), is_same(t, wrong, wrong)
        out[6], out[7] = attribute_of(t, batch, wrong, ALPHA), constant_element(t, batch, wrong, 0)

    monkeypatch.setenv("OPTIHOST_JIT", mode)
    graph, out = Graph.parse("x: float32; t = LeakyRelu(x); y = Mul(t, 2.0)"), np.zeros(8)
    for wrong in (NONE, -2, -(2**31), 4, 400_000_000, 2**31 - 1):
        graph.run_kernel(read, graph["t"].row, wrong, out)
        np.testing.assert_equal(out, [NONE] * 5 + [False, np.nan, np.nan])


def test_only_a_new_node_takes_an_attribute():
    @kernel
    def on_an_input(t, batch, node):
        set_attribute(batch, input_of(t, node, 0), ALPHA, 0.5)
        replace(batch, node, input_of(t, node, 0))

    with pytest.raises(EditError, match="set_attribute was not given what add_node returned"):
        Graph.parse("x: float32; t = Tanh(x); y = Sin(t)").run_kernel(on_an_input, 1)


def side_by_side(factors, dtype="float32"):
    names = [f"n{index}" for index in range(len(factors))]
    products = [f"{name} = Mul(x, {factor})" for name, factor in zip(names, factors, strict=True)]
    return "\n".join([f"x: {dtype}<1>", *products, f"y = ConcatV2({', '.join(names)}, 0)"])


def test_a_fraction_does_not_take_the_type_of_an_earlier_whole_number():
    @kernel
    def cast_the_factor(t, batch, rows):
        for node in rows:
            if op_of(t, batch, node) == MUL:
                factor = add_node(batch, CAST, add_number(batch, constant_element(t, batch, input_of(t, node, 1), 0)))
                set_attribute(batch, factor, DST_T, FLOAT32)
                replace(batch, node, add_node(batch, MUL, input_of(t, node, 0), factor))

    text = side_by_side([2.0, 2.0, 2.0, 0.5, 1.5, 2.5])
    graph = optihost.optimize(
        Graph.parse(text), outputs=["y"], passes=["ours"], plugins=[plugin(cast_the_factor)]
    ).graph
    assert [node.inputs[0].number for node in graph.nodes("Cast")] == [2, 2, 2, 0.5, 1.5, 2.5]


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("number", [0.5, np.nan, 2.0**40])
def test_a_number_that_its_type_cannot_hold_is_refused(number):
    @kernel
    def scale(t, batch, rows, numbers):
        for index in range(len(rows)):
            replace(
                batch, rows[index], add_node(batch, MUL, input_of(t, rows[index], 0), add_number(batch, numbers[index]))
            )

    graph = Graph.parse(side_by_side([2] * 4, "int32"))
    with pytest.raises(EditError, match="which int32 cannot hold"):
        graph.run_kernel(scale, graph.rows("Mul"), np.array([3, 3, 3, number]), same_values=False)


def test_a_changed_shape_is_noticed_also_where_it_is_not_the_first_replacement():
    @kernel
    def drop_factor(t, batch, rows):
        for node in rows:
            if op_of(t, batch, node) == MUL:
                replace(batch, node, input_of(t, node, 0))

    graph = Graph.parse(side_by_side(["float32[1]{1}"] * 5 + ["float32[3]{1}"]))
    with pytest.warns(optihost.OptihostWarning, match="changes the shape of 'n5'"):
        optihost.optimize(graph, outputs=["y"], passes=["ours"], plugins=[plugin(drop_factor)])
