"""Functions that reduce axes."""

from __future__ import annotations

from typing import Any

from hostler.dsl.array import ArrayLike
from hostler.dsl.staging import operation
from hostler.dsl.values import promote, to_axes, to_value
from hostler.ir import build, dims, dtypes, ops, regions
from hostler.ir.builder import emit
from hostler.ir.errors import ShapeError
from hostler.ir.graph import Value

Axis = int | tuple[int, ...] | None


def _nonempty(x: Value, axes: tuple[int, ...], name: str) -> Value:
    count = dims.product(x.shape[axis] for axis in axes)
    if count == 0:
        raise ShapeError(f"{name} has no answer over the empty axes {axes} of {x.type}")
    return x if dims.always_at_most(1, count) else emit(ops.RequireSize(1, count), x)


@operation
def sum(x: ArrayLike, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Value:
    """The sum. Narrow integers add up in 32 bits, and narrow floats accumulate in float32."""
    value = to_value(x, None if dtype is None else dtypes.as_dtype(dtype))
    if dtype is None and value.dtype in dtypes.BITS and value.dtype.itemsize < 4:
        value = build.convert(
            value, dtypes.uint32 if value.dtype in dtypes.UNSIGNED else dtypes.int32
        )
    return build.reduce_sum(value, to_axes(axis, value.rank, "sum"), keepdims)


@operation
def mean(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Value:
    """The arithmetic mean. No elements give NaN."""
    (value,) = promote(x, inexact=True)
    axes = to_axes(axis, value.rank, "mean")
    total = build.reduce_sum(build.convert(value, dtypes.accumulator(value.dtype)), axes, keepdims)
    return build.convert(total / dims.product(value.shape[a] for a in axes), value.dtype)


@operation
def max(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Value:
    """The largest element, or NaN if there is one."""
    value = to_value(x)
    axes = to_axes(axis, value.rank, "max")
    return build.reduce_max(_nonempty(value, axes, "max"), axes, keepdims)


@operation
def argmax(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Value:
    """The index of the first largest element, or of the first NaN."""
    value = to_value(x)
    axes = to_axes(axis, value.rank, "argmax")
    value = _nonempty(value, axes, "argmax")
    flat, along = (build.reshape(value, [value.type.size]), 0) if axis is None else (value, axes[0])
    index = regions.arg_extreme(flat, along, largest=True)
    return build.expand_dims(index, axes) if keepdims else index
