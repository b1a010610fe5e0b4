"""Every op, and random graphs, come back from StableHLO with their values and their derivatives."""

import zlib

import numpy as np
import pytest

import hostler as hl
from hostler.ir import dtypes
from tests.interpreter import interpret
from tests.random_graphs import random_graph
from tests.table import CASES, leaves
from tests.transforms.test_every_op import Smooth, random_like

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]


def exported(case, dtype, inputs):
    specs = case.specs(dtype) if case.symbolic else inputs
    return hl.export(case.function, *specs, target="newest")


@pytest.mark.parametrize("case", CASES, ids=repr)
@pytest.mark.sampled
def test_an_op_comes_back_from_its_symbolic_export(case):
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    inputs = case.inputs(rng, case.dtype)
    artifact = exported(case, case.dtype, inputs)
    again = hl.from_stablehlo(artifact, target="newest")
    assert repr(again) == repr(artifact)
    case.check(hl.load(again)(*inputs), inputs)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(case, dtype, id=f"{case.name}-{dtypes.NAMES[dtype]}")
        for case in CASES
        for dtype in (dtypes.float64, dtypes.complex128)
        if case.differentiable and dtype in case.dtypes
    ],
)
def test_a_loaded_op_has_the_derivatives_of_its_oracle(case, dtype, rng):
    inputs = case.inputs(rng, dtype)
    model = hl.load(exported(case, dtype, inputs))
    source = Smooth(case, inputs)
    v = random_like(rng, source.x)

    def along_v(xs):
        return hl.jvp(lambda xs: source._apply(model, xs, hl.asarray), (xs,), (v,))[1]

    for actual, expected in zip(hl.jit(along_v)(source.x), source.difference(v), strict=True):
        scale = max(1, np.abs(expected).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7 * scale)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_comes_back(seed):
    graph, arguments = random_graph(seed)
    results = hl.load(hl.from_stablehlo(hl.export(graph)))(*arguments)
    for actual, expected in zip(leaves(results), interpret(graph, *arguments), strict=True):
        tolerance = 1e-9 if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
