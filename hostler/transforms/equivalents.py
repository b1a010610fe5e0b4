"""Indexing ops written with simpler ones, for the transforms that share the need."""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir import build, dims, dtypes, ops
from hostler.ir.dims import Shape, Size
from hostler.ir.graph import Value


def clamp_starts(
    shape: Shape, axes: ops.Axes, sizes: Shape, starts: Sequence[Value]
) -> list[Value]:
    """The starts that a gather or a dynamic slice really uses."""
    listed = zip(axes, sizes, starts, strict=True)
    return [build.clamp(start, 0, dims.max_size(shape[a] - size, 0)) for a, size, start in listed]


def windows_fit(shape: Shape, axes: ops.Axes, sizes: Shape, starts: Sequence[Value]) -> Value:
    """Which windows a scatter keeps."""
    fit = build.full(starts[0].shape, True, dtypes.bool_)
    for axis, size, start in zip(axes, sizes, starts, strict=True):
        fit = fit & (start >= 0) & (start <= shape[axis] - size)
    return fit


def may_overlap(op: ops.Scatter, indices: Value) -> bool:
    return not op.unique and not dims.always_at_most(indices.type.size, 1)


def only_last(points: Sequence[Value], sizes: Sequence[Size]) -> list[Value]:
    """Coordinates in an array of `sizes`, with each that occurs again later put out of range."""
    shape, dtype, count = points[0].shape, points[0].dtype, points[0].type.size
    if dims.always_at_most(count * count, dims.product(sizes)):
        # Few points in a large array, as in a loop, must not cost as much as the array.
        again = build.iota((count, count), 1) > build.iota((count, count), 0)
        for point in points:
            flat = build.reshape(point, [count])
            again = again & build.equal(flat[:, None], flat)
        is_last = ~build.reshape(build.reduce_any(again, 1), shape)
    else:
        order, axes = build.reshape(build.iota([count], 0, dtype), shape), range(len(points))
        last = build.put(build.full(sizes, -1, dtype), axes, points, order, "max")
        is_last = build.equal(build.take(last, axes, points), order)
    return [build.select(is_last, points[0], -1), *points[1:]]


def set_last_update(op: ops.Scatter, x: Value, updates: Value, *starts: Value) -> Value:
    """A "set" scatter in which each element has one writer, the last, on any device."""
    sizes, outer = op.window_sizes(updates.shape, x.rank), starts[0].rank
    shape, dtype = (*starts[0].shape, *sizes), starts[0].dtype

    def per_element(value: Value) -> Value:
        return build.broadcast(value, shape, range(outer))

    fit = per_element(windows_fit(x.shape, op.axes, sizes, starts))
    points = [
        build.select(fit, per_element(start) + build.iota(shape, outer + number, dtype), -1)
        for number, start in enumerate(starts)
    ]
    points = only_last(points, [x.shape[axis] for axis in op.axes])
    rest = [outer + axis for axis in range(x.rank) if axis not in op.axes]
    updates = build.transpose(updates, [*range(outer), *(outer + a for a in op.axes), *rest])
    return build.put(x, op.axes, points, updates, "set", unique=True)
