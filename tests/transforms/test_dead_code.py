import numpy as np
import pytest

import hostler as hl
from hostler.ir import ops
from hostler.ir.verifier import verify
from hostler.transforms.dead_code import prune, remove_dead_code
from tests.interpreter import interpret
from tests.random_graphs import random_graph

# In each, only the cosine is dead.
PROGRAMS = {
    "straight": lambda x: (hl.cos(x), hl.sin(x))[1],
    "cond": lambda x: hl.cond(x > 0, lambda: (hl.cos(x), hl.sin(x)), lambda: (x, x))[1],
    "scan": lambda x: hl.scan(lambda c, _: (hl.sin(c), hl.cos(c)), x, length=3)[0],
    "carry read by the condition": lambda x: hl.while_loop(
        lambda c: c[0] > 0.8, lambda c: (hl.sin(c[0]), hl.cos(c[1]), c[2] + 1), (x, x, x)
    )[2],
    "carry read two steps later": lambda x: hl.fori_loop(
        0, 4, lambda i, c: (c[1], c[2], hl.sin(c[2]), hl.cos(c[3])), (x, x, x, x)
    )[0],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_what_no_output_needs_is_removed(name):
    graph, x = hl.trace(PROGRAMS[name], "f64[]"), np.array(1.5)
    smaller = remove_dead_code(graph)
    verify(smaller)
    assert ops.Cos in graph.op_classes - smaller.op_classes
    assert interpret(smaller, x) == interpret(graph, x)


@pytest.mark.parametrize("seed", range(10))
def test_a_graph_pruned_to_its_last_output_still_gives_it(seed):
    graph, arguments = random_graph(seed)
    pruned, _ = prune(graph, [False] * (len(graph.outputs) - 1) + [True])
    verify(pruned)
    np.testing.assert_array_equal(*interpret(pruned, *arguments), interpret(graph, *arguments)[-1])
