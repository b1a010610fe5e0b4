"""Elementwise functions, with NumPy's broadcasting and the array API's promotion."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from hostler.dsl.numpy import formulas
from hostler.dsl.numpy.arguments import (
    comparing,
    exactly,
    holds_kind,
    is_weak,
    type_of,
    wide_enough,
)
from hostler.errors import DTypeError, user_facing
from hostler.ir import dtypes, ops, promotion
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import Array, ArrayLike
from hostler.runtime.conversion import kind_of, result_dtype
from hostler.tracing.eager import operation
from hostler.tracing.values import promote, to_size, to_value

Unary = Callable[[ArrayLike], Array]
Binary = Callable[[ArrayLike, ArrayLike], Array]
Formula = ops.Op | Callable[..., Value]

# Python ints up to this size are multiplied out, which is quicker and more exact than a power.
_MAX_UNROLLED_EXPONENT = 8
# The low bits of a large integer decide the float results of these, as in `t - 1.7e9`.
_KEEP_LOW_BITS = {"add", "subtract", "divide", "floor_divide", "remainder", "fmod"}


def _named(function: Callable[..., Value], name: str, doc: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return operation(*inspect.signature(function).parameters)(function)


def _unary(name: str, formula: Formula, doc: str, inexact: bool = True) -> Unary:
    apply = functools.partial(emit, formula) if isinstance(formula, ops.Op) else formula

    def function(x: ArrayLike, /) -> Value:
        if _floats(x, x):
            return apply(to_value(x))
        return apply(*promote(x, inexact=inexact))

    return _named(function, name, doc)


def _binary(name: str, formula: Formula, doc: str, inexact: bool = False) -> Binary:
    apply = functools.partial(emit, formula) if isinstance(formula, ops.Op) else formula

    def function(x1: ArrayLike, x2: ArrayLike, /) -> Value:
        if floats := _floats(x1, x2):
            return apply(*floats)
        if name not in _KEEP_LOW_BITS:
            given = promote(x1, x2, inexact=inexact)
            return apply(*prims.broadcast_together(*given, operation=name))
        return _in_enough_bits(apply, name, [x1, x2], inexact)

    return _named(function, name, doc)


def _floats(x1: Any, x2: Any) -> tuple[Value, Value] | None:
    """The operands in the common case: traced floats, and more of that type or a Python number."""
    if type(x1) is not Array or x1._placed or (own := x1._data.type).dtype not in dtypes.INEXACT:
        return None
    if type(x2) is float or type(x2) is int:
        return x1._data, prims.broadcast_to(to_value(x2, own.dtype), own.shape)
    is_alike = type(x2) is Array and not x2._placed and x2._data.type is own
    return (x1._data, x2._data) if is_alike else None


def _in_enough_bits(
    apply: Callable[..., Value], name: str, operands: Sequence[Any], inexact: bool
) -> Value:
    kinds = list(map(kind_of, operands))
    kind = functools.reduce(promotion.join, kinds)
    dtype = wide = promotion.settle(promotion.to_inexact(kind) if inexact else kind)
    if dtype in dtypes.INEXACT and not dtypes.INTEGER.isdisjoint(kinds):
        operands = [x if is_weak(x) else to_value(x) for x in operands]
        # In a quotient with floats, an integer's rounding is no worse than theirs.
        is_relative = name == "divide" and not dtypes.INEXACT.isdisjoint(kinds)
        wide = dtypes.accumulator(dtype) if is_relative else wide_enough(dtype, *operands)
    given = prims.broadcast_together(*[to_value(x, wide) for x in operands], operation=name)
    return prims.convert(apply(*given), dtype)


def _comparison(name: str, op: ops.Op, doc: str) -> Binary:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Value:
        given = _floats(x1, x2) or prims.broadcast_together(*exactly(x1, x2), operation=name)
        return emit(op, *given)

    return comparing(_named(function, name, doc))


def _rounding(name: str, formula: Callable[[Value], Value], doc: str) -> Unary:
    return _unary(name, lambda x: x if x.dtype in dtypes.BITS else formula(x), doc, inexact=False)


def _logical(name: str, op: ops.Op, doc: str) -> Binary:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Value:
        return prims.binary(op, to_value(x1, dtypes.bool_), to_value(x2, dtypes.bool_))

    return _named(function, name, doc)


def _or_on_bools(op: ops.Op, on_bools: ops.Op) -> Callable[..., Value]:
    return lambda x, y: emit(on_bools if x.dtype == dtypes.bool_ else op, x, y)


def _magnitude(x: Value) -> Value:
    return x if x.dtype == dtypes.bool_ else prims.absolute(x)


abs = _unary("abs", _magnitude, "The magnitude.", inexact=False)
negative = _unary("negative", ops.Neg(), "`-x`.", inexact=False)
positive = _unary("positive", lambda x: x, "`+x`.", inexact=False)
sign = _unary("sign", formulas.sign, "-1, 0 or 1, and `x / abs(x)` if complex.", inexact=False)
square = _unary("square", ops.Square(), "`x * x`.", inexact=False)
reciprocal = _unary("reciprocal", lambda x: 1 / x, "`1 / x`.")
bitwise_invert = _unary("bitwise_invert", ops.Not(), "`~x`.", inexact=False)
logical_not = _unary("logical_not", lambda x: prims.equal(x, 0), "Where x is false or 0.", False)
real = _unary("real", prims.real, "The real part.", inexact=False)
imag = _unary("imag", prims.imag, "The imaginary part.", inexact=False)
conj = _unary("conj", prims.conj, "The complex conjugate.", inexact=False)
angle = _unary(
    "angle", lambda x: emit(ops.Atan2(), prims.imag(x), prims.real(x)), "The phase, in radians."
)
isnan = _unary("isnan", prims.is_nan, "Where x, or a part of it, is NaN.", inexact=False)
isinf = _unary("isinf", formulas.isinf, "Where x, or a part of it, is infinite.", inexact=False)
isfinite = _unary("isfinite", formulas.isfinite, "Where x is not infinite or NaN.", inexact=False)
signbit = _unary("signbit", formulas.signbit, "Where the sign is minus, as of -0.0.", inexact=False)
ceil = _rounding("ceil", functools.partial(emit, ops.Ceil()), "The nearest integer at or above.")
floor = _rounding("floor", prims.floor, "The nearest integer at or below.")
trunc = _rounding("trunc", formulas.trunc, "The nearest integer toward zero.")

exp = _unary("exp", ops.Exp(), "e to the power x.")
exp2 = _unary("exp2", lambda x: prims.power(2, x), "2 to the power x.")
expm1 = _unary("expm1", ops.Expm1(), "`exp(x) - 1`, exact near 0.")
log = _unary("log", ops.Log(), "The natural logarithm.")
log1p = _unary("log1p", ops.Log1p(), "`log(1 + x)`, exact near 0.")
log2 = _unary("log2", lambda x: formulas.logarithm(x, 2), "The logarithm to base 2.")
log10 = _unary("log10", lambda x: formulas.logarithm(x, 10), "The logarithm to base 10.")
sqrt = _unary("sqrt", ops.Sqrt(), "The principal square root.")
rsqrt = _unary("rsqrt", ops.Rsqrt(), "`1 / sqrt(x)`.")
sin = _unary("sin", ops.Sin(), "The sine of radians.")
cos = _unary("cos", ops.Cos(), "The cosine of radians.")
tan = _unary("tan", ops.Tan(), "The tangent of radians.")
asin = _unary("asin", ops.Asin(), "The inverse sine, in radians.")
acos = _unary("acos", ops.Acos(), "The inverse cosine, in radians.")
atan = _unary("atan", ops.Atan(), "The inverse tangent, in radians.")
sinh = _unary("sinh", ops.Sinh(), "The hyperbolic sine.")
cosh = _unary("cosh", ops.Cosh(), "The hyperbolic cosine.")
tanh = _unary("tanh", ops.Tanh(), "The hyperbolic tangent.")
asinh = _unary("asinh", ops.Asinh(), "The inverse hyperbolic sine.")
acosh = _unary("acosh", ops.Acosh(), "The inverse hyperbolic cosine.")
atanh = _unary("atanh", ops.Atanh(), "The inverse hyperbolic tangent.")
sinc = _unary("sinc", formulas.sinc, "`sin(pi * x) / (pi * x)`, and 1 at 0.")
deg2rad = _unary("deg2rad", lambda x: x * (math.pi / 180), "Degrees as radians.")
rad2deg = _unary("rad2deg", lambda x: x * (180 / math.pi), "Radians as degrees.")
erf = _unary("erf", ops.Erf(), "The error function.")
erfc = _unary("erfc", ops.Erfc(), "`1 - erf(x)`, exact for large x.")
erfinv = _unary("erfinv", ops.ErfInv(), "The inverse of the error function.")

add = _binary("add", _or_on_bools(ops.Add(), ops.Or()), "`x1 + x2`.")
subtract = _binary("subtract", ops.Sub(), "`x1 - x2`.")
multiply = _binary("multiply", _or_on_bools(ops.Mul(), ops.And()), "`x1 * x2`.")
divide = _binary("divide", ops.Div(), "`x1 / x2`. Integers give float32.", inexact=True)
floor_divide = _binary("floor_divide", formulas.floor_divide, "`x1 // x2`. An integer by 0 is 0.")
remainder = _binary("remainder", formulas.remainder, "`x1 % x2`, with the sign of x2.")
fmod = _binary("fmod", formulas.fmod, "The remainder with the sign of x1.")
_power = _binary("pow", ops.Pow(), "`x1 ** x2`.")
minimum = _binary("minimum", ops.Min(), "The smaller, or NaN if either is.")
maximum = _binary("maximum", ops.Max(), "The larger, or NaN if either is.")
atan2 = _binary("atan2", ops.Atan2(), "The angle of the point (x2, x1).", inexact=True)
hypot = _binary("hypot", formulas.hypot, "`sqrt(x1**2 + x2**2)`, with no overflow.", inexact=True)
logaddexp = _binary("logaddexp", formulas.logaddexp, "`log(exp(x1) + exp(x2))`.", inexact=True)
copysign = _binary("copysign", formulas.copysign, "x1 with the sign of x2.", inexact=True)
nextafter = _binary("nextafter", formulas.nextafter, "The next float toward x2.", inexact=True)
bitwise_and = _binary("bitwise_and", ops.And(), "`x1 & x2`.")
bitwise_or = _binary("bitwise_or", ops.Or(), "`x1 | x2`.")
bitwise_xor = _binary("bitwise_xor", ops.Xor(), "`x1 ^ x2`.")
bitwise_left_shift = _binary("bitwise_left_shift", ops.ShiftLeft(), "`x1 << x2`.")
bitwise_right_shift = _binary("bitwise_right_shift", lambda x, y: x >> y, "`x1 >> x2`.")
logical_and = _logical("logical_and", ops.And(), "Where both are true.")
logical_or = _logical("logical_or", ops.Or(), "Where either is true.")
logical_xor = _logical("logical_xor", ops.Xor(), "Where exactly one is true.")
equal = _comparison("equal", ops.Eq(), "`x1 == x2`.")
not_equal = _comparison("not_equal", ops.Ne(), "`x1 != x2`.")
less = _comparison("less", ops.Lt(), "`x1 < x2`.")
less_equal = _comparison("less_equal", ops.Le(), "`x1 <= x2`.")
greater = _comparison("greater", ops.Gt(), "`x1 > x2`.")
greater_equal = _comparison("greater_equal", ops.Ge(), "`x1 >= x2`.")


@operation("x")
def _integer_power(x: ArrayLike, exponent: int) -> Value:
    value = to_value(x, result_dtype(x, exponent))
    return prims.convert(formulas.integer_power(formulas.widened(value), exponent), value.dtype)


@user_facing
def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. An integer to a negative power is an error if x2 is a Python int, else 0."""
    if type(x2) is not int:
        return _power(x1, x2)
    if x2 < 0 and result_dtype(x1, x2) in dtypes.INTEGER:
        raise DTypeError(
            f"{type_of(x1)} to the power {x2} is not an integer", "convert it with astype"
        )
    unrolled = builtins.abs(x2) <= _MAX_UNROLLED_EXPONENT
    return _integer_power(x1, x2) if unrolled else _power(x1, x2)


