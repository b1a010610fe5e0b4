"""`hl.linalg`. Results are compared in forms that the signs of vectors do not change."""

import numpy as np

import hostler as hl
from tests.table.case import WIDE_INEXACT, Arg, Case

SQUARE = Arg("n,3,3", -1, 1, make=lambda a: a + 3 * np.eye(3)[[1, 0, 2]])
SPREAD = Arg("n,3,3", -0.3, 0.3, make=lambda a: a + np.diag([1.0, 3.0, 6.0]))
TALL, WIDE = Arg("n,4,2"), Arg("n,2,4")


def _adjoint(xp, x):
    return xp.conj(xp.matrix_transpose(x))


def _eigh(xp, a):
    w, v = xp.linalg.eigh(a + _adjoint(xp, a))
    return w, v[..., :1] * _adjoint(xp, v[..., :1]), xp.linalg.eigvalsh(a + _adjoint(xp, a))


def _svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=True)
    return (
        s,
        u[..., :1] * vh[..., :1, :],
        u[..., 2:] @ _adjoint(xp, u[..., 2:]),
        xp.linalg.svdvals(a),
    )


def _eig(xp, a):
    w, v = xp.linalg.eig(a)
    return xp.sum(xp.linalg.eigvals(a) ** 3, axis=-1), (xp.abs(v) ** 2 @ xp.abs(w)[..., None])


def _cofactors(xp, a):
    if xp is np:
        return np.linalg.det(a)[..., None, None] * np.linalg.matrix_transpose(np.linalg.inv(a))
    return hl.vjp(hl.linalg.det, a)[1](hl.ones(a.shape[:-2], a.dtype))[0]


def _case(name, formula, *args, tolerance=64):
    return Case(
        name,
        lambda *xs: formula(hl, *xs),
        lambda *xs: formula(np, *xs),
        args,
        WIDE_INEXACT,
        tolerance=tolerance,
    )


CASES = [
    _case("solve", lambda xp, a, b: xp.linalg.solve(a, b), SQUARE, Arg("3,2")),
    _case("det", lambda xp, a: xp.linalg.det(a), SQUARE),
    _case("cofactors", _cofactors, SQUARE),
    _case("slogdet", lambda xp, a: tuple(xp.linalg.slogdet(a)), SQUARE),
    _case("qr_tall", lambda xp, a: tuple(xp.linalg.qr(a)), TALL),
    _case("qr_wide", lambda xp, a: tuple(xp.linalg.qr(a)), WIDE),
    # cuSOLVER's Jacobi method for batches leaves some 90 epsilons in a float64 eigenvector.
    _case("eigh", _eigh, SPREAD, tolerance=128),
    _case("eig", _eig, SPREAD),
    _case("svd", _svd, TALL),
    _case("pinv", lambda xp, a: xp.linalg.pinv(a), WIDE),
    _case(
        "vector_norm",
        lambda xp, a: tuple(xp.linalg.vector_norm(a, axis=-1, ord=p) for p in (2, 3, 1)),
        TALL,
    ),
]
