"""Ops that make arrays, or move their elements by a fixed plan."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hostler.errors import DTypeError, ShapeError
from hostler.ir import dims, dtypes
from hostler.ir.constraints import fits
from hostler.ir.dims import Shape, Size
from hostler.ir.dtypes import DType
from hostler.ir.ops.base import Axes, Op, Types, attributed
from hostler.ir.types import MAX_ELEMENTS, TensorType


@attributed
class Literal(Op):
    """A constant, held as its bytes in row-major order so that every bit counts."""

    type: TensorType
    data: bytes

    @staticmethod
    def of(array: np.ndarray[Any, Any]) -> Literal:
        return Literal(TensorType(array.shape, array.dtype), array.tobytes())

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.data, self.type.dtype).reshape(self.type.shape)

    def result_types(self) -> Types:
        if len(self.data) != self.type.size * self.type.dtype.itemsize:
            raise ShapeError(f"{len(self.data)} bytes do not fill a literal of type {self.type}")
        return (self.type,)


@attributed
class SizeValue(Op):
    """A symbolic size as an i64 scalar."""

    size: Size

    def result_types(self) -> Types:
        return (TensorType((), dtypes.int64),)


@attributed
class RequireSize(Op):
    """The operand, in a program that is only valid where `small <= large`."""

    small: Size
    large: Size

    def result_types(self, x: TensorType) -> Types:
        if not fits(self.small, self.large):
            raise ShapeError(f"the size {self.large} must be at least {self.small}")
        return (x,)


@attributed
class Iota(Op):
    """Each element is its own index along `axis`."""

    type: TensorType
    axis: int

    def result_types(self) -> Types:
        self.check_dtype(self.type, dtypes.NUMBER, "results")
        self.check_axes([self.axis], self.type)
        return (self.type,)


@attributed
class Broadcast(Op):
    """Operand axis i becomes result axis axes[i]. An axis of size 1 may take any size, even 0."""

    shape: Shape
    axes: Axes
    view = keeps_zeros = True

    def result_types(self, x: TensorType) -> Types:
        result = x.with_shape(self.shape)
        if x.rank or self.axes:
            self.check_one_per_axis(x, axes=self.axes)
            self.check_axes(self.axes, result)
            if sorted(self.axes) != list(self.axes):
                raise ShapeError(f"broadcast needs its axes in rising order, and got {self.axes}")
        for size, axis in zip(x.shape, self.axes, strict=True):
            if size != 1 and size != self.shape[axis]:
                raise ShapeError(
                    f"cannot broadcast {x} to {result}: {size} is neither 1 nor {self.shape[axis]}"
                )
        return (result,)


@attributed
class Bitcast(Op):
    """The same bits as another dtype. A narrower one adds a last axis, and a wider takes it."""

    dtype: DType
    flat = True

    def result_types(self, x: TensorType) -> Types:
        name = dtypes.NAMES[self.dtype]
        if dtypes.bool_ in (x.dtype, self.dtype):
            raise DTypeError(
                f"cannot bitcast {x} to {name}: bool has no fixed bit pattern",
                "use astype to convert the values",
            )
        old, new = x.dtype.itemsize, self.dtype.itemsize
        if new <= old:
            return (TensorType(x.shape if new == old else (*x.shape, old // new), self.dtype),)
        if x.shape[-1:] != (new // old,):
            raise ShapeError(f"cannot bitcast {x} to {name}: the last axis must be {new // old}")
        return (TensorType(x.shape[:-1], self.dtype),)


@attributed
class Reshape(Op):
    """The same elements, in row-major order, in another shape."""

    shape: Shape
    view = keeps_zeros = True

    def result_types(self, x: TensorType) -> Types:
        result = x.with_shape(self.shape)
        if result.size != x.size and not (fits(x.size, result.size) and fits(result.size, x.size)):
            raise ShapeError(
                f"cannot reshape {x} to {result}: {x.size} elements are not {result.size}"
            )
        return (result,)


@attributed
class Transpose(Op):
    """Result axis i is operand axis permutation[i]."""

    permutation: Axes
    view = keeps_zeros = True

    def result_types(self, x: TensorType) -> Types:
        if sorted(self.permutation) != list(range(x.rank)):
            raise ShapeError(f"{self.permutation} is not a permutation of the {x.rank} axes of {x}")
        return (x.with_shape([x.shape[axis] for axis in self.permutation]),)


@attributed
class Reverse(Op):
    axes: Axes

    def result_types(self, x: TensorType) -> Types:
        self.check_axes(self.axes, x)
        return (x,)


@attributed
class Slice(Op):
    """`x[start:stop:step]` on each axis, where 0 <= start <= stop <= size and step >= 1."""

    starts: Shape
    stops: Shape
    steps: Axes

    def result_types(self, x: TensorType) -> Types:
        self.check_one_per_axis(x, starts=self.starts, stops=self.stops, steps=self.steps)
        shape = []
        plan = zip(self.starts, self.stops, self.steps, x.shape, strict=True)
        for axis, (start, stop, step, size) in enumerate(plan):
            if not (step >= 1 and fits(0, start) and fits(start, stop) and fits(stop, size)):
                raise ShapeError(f"the slice {start}:{stop}:{step} does not fit axis {axis} of {x}")
            if step > MAX_ELEMENTS:
                raise ShapeError(f"the step of a slice is at most 2**48, not {step}")
            shape.append((stop - start + step - 1) // step)
        return (x.with_shape(shape),)


@attributed
class Concat(Op):
    axis: int

    def result_types(self, first: TensorType, *rest: TensorType) -> Types:
        self.check_axes([self.axis], first)
        self.check_same_dtype(first, *rest)
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for x in rest:
            others = x.shape[: self.axis], x.shape[self.axis + 1 :]
            if x.rank != first.rank or others != (before, after):
                raise ShapeError(
                    f"cannot join {first} and {x} along axis {self.axis}: their other axes differ"
                )
        total = sum(x.shape[self.axis] for x in (first, *rest))
        return (first.with_shape((*before, total, *after)),)


@attributed
class Pad(Op):
    """Puts a scalar between the elements, then before and after them. Negative edges cut."""

    low: Shape
    high: Shape
    interior: Axes

    def result_types(self, x: TensorType, fill: TensorType) -> Types:
        self.check_same_dtype(x, fill)
        self.check_one_per_axis(x, low=self.low, high=self.high, interior=self.interior)
        if fill.rank:
            raise ShapeError(f"pad fills with a scalar, not {fill}")
        shape, uncut = [], []
        for size, low, high, gap in zip(x.shape, self.low, self.high, self.interior, strict=True):
            shape.append(low + spread_size(size, gap) + high)
            if gap < 0 or not fits(0, shape[-1]):
                raise ShapeError(f"the padding {(low, high, gap)} does not fit size {size} of {x}")
            # XLA aborts on sizes that overflow, also in the array that it has before it cuts.
            parts = (low, high, spread_size(size, gap))
            uncut.append(max(sum(abs(part) for part in parts if isinstance(part, int)), 1))
        if max((math.prod(uncut), *self.interior)) > MAX_ELEMENTS:
            raise ShapeError(f"the padding of {x} is too large: it spans more than 2**48 elements")
        return (x.with_shape(shape),)


def spread_size(size: Size, gap: int) -> Size:
    """The length of `size` elements with `gap` more between each two."""
    return size + dims.max_size(size - 1, 0) * gap if gap else size


class Barrier(Op):
    """The operands, with no optimization across: what follows cannot reuse what came before."""

    def result_types(self, *operands: TensorType) -> Types:
        return operands


def axes_within(small: Shape, large: Shape) -> Axes | None:
    """Where the axes of one shape are in another, if that only has more axes of size 1."""
    kept: list[int] = []
    for axis, size in enumerate(large):
        if small[len(kept) : len(kept) + 1] == (size,):
            kept.append(axis)
        elif size != 1:
            return None
    return tuple(kept) if len(kept) == len(small) else None
