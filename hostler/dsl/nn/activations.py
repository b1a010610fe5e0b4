"""Activations and the softmax family."""

from __future__ import annotations

import math
from typing import Any

from hostler.dsl.nn.arguments import floats
from hostler.errors import DTypeError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_axes, to_value
from hostler.transforms.expand.activations import widened


@operation("x")
def relu(x: ArrayLike) -> Value:
    """max(x, 0). Its derivative at 0 is 0."""
    value = to_value(x)
    if value.dtype in dtypes.INTEGER:
        return prims.maximum(value, 0)
    return emit(ops.Relu(), *floats("relu", x))


@operation("x")
def gelu(x: ArrayLike, approximate: bool | str = False) -> Value:
    """x Φ(x). With `approximate`, True or "tanh", the form by tanh that GPT-2 uses."""
    ops.Gelu().check_choice("option 'approximate'", approximate, (False, True, "none", "tanh"))
    op = ops.GeluTanh() if approximate in (True, "tanh") else ops.Gelu()
    return emit(op, *floats("gelu", x))


@operation("x")
def silu(x: ArrayLike) -> Value:
    """x sigmoid(x)."""
    return emit(ops.Silu(), *floats("silu", x))


@operation("x")
def sigmoid(x: ArrayLike) -> Value:
    """1 / (1 + exp(-x))."""
    (value,) = floats("sigmoid", x)
    return prims.convert(emit(ops.Logistic(), widened(value)), value.dtype)


def _softplus(x: Value) -> Value:
    # Each side has its own formula, so that derivatives of any order are right at 0.
    positive = x > 0
    return prims.select(positive, x, 0) + prims.log1p(prims.exp(prims.select(positive, -x, x)))


@operation("x")
def softplus(x: ArrayLike) -> Value:
    """log(1 + exp(x)), with no overflow."""
    (value,) = floats("softplus", x)
    return prims.convert(_softplus(widened(value)), value.dtype)


@operation("x")
def log_sigmoid(x: ArrayLike) -> Value:
    """log(sigmoid(x)), with no underflow."""
    (value,) = floats("log_sigmoid", x)
    return prims.convert(-_softplus(-widened(value)), value.dtype)


@operation("x", "alpha")
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Value:
    """x above 0, and alpha (exp(x) - 1) elsewhere."""
    value, scale = floats("elu", x, alpha)
    below = emit(ops.Expm1(), widened(prims.select(value > 0, 0, value))) * widened(scale)
    return prims.select(value > 0, value, prims.convert(below, value.dtype))


@operation("x", "negative_slope")
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Value:
    """x above 0, and `negative_slope` x elsewhere."""
    value, slope = floats("leaky_relu", x, negative_slope)
    return prims.select(value > 0, value, value * slope)


def _exponential(
    op: type[ops.Exponential], x: Any, axis: Any, where: Any
) -> tuple[Value, ops.Axes]:
    (value,) = floats(op.name, x)
    dtype = value.dtype
    if where is not None:
        mask = to_value(where)
        if mask.dtype != dtypes.bool_:
            raise DTypeError(f"the mask 'where' of {op.name} is bool, not {mask.type}")
        has_infinity = dtypes.full_range(dtype)[0] == -math.inf
        value = prims.select(mask, value if has_infinity else widened(value), -math.inf)
    axes = tuple(sorted(to_axes(axis, value.rank, op.name)))
    return prims.convert(emit(op(axes), value), dtype), axes


@operation("x", "where")
def softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike | None = None) -> Value:
    """exp(x) over its sum along an axis, or several. Entries where `where` is False get 0.

    Entries of +inf share the probability. A row that is all masked, or all -inf, gives zeros.
    """
    return _exponential(ops.Softmax, x, axis, where)[0]


@operation("x", "where")
def log_softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike | None = None) -> Value:
    """The logarithm of `softmax`, with no underflow. Masked entries get -inf."""
    return _exponential(ops.LogSoftmax, x, axis, where)[0]


@operation("x", "where")
def logsumexp(
    x: ArrayLike, axis: Any = None, where: ArrayLike | None = None, *, keepdims: bool = False
) -> Value:
    """log(sum(exp(x))), with no overflow. Of nothing, or all -inf, it is -inf with gradient 0."""
    result, axes = _exponential(ops.LogSumExp, x, axis, where)
    return prims.expand_dims(result, axes) if keepdims else result
