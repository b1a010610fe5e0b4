"""Functions that change the shape of an array, or the order of its elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from hostler.dsl.numpy.arguments import (
    Axis,
    flattened,
    has_items,
    known,
    require,
    require_not_one,
    type_of,
)
from hostler.errors import DTypeError, IndexingError, ShapeError, user_facing
from hostler.ir import dims, dtypes
from hostler.ir.constraints import fits
from hostler.ir.dims import Dim, Shape
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import Array, ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_axes, to_axis, to_shape, to_size, to_value


@operation("x")
def reshape(x: ArrayLike, /, shape: Any, *, copy: bool | None = None) -> Value:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    value, sizes = to_value(x), list(to_shape(shape))
    if -1 in sizes:
        rest = dims.product(size for size in sizes if size != -1)
        if sizes.count(-1) > 1 or rest == 0:
            raise ShapeError(f"cannot reshape {value.type} to {tuple(sizes)}: -1 could be any size")
        if isinstance(left := value.type.size % rest, int) and left:
            raise ShapeError(
                f"cannot reshape {value.type} to {tuple(sizes)}: "
                f"{value.type.size} elements are not a multiple of {rest}"
            )
        sizes[sizes.index(-1)] = value.type.size // rest
    return prims.reshape(value, sizes)


@operation("x")
def ravel(x: ArrayLike, /) -> Value:
    """The elements as one vector, in row-major order."""
    return flattened(to_value(x))


@operation("x")
def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Value:
    """x with axes of size 1 at these positions of the result."""
    value = to_value(x)
    added = len(axis) if isinstance(axis, tuple | list) else 1
    return prims.expand_dims(value, to_axes(axis, value.rank + added, "expand_dims"))


@operation("x")
def squeeze(x: ArrayLike, /, axis: Axis = None) -> Value:
    """x without these axes of size 1. None means all of them, and no symbolic size may be 1."""
    value = to_value(x)
    if axis is None:
        kept = [size for size in value.shape if size != 1]
        return prims.reshape(functools.reduce(require_not_one, kept, value), kept)
    axes = to_axes(axis, value.rank, "squeeze")
    for one in axes:
        if value.shape[one] != 1:
            raise ShapeError(f"squeeze cannot remove axis {one} of {value.type}: its size is not 1")
    return prims.squeeze(value, axes)


def with_rank(x: Value, rank: int) -> Value:
    """x with leading axes of size 1, up to this rank."""
    return prims.reshape(x, (1,) * (rank - x.rank) + x.shape)


@operation("x")
def atleast_1d(x: ArrayLike, /) -> Value:
    """x, with a scalar as a vector of one element."""
    return with_rank(to_value(x), 1)


@operation("x")
def atleast_2d(x: ArrayLike, /) -> Value:
    """x, with a scalar or a vector as a matrix of one row."""
    return with_rank(to_value(x), 2)


@operation("x")
def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Value:
    """Axis i of the result is axis `axes[i]` of x."""
    value = to_value(x)
    return prims.transpose(value, to_axes(axes, value.rank, "permute_dims"))


@operation("x")
def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Value:
    """As `permute_dims`. By default the axes are reversed."""
    value = to_value(x)
    order = to_axes(axes, value.rank, "transpose")
    return prims.transpose(value, order[::-1] if axes is None else order)


@operation("x")
def matrix_transpose(x: ArrayLike, /) -> Value:
    """x with its last two axes swapped."""
    value = to_value(x)
    if value.rank < 2:
        raise ShapeError(f"matrix_transpose takes matrices, not {value.type}")
    return prims.matrix_transpose(value)


@operation("x")
def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Value:
    """x with two axes swapped."""
    value = to_value(x)
    a, b = (to_axis(axis, value.rank, "swapaxes") for axis in (axis1, axis2))
    return prims.transpose(value, [{a: b, b: a}.get(axis, axis) for axis in range(value.rank)])


@operation("x")
def moveaxis(x: ArrayLike, source: Axis, destination: Axis, /) -> Value:
    """x with some axes moved to new positions, and the others in their order."""
    value = to_value(x)
    old, new = (to_axes(axes, value.rank, "moveaxis") for axes in (source, destination))
    if len(old) != len(new):
        raise ShapeError(f"moveaxis cannot move the axes {source} to {destination}")
    moved, rest = dict(zip(new, old, strict=True)), (a for a in range(value.rank) if a not in old)
    return prims.transpose(
        value, [moved[a] if a in moved else next(rest) for a in range(value.rank)]
    )


@operation("x")
def broadcast_to(x: ArrayLike, /, shape: Any) -> Value:
    """x repeated along new leading axes, and along those of size 1."""
    return prims.broadcast_to(to_value(x), to_shape(shape))


@operation("arrays")
def broadcast_arrays(*arrays: ArrayLike) -> tuple[Value, ...]:
    """The arrays, each in the shape that all broadcast to."""
    return tuple(prims.broadcast_together(*map(to_value, arrays)))


@user_facing
def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that these broadcast to."""
    return prims.common_shape(map(to_shape, shapes))


@operation("x")
def flip(x: ArrayLike, /, axis: Axis = None) -> Value:
    """x in reverse order along these axes, by default all."""
    value = to_value(x)
    return prims.reverse(value, sorted(to_axes(axis, value.rank, "flip")))


