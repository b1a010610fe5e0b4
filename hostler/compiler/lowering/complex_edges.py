"""The values of complex functions on branch cuts, at infinities and at NaN.

The array API standard takes them from C99. XLA ignores the sign of a zero, and gives NaN in both
parts too readily. So a function is computed in the quadrant to which its symmetries bring the
operand, mended there by a short table, and reflected back.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan, pi
from typing import NamedTuple

from hostler.ir import dtypes, ops
from hostler.ir.emit import prims
from hostler.ir.emit.prims import equal, is_finite, is_nan, select
from hostler.ir.graph import Value

# Where a condition holds, the real and the imaginary part. None leaves a part as it is.
Row = tuple[Value, float | None, float | None]


class Edges(NamedTuple):
    """`rows(a, b)` mends f(a + bj), where b is not negative, nor is a if f has a `parity`."""

    rows: Callable[[Value, Value], list[Row]]
    parity: str | None = None
    # A circular function has the table of its hyperbolic twin, with the parts swapped.
    circular: bool = False


def _exponential(limit: float) -> Edges:
    return Edges(lambda a, b: [
        (equal(a, inf) & ~is_finite(b), inf, nan),
        (equal(a, -inf) & ~is_finite(b), limit, 0),
        (equal(b, 0), None, 0),
    ])  # fmt: skip


def _sqrt(a: Value, b: Value) -> list[Row]:
    return [(equal(a, inf), inf, None), (equal(a, -inf), None, inf), (equal(b, inf), inf, inf)]


def _log(a: Value, b: Value) -> list[Row]:
    return [(equal(prims.absolute(a), inf) | equal(b, inf), inf, None)]


def _sinh(a: Value, b: Value) -> list[Row]:
    wild = ~is_finite(b)
    return [(equal(a, 0) & wild, 0, nan), (equal(a, inf) & wild, inf, nan), (equal(b, 0), None, 0)]


def _cosh(a: Value, b: Value) -> list[Row]:
    wild = ~is_finite(b)
    return [(equal(a, 0) & wild, nan, 0), (equal(a, inf) & wild, inf, nan), (equal(b, 0), None, 0)]


def _tanh(a: Value, b: Value) -> list[Row]:
    wild = ~is_finite(b)
    return [(equal(a, 0) & wild, 0, nan), (equal(a, inf), 1, 0), (equal(b, 0), None, 0)]


def _asinh(a: Value, b: Value) -> list[Row]:
    return [(equal(b, 0), None, 0)]


def _atanh(a: Value, b: Value) -> list[Row]:
    return [(is_nan(a) | is_nan(b), None, nan), (equal(a, 0), 0, None), (equal(b, inf), 0, pi / 2)]


EDGES: dict[type[ops.Op], Edges] = {
    ops.Sqrt: Edges(_sqrt),
    ops.Exp: _exponential(0),
    ops.Expm1: _exponential(-1),
    ops.Log: Edges(_log),
    ops.Log1p: Edges(_log),
    ops.Acos: Edges(lambda a, b: [(equal(a, 0) & is_nan(b), pi / 2, nan)]),
    ops.Acosh: Edges(lambda a, b: [(equal(a, 0) & is_nan(b), nan, pi / 2)]),
    ops.Sinh: Edges(_sinh, "odd"),
    ops.Cosh: Edges(_cosh, "even"),
    ops.Tanh: Edges(_tanh, "odd"),
    ops.Asinh: Edges(_asinh, "odd"),
    ops.Atanh: Edges(_atanh, "odd"),
    ops.Sin: Edges(_sinh, "odd", circular=True),
    ops.Cos: Edges(_cosh, "even", circular=True),
    ops.Tan: Edges(_tanh, "odd", circular=True),
    ops.Asin: Edges(_asinh, "odd", circular=True),
    ops.Atan: Edges(_atanh, "odd", circular=True),
}


def reflected(edges: Edges, z: Value) -> Value:
    """The operand, in the quadrant or the half plane of the table."""
    a, b = prims.real(z), prims.imag(z)
    return prims.make_complex(prims.absolute(a) if edges.parity else a, prims.absolute(b))


def _negated_by(sign: Value, x: Value) -> Value:
    return select(prims.bitcast(sign, dtypes.integer_of_width(sign.dtype, signed=True)) < 0, -x, x)


def mended(edges: Edges, z: Value, result: Value) -> Value:
    """f(z), from what XLA gives for `reflected(z)`."""
    folded = reflected(edges, z)
    parts = [prims.real(folded), prims.imag(folded)]
    # NaN beside a finite part gives NaN in both, unless a row says otherwise.
    lost = (is_nan(parts[0]) & is_finite(parts[1])) | (is_finite(parts[0]) & is_nan(parts[1]))
    u, v = select(lost, nan, prims.real(result)), select(lost, nan, prims.imag(result))
    for where, real, imaginary in edges.rows(*(parts[::-1] if edges.circular else parts)):
        if edges.circular and edges.parity == "odd":
            real, imaginary = imaginary, real
        elif edges.circular and imaginary == 0:
            imaginary = -0.0
        u = u if real is None else select(where, real, u)
        v = v if imaginary is None else select(where, imaginary, v)
    if edges.parity == "odd":
        u = _negated_by(prims.real(z), u)
    elif edges.parity == "even":
        v = _negated_by(prims.real(z), v)
    return prims.make_complex(u, _negated_by(prims.imag(z), v))


def _magnitude(z: Value, magnitude: Value) -> Value:
    """An infinite part gives infinity, even beside NaN."""
    a, b = prims.absolute(prims.real(z)), prims.absolute(prims.imag(z))
    return select(equal(a, inf) | equal(b, inf), inf, magnitude)


def _sign(z: Value, sign: Value) -> Value:
    return select(equal(z, 0), 0, select(is_nan(z), complex(nan, nan), sign))


# Functions that are not analytic: (z, what XLA gives for it) -> the right value.
REPAIRS: dict[type[ops.Op], Callable[[Value, Value], Value]] = {
    ops.Abs: _magnitude,
    ops.Sign: _sign,
}
