"""Factorizations and triangular solves by LAPACK on the CPU and cuSOLVER on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.emit import balancing, matrices, prims, regions
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.specialize.kernels.table import NOT_OURS, Site, kernel
from hostler.specialize.kernels.vendor_call import VendorCall, column_major
from hostler.specialize.target import NEEDS_PYTHON

Values = list[Value]

_PREFIXES = {
    dtypes.float32: "s",
    dtypes.float64: "d",
    dtypes.complex64: "c",
    dtypes.complex128: "z",
}
# LAPACK has its own names for the complex forms of these.
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}
_MOST_BATCHED = 32


def _refusal(op_class: type[ops.Op] | None) -> Callable[[Site], str | None]:
    def refusal(site: Site) -> str | None:
        if op_class is not None and not site.is_exactly(op_class):
            return NOT_OURS
        if site.operands[0].dtype not in _PREFIXES:
            return "it takes f32, f64, c64 and c128"
        if not all(0 < type.size < 2**31 for type in site.operands):
            return "it takes from 1 to 2**31 elements"
        if not site.target.has_python:
            return NEEDS_PYTHON
        if site.target.platform == "gpu" and not site.target.has("cusolver"):
            return "it is not installed"
        return None

    return refusal


def _on_both(name: str, routine: str, op_class: type[ops.Op] | None = None) -> Callable[..., Any]:
    on_cpu = kernel(name, f"LAPACK {routine}", "cpu", _refusal(op_class))
    on_gpu = kernel(name, f"cuSOLVER {routine}", "gpu", _refusal(op_class))
    return lambda function: on_cpu(on_gpu(function))


def _letter(letter: str) -> np.uint8:
    return np.uint8(ord(letter))


def _call(
    site: Site,
    routine: str,
    operands: Sequence[Value],
    more: Sequence[TensorType],
    overwrites: int | None = 0,
    **config: Any,
) -> Values:
    """The first result is the operand that is overwritten, if any. Matrices go by columns."""
    dtype, rank = operands[0].dtype, operands[0].rank
    target = f"cusolver_{routine}_ffi"
    if site.target.platform == "cpu":
        own = _COMPLEX_NAMES.get(routine, routine) if dtype in dtypes.COMPLEX else routine
        target = f"lapack_{_PREFIXES[dtype]}{own}_ffi"
    aliases = () if overwrites is None else ((overwrites, 0),)
    results = (*(operands[index].type for index, _ in aliases), *more)
    types = [*regions.types_of(operands), *results]
    layouts = tuple(column_major(rank) if type.rank == rank else None for type in types)
    return emit_all(VendorCall(target, results, tuple(config.items()), layouts, aliases), *operands)


def _status(a: Value) -> TensorType:
    return TensorType(a.shape[:-2], dtypes.int32)


def _nan_unless(ok: Value, results: Sequence[Value]) -> Values:
    def nan(y: Value) -> complex:
        return complex(math.nan, math.nan) if y.dtype in dtypes.COMPLEX else math.nan

    return [prims.select(prims.broadcast(ok, y.shape, range(ok.rank)), y, nan(y)) for y in results]


def _scaled(site: Site, a: Value) -> tuple[Value, Value]:
    """The matrices over a scale, and that scale. Unlike LAPACK, cuSOLVER lets squares overflow."""
    if site.target.platform == "cpu":
        return a, prims.full((1,) * a.rank, 1, dtypes.real_part(a.dtype))
    largest = prims.reduce_max(prims.absolute(a), [-2, -1], keepdims=True)
    scale = prims.select(largest <= 0, 1, largest)
    return a / matrices.like(scale, a), scale


def _finite(a: Value) -> tuple[Value, Value]:
    """Which matrices are finite, and all with zeros for the others, on which LAPACK may not end."""
    ok = prims.reduce_all(prims.is_finite(prims.real(a)) & prims.is_finite(prims.imag(a)), [-2, -1])
    return ok, prims.select(ok[..., None, None], a, 0)


@_on_both("stablehlo.cholesky", "potrf")
def _cholesky(site: Site, a: Value) -> Values:
    lower = bool(site.options.get("lower", False))
    if site.target.platform == "gpu":
        factor, status = _call(site, "potrf", [a], [_status(a)], lower=lower)
        ok = prims.equal(status, 0)
    else:
        factor, status = _call(site, "potrf", [a], [_status(a)], uplo=_letter("UL"[lower]))
        # OpenBLAS does not report a NaN as a failure, but it always reaches the last pivot.
        ok = prims.equal(status, 0) & ~prims.is_nan(factor[..., -1, -1])
    return [prims.triangle(y, lower) for y in _nan_unless(ok, [factor])]


@kernel("stablehlo.triangular_solve", "LAPACK trsm", "cpu", _refusal(None))
def _triangular_solve(site: Site, a: Value, b: Value) -> Values:
    """On the GPU, XLA calls cuBLAS for this op itself."""
    options, form = site.options, str(site.options["transpose_a"])
    return _call(
        site,
        "trsm",
        [a, b],
        [],
        overwrites=1,
        side=_letter("RL"[options["left_side"]]),
        uplo=_letter("UL"[options["lower"]]),
        trans_x=_letter("C" if "ADJOINT" in form else "N" if "NO_TRANSPOSE" in form else "T"),
        diag=_letter("NU"[options["unit_diagonal"]]),
    )


@_on_both("hostler.lu", "getrf", ops.Lu)
def _lu(site: Site, a: Value) -> Values:
    lu, swaps, _ = _call(site, "getrf", [a], [site.results[1], _status(a)])
    swaps, index = swaps - 1, prims.iota(swaps.shape, -1)
    count = prims.reduce_sum(prims.convert(prims.not_equal(swaps, index), dtypes.int32), -1)

    def swap(k: Value, order: Value) -> Values:
        other = prims.get_row(swaps, k, -1)[..., None]
        here, there = prims.get_row(order, k, -1)[..., None], prims.take_along(order, other, -1)
        return [
            prims.select(
                prims.equal(index, k), there, prims.select(prims.equal(index, other), here, order)
            )
        ]

    if site.target.platform == "gpu":
        (order,) = emit_all(VendorCall("cu_lu_pivots_to_permutation", (swaps.type,)), swaps)
    else:
        (order,) = regions.for_loop(0, a.shape[-1], swap, [index])
    return [lu, order, prims.equal(count & 1, 1)]


@_on_both("hostler.qr", "geqrf and orgqr", ops.Qr)
def _qr(site: Site, a: Value) -> Values:
    inner, least = site.results[0].shape[-1], min(a.shape[-2:])
    a, scale = _scaled(site, a)
    packed, scales = _call(site, "geqrf", [a], [a.type.with_shape((*a.shape[:-2], least))])
    (q,) = _call(
        site, "orgqr", [prims.pad_axis(packed[..., :least], -1, 0, inner - least), scales], []
    )
    return [q, prims.triangle(packed[..., :inner, :] * matrices.like(scale, a), lower=False)]


@_on_both("hostler.eigh", "syevd", ops.Eigh)
def _eigh(site: Site, a: Value) -> Values:
    ok, a = _finite(a)
    a, scale = _scaled(site, a)
    config: dict[str, Any] = {"lower": True, "algorithm": np.uint8(0)}
    if site.target.platform == "cpu":
        config = {"mode": _letter("NV"[site.options["vectors"]]), "uplo": _letter("L")}
    v, w, status = _call(site, "syevd", [a], [site.results[0], _status(a)], **config)
    return _nan_unless(ok & prims.equal(status, 0), [w * scale[..., 0], v][: len(site.results)])


@_on_both("hostler.svd", "svd", ops.Svd)
def _svd(site: Site, a: Value) -> Values:
    ok, a = _finite(a)
    a, scale = _scaled(site, a)
    vectors, full = site.options["vectors"], site.options["full"] and site.options["vectors"]
    routine = "gesdd"
    config: dict[str, Any] = {"mode": _letter("A" if full else "NS"[vectors])}
    # Jacobi's method takes a whole batch in one launch, but gives only full matrices, and V itself.
    by_jacobi = site.target.platform == "gpu" and a.rank > 2 and int(a.shape[-2]) <= _MOST_BATCHED
    if by_jacobi:
        routine, config = "gesvdj", {"full_matrices": True, "compute_uv": vectors}
    elif site.target.platform == "gpu":
        routine = "gesvd"
        config = {"full_matrices": full, "compute_uv": vectors, "transposed": False}
    results = [*ops.Svd(True, full or by_jacobi).result_types(a.type), _status(a)]
    _, s, u, v, status = _call(site, routine, [a], results, **config)
    u, v = u if full else u[..., : a.shape[-1]], v if by_jacobi else prims.adjoint(v)
    return _nan_unless(ok & prims.equal(status, 0), [s * scale[..., 0], u, v][: len(site.results)])


@kernel("hostler.eig", "LAPACK geev", "cpu", _refusal(ops.Eig))
@kernel("hostler.eigvals", "LAPACK geev", "cpu", _refusal(ops.Eigvals))
def _eig(site: Site, a: Value) -> Values:
    ok, a = _finite(a)
    # OpenBLAS may scale a very large or small matrix and not scale the eigenvalues back. So that
    # is done here, and after balancing, without which the small elements would vanish.
    extreme = prims.absolute(matrices.exponent(matrices.largest_magnitude(a, [-2, -1]))) > 32
    a, logs = balancing.balanced(a, prims.reduce_any(extreme))
    scale = prims.select(extreme, matrices.exact_scale(a, [-2, -1]), 1)
    a = a / matrices.like(scale, a)
    row, square = ops.Eig().result_types(a.type)
    # The real routine gives the eigenvalues' real and imaginary parts apart.
    parts = [row] if a.dtype in dtypes.COMPLEX else [row.with_dtype(a.dtype)] * 2
    config = {"compute_left": _letter("N"), "compute_right": _letter("NV"[len(site.results) - 1])}
    *w, _, v, status = _call(
        site, "geev", [a], [*parts, square, square, _status(a)], None, **config
    )
    eigenvalues = (prims.make_complex(*w) if len(w) == 2 else w[0]) * matrices.like(
        scale[..., 0], v
    )
    vectors = [balancing.unbalanced(v, logs)] if len(site.results) > 1 else []
    return _nan_unless(ok & prims.equal(status, 0), [eigenvalues, *vectors])
