"""Normalization layers. Narrow floats are worked in float32, and the result has x's dtype."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hostler.dsl.nn.arguments import check_shape, floats, to_fraction, to_number
from hostler.dsl.numpy.arguments import require_not_one
from hostler.errors import ShapeError
from hostler.ir import dims, dtypes, ops
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_axes, to_axis, to_int
from hostler.transforms.expand.activations import widened


def _mean(x: Value, axes: ops.Axes) -> Value:
    return prims.reduce_sum(x, axes) / dims.product(x.shape[axis] for axis in axes)


def _standardized(x: Value, axes: ops.Axes, eps: float) -> tuple[Value, Value, Value]:
    """x with mean 0 and variance 1 along the axes, and the mean and variance that it had."""
    mean = _mean(x, axes)
    centred = x - prims.spread(mean, x.shape, axes)
    variance = _mean(prims.square(centred), axes)
    scale = prims.rsqrt(variance + to_number(eps, "eps"))
    return centred * prims.spread(scale, x.shape, axes), mean, variance


def _parameter(name: str, role: str, given: Any, x: Value, axes: Iterable[int]) -> Value:
    """A weight, bias or statistic that has one entry for each position along `axes` of x."""
    (value,) = floats(name, given)
    check_shape(name, role, value, tuple(x.shape[axis] for axis in axes), f"'x' is {x.type}")
    return prims.convert(value, dtypes.accumulator(x.dtype))


def _affine(name: str, x: Value, y: Value, weight: Any, bias: Any, axes: ops.Axes) -> Value:
    if weight is not None:
        y = y * prims.broadcast(_parameter(name, "weight", weight, x, axes), x.shape, axes)
    if bias is not None:
        y = y + prims.broadcast(_parameter(name, "bias", bias, x, axes), x.shape, axes)
    return prims.convert(y, x.dtype)


@operation("x", "weight", "bias")
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    axis: Any = -1,
) -> Value:
    """(x - mean) / √(variance + eps) * weight + bias, along an axis or several."""
    (value,) = floats("layer_norm", x)
    axes = tuple(sorted(to_axes(axis, value.rank, "layer_norm")))
    y, _, _ = _standardized(widened(value), axes, eps)
    return _affine("layer_norm", value, y, weight, bias, axes)


@operation("x", "weight")
def rms_norm(
    x: ArrayLike, weight: ArrayLike | None = None, eps: float = 1e-6, *, axis: Any = -1
) -> Value:
    """x / √(mean(x²) + eps) * weight, along an axis or several."""
    (value,) = floats("rms_norm", x)
    axes, wide = tuple(sorted(to_axes(axis, value.rank, "rms_norm"))), widened(value)
    scale = prims.rsqrt(_mean(prims.square(wide), axes) + to_number(eps, "eps"))
    y = wide * prims.spread(scale, wide.shape, axes)
    return _affine("rms_norm", value, y, weight, None, axes)


@operation("x", "weight", "bias")
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
) -> Value:
    """Standardizes each group of channels of each example in x [N, C, *space].

    `weight` and `bias` are [C].
    """
    (value,), groups = floats("group_norm", x), to_int(groups, "groups")
    axis = _channel_axis("group_norm", value, channels_last)
    channels = value.shape[axis]
    if groups < 1 or channels % groups != 0:
        raise ShapeError(
            f"the {groups} 'groups' of group_norm do not divide the {channels} channels of 'x'"
        )
    shape = (*value.shape[:axis], groups, channels // groups, *value.shape[axis + 1 :])
    within = tuple(other for other in range(1, len(shape)) if other != axis)
    y, _, _ = _standardized(prims.reshape(widened(value), shape), within, eps)
    return _affine("group_norm", value, prims.reshape(y, value.shape), weight, bias, (axis,))


def _channel_axis(name: str, x: Value, channels_last: bool) -> int:
    if x.rank < 2:
        raise ShapeError(f"{name} needs a batch axis and a channel axis in 'x', and got {x.type}")
    return to_axis(-1 if channels_last else 1, x.rank, name)


@operation("x", "mean", "variance", "weight", "bias")
def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    training: bool = False,
    momentum: float = 0.1,
    channels_last: bool = False,
) -> Any:
    """Standardizes each channel of x [N, C, *space] by a running `mean` and `variance`, both [C].

    With `training` it uses the batch's own, and returns `(y, new_mean, new_variance)`: the running
    ones moved by `momentum` toward the batch's, with the unbiased variance, as in PyTorch.
    """
    name = "batch_norm"
    (value,) = floats(name, x)
    axis, wide = _channel_axis(name, value, channels_last), widened(value)
    centre = _parameter(name, "mean", mean, value, [axis])
    spread = _parameter(name, "variance", variance, value, [axis])
    others = tuple(other for other in range(value.rank) if other != axis)
    if not training:
        scale = prims.rsqrt(spread + to_number(eps, "eps"))
        if weight is not None:
            scale = scale * _parameter(name, "weight", weight, value, [axis])
        centred = wide - prims.spread(centre, wide.shape, others)
        y = centred * prims.spread(scale, wide.shape, others)
        return _affine(name, value, y, None, bias, (axis,))
    count = dims.product(value.shape[other] for other in others)
    if count == 1:
        raise ShapeError(f"training batch_norm needs more than 1 value per channel in {value.type}")
    rate = to_fraction(momentum, "the 'momentum' of batch_norm")
    y, own_mean, own_variance = _standardized(require_not_one(wide, count), others, eps)
    listed = ((mean, centre, own_mean), (variance, spread, own_variance * count / (count - 1)))
    moved = [
        prims.convert((1 - rate) * old + rate * prims.stop_gradient(new), floats(name, x)[0].dtype)
        for x, old, new in listed
    ]
    return _affine(name, value, y, weight, bias, (axis,)), *moved