def _roll_axis(x: Value, shift: ArrayLike, axis: int) -> Value:
    size = x.shape[axis]
    if size == 0:
        return x
    if isinstance(shift, int) and isinstance(size, int):
        cut = -shift % size
        return prims.concat(
            [prims.slice_axis(x, axis, cut, size), prims.slice_axis(x, axis, 0, cut)], axis
        )
    if to_value(shift).dtype not in dtypes.INTEGER or to_value(shift).rank:
        raise DTypeError(f"a shift of roll is an integer, not {to_value(shift).type}")
    rest = prims.rem(to_value(shift, dtypes.int64), dims.max_size(size, 1))
    starts = prims.replaced((0,) * x.rank, axis, prims.select(rest > 0, size - rest, -rest))
    return prims.dynamic_slice(prims.concat([x, x], axis), starts, x.shape)


@operation("x", lists="shifts")
def _roll(x: ArrayLike, shifts: Sequence[ArrayLike], axes: Sequence[int] | None) -> Value:
    value = to_value(x)
    rolled, listed = (flattened(value), [0]) if axes is None else (value, list(axes))
    if len(shifts) != len(listed) and 1 not in (len(shifts), len(listed)):
        raise ShapeError(f"roll has {len(shifts)} shifts for the axes {axes}")
    for n in range(len(listed) if len(shifts) == 1 else len(shifts)):
        axis = to_axis(listed[n % len(listed)], rolled.rank, "roll")
        rolled = _roll_axis(rolled, shifts[n % len(shifts)], axis)
    return prims.reshape(rolled, value.shape)


def roll(x: ArrayLike, /, shift: Any, axis: Axis = None) -> Array:
    """x shifted toward higher indices, where what leaves comes in again. A shift may be traced."""
    shifts = list(shift) if has_items(shift) else [shift]
    return _roll(x, shifts, axis if axis is None or isinstance(axis, Sequence) else [axis])


@operation("x")
def tile(x: ArrayLike, repetitions: Any, /) -> Value:
    """Whole copies of x, so many along each axis."""
    counts = to_shape(repetitions)
    if not all(fits(0, count) for count in counts):
        raise ShapeError(f"tile takes no negative counts, and got {repetitions}")
    value = with_rank(to_value(x), len(counts))
    pairs = list(zip((1,) * (value.rank - len(counts)) + counts, value.shape, strict=True))
    copies = prims.broadcast(
        value, [size for pair in pairs for size in pair], range(1, 2 * value.rank, 2)
    )
    return prims.reshape(copies, [count * size for count, size in pairs])


def diagonal_of(x: Value, first: int, second: int, offset: int = 0) -> Value:
    """The diagonal of two axes, as the last axis."""
    row, column = max(-offset, 0), max(offset, 0)
    length = dims.max_size(dims.min_size(x.shape[first] - row, x.shape[second] - column), 0)
    if length == 0:
        row = column = 0
    steps = prims.iota([length], 0)
    return prims.move_axis(prims.take(x, [first, second], [steps + row, steps + column]), 0, -1)


@operation("x")
def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """The diagonal of two axes, by default the first two, as the last axis of the result."""
    value = to_value(x)
    first, second = to_axes((axis1, axis2), value.rank, "diagonal")
    return diagonal_of(value, first, second, int(to_size(offset)))


@operation("x")
def diag(x: ArrayLike, /, k: int = 0) -> Value:
    """The diagonal k of a matrix, or the matrix that has a vector as that diagonal."""
    value, offset = to_value(x), int(to_size(k))
    if value.rank == 2:
        return diagonal_of(value, 0, 1, offset)
    if value.rank != 1:
        raise ShapeError(f"diag takes a vector or a matrix, not {value.type}")
    square = prims.select(prims.eye(value.shape[0], value.shape[0], dtypes.bool_), value, 0)
    edges = max(-offset, 0), max(offset, 0)
    return prims.pad(square, edges, edges[::-1])


@operation("x", "start")
def _narrow(x: ArrayLike, axis: int, start: ArrayLike, length: Any) -> Value:
    value = to_value(x)
    size = value.shape[axis]
    if isinstance(start, int | Dim):
        first = start + size if dims.upper_bound(start) < 0 else start
        return prims.slice_axis(require(value, first + length, size), axis, first, first + length)
    (index,) = prims.as_indices([to_value(start)])
    starts = prims.replaced((0,) * value.rank, axis, prims.select(index < 0, index + size, index))
    return prims.dynamic_slice(value, starts, prims.replaced(value.shape, axis, length))


@user_facing
def narrow(x: ArrayLike, /, axis: int, start: ArrayLike, length: int) -> Array:
    """`length` elements of one axis from `start`. A traced start is clamped so that they fit."""
    type, count, first = type_of(x), to_size(length), known(start)
    along = to_axis(axis, type.rank, "narrow")
    size = type.shape[along]
    if first is not None:
        given = int(to_size(first))
        low = given + size if given < 0 else given
        if not (fits(0, low) and fits(0, count) and fits(low + count, size)):
            raise IndexingError(
                f"narrow cannot take {count} elements from {given} in axis {along} of {type}"
            )
        start = given
    return _narrow(x, along, start, count)
