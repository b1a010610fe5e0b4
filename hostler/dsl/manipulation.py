"""Functions that rearrange arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hostler.dsl.array import ArrayLike
from hostler.dsl.staging import operation
from hostler.dsl.values import promote, to_axes, to_axis, to_shape, to_value
from hostler.ir import build, dims
from hostler.ir.errors import ShapeError
from hostler.ir.graph import Value


@operation
def reshape(x: ArrayLike, /, shape: Any, *, copy: bool | None = None) -> Value:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    value, sizes = to_value(x), list(to_shape(shape))
    if -1 in sizes:
        rest = dims.product(size for size in sizes if size != -1)
        if sizes.count(-1) > 1 or rest == 0:
            raise ShapeError(f"cannot reshape {value.type} to {tuple(sizes)}: -1 could be any size")
        sizes[sizes.index(-1)] = value.type.size // rest
    return build.reshape(value, sizes)


@operation
def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Value:
    """Axis i of the result is axis `axes[i]` of x."""
    value = to_value(x)
    return build.transpose(value, to_axes(axes, value.rank, "permute_dims"))


@operation
def concat(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Value:
    """The arrays, joined along an axis."""
    parts = promote(*arrays)
    return build.concat(parts, to_axis(axis, parts[0].rank, "concat"))


@operation
def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Value:
    """The arrays, joined along a new axis."""
    parts = promote(*arrays)
    return build.stack(parts, to_axis(axis, parts[0].rank + 1, "stack"))