@operation("x")
def round(x: ArrayLike, /, decimals: int = 0) -> Value:
    """To the nearest multiple of `10 ** -decimals`, and from a half to the even one."""
    value, places = to_value(x), int(to_size(decimals))
    if value.dtype in dtypes.BITS and places >= 0:
        return value
    scale = 10.0 ** min(builtins.abs(places), 308)

    def nearest(part: Value) -> Value:
        if not places:
            return emit(ops.Round(), part)
        # In float64, dividing by the scale again gives the nearest float32.
        wide = prims.convert(part, dtypes.float64)
        whole = emit(ops.Round(), wide * scale if places > 0 else wide / scale)
        rounded = prims.convert(whole / scale if places > 0 else whole * scale, part.dtype)
        return prims.select(prims.is_finite(whole), rounded, part)

    return formulas.by_parts(nearest, value)


@operation("x", "low", "high")
def _clip(x: ArrayLike, low: ArrayLike | None, high: ArrayLike | None) -> Value:
    value = to_value(x)
    bounds = [bound for bound in (low, high) if bound is not None]
    keeps_dtype = all(holds_kind(value.dtype, bound) for bound in bounds)
    dtype = value.dtype if keeps_dtype else result_dtype(x, *bounds)
    wide = result_dtype(x, *bounds) if dtype in dtypes.INTEGER else dtype
    value = to_value(x, wide)
    for bound, outside in ((low, ops.Lt()), (high, ops.Gt())):
        if bound is not None:
            value, edge = prims.broadcast_together(value, to_value(bound, wide), operation="clip")
            value = prims.select(emit(outside, value, edge) | prims.is_nan(edge), edge, value)
    return prims.convert(value, dtype)


