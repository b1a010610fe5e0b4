"""Elementwise functions that the IR has no op for, on values of one dtype.

A branch that is not taken gets harmless operands, so that it puts no NaN in a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes

from hostler.errors import DTypeError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.emit.prims import equal, is_nan, not_equal, select, stop_gradient
from hostler.ir.graph import Value


def check_real(name: str, x: Value) -> None:
    if x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} takes real operands, not {x.type}")


def widened(x: Value) -> Value:
    return prims.convert(x, dtypes.accumulator(x.dtype))


def with_slope_of(value: Value, finite: Value) -> Value:
    """`value`, down to the sign of a zero, with the derivative of `finite`."""
    return stop_gradient(value) - (stop_gradient(finite) - finite)


def by_parts(function: Callable[[Value], Value], x: Value) -> Value:
    if x.dtype not in dtypes.COMPLEX:
        return function(x)
    return prims.make_complex(function(prims.real(x)), function(prims.imag(x)))


def _bits(x: Value) -> Value:
    return prims.bitcast(stop_gradient(x), dtypes.integer_of_width(x.dtype, signed=True))


def sign(x: Value) -> Value:
    """The op keeps the sign of a zero, and NumPy does not."""
    signs = prims.sign(x)
    return select(equal(signs, 0), 0, signs) if x.dtype in dtypes.FLOAT else signs


def signbit(x: Value) -> Value:
    check_real("signbit", x)
    return (_bits(x) if x.dtype in dtypes.FLOAT else x) < 0


def copysign(x: Value, y: Value) -> Value:
    check_real("copysign", x)
    return select(signbit(x) ^ signbit(y), -x, x)


def isinf(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return isinf(prims.real(x)) | isinf(prims.imag(x))
    if dtypes.full_range(x.dtype)[1] != math.inf:
        return prims.full(x.shape, False, dtypes.bool_)
    return equal(prims.absolute(x), math.inf)


def isfinite(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return prims.is_finite(prims.real(x)) & prims.is_finite(prims.imag(x))
    return prims.is_finite(x) if x.dtype in dtypes.FLOAT else equal(x, x)


def trunc(x: Value) -> Value:
    return select(x < 0, emit(ops.Ceil(), x), prims.floor(x))


def _rounded_up(rest: Value, divisor: Value) -> Value:
    """Where a division that rounds toward zero, and leaves `rest`, is one above the floor."""
    return not_equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


def fmod(x: Value, y: Value) -> Value:
    return select(equal(y, 0), 0, prims.rem(x, y)) if x.dtype in dtypes.INTEGER else prims.rem(x, y)


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    result = select(_rounded_up(rest, y), rest + y, rest)
    if x.dtype in dtypes.INTEGER:
        return result
    zero = with_slope_of(copysign(prims.full_like(y, 0), y), rest)
    return select(equal(rest, 0), zero, result)


def floor_divide(x: Value, y: Value) -> Value:
    if x.dtype not in dtypes.FLOAT:
        excess = prims.convert(_rounded_up(prims.rem(x, y), y), x.dtype)
        return select(equal(y, 0), 0, x / y - excess)
    a, b = widened(stop_gradient(x)), widened(stop_gradient(y))
    # `floor(a / b)` is one too high where the quotient rounds up, as in 1 // 0.1.
    rest = prims.rem(a, b)
    exact = emit(ops.Round(), (a - rest) / b) - prims.convert(_rounded_up(rest, b), a.dtype)
    ordinary = prims.is_finite(b) & ~is_nan(exact) & not_equal(exact, 0)
    return prims.convert(select(ordinary, exact, prims.floor(a / b)), x.dtype)


def root(square: Value, scale: Value | None = None) -> Value:
    """`scale * sqrt(square)`, with the slope 0 at 0, where the scale must be 1.

    `simplify` knows this form, and gives its square the curvature that the chain rule would lose.
    """
    zero = equal(square, 0)
    length = prims.sqrt(select(zero, 1, square))
    return select(zero, stop_gradient(prims.sqrt(square)), scale * length if scale else length)


def hypot(x: Value, y: Value) -> Value:
    check_real("hypot", x)
    a, b = widened(x), widened(y)
    scale = stop_gradient(prims.maximum(prims.absolute(a), prims.absolute(b)))
    infinite = isinf(a) | isinf(b)
    divisor = select(infinite | equal(scale, 0), 1, scale)
    first, second = (prims.square(select(infinite, 1, part) / divisor) for part in (a, b))
    return prims.convert(root(first + second, select(infinite, math.inf, divisor)), x.dtype)


def logaddexp(x: Value, y: Value) -> Value:
    a, b = widened(x), widened(y)
    first = a >= b
    high, low = select(first, a, b), select(first, b, a)
    infinite = isinf(high) & ~is_nan(low)
    gap = select(infinite, 0, low - high)
    total = high + prims.log1p(prims.exp(gap))
    return prims.convert(select(equal(total, -math.inf), -math.inf, total), x.dtype)


def nextafter(x: Value, y: Value) -> Value:
    check_real("nextafter", x)
    # On the bits, since a device may take subnormal numbers for zero.
    start, goal = _bits(x), _bits(y)
    lowest, highest = dtypes.finite_range(start.dtype)
    size, goal_size = start & highest, goal & highest
    away = ((start ^ goal) >= 0) & (goal_size > size)
    moved = select(equal(size, 0), (goal & lowest) | 1, select(away, start + 1, start - 1))
    there = equal(start, goal) | equal(size | goal_size, 0)
    result = prims.bitcast(select(there, goal, moved), x.dtype)
    return select(is_nan(x) | is_nan(y), math.nan, result)


def logarithm(x: Value, base: int) -> Value:
    """Exact where x is a power of the base."""
    if (wide := widened(x)) is not x:
        return prims.convert(logarithm(wide, base), x.dtype)
    result = by_parts(lambda part: part / math.log(base), prims.log(x))
    if x.dtype in dtypes.COMPLEX:
        return result
    whole = emit(ops.Round(), stop_gradient(result))
    if base == 2:
        is_power = equal(_bits(x) & (2 ** ml_dtypes.finfo(x.dtype).nmant - 1), 0)
    else:
        is_power = equal(prims.power(base, whole), x)
    return select(is_power & prims.is_finite(result), with_slope_of(whole, result), result)


def integer_power(x: Value, exponent: int) -> Value:
    """By repeated squaring."""
    if exponent < 0:
        return integer_power(1 / x, -exponent)
    if exponent < 2:
        return x if exponent else prims.full_like(x, 1)
    even = prims.square(integer_power(x, exponent // 2))
    return even * x if exponent % 2 else even


def squared_magnitude(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return prims.square(prims.real(x)) + prims.square(prims.imag(x))
    return prims.square(x)


def sinc(x: Value) -> Value:
    angle = x * math.pi
    # Near 0 the quotient is right, but its derivatives cancel.
    near = prims.absolute(angle) < 1
    square, safe = prims.square(select(near, angle, 0)), select(near, 1, angle)
    series = prims.full_like(x, 1)
    for power in range(22 if dtypes.real_part(x.dtype) == dtypes.float64 else 14, 0, -2):
        series = 1 - square * series * (1 / (power * (power + 1)))
    return select(near, series, prims.sin(safe) / safe)
