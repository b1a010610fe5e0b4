"""Ops that read or write at positions known only at run time."""

from __future__ import annotations

from hostler.errors import ShapeError
from hostler.ir import dtypes
from hostler.ir.constraints import fits
from hostler.ir.dims import Shape
from hostler.ir.ops.base import Axes, Op, Types, attributed
from hostler.ir.types import TensorType


def _check_window(op: Op, x: TensorType, window: Shape) -> None:
    op.check_one_per_axis(x, sizes=window)
    for axis, (size, limit) in enumerate(zip(window, x.shape, strict=True)):
        if not (fits(0, size) and fits(size, limit)):
            raise ShapeError(f"{op.name} cannot fit a window of {size} in axis {axis} of {x}")


def _check_starts(op: Op, x: TensorType, starts: Types) -> None:
    op.check_one_per_axis(x, starts=starts)
    for start in starts:
        op.check_dtype(start, dtypes.INDEX, "starts")
        op.check_same_dtype(starts[0], start)
        if start.rank:
            raise ShapeError(f"{op.name} takes scalar starts, not {start}")


@attributed
class DynamicSlice(Op):
    """A window of x, at one scalar start per axis. Starts are clamped so that the window fits."""

    sizes: Shape

    def result_types(self, x: TensorType, *starts: TensorType) -> Types:
        _check_starts(self, x, starts)
        _check_window(self, x, self.sizes)
        return (x.with_shape(self.sizes),)


class DynamicUpdate(Op):
    """x with a window replaced. Starts are clamped so that the window fits."""

    def result_types(self, x: TensorType, update: TensorType, *starts: TensorType) -> Types:
        self.check_same_dtype(x, update)
        _check_starts(self, x, starts)
        _check_window(self, x, update.shape)
        return (x,)


def _windows_shape(op: Op, x: TensorType, axes: Axes, sizes: Shape, indices: Types) -> Shape:
    """The shape of the indices, then that of one window: `sizes` on `axes`, whole elsewhere."""
    op.check_axes(axes, x)
    if not axes or not len(axes) == len(sizes) == len(indices):
        raise ShapeError(
            f"{op.name} needs one index array and one size for each of the axes {axes}"
        )
    op.check_dtype(indices[0], dtypes.INDEX, "indices")
    op.check_same_dtype(*indices)
    op.check_same_shape(*indices)
    window = list(x.shape)
    for axis, size in zip(axes, sizes, strict=True):
        window[axis] = size
        if size != 1 and not (fits(0, size) and fits(size, x.shape[axis])):
            raise ShapeError(f"{op.name} cannot fit a window of {size} in axis {axis} of {x}")
    return (*indices[0].shape, *window)


@attributed
class Gather(Op):
    """One window of x for each position of the index arrays, which give its starts on `axes`.

    The result has the indices' axes, then a window's. Starts are clamped so that the window
    fits. A window of 1 in an empty axis reads zeros.
    """

    axes: Axes
    sizes: Shape

    def result_types(self, x: TensorType, *indices: TensorType) -> Types:
        return (x.with_shape(_windows_shape(self, x, self.axes, self.sizes, indices)),)


@attributed
class Scatter(Op):
    """Combines windows, laid out as `Gather` gives them, into x. One that does not fit is dropped.

    Where "set" writes an element twice, the last update stays. `unique` promises that no two
    windows overlap.
    """

    axes: Axes
    combine: str
    unique: bool = False

    def window_sizes(self, updates: Shape, rank: int) -> Shape:
        return tuple(updates[axis - rank] for axis in self.axes)

    def result_types(self, x: TensorType, updates: TensorType, *indices: TensorType) -> Types:
        takes = {"set": dtypes.ALL, "add": dtypes.NUMBER, "mul": dtypes.NUMBER}
        self.check_choice("combiner", self.combine, (*takes, "min", "max"))
        self.check_dtype(x, takes.get(self.combine, dtypes.ORDERED))
        self.check_same_dtype(x, updates)
        self.check_axes(self.axes, x)
        if updates.rank < x.rank:
            raise ShapeError(f"scatter needs updates with a window of {x}, and got {updates}")
        sizes = self.window_sizes(updates.shape, x.rank)
        expected = x.with_shape(_windows_shape(self, x, self.axes, sizes, indices))
        if updates is not expected:
            raise ShapeError(f"scatter into {x} needs updates of {expected}, and got {updates}")
        return (x,)
