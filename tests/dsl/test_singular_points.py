"""Derivatives at the points where a formula changes its branch or divides by zero."""

import itertools

import numpy as np
import pytest

import hostler as hl


def determinant_derivative(a, order):
    """A determinant is affine in each element, so differences with a step of 1 are exact."""
    if order == 0:
        return np.linalg.det(a)
    units = np.eye(a.size).reshape(-1, *a.shape)
    here = determinant_derivative(a, order - 1)
    steps = [determinant_derivative(a + unit, order - 1) - here for unit in units]
    return np.reshape(steps, a.shape + np.shape(here))


def matrices_of_every_rank(rng, size):
    ranks = [rng.normal(size=(size, r)) @ rng.normal(size=(r, size)) for r in range(size + 1)]
    return np.stack([*ranks, np.eye(size, k=1), np.arange(1.0, size**2 + 1).reshape(size, size)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "modes"),
    [(4, "r"), (4, "fr"), (3, "rr"), (3, "rf"), (1, "fr"), (2, "rrf"), (3, "frr"), (4, "ffr")],
)
def test_derivatives_of_the_determinant_at_every_rank(rng, size, modes):
    derivative, stack = hl.linalg.det, matrices_of_every_rank(rng, size)
    for mode in reversed(modes):
        derivative = {"f": hl.jacfwd, "r": hl.jacrev}[mode](derivative)
    expected = [determinant_derivative(a, len(modes)) for a in stack]
    np.testing.assert_allclose(hl.vmap(derivative)(stack), expected, atol=1e-9)


def test_the_hessian_of_a_complex_determinant(rng):
    a = np.outer(*(rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3))))
    found = hl.hessian(hl.linalg.det, holomorphic=True)(a)
    np.testing.assert_allclose(found, determinant_derivative(a, 2), atol=1e-12)


def test_the_cofactors_of_a_matrix_whose_pivots_are_all_zero():
    expected = np.zeros((9, 9))
    expected[-1, 0] = 1
    found = hl.grad(hl.linalg.det)(np.eye(9, k=1, dtype="f4"))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
def test_the_hessian_of_the_determinant_from_a_portable_artifact(tmp_path):
    hl.export(hl.hessian(hl.linalg.det), "f32[n,n]").save(tmp_path / "hessian.hostler")
    a = np.arange(1.0, 10).reshape(3, 3)
    found = hl.load(tmp_path / "hessian.hostler", kernels="portable")(a.astype("f4"))
    np.testing.assert_allclose(found, determinant_derivative(a, 2), atol=2e-5)


SQUARED_MAGNITUDES = {
    "abs": (lambda x: hl.abs(x), 2 * np.eye(3)),
    "complex abs": (lambda x: hl.abs(x * (3 + 4j)), 50 * np.eye(3)),
    "norm": (hl.linalg.norm, 2 * np.eye(3)),
    "norms of rows": (lambda x: hl.linalg.norm(x[None], axis=1, keepdims=True), 2 * np.eye(3)),
    "Frobenius": (lambda x: hl.linalg.matrix_norm(x[None]), 2 * np.eye(3)),
    "hypot": (lambda x: hl.hypot(x, 2 * x), 10 * np.eye(3)),
    "std": (hl.std, 2 / 3 * (np.eye(3) - 1 / 3)),
}


@pytest.mark.parametrize("name", SQUARED_MAGNITUDES)
def test_a_squared_magnitude_has_its_curvature_at_zero(name):
    magnitude, expected = SQUARED_MAGNITUDES[name]

    def squares(x):
        length = magnitude(x)
        return hl.stack([y.sum() for y in (length**2, length**2.0, length * length)])

    for point in (np.zeros(3), np.array([0.0, 1, 2])):
        np.testing.assert_allclose(hl.hessian(squares)(point), [expected] * 3, atol=1e-12)


def derivatives(function, count):
    found = [function]
    for mode in itertools.islice(itertools.cycle([hl.grad, hl.jacfwd]), count):
        found.append(mode(found[-1]))
    return hl.jit(lambda x: hl.stack([f(x) for f in found]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: hl.prod(hl.stack([x, x, x, x + 2])), [0, 0, 0, 12, 24]),
        (lambda x: hl.cumprod(hl.stack([x, x, x, x])).sum(), [0, 1, 2, 6, 24]),
        (lambda x: (x ** hl.arange(4.0)).sum(), [1, 1, 2, 6, 0]),
        (lambda x: x**3.0 + x**0.0 + x**12, [1, 0, 0, 6, 0]),
        (lambda x: hl.ones(1, x.dtype).at[[0, 0]].multiply(x)[0], [0, 0, 2, 0, 0]),
        (lambda x: hl.logaddexp(x, -x), [np.log(2), 0, 1, 0, -2]),
        (lambda x: hl.nn.logsumexp(hl.stack([x, -x])), [np.log(2), 0, 1, 0, -2]),
        (hl.nn.softplus, [np.log(2), 0.5, 0.25, 0, -0.125]),
        (lambda x: hl.hypot(x, 1), [1, 0, 1, 0, -3]),
        (hl.asinh, [0, 1, 0, -1, 0]),
    ],
)
def test_four_derivatives_at_zero_are_those_of_the_taylor_series(function, expected):
    np.testing.assert_allclose(derivatives(function, 4)(np.float64(0)), expected, atol=1e-12)


