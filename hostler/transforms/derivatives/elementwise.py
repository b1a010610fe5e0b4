"""The partial derivatives of elementwise ops, which serve both modes."""

from __future__ import annotations

import math

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.emit.prims import equal, rsqrt, select
from hostler.ir.graph import Value
from hostler.transforms.derivatives.tables import PARTIALS, TANGENTS, Tangents, Values

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _share(t: Value, wins: Value, ties: Value) -> Value:
    """The derivative of a maximum or minimum. A tie gives each side half."""
    return select(wins, t, select(ties, t * 0.5, 0))


def _pow_by_base(t: Value, y: Value, x: Value, n: Value) -> Value:
    known = prims.splat_of(n)
    if known is not None and x.dtype in dtypes.FLOAT:
        power = float(known)
        return prims.zeros(t.type) if power == 0 else t * (power * prims.power(x, power - 1))
    # x**0 is flat at 0 too, where the formula would give 0 * inf.
    return t * (n * prims.power(x, select(equal(n, 0) & equal(x, 0), 1, n - 1)))


def _pow_by_exponent(t: Value, y: Value, x: Value, n: Value) -> Value:
    return t * (y * prims.log(select(equal(x, 0), 1, x)))


def _scaled(x: Value, z: Value) -> tuple[Value, Value, Value]:
    """x / s, z / s and an s for which the sum of their squares neither overflows nor vanishes."""
    larger = prims.stop_gradient(prims.maximum(prims.absolute(x), prims.absolute(z)))
    scale = prims.convert(select((larger > 0) & prims.is_finite(larger), larger, 1), x.dtype)
    return x / scale, z / scale, scale


def _asinh(t: Value, y: Value, x: Value) -> Value:
    a, b, scale = _scaled(x, prims.full_like(x, 1))
    return t * (rsqrt(a * a + b * b) / scale)


def _over_squares(x: Value, z: Value) -> Value:
    """x / (x² + z²)."""
    a, b, scale = _scaled(x, z)
    # XLA would turn a chain of divisions into one, by the product that overflows.
    return a * (1 / (a * a + b * b)) / scale


# t is the tangent, y the result, and x and z the operands.
PARTIALS.update({
    ops.Neg: (lambda t, y, x: -t,),
    ops.Square: (lambda t, y, x: t * (x + x),),
    ops.Exp: (lambda t, y, x: t * y,),
    ops.Expm1: (lambda t, y, x: t * prims.exp(x),),
    ops.Log: (lambda t, y, x: t / x,),
    ops.Log1p: (lambda t, y, x: t / (1 + x),),
    ops.Logistic: (lambda t, y, x: t * (y * (1 - y)),),
    ops.Sqrt: (lambda t, y, x: t / (y + y),),
    ops.Rsqrt: (lambda t, y, x: t * (-0.5 * y / x),),
    ops.Sin: (lambda t, y, x: t * prims.cos(x),),
    ops.Cos: (lambda t, y, x: -t * prims.sin(x),),
    ops.Tan: (lambda t, y, x: t * (1 + y * y),),
    ops.Sinh: (lambda t, y, x: t * emit(ops.Cosh(), x),),
    ops.Cosh: (lambda t, y, x: t * emit(ops.Sinh(), x),),
    ops.Tanh: (lambda t, y, x: t * ((1 - y) * (1 + y)),),
    ops.Asin: (lambda t, y, x: t * rsqrt((1 - x) * (1 + x)),),
    ops.Acos: (lambda t, y, x: -t * rsqrt((1 - x) * (1 + x)),),
    ops.Atan: (lambda t, y, x: t / (1 + x * x),),
    ops.Asinh: (_asinh,),
    ops.Acosh: (lambda t, y, x: t * (rsqrt(x - 1) * rsqrt(x + 1)),),
    ops.Atanh: (lambda t, y, x: t / ((1 - x) * (1 + x)),),
    ops.Erf: (lambda t, y, x: t * (_ERF_SLOPE * prims.exp(-(x * x))),),
    ops.Erfc: (lambda t, y, x: t * (-_ERF_SLOPE * prims.exp(-(x * x))),),
    ops.ErfInv: (lambda t, y, x: t * (prims.exp(y * y) / _ERF_SLOPE),),
    ops.Add: (lambda t, y, x, z: t, lambda t, y, x, z: t),
    ops.Sub: (lambda t, y, x, z: t, lambda t, y, x, z: -t),
    ops.Mul: (lambda t, y, x, z: t * z, lambda t, y, x, z: t * x),
    ops.Div: (lambda t, y, x, z: t / z, lambda t, y, x, z: -(t / z) * y),
    ops.Rem: (lambda t, y, x, z: t, lambda t, y, x, z: -t * emit(ops.Round(), (x - y) / z)),
    ops.Pow: (_pow_by_base, _pow_by_exponent),
    ops.Atan2: (
        lambda t, y, x, z: t * _over_squares(z, x),
        lambda t, y, x, z: -t * _over_squares(x, z),
    ),
    ops.Max: (
        lambda t, y, x, z: _share(t, x > z, equal(x, z)),
        lambda t, y, x, z: _share(t, z > x, equal(x, z)),
    ),
    ops.Min: (
        lambda t, y, x, z: _share(t, x < z, equal(x, z)),
        lambda t, y, x, z: _share(t, z < x, equal(x, z)),
    ),
})  # fmt: skip


@TANGENTS.rule(ops.Abs)
def _abs(op: ops.Op, xs: Values, ys: Values, ts: Values) -> Tangents:
    return [prims.real(ts[0] * prims.conj(prims.sign(xs[0])))]


@TANGENTS.rule(ops.Sign)
def _sign(op: ops.Op, xs: Values, ys: Values, ts: Values) -> Tangents:
    (x,), (y,), (t,) = xs, ys, ts
    if x.dtype not in dtypes.COMPLEX:
        return [None]
    radial = prims.convert(prims.real(prims.conj(y) * t), x.dtype)
    length = prims.convert(prims.absolute(x), x.dtype)
    return [select(equal(x, 0), 0, (t - y * radial) / length)]
