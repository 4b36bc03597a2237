"""Random graphs give the same results when a random set of their ops has been moved into functions."""

import dataclasses
import random
import types

import pytest

import optihost
from random_graphs.generator import generate
from random_graphs.judge import judge


def outliner(seed, sizes):
    def optihost_optimize(graph):
        draw = random.Random(seed)
        share = draw.choice([0.5, 0.8, 1.0])
        supported = [op for op in sorted(graph.op_counts()) if draw.random() < share]
        regions = list(graph.partition(supported, min_size=draw.choice([1, 2])))
        draw.shuffle(regions)
        sizes.extend(len(region) for region in regions if region.outline())

    described = optihost.Optimizer(name="outliner", phase=optihost.Phase.FINISH)
    return types.SimpleNamespace(optihost_describe=lambda: described, optihost_optimize=optihost_optimize)


def test_random_graphs_compute_the_same_when_partitioned():
    sizes = []
    for seed in range(40):
        case = dataclasses.replace(generate(seed), trains=False)  # an outlined function has no gradient of its own
        case.options.update(plugins=[outliner(seed, sizes)], passes=["prune"])
        if (verdict := judge(case)).fault:
            pytest.fail(f"seed {seed}: {verdict.fault}: {verdict.detail}", pytrace=False)
    assert len(sizes) > 100 and max(sizes) > 5
