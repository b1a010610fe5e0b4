"""Indexing ops written with simpler ones, for the transforms that share the need."""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir import build, dims, dtypes, ops
from hostler.ir.dims import Shape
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
    order = build.reshape(build.iota([dims.product(shape)], 0, dtype), shape)
    axes = range(len(points))
    nobody = build.full([x.shape[axis] for axis in op.axes], -1, dtype)
    last = build.take(build.put(nobody, axes, points, order, "max"), axes, points)
    points[0] = build.select(build.equal(last, order), points[0], -1)
    rest = [outer + axis for axis in range(x.rank) if axis not in op.axes]
    updates = build.transpose(updates, [*range(outer), *(outer + a for a in op.axes), *rest])
    return build.put(x, op.axes, points, updates, "set", unique=True)
