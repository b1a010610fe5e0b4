"""Reads an index expression into a plan, which is static, and the numbers that it runs with."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from hostler.dsl.numpy.arguments import known, known_for_size, type_of
from hostler.errors import ArgumentError, IndexingError, TraceError
from hostler.ir import dims, dtypes
from hostler.ir.constraints import fits
from hostler.ir.dims import Dim, Shape, Size
from hostler.ir.types import TensorType
from hostler.runtime.array import Array
from hostler.runtime.conversion import is_array_like
from hostler.tracing import values

Assumed = list[tuple[Size, Size]]


class Span(NamedTuple):
    """`extent` neighbours, of which every `step`th is taken: from the end if negative."""

    extent: Size
    step: int = 1


class Plan(NamedTuple):
    """How a key selects, apart from where its spans start and what its indices hold."""

    # The array's shape, with an axis of size 1 for each None and each bool scalar.
    shape: Shape
    # For each of those axes a span, or None where an index picks from it.
    spans: tuple[Span | None, ...]
    # Whether some index has axes, and how many axes of the result come before the indices'.
    gathers: bool
    position: int
    # Whether some index may be out of range.
    unchecked: bool
    # Pairs (small, large) of symbolic sizes that each call must check.
    assumed: tuple[tuple[Size, Size], ...]


def _slice_bound(bound: Any, size: Size, assumed: Assumed) -> Size:
    """The bound counted from the front, not yet cut to the axis."""
    if not isinstance(bound, int | Dim):
        if isinstance(bound, Array) and known(bound) is None:
            raise TraceError(
                f"a slice cannot end at a traced {bound._type}, since its length must be known",
                "hl.narrow(x, axis, start, length) takes a traced start",
            )
        number: Any = known(bound) if isinstance(bound, Array) else bound
        try:
            bound = operator.index(number)
        except TypeError:
            raise IndexingError(f"a slice takes integers, not {bound!r}") from None
    if isinstance(bound, int):
        return bound + size if bound < 0 else bound
    if dims.upper_bound(bound) <= 0:
        assumed.append((bound, -1))
        return bound + size
    assumed.append((0, bound))
    return bound


def span_of(item: slice, size: Size) -> tuple[Size, Span, Assumed]:
    """Where a slice starts in an axis, what it covers, and what that assumes of symbolic sizes.

    Int bounds are cut to the axis, as in Python. A symbolic bound is assumed to lie within it,
    so that `table[:n]` has the size n. So is a slice of one element, so that `x[-1:]` broadcasts.
    """
    assumed: Assumed = []
    step = 1 if item.step is None else int(values.to_size(item.step))
    if step == 0:
        raise ArgumentError("the step of a slice cannot be 0")
    first, last = (item.start, item.stop) if step > 0 else (item.stop, item.start)
    shift = int(step < 0)
    low = 0 if first is None else _slice_bound(first, size, assumed) + shift
    high = size if last is None else _slice_bound(last, size, assumed) + shift
    if type(low) is type(high) is type(size) is int:
        low, high = min(max(low, 0), size), min(high, size)
        extent = max(high - low, 0)
        return low, Span(extent, max(-extent, min(step, extent)) or 1), assumed
    for bound, pair in ((first, (0, low)), (last, (high, size))):
        if (isinstance(bound, Dim) or high - low == 1) and fits(*pair):
            assumed.append(pair)
    low = low if (0, low) in assumed else dims.max_size(low, 0)
    high = high if (high, size) in assumed else dims.min_size(high, size)
    if isinstance(first, Dim) and fits(low, high):
        return low, Span(high - low, step), [*assumed, (low, high)]
    return dims.min_size(low, size), Span(dims.max_size(high - low, 0), step), assumed


def _as_index(item: Any) -> Any:
    """An int or a size as it is, a slice, None or `...`, or else an integer or bool array."""
    if item is None or item is Ellipsis or type(item) in (int, slice, Dim):
        return item
    if isinstance(item, np.integer) or not (
        is_array_like(item) or isinstance(item, list | tuple | range)
    ):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise IndexingError(f"{item!r} is not an index", "use ints, slices, None, `...` and arrays")
    if not isinstance(item, Array):
        array = known(item)
        if array is None:
            item = Array(values.to_value(item))
        else:
            item = array if array.size or hasattr(item, "dtype") else array.astype(dtypes.int32)
    if item.dtype not in dtypes.BITS:
        raise IndexingError(f"an index is an integer or a bool, not {type_of(item)}")
    return item


def is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype == dtypes.bool_


def items_of(key: Any, x: TensorType) -> list[Any]:
    """The parts of a key, with a slice for each axis that it leaves out, then `...` after those."""
    items = [_as_index(item) for item in (key if isinstance(key, tuple) else [key])]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1:
        raise IndexingError("an index can have only one `...`")
    taken = sum(i.ndim if is_mask(i) else i is not None for i in items) - len(dots)
    if taken > x.rank:
        raise IndexingError(f"{taken} indices are too many for {x}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [*[slice(None)] * (x.rank - taken), Ellipsis]
    return items


def check_mask(mask: Any, x: TensorType, axis: int) -> None:
    """The standard also lets an axis of a mask be empty."""
    if any(own not in (0, size) for own, size in zip(mask.shape, x.shape[axis:], strict=False)):
        raise IndexingError(f"the mask {type_of(mask)} does not fit {x} from axis {axis}")


def check_in_range(index: Any, x: TensorType, axis: int, assumed: Assumed) -> bool:
    """Raises for an index that is known to be out of range. Returns whether that was checked."""
    if isinstance(index, int | Dim):
        ends = [index]
    elif (array := known(index)) is None:
        return False
    else:
        ends = [int(array.min()), int(array.max())] if array.size else []
    size = x.shape[axis]
    for end in ends:
        for needed in (end + 1, -end):
            if not fits(needed, size):
                raise IndexingError(f"the index {end} is out of range for axis {axis} of {x}")
            if isinstance(size - needed, Dim):
                assumed.append((needed, size))
    return True


def plan_for(items: list[Any], x: TensorType, check: bool) -> tuple[Plan, list[Any]]:
    """The plan, and for each of its axes the index, the start of the span, or None for all."""
    shape: list[Size] = []
    spans: list[Span | None] = []
    numbers: list[Any] = []
    assumed: Assumed = []
    axis, unchecked, places = 0, False, []
    for place, item in enumerate(items):
        if item is None:
            shape, spans, numbers = [*shape, 1], [*spans, Span(1)], [*numbers, None]
        elif type(item) is slice:
            start, span, needs = span_of(item, x.shape[axis])
            shape.append(x.shape[axis])
            spans.append(span)
            numbers.append(None if span.extent == x.shape[axis] else start)
            assumed += needs
            axis += 1
        elif item is not Ellipsis:
            if is_mask(item):
                check_mask(item, x, axis)
                mask = np.atleast_1d(known_for_size(item, "indexing by a mask", *_MASK_HINTS))
                indices, sizes, used = (
                    list(np.nonzero(mask)),
                    x.shape[axis : axis + item.ndim] or (1,),
                    item.ndim,
                )
            else:
                indices, sizes, used = [item], (x.shape[axis],), 1
                unchecked |= not (check and check_in_range(item, x, axis, assumed))
            places.append(place)
            shape += sizes
            spans += [None] * len(indices)
            numbers += indices
            axis += used
    # As in NumPy, the indices' axes come first if anything stands between two of the indices.
    together = bool(places) and places[-1] - places[0] == len(places) - 1
    position = spans.index(None) if together else 0
    gathers = any(getattr(number, "ndim", 0) for number in numbers)
    return Plan(tuple(shape), tuple(spans), gathers, position, unchecked, tuple(assumed)), numbers


_MASK_HINTS = (
    "keep the shape with hl.where(mask, x, other), or reduce with where=mask",
    "or fix the size with x[hl.nonzero(mask, size=n)]",
)
