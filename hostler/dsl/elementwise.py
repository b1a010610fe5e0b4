"""Elementwise functions, with NumPy's broadcasting and the array API's promotion."""

from __future__ import annotations

from collections.abc import Callable

from hostler.dsl.array import Array, ArrayLike
from hostler.dsl.staging import operation
from hostler.dsl.values import promote, to_value
from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.graph import Value


def _named(function: Callable[..., Value], name: str, doc: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return operation(function)


def _unary(name: str, op: ops.Op, doc: str, inexact: bool = True) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Value:
        return emit(op, *promote(x, inexact=inexact))

    return _named(function, name, doc)


def _binary(
    name: str, op: ops.Op, doc: str, inexact: bool = False
) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Value:
        return build.binary(op, *promote(x1, x2, inexact=inexact))

    return _named(function, name, doc)


abs = _unary("abs", ops.Abs(), "The magnitude.", inexact=False)
negative = _unary("negative", ops.Neg(), "`-x`.", inexact=False)
square = _unary("square", ops.Square(), "`x * x`.", inexact=False)
bitwise_invert = _unary("bitwise_invert", ops.Not(), "`~x`.", inexact=False)
exp = _unary("exp", ops.Exp(), "e to the power x.")
log = _unary("log", ops.Log(), "The natural logarithm.")
sqrt = _unary("sqrt", ops.Sqrt(), "The principal square root.")
sin = _unary("sin", ops.Sin(), "The sine of radians.")
cos = _unary("cos", ops.Cos(), "The cosine of radians.")
tanh = _unary("tanh", ops.Tanh(), "The hyperbolic tangent.")
erf = _unary("erf", ops.Erf(), "The error function.")

add = _binary("add", ops.Add(), "`x1 + x2`.")
subtract = _binary("subtract", ops.Sub(), "`x1 - x2`.")
multiply = _binary("multiply", ops.Mul(), "`x1 * x2`.")
divide = _binary("divide", ops.Div(), "`x1 / x2`. Integers give float32.", inexact=True)
pow = _binary("pow", ops.Pow(), "`x1 ** x2`.")
minimum = _binary("minimum", ops.Min(), "The smaller, or NaN if either is.")
maximum = _binary("maximum", ops.Max(), "The larger, or NaN if either is.")
bitwise_and = _binary("bitwise_and", ops.And(), "`x1 & x2`.")
bitwise_or = _binary("bitwise_or", ops.Or(), "`x1 | x2`.")
bitwise_xor = _binary("bitwise_xor", ops.Xor(), "`x1 ^ x2`.")
equal = _binary("equal", ops.Eq(), "`x1 == x2`.")
not_equal = _binary("not_equal", ops.Ne(), "`x1 != x2`.")
less = _binary("less", ops.Lt(), "`x1 < x2`.")
less_equal = _binary("less_equal", ops.Le(), "`x1 <= x2`.")
greater = _binary("greater", ops.Gt(), "`x1 > x2`.")
greater_equal = _binary("greater_equal", ops.Ge(), "`x1 >= x2`.")


@operation
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Value:
    """x1 where the condition holds, and x2 elsewhere."""
    return build.select(to_value(condition, dtypes.bool_), *promote(x1, x2))
