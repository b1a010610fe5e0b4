"""Activations and the softmax family."""

from __future__ import annotations

import math
from typing import Any

from hostler.dsl.array import ArrayLike
from hostler.dsl.nn.arguments import floats
from hostler.dsl.staging import operation
from hostler.dsl.values import to_axes, to_value
from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.errors import DTypeError
from hostler.ir.graph import Value
from hostler.transforms.activations import widened


@operation
def relu(x: ArrayLike) -> Value:
    """max(x, 0). Its derivative at 0 is 0."""
    value = to_value(x)
    if value.dtype in dtypes.INTEGER:
        return build.maximum(value, 0)
    return emit(ops.Relu(), *floats("relu", x))


@operation
def gelu(x: ArrayLike, approximate: bool | str = False) -> Value:
    """x Φ(x). With `approximate`, True or "tanh", the form by tanh that GPT-2 uses."""
    ops.Gelu().check_choice("option 'approximate'", approximate, (False, True, "none", "tanh"))
    op = ops.GeluTanh() if approximate in (True, "tanh") else ops.Gelu()
    return emit(op, *floats("gelu", x))


@operation
def silu(x: ArrayLike) -> Value:
    """x sigmoid(x)."""
    return emit(ops.Silu(), *floats("silu", x))


@operation
def sigmoid(x: ArrayLike) -> Value:
    """1 / (1 + exp(-x))."""
    (value,) = floats("sigmoid", x)
    return build.convert(emit(ops.Logistic(), widened(value)), value.dtype)


def _softplus(x: Value) -> Value:
    # Each side has its own formula, so that derivatives of any order are right at 0.
    positive = x > 0
    return build.select(positive, x, 0) + build.log1p(build.exp(build.select(positive, -x, x)))


@operation
def softplus(x: ArrayLike) -> Value:
    """log(1 + exp(x)), with no overflow."""
    (value,) = floats("softplus", x)
    return build.convert(_softplus(widened(value)), value.dtype)


@operation
def log_sigmoid(x: ArrayLike) -> Value:
    """log(sigmoid(x)), with no underflow."""
    (value,) = floats("log_sigmoid", x)
    return build.convert(-_softplus(-widened(value)), value.dtype)


@operation
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Value:
    """x above 0, and alpha (exp(x) - 1) elsewhere."""
    value, scale = floats("elu", x, alpha)
    below = emit(ops.Expm1(), widened(build.select(value > 0, 0, value))) * widened(scale)
    return build.select(value > 0, value, build.convert(below, value.dtype))


@operation
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Value:
    """x above 0, and `negative_slope` x elsewhere."""
    value, slope = floats("leaky_relu", x, negative_slope)
    return build.select(value > 0, value, value * slope)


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
        value = build.select(mask, value if has_infinity else widened(value), -math.inf)
    axes = tuple(sorted(to_axes(axis, value.rank, op.name)))
    return build.convert(emit(op(axes), value), dtype), axes


@operation
def softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike | None = None) -> Value:
    """exp(x) over its sum along an axis, or several. Entries where `where` is False get 0.

    Entries of +inf share the probability. A row that is all masked, or all -inf, gives zeros.
    """
    return _exponential(ops.Softmax, x, axis, where)[0]


@operation
def log_softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike | None = None) -> Value:
    """The logarithm of `softmax`, with no underflow. Masked entries get -inf."""
    return _exponential(ops.LogSoftmax, x, axis, where)[0]


@operation
def logsumexp(
    x: ArrayLike, axis: Any = None, where: ArrayLike | None = None, *, keepdims: bool = False
) -> Value:
    """log(sum(exp(x))), with no overflow. Of nothing, or all -inf, it is -inf with gradient 0."""
    result, axes = _exponential(ops.LogSumExp, x, axis, where)
    return build.expand_dims(result, axes) if keepdims else result
