"""Both derivative modes, to second order, and `vmap`, for every case in the table of ops."""

import numpy as np
import pytest

import hostler as hl
from hostler.ir import dtypes, ops
from hostler.transforms.decompose import DECOMPOSITIONS
from hostler.transforms.derivatives import tables
from tests.table import CASES, leaves


def is_inexact(x):
    return x.dtype in dtypes.INEXACT


def random_like(rng, arrays):
    def draw(x):
        real = rng.normal(size=x.shape)
        return (real + 1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else real).astype(
            x.dtype
        )

    return [np.asarray(draw(x)) for x in arrays]


def pair(xs, ys):
    """The real bilinear pairing under which a cotangent is the transpose of a tangent."""
    total = sum((x * y).sum() for x, y in zip(xs, ys, strict=True))
    if isinstance(total, hl.Array):
        return hl.ops.real(total) if total.dtype in dtypes.COMPLEX else total
    return np.real(total)


class Smooth:
    """A case as a function from its inexact arguments to its inexact results."""

    def __init__(self, case, inputs):
        self.case, self.inputs = case, inputs
        self.x = [x for x in inputs if is_inexact(x)]
        traced = hl.trace(case.function, *inputs)
        self.kept = [type.dtype in dtypes.INEXACT for type in traced.output_types]

    def _apply(self, function, xs, convert):
        own = iter(xs)
        results = leaves(
            function(*[next(own) if is_inexact(x) else convert(x) for x in self.inputs])
        )
        return [y for y, keep in zip(results, self.kept, strict=True) if keep]

    def __call__(self, xs):
        return self._apply(self.case.function, xs, hl.asarray)

    def oracle(self, *steps):
        """At x plus each (size, direction)."""
        xs = [x + sum(h * v[i] for h, v in steps) for i, x in enumerate(self.x)]
        found = self._apply(
            lambda *all_: self.case.expected(list(map(np.asarray, all_))), xs, np.asarray
        )
        return [np.asarray(y, np.result_type(y, float)) for y in found]

    def difference(self, v, h=1e-6):
        listed = zip(self.oracle((h, v)), self.oracle((-h, v)), strict=True)
        return [(after - before) / (2 * h) for after, before in listed]

    def second_difference(self, w, u, v, h=1e-4):
        corners = [(a, b) for a in (1, -1) for b in (1, -1)]
        return sum(a * b * pair(w, self.oracle((a * h, u), (b * h, v))) for a, b in corners) / (
            4 * h * h
        )


DERIVATIVE_CASES = [
    pytest.param(case, dtype, id=f"{case.name}-{dtypes.NAMES[dtype]}")
    for case in CASES
    for dtype in (dtypes.float64, dtypes.complex128)
    if case.differentiable and dtype in case.dtypes
]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "dtype"), DERIVATIVE_CASES)
def test_derivatives_match_finite_differences(case, dtype, rng):
    f = Smooth(case, case.inputs(rng, dtype))
    u, v = random_like(rng, f.x), random_like(rng, f.x)
    types = hl.trace(f, f.x).output_types
    w = random_like(rng, [np.empty(t.shape, t.dtype) for t in types])

    def derivatives(x, u, v, w):
        def forward(x):
            return hl.jvp(f, (x,), (v,))[1]

        def reverse(x):
            return hl.vjp(f, x)[1](w)[0]

        along_v = [lambda x: pair(w, forward(x)), lambda x: pair(reverse(x), v)]
        second = [hl.jvp(g, (x,), (u,))[1] for g in along_v] + [
            pair(hl.grad(g)(x), u) for g in along_v
        ]
        return forward(x), reverse(x), second

    tangents, cotangents, second = hl.tree.map(np.asarray, hl.jit(derivatives)(f.x, u, v, w))
    for actual, expected in zip(tangents, f.difference(v), strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=1e-6, atol=1e-7 * max(1, np.abs(expected).max(initial=0))
        )
    for index, x in enumerate(f.x):
        assert cotangents[index].dtype == x.dtype
        alone = [direction * (i == index) for i, direction in enumerate(u)]
        assert pair(cotangents, alone) == pytest.approx(
            pair(w, f.difference(alone)), rel=1e-6, abs=1e-6
        )
    # A second difference keeps about five digits. The four orders of the modes share many more.
    assert second[0] == pytest.approx(f.second_difference(w, u, v), rel=1e-4, abs=1e-4)
    np.testing.assert_allclose(second[1:], second[0], rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=repr)
@pytest.mark.sampled
def test_vmap_matches_a_python_loop(case, rng):
    lanes = [case.inputs(rng, case.dtype) for _ in range(3)]
    count = len(case.args)
    # All arguments mapped, and each of the first and the last mapped alone.
    choices = list(dict.fromkeys([tuple(range(count)), (0,), (count - 1,)])) if count else [()]
    stacked = [np.stack(column, -1) for column in zip(*lanes, strict=True)]

    def every_choice(stacked, shared):
        return [
            hl.vmap(
                case.function, tuple(-1 if i in mapped else None for i in range(count)), axis_size=3
            )(*[stacked[i] if i in mapped else shared[i] for i in range(count)])
            for mapped in choices
        ]

    for mapped, results in zip(choices, hl.jit(every_choice)(stacked, lanes[0]), strict=True):
        for number, lane in enumerate(lanes):
            inputs = [lane[i] if i in mapped else lanes[0][i] for i in range(count)]
            case.check([np.asarray(y)[number] for y in leaves(results)], inputs)


def test_every_op_that_can_carry_a_derivative_has_a_rule():
    inputless = (ops.Literal, ops.Iota, ops.SizeValue)
    integer_only = (ops.Not, ops.And, ops.Or, ops.Xor, ops.Shift, ops.Rng)
    exempt = (*inputless, *integer_only, ops.Comparison, ops.IsFinite)
    # test_composite.py covers a user's composite, and test_loaded_derivatives.py the others.
    final = {"composite", "call_module", "unrecorded"}
    single = (tables.LINEAR, tables.BILINEAR, tables.EQUIVALENTS, tables.TANGENTS)

    def has_rule(op):
        direct = op in DECOMPOSITIONS or (tables.FORWARD.find(op) and tables.REVERSE.find(op))
        return op in tables.PARTIALS or direct or any(table.find(op) for table in single)

    needing = [
        op
        for name, op in ops.OPS.items()
        if not (issubclass(op, exempt) or op.flat or op.effectful or name in final)
    ]
    assert [op.name for op in needing if not has_rule(op)] == []

    reached = set()
    for case, dtype in (parameters.values for parameters in DERIVATIVE_CASES):
        reached |= hl.trace(case.function, *case.inputs(np.random.default_rng(0), dtype)).op_classes
    # Tests of their own cover the ops that a Python rule or a symbolic size brings.
    elsewhere = {ops.Barrier, ops.Checkpoint, ops.CustomJvp, ops.CustomVjp, ops.RequireSize}
    elsewhere |= {ops.Implicit, ops.Surrogate}
    elsewhere.add(ops.QuantizedLinear)  # It takes no float64.
    assert [op.name for op in needing if op not in reached | elsewhere] == []
