"""Derivatives at the points where a formula changes its branch or divides by zero."""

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
