"""LAPACK's residual ratios, for the vendor kernels and for the portable forms."""

import numpy as np
import pytest
import scipy.linalg

import hostler as hl
from hostler import linalg

# LAPACK's own test programs fail a ratio, residual / (n * eps * norm), above 30.
THRESHOLD = 30
KERNELS = ["auto", "portable"]


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def draw(rng, shape, dtype):
    real = rng.normal(size=shape)
    return real + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else real


def hard_matrices(rng, rows, columns, dtype):
    """Random, ill-conditioned, of rank 2, zero, with equal singular values, huge and tiny."""
    least, info = min(rows, columns), np.finfo(dtype)
    u, _, vh = np.linalg.svd(draw(rng, (rows, columns), dtype), full_matrices=False)
    spectra = [
        np.geomspace(1, info.eps * 10, least),
        np.arange(least) < 2,
        np.zeros(least),
        np.ones(least),
    ]
    plain = draw(rng, (rows, columns), dtype)
    scaled = [plain * float(info.max) ** 0.6, plain * float(info.tiny) ** 0.6]
    return np.stack([plain, *[(u * s) @ vh for s in spectra], *scaled]).astype(dtype)


def wide(*arrays):
    return [np.asarray(x).astype(np.complex128) for x in arrays]


def assert_small(residual, scale, dtype):
    size = max(residual.shape[-2:])
    norms = [np.abs(x).sum(-2).max(-1) for x in (residual, scale)]
    assert np.all(norms[0] <= THRESHOLD * size * np.finfo(dtype).eps * norms[1]), (
        norms[0] / norms[1]
    )


def assert_orthonormal(q, dtype):
    identity = np.eye(q.shape[-1])
    assert_small(adjoint(q) @ q - identity, identity, dtype)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(24, 17, "f4"), (9, 14, "c16"), (12, 12, "f8")]
)
def test_qr_and_svd_meet_residual_bounds(rng, kernels, rows, columns, dtype):
    a = hard_matrices(rng, rows, columns, dtype)
    both = hl.jit(lambda a: (linalg.qr(a, mode="complete"), linalg.svd(a)), kernels=kernels)
    (q, r), (u, s, vh) = (wide(*factors) for factors in both(a))
    least = min(rows, columns)
    assert_small(q @ r - a, *wide(a), dtype)
    assert not np.tril(r, -1).any()
    assert_small((u[..., :least] * s[..., None, :]) @ vh[..., :least, :] - a, *wide(a), dtype)
    for basis in (q, u, vh):
        assert_orthonormal(basis, dtype)
    assert np.all(np.diff(s.real) <= 0) and np.all(s.real >= 0)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("size", "dtype"), [(21, "f4"), (12, "c16")])
def test_eigh_meets_residual_bounds(rng, kernels, size, dtype):
    a = hard_matrices(rng, size, size, dtype)
    a = np.concatenate([a + adjoint(a), a[1:5] @ adjoint(a[1:5])])
    a = np.tril(a, -1) + adjoint(np.tril(a, -1)) + a.real * np.eye(size, dtype=a.real.dtype)
    w, v = wide(*hl.jit(linalg.eigh, kernels=kernels)(np.tril(a)))
    assert_small(a @ v - v * w[..., None, :], *wide(a), dtype)
    assert_orthonormal(v, dtype)
    assert np.all(np.diff(w.real) >= 0)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_eig_meets_residual_bounds_on_cycles_and_jordan_blocks(rng, kernels, dtype):
    special = [np.roll(np.eye(8), 1, 0), np.eye(8) + np.eye(8, k=1), np.eye(8, k=-1)]
    a = np.concatenate([hard_matrices(rng, 8, 8, dtype), np.array(special, dtype)])
    w, v = wide(*hl.jit(linalg.eig, kernels=kernels)(a))
    assert_small(a @ v - v * w[..., None, :], *wide(a), dtype)
    np.testing.assert_allclose(np.linalg.norm(v, axis=-2), 1, rtol=1e-5)
    np.testing.assert_allclose(
        np.sort(np.abs(w[0])), np.sort(np.abs(np.linalg.eigvals(a[0]))), rtol=1e-4
    )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_solves_are_backward_stable(rng, kernels, dtype):
    a = hard_matrices(rng, 15, 15, dtype)[[0, 1, 4]]
    b = draw(rng, (15, 2), dtype).astype(dtype)
    positive = (a @ adjoint(a) + 1e-3 * np.eye(15)).astype(dtype)

    def solves(a, b, positive):
        factor = linalg.cholesky(positive)
        return (
            linalg.solve(a, b),
            linalg.inv(a),
            factor,
            linalg.solve_triangular(factor, b, "C", True),
        )

    x, inverse, factor, y = wide(*hl.jit(solves, kernels=kernels)(a, b, positive))
    assert_small(a @ x - b, np.abs(a) @ np.abs(x), dtype)
    assert_small(a @ inverse - np.eye(15), np.abs(a) @ np.abs(inverse), dtype)
    assert_small(factor @ adjoint(factor) - positive, positive, dtype)
    assert_small(adjoint(factor) @ y - b, np.abs(adjoint(factor)) @ np.abs(y), dtype)