def test_the_derivatives_of_sinc_keep_their_digits_near_zero():
    """sinc(x) is the integral of cos(pi x t) from 0 to 1."""
    x, (nodes, weights) = (
        np.float32([0, 1e-3, 0.011, 0.05, 0.3, 0.33]),
        np.polynomial.legendre.leggauss(20),
    )
    rates, orders = np.pi * (nodes + 1) / 2, np.arange(4)[:, None]
    expected = (rates**orders * np.cos(x[:, None, None] * rates + orders * np.pi / 2)) @ weights / 2
    np.testing.assert_allclose(hl.vmap(derivatives(hl.sinc, 3))(x), expected, rtol=2e-5, atol=1e-6)


def test_interp_has_the_slope_of_a_segment_at_each_knot():
    knots, heights = np.array([0.0, 1, 3]), np.array([1.0, 3, 2])
    at = np.array([-1, 0, 0.5, 1, 3, 4])
    # Each point moves into the segment whose slope it takes.
    inside = at + np.array([0, 1, 0, 1, -1, 0]) * 1e-7

    def differences(index):
        def moved(step):
            given = [inside, knots, heights]
            return np.interp(*given[:index], given[index] + step, *given[index + 1 :])

        units = np.eye(3 if index else 6) * 1e-8
        return np.stack([(moved(unit) - moved(-unit)) / 2e-8 for unit in units], -1)

    for jacobian in (hl.jacfwd, hl.jacrev):
        for index, found in enumerate(jacobian(hl.interp, (0, 1, 2))(at, knots, heights)):
            np.testing.assert_allclose(found, differences(index), atol=1e-6)


def test_interp_is_exact_at_knots_beside_jumps_and_infinities():
    knots, heights = np.array([0.0, 1, 1, 2, 3, 4, 4]), np.array([0.1, 0.7, 1e9, np.inf, 5, 0.3, 8])
    at = np.array([-np.inf, -1, 0, 1, 1.5, 2, 3, 4, 5, np.inf, np.nan])
    np.testing.assert_array_equal(hl.interp(at, knots, heights), np.interp(at, knots, heights))
    np.testing.assert_array_equal(hl.interp(at[:-1], [1.0], [7.0]), 7)
    assert float(hl.interp(0.25, [0.0, 1.0], [-3e38, 3e38])) == pytest.approx(-1.5e38)


def test_a_quantile_has_the_slope_of_a_segment_at_each_element():
    slopes = hl.jacfwd(lambda q: hl.quantile(np.array([4.0, 1, 0]), q))(np.array([0, 0.5, 1]))
    np.testing.assert_allclose(slopes, np.diag([2, 6, 6]))


@pytest.mark.parametrize(
    "identity",
    [
        lambda x: hl.maximum(x, 0) + hl.minimum(x, 0),
        lambda x: hl.clip(x, 0, 1),
        lambda x: hl.pad(hl.stack([x, x]), 1, "maximum")[0],
        lambda x: hl.median(hl.stack([x, x, x])),
        lambda x: hl.cummax(hl.stack([x, x]))[1],
        lambda x: hl.nn.elu(x),
        lambda x: hl.nn.leaky_relu(x, 1.0),
        lambda x: hl.remainder(x, 2.0),
        lambda x: hl.linspace(0.0, x, 3)[-1],
        lambda x: hl.nn.max_pool(hl.full((1, 1, 2), x), 2).sum(),
        lambda x: (
            4
            * hl.nn.attention(
                hl.ones((1, 1, 1, 1)),
                hl.stack([x, 0 * x]).reshape(1, 2, 1, 1),
                hl.asarray([1.0, 0]).reshape(1, 2, 1, 1),
            ).sum()
        ),
    ],
)
def test_a_tie_between_branches_loses_no_slope(identity):
    assert [float(mode(identity)(0.0)) for mode in (hl.grad, hl.jacfwd)] == pytest.approx([1, 1])
