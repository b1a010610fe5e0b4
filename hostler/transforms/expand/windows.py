"""Rewrites of convolution and pooling: their gradients' shapes, and windows that do not overlap."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from hostler.ir import dims, dtypes, ops
from hostler.ir.builder import emit, emit_all
from hostler.ir.dims import Shape, Size
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.ops.structure import spread_size
from hostler.ir.ops.windows import dilated
from hostler.ir.table import RuleTable
from hostler.transforms.expand.activations import widened

# Rows of `EXPANSIONS`.
FORMULAS = RuleTable()

# A tile with more elements than this is reduced. A smaller one is combined slice by slice.
MAX_UNROLLED_TILE = 16


def split_axis(x: Value, axis: int, outer: Size, inner: Size) -> Value:
    return prims.reshape(x, (*x.shape[:axis], outer, inner, *x.shape[axis + 1 :]))


def merge_axes(x: Value, axis: int) -> Value:
    """x with this axis and the next as one."""
    merged = x.shape[axis] * x.shape[axis + 1]
    return prims.reshape(x, (*x.shape[:axis], merged, *x.shape[axis + 2 :]))


def _move_groups(x: Value, groups: int, source: int, destination: int) -> Value:
    """One axis is `groups` runs. Lays those runs along another axis instead."""
    if groups == 1:
        return x
    runs = split_axis(x, source, groups, x.shape[source] // groups)
    return merge_axes(prims.move_axis(runs, source, destination), destination)


def _swapped(axes: ops.Axes) -> ops.Axes:
    return (axes[1], axes[0], *axes[2:])


def _spans(shape: Shape, axes: ops.Axes, dilation: Sequence[int]) -> list[Size]:
    return [ops.dilated(shape[axis], step) for axis, step in zip(axes[2:], dilation, strict=True)]


def _geometry(op: ops.Conv, x: Shape, w: Shape, y: Shape) -> list[tuple[Size, ...]]:
    """For each axis of space: the padding before it, and the spans of input, kernel and output."""
    spans = (
        _spans(x, op.input_axes, op.input_dilation),
        _spans(w, op.kernel_axes, op.kernel_dilation),
        _spans(y, op.output_axes, op.strides),
    )
    return list(zip((low for low, _ in op.padding), *spans, strict=True))


def conv_input_gradient(op: ops.Conv, ct: Value, w: Value, shape: Shape) -> Value:
    """The cotangent of an input of this shape, as one convolution."""
    groups = op.groups * op.batch_groups
    geometry = _geometry(op, shape, w.shape, ct.shape)
    back = op.replace(
        input_axes=op.output_axes,
        kernel_axes=_swapped(op.kernel_axes),
        output_axes=op.input_axes,
        strides=op.input_dilation,
        padding=tuple((reach - 1 - low, x + low - y) for low, x, reach, y in geometry),
        input_dilation=op.strides,
        groups=groups,
        batch_groups=1,
    )
    kernel = prims.reverse(_move_groups(w, groups, *op.kernel_axes[:2]), op.kernel_axes[2:])
    return _move_groups(emit(back, ct, kernel), op.batch_groups, *op.input_axes[1::-1])


def conv_kernel_gradient(op: ops.Conv, ct: Value, x: Value, shape: Shape) -> Value:
    """The cotangent of a kernel of this shape, as one convolution that sums over the batch."""
    geometry = _geometry(op, x.shape, shape, ct.shape)
    back = op.replace(
        input_axes=_swapped(op.input_axes),
        kernel_axes=_swapped(op.output_axes),
        output_axes=_swapped(op.kernel_axes),
        strides=op.kernel_dilation,
        padding=tuple((low, reach + y - 1 - span - low) for low, span, reach, y in geometry),
        kernel_dilation=op.strides,
        groups=op.batch_groups,
        batch_groups=op.groups,
    )
    return emit(back, x, ct)


def padded(
    x: Value, axes: ops.Axes, padding: ops.Padding, dilation: Sequence[int] = (), fill: Any = 0
) -> Value:
    ends, steps = dict(zip(axes, padding, strict=True)), dict(zip(axes, dilation, strict=False))
    low, high = zip(*(ends.get(axis, (0, 0)) for axis in range(x.rank)), strict=True)
    gaps = [steps.get(axis, 1) - 1 for axis in range(x.rank)]
    # A window's type rule takes a symbolic size to be above 0, and a pad's does not.
    excess = [
        spread_size(n, gap) - dilated(n, gap + 1) for n, gap in zip(x.shape, gaps, strict=True)
    ]
    return prims.pad(x, low, tuple(map(operator.sub, high, excess)), gaps, fill)


def is_fixed(padding: ops.Padding) -> bool:
    return all(isinstance(size, int) for ends in padding for size in ends)


def _with_one_axis_fewer(op: ops.Conv, x: Value, w: Value) -> Value:
    """XLA aborts on a GPU beyond three spatial axes.

    So the positions of the first one join the batch, and its window joins the channels.
    """
    (result,) = op.result_types(x.type, w.type)
    batch, outputs, positions, *space = (result.shape[axis] for axis in op.output_axes)
    x, w = prims.transpose(x, op.input_axes), prims.transpose(w, op.kernel_axes)
    grid = (positions, w.shape[2])
    starts = prims.iota(grid, 0) * op.strides[0] + prims.iota(grid, 1) * op.kernel_dilation[0]
    windows = prims.take(padded(x, (2,), op.padding[:1], op.input_dilation[:1]), [2], [starts])
    windows = prims.transpose(windows, (2, 0, 3, 1, *range(4, windows.rank)))
    folded = (x.shape[0] * positions, x.shape[1] * w.shape[2], *x.shape[3:])
    layouts = dict.fromkeys(("input_axes", "kernel_axes", "output_axes"), tuple(range(x.rank - 1)))
    steps = ("strides", "padding", "input_dilation", "kernel_dilation")
    smaller = op.replace(**layouts, **{name: getattr(op, name)[1:] for name in steps})
    kernel = prims.reshape(w, (outputs, w.shape[1] * w.shape[2], *w.shape[3:]))
    y = emit(smaller, prims.reshape(windows, folded), kernel)
    y = prims.move_axis(prims.reshape(y, (batch, positions, outputs, *space)), 1, 2)
    return prims.transpose(y, prims.inverse_permutation(op.output_axes))


@FORMULAS.rule(ops.Conv)
def _conv(op: ops.Conv, x: Value, w: Value) -> list[Value] | None:
    if x.type.size == 0 or w.type.size == 0:
        return [prims.zeros(*op.result_types(x.type, w.type))]
    if x.dtype.itemsize == 1:
        return [prims.convert(emit(op, widened(x), widened(w)), x.dtype)]
    if len(op.padding) > 3:
        return [_with_one_axis_fewer(op, x, w)]
    if is_fixed(op.padding):
        return None
    count = len(op.padding)
    plain = op.replace(padding=((0, 0),) * count, input_dilation=(1,) * count)
    return emit_all(plain, padded(x, op.input_axes[2:], op.padding, op.input_dilation), w)


def is_tiling(op: ops.Pool) -> bool:
    """Whether the windows lie side by side, from the first element on."""
    listed = zip(op.window, op.strides, op.dilation, op.padding, strict=True)
    return all(size == stride and gap == 1 and low == 0 for size, stride, gap, (low, _) in listed)


class Tiles:
    """Views an array with each pooled axis split in two: which window, and where in it."""

    def __init__(self, op: ops.Pool, x: Value) -> None:
        self.op, self.pooled = op, op.result_shape(x.type)
        self.inner = tuple(axis + 1 + before for before, axis in enumerate(op.axes))
        listed = zip(op.axes, op.window, strict=True)
        self._ends = tuple((0, self.pooled[axis] * size - x.shape[axis]) for axis, size in listed)
        shape = list(self.pooled)
        for axis, size in zip(self.inner, op.window, strict=True):
            shape.insert(axis, size)
        self.shape = tuple(shape)

    def of(self, x: Value, fill: Any = 0) -> Value:
        return prims.reshape(padded(x, self.op.axes, self._ends, fill=fill), self.shape)

    def each(self, tiled: Value) -> list[Value]:
        """For each place in a window, in order, the element there of every window."""
        parts = []
        for place in itertools.product(*map(range, self.op.window)):
            chosen = dict(zip(self.inner, place, strict=True))
            parts.append(tiled[tuple(chosen.get(a, slice(None)) for a in range(tiled.rank))])
        return parts

    @property
    def is_small(self) -> bool:
        return dims.product(self.op.window) <= MAX_UNROLLED_TILE

    def first_maximum(self, x: Value, peak: Value) -> Value:
        """Marks, in the tiled shape, the first element of each window that is its `peak`."""
        tiled = self.of(x, dtypes.full_range(x.dtype)[0])
        places, count = prims.flat_positions(self.shape, self.inner), dims.product(self.op.window)
        if self.is_small:
            first = prims.full(self.pooled, count - 1, places.dtype)
            for place, part in reversed(list(enumerate(self.each(tiled)[:-1]))):
                first = prims.select(prims.equal(part, peak) | prims.is_nan(part), place, first)
            # Or XLA would search a window again for each of its elements.
            first = emit(ops.Barrier(), first)
        else:
            best = prims.equal(tiled, prims.spread(peak, self.shape, self.inner))
            best = best | prims.is_nan(tiled)
            first = prims.reduce_min(prims.select(best, places, count), self.inner)
        return prims.equal(places, prims.spread(first, self.shape, self.inner))


@FORMULAS.rule(ops.PoolSum, ops.PoolMax)
def _pool(op: ops.Pool, x: Value) -> list[Value] | None:
    adds = isinstance(op, ops.PoolSum)
    if adds and dtypes.accumulator(x.dtype) != x.dtype:
        return [prims.convert(emit(op, widened(x)), x.dtype)]
    if not is_tiling(op):
        return None
    tiles = Tiles(op, x)
    tiled = tiles.of(x, 0 if adds else dtypes.full_range(x.dtype)[0])
    if tiles.is_small:
        combine = functools.partial(prims.binary, ops.Add() if adds else ops.Max())
        return [functools.reduce(combine, tiles.each(tiled))]
    return [(prims.reduce_sum if adds else prims.reduce_max)(tiled, tiles.inner)]
