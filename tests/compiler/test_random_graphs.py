"""Random graphs against the NumPy interpreter. HOSTLER_TEST_GRAPHS says how many to try."""

import os

import numpy as np
import pytest

import hostler as hl
from hostler.ir import ops
from hostler.ir.verifier import verify
from hostler.transforms.pipeline import prepare
from tests.interpreter import interpret
from tests.random_graphs import random_graph

SEEDS = range(int(os.environ.get("HOSTLER_TEST_GRAPHS", "40")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_agrees_with_numpy(seed):
    graph, arguments = random_graph(seed)
    verify(graph)
    verify(prepare(graph))
    results = hl.jit(graph)(*arguments)
    for actual, expected in zip(results, interpret(graph, *arguments), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-9, 1e-9, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_each_kind_of_region_is_tried_inside_another_and_around_another():
    inner, outer = set(), set()
    for seed in SEEDS:
        for node in random_graph(seed)[0].nodes:
            held = {op for r in node.op.regions for op in r.op_classes if op.region_fields}
            inner |= held
            outer |= {type(node.op)} if held else set()
    assert (
        inner == outer == {ops.Cond, ops.While, ops.Scan, ops.Call, ops.Map, ops.Reduce, ops.Sort}
    )
