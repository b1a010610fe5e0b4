"""Each pass leaves valid IR. conftest.py checks that of every program that a test prepares."""

import numpy as np
import pytest

import hostler as hl
from hostler.compiler.lowering import LOWERINGS
from hostler.ir import ops
from hostler.ir.graph import Graph
from hostler.ir.verifier import verify
from hostler.transforms import pipeline
from hostler.transforms.pipeline import PASSES, prepare
from tests.interpreter import interpret
from tests.random_graphs import random_graph
from tests.table import CASES


@pytest.mark.parametrize("with_composites", [True, False])
def test_each_pass_leaves_every_op_valid_and_the_last_leaves_what_lowering_takes(
    with_composites, rng
):
    for case in CASES:
        specs = case.specs(case.dtype) if case.symbolic else case.inputs(rng, case.dtype)
        graph = hl.trace(case.function, *specs)
        for name in PASSES:
            verify(after := prepare(graph, with_composites, last=name))
            assert after.output_types == graph.output_types, (case, name)
        assert all(map(LOWERINGS.find, after.op_classes)), case
        names = {node.op.function for node in after.walk() if type(node.op) is ops.Composite}
        assert with_composites or names <= {"hostler.sharding_constraint"}, case


@pytest.mark.parametrize("seed", range(10))
def test_each_pass_keeps_the_values_of_a_random_graph(seed):
    graph, arguments = random_graph(seed)
    expected = interpret(graph, *arguments)
    for run in PASSES.values():
        before, graph = graph, run(graph)
        verify(graph)
        if graph is not before:
            for actual, wanted in zip(interpret(graph, *arguments), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, 1e-9, 1e-9, strict=True)


def test_the_suite_notices_a_pass_that_breaks_the_graph(monkeypatch):
    graph = hl.trace(lambda x: hl.sin(hl.cos(x)), "f32[2]")
    backwards = Graph(graph.inputs, graph.nodes[::-1], graph.outputs)
    monkeypatch.setattr("hostler.transforms.simplify.remove_dead_code", lambda _: backwards)
    with pytest.raises(pytest.fail.Exception, match="the pass simplify left invalid IR"):
        pipeline.prepare(graph)