@user_facing
def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """x held between two bounds, in its own dtype. On a bound, the gradient goes to x."""
    if (dtype := type_of(x).dtype) in dtypes.INTEGER:
        lowest, highest = dtypes.finite_range(dtype)
        min = None if type(min) is int and min < lowest else min
        max = None if type(max) is int and max > highest else max
    return _clip(x, min, max)


@operation("condition", "x1", "x2")
def select(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Value:
    """`where`, with its three arguments."""
    operands = to_value(condition, dtypes.bool_), *promote(x1, x2)
    return emit(ops.Select(), *prims.broadcast_together(*operands, operation="where"))


@comparing
@operation("a", "b", "rtol", "atol")
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Value:
    """Where `abs(a - b) <= atol + rtol * abs(b)`, or both are the same infinity."""
    exact = prims.broadcast_together(*exactly(a, b), operation="isclose")
    x, y = map(formulas.widened, exactly(*exact, 0.0)[:2])
    gap = prims.absolute(x - y)
    allowed = to_value(atol, gap.dtype) + to_value(rtol, gap.dtype) * prims.absolute(y)
    close = prims.equal(*exact) | ((gap <= allowed) & formulas.isfinite(y))
    return close | (prims.is_nan(x) & prims.is_nan(y)) if equal_nan else close


@operation("x", "nan", "posinf", "neginf")
def nan_to_num(
    x: ArrayLike,
    /,
    *,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Value:
    """x with numbers in place of NaN and the infinities: by default 0 and the largest finite."""

    def replace(part: Value) -> Value:
        lowest, highest = dtypes.finite_range(part.dtype)
        low: Any = to_value(lowest if neginf is None else neginf, part.dtype)
        high: Any = to_value(highest if posinf is None else posinf, part.dtype)
        finite = prims.select(formulas.isinf(part), prims.select(part < 0, low, high), part)
        return prims.select(prims.is_nan(part), to_value(nan, part.dtype), finite)

    value = to_value(x)
    return value if value.dtype in dtypes.BITS else formulas.by_parts(replace, value)
