"""A local rule is asked once for each group of nodes that are alike, and its answer reaches only that group."""

import numpy as np
import pytest
from support import check

from optihost.patterns import const, op, rule, rules, var

LAYERS = 20
FEEDS = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}


def chain(layer):
    body = [f"n{index + 1} = {layer(f'n{index}', index)}" for index in range(LAYERS)]
    return "\n".join(["x = Placeholder(dtype=float32, shape=<2, 3>)", "n0 = Neg(x)", *body, f"y = Neg(n{LAYERS})"])


def run(text, chosen):
    class Plugin:
        __name__ = "grouped"
        optihost_optimize = staticmethod(rules(chosen))

    return check(text, FEEDS, plugins=[Plugin()], passes=["grouped"])


@pytest.mark.parametrize(("local", "is_grouped"), [(False, False), (True, False), ("shapes", True)])
def test_layers_that_differ_in_their_weights_are_one_group_by_shapes(local, is_grouped):
    asked = set()

    @rule(op.Mul(var.x, const.weights), local=local)
    def look(root):
        asked.add(root.name)

    run(chain(lambda x, index: f"Mul({x}, float32[3]{{1, 0.5, {index}}})"), look)
    assert len(asked) == (1 if is_grouped else LAYERS)


def test_integer_constants_keep_groups_apart():
    @rule(op.Transpose(var.x, const.order), local="shapes")
    def in_place(x, order):
        return x if order.tolist() == [0, 1] else None

    graph = run(chain(lambda x, index: f"Transpose({x}, {[1, 0] if index % 5 == 0 else [0, 1]})"), in_place)
    assert graph.op_counts()["Transpose"] == LAYERS // 5


def test_a_local_rule_that_builds_fires_at_every_node_of_its_group():
    @rule(op.Square(var.x), local="shapes")
    def as_product(build, x):
        return build.Mul(x, x)

    graph = run(chain(lambda x, index: f"{'Square' if index % 4 else 'Tanh'}({x})"), as_product)
    assert graph.op_counts()["Mul"] == 15
    assert "Square" not in graph.op_counts()