@pytest.mark.parametrize("kernels", KERNELS)
def test_edge_values_do_not_depend_on_the_kernel(kernels):
    def edges(indefinite, singular, broken):
        return (
            linalg.cholesky(indefinite),
            linalg.cholesky(broken),
            linalg.det(singular),
            tuple(linalg.slogdet(singular)),
            linalg.eigvalsh(broken),
            linalg.svdvals(broken),
            linalg.eigvals(broken),
        )

    indefinite = np.array([[[1.0, 2], [2, 1]], [[4, 0], [0, 9]]])
    singular, broken = np.array([[1.0, 2], [2, 4]]), np.array([[1, np.nan], [np.nan, 1]])
    factors, of_nan, det, slogdet, *spectra = hl.jit(edges, kernels=kernels)(
        indefinite, singular, broken
    )
    failed = [[np.nan, 0], [np.nan, np.nan]]
    np.testing.assert_array_equal(factors, [failed, [[2, 0], [0, 3]]])
    np.testing.assert_array_equal(of_nan, failed)
    assert [float(x) for x in (det, *slogdet)] == [0, 0, -np.inf]
    assert np.isnan(np.array(spectra)).all()


def test_vectors_have_the_same_signs_with_any_kernel(rng):
    a = rng.normal(size=(6, 6))

    def factors(a):
        return linalg.eigh(a + a.T), linalg.svd(a), linalg.qr(a)

    results = [hl.tree.leaves(hl.jit(factors, kernels=kernels)(a)) for kernels in KERNELS]
    for swapped, portable in zip(*results, strict=True):
        np.testing.assert_allclose(swapped, portable, atol=1e-11)


def test_least_squares_of_a_rank_deficient_matrix(rng):
    a, b = rng.normal(size=(7, 2)) @ rng.normal(size=(2, 4)), rng.normal(size=7)
    expected, _, rank, singular = np.linalg.lstsq(a, b)
    found = linalg.lstsq(a, b)
    np.testing.assert_allclose(found.solution, expected, atol=1e-12)
    np.testing.assert_allclose(found.residuals, [np.sum((a @ expected - b) ** 2)])
    np.testing.assert_allclose(found.singular_values, singular, atol=1e-12)
    assert int(found.rank) == int(linalg.matrix_rank(a)) == rank == 2
    np.testing.assert_allclose(linalg.pinv(a), scipy.linalg.pinv(a), atol=1e-12)


def test_gradients_exist_where_the_factors_have_none(rng):
    singular, weights = np.array([[1.0, 2], [2, 4]]), rng.normal(size=(3, 3))
    np.testing.assert_allclose(hl.grad(linalg.det)(singular), [[4, -2], [-2, 1]], rtol=1e-12)
    for inverse in (linalg.pinv, lambda a: linalg.lstsq(a, np.eye(3)).solution):
        at_identity = hl.grad(lambda a, inverse=inverse: (inverse(a) * weights).sum())(np.eye(3))
        np.testing.assert_allclose(at_identity, -weights, atol=1e-12)
    np.testing.assert_array_equal(hl.grad(linalg.norm)(np.zeros(3)), 0)


def test_norms_match_numpy_and_do_not_overflow(rng):
    a = rng.normal(size=(2, 3, 4))
    vector, matrix = (
        (0, 1, 2, 3.5, -1, np.inf, -np.inf),
        ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf),
    )

    def norms(xp, a):
        return [xp.linalg.norm(a, p, 1) for p in vector] + [
            xp.linalg.norm(a, p, (2, 0), True) for p in matrix
        ]

    for actual, expected in zip(hl.jit(lambda a: norms(hl, a))(a), norms(np, a), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, strict=True)
    assert float(linalg.norm(np.float32([3e30, 4e30]))) == pytest.approx(5e30, rel=1e-6)


def test_empty_matrices_have_numpys_shapes():
    def every(xp, square, flat):
        own = xp.linalg
        return (
            own.det(square),
            own.inv(square),
            own.eigh(square),
            own.qr(flat.T, "complete"),
            own.svd(flat),
            own.pinv(flat),
        )

    arguments = np.zeros((0, 0)), np.zeros((0, 3))
    found = hl.jit(lambda *xs: every(hl, *xs))(*arguments)
    for actual, expected in zip(
        hl.tree.leaves(found), hl.tree.leaves(every(np, *arguments)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("function", [linalg.inv, linalg.qr, linalg.eigh, linalg.svd])
def test_the_portable_program_does_not_grow_with_the_matrix(function):
    small, large = (
        hl.export(function, f"f32[{n},{n}]").mlir().count("stablehlo.") for n in (8, 2048)
    )
    assert small == large


def test_a_system_that_does_not_fit_names_both_sizes():
    with pytest.raises(
        hl.ShapeError, match=r"solve cannot solve f64\[3,3\] for f64\[4\]: 3 is not 4"
    ):
        linalg.solve(np.eye(3), np.ones(4))
    with pytest.raises(hl.ShapeError, match="square"):
        linalg.det(np.ones((2, 3)))


def test_the_norm_has_its_curvature_where_an_element_is_zero():
    found = hl.hessian(hl.linalg.norm)(hl.asarray([0.0, 2.0]))
    np.testing.assert_allclose(found, [[0.5, 0], [0, 0]], atol=1e-6)


def test_the_norm_reaches_the_largest_floats():
    x = np.array([3e38, 3e37], np.float32)
    np.testing.assert_allclose(hl.linalg.norm(x), np.linalg.norm(x.astype(float)), rtol=1e-6)


def test_the_rank_of_narrow_floats_allows_for_their_rounding_and_no_more(rng):
    thin = rng.normal(size=(130, 3))
    stack = hl.asarray(np.stack([np.eye(130), thin @ thin.T]), dtype=hl.bfloat16)
    assert hl.linalg.matrix_rank(stack).tolist() == [130, 3]


def test_tolerances_and_singular_conditions_are_numpys():
    a = np.diag([4.0, 0.5, 0.01])
    assert hl.linalg.matrix_rank(a, tol=0.2) == np.linalg.matrix_rank(a, tol=0.2)
    np.testing.assert_allclose(hl.linalg.pinv(a, rcond=0.1), np.linalg.pinv(a, rcond=0.1))
    assert hl.linalg.cond(0 * a) == np.linalg.cond(0 * a)
