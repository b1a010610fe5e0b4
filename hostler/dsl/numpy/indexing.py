"""`x[key]` and `x.at[key]`: NumPy's indexing, as slices where it can be and gathers elsewhere."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from hostler.dsl import values
from hostler.dsl.array import Array, ArrayLike
from hostler.dsl.numpy import keys
from hostler.dsl.numpy.arguments import check_choice, holds_kind, is_weak, known, require, type_of
from hostler.dsl.numpy.keys import Plan
from hostler.dsl.staging import operation, user_facing
from hostler.dsl.values import to_value
from hostler.ir import build, dims, dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.dims import Dim, Shape
from hostler.ir.dtypes import DType
from hostler.ir.errors import DTypeError, IndexingError, ShapeError
from hostler.ir.graph import Value

MODES = (None, "clip", "fill", "drop", "wrap", "raise")

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "set": lambda old, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "min": build.minimum,
    "max": build.maximum,
}
_ON_BOOLS = {"add": "max", "mul": "min"}


class _Selection:
    """A plan at work on one array: a block of neighbours, strides in that, then a gather."""

    def __init__(self, x: Value, plan: Plan, numbers: Sequence[Any], mode: str | None) -> None:
        self.plan, self.mode, self.type = plan, mode, x.type
        for small, large in plan.assumed:
            x = require(x, small, large)
        self.whole = build.reshape(x, plan.shape)
        self.axes = [axis for axis, span in enumerate(plan.spans) if span is None]
        self._checks: list[Value] = []
        self.indices = self._positions([numbers[axis] for axis in self.axes])
        # Where every index is in range, if that is in doubt.
        self.inside = functools.reduce(operator.and_, self._checks) if self._checks else None
        points = {} if plan.gathers else dict(zip(self.axes, self.indices, strict=True))
        self.starts: list[Any] = []
        self.extents: list[dims.Size] = []
        for axis, (span, number) in enumerate(zip(plan.spans, numbers, strict=True)):
            start = points.get(axis, 0) if span is None or number is None else number
            self.starts.append(to_value(start, dtypes.int64) if isinstance(start, Array) else start)
            self.extents.append(span.extent if span else 1 if points else plan.shape[axis])
        self.steps = [abs(span.step) if span else 1 for span in plan.spans]
        self.backward = [axis for axis, span in enumerate(plan.spans) if span and span.step < 0]
        if self.is_fixed:
            stops = tuple(map(operator.add, self.starts, self.extents))
            self.block = build.slice_all(self.whole, tuple(self.starts), stops)
        else:
            self.block = build.dynamic_slice(self._with_room(), self.starts, self.extents)
        turned = build.reverse(self.block, self.backward)
        self.window = build.slice_all(turned, (0,) * turned.rank, turned.shape, self.steps)

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(start, Value) for start in self.starts)

    def _with_room(self) -> Value:
        """The array, with a zero in each empty axis that an unchecked scalar picks from."""
        missing = [
            int(axis in self.axes and size == 0) for axis, size in enumerate(self.plan.shape)
        ]
        return (
            build.pad(self.whole, (0,) * len(missing), tuple(missing))
            if not self.plan.gathers
            else self.whole
        )

    def _positions(self, given: list[Any]) -> list[Any]:
        """The indices counted from the front, as `mode` has them."""
        positions = [
            self._position(index, self.plan.shape[axis])
            for axis, index in zip(self.axes, given, strict=True)
        ]
        if not self.plan.gathers:
            return positions
        arrays = build.as_indices(positions)
        try:
            return build.broadcast_together(*arrays)
        except ShapeError:
            shapes = " and ".join(str(index.shape) for index in arrays)
            raise IndexingError(f"indices of the shapes {shapes} do not broadcast") from None

    def _position(self, given: Any, size: dims.Size) -> Any:
        if isinstance(given, int | Dim) and self.mode in (None, "raise"):
            from_end = dims.upper_bound(given) < 0
            if from_end or dims.lower_bound(given) >= 0:
                return given + size if from_end else given
        (index,) = build.as_indices([to_value(given, dtypes.int64 if is_weak(given) else None)])
        if isinstance(size, int) and size >= 2**31:
            index = build.convert(index, dtypes.int64)
        if self.mode == "wrap":
            index = build.rem(index, dims.max_size(size, 1))
        index = build.select(index < 0, index + size, index)
        if self.mode == "clip":
            return build.clamp(index, 0, dims.max_size(size - 1, 0))
        if self.plan.unchecked:
            inside = (index >= 0) & (index < size)
            if self.mode == "raise":
                emit_all(
                    ops.Check(
                        f"an index is out of range for an axis of size {size} of {self.type}"
                    ),
                    inside,
                )
            else:
                self._checks.append(inside)
        return index

    @property
    def shape(self) -> Shape:
        """That of `x[key]`."""
        rest, position = ops.without_axes(self.window.shape, tuple(self.axes)), self.plan.position
        picked = self.indices[0].shape if self.plan.gathers else ()
        return (*rest[:position], *picked, *rest[position:])

    @property
    def _order(self) -> list[int]:
        """Takes the axes of a gather, where the indices' come first, to those of `x[key]`."""
        count, position = self.indices[0].rank, self.plan.position
        return [
            *range(count, count + position),
            *range(count),
            *range(count + position, len(self.shape)),
        ]

    def read(self, fill: Value | None) -> Value:
        if not self.plan.gathers:
            picked = build.squeeze(self.window, self.axes)
            return (
                picked
                if fill is None or self.inside is None
                else build.select(self.inside, picked, fill)
            )
        picked = build.take(self.window, self.axes, self.indices)
        if fill is not None and self.inside is not None:
            inside = build.broadcast_to(self.inside, self.indices[0].shape)
            picked = build.select(
                build.broadcast(inside, picked.shape, range(inside.rank)), picked, fill
            )
        return build.transpose(picked, self._order)

    def write(self, update: Value, combine: str, unique: bool) -> Value:
        update = _fitted(update, self.shape)
        if self.plan.gathers:
            update = build.transpose(update, build.inverse_permutation(self._order))
            window = build.put(self.window, self.axes, self.indices, update, combine, unique)
        else:
            window = _COMBINE[combine](self.window, build.reshape(update, self.window.shape))
            if self.inside is not None:
                window = build.select(self.inside, window, self.window)
        block = self._unstrided(window)
        if self.type.size == 0:
            block = self.whole
        elif block.shape != self.whole.shape:
            block = build.dynamic_update(self.whole, block, self.starts)
        return build.reshape(block, self.type.shape)

    def _unstrided(self, window: Value) -> Value:
        """The block, with the window's elements back in their places."""
        gaps = [step - 1 for step in self.steps]
        if not any(gaps):
            return build.reverse(window, self.backward)
        covered = map(ops.spread_size, window.shape, gaps)
        tails = tuple(map(operator.sub, self.extents, covered))

        def spread(x: Value) -> Value:
            return build.reverse(build.pad(x, (0,) * x.rank, tails, gaps), self.backward)

        return build.select(
            spread(build.full(window.shape, True, dtypes.bool_)), spread(window), self.block
        )


def _fitted(update: Value, shape: Shape) -> Value:
    """An update in its target's shape. As in NumPy, it may have more leading axes of size 1."""
    extra = max(update.rank - len(shape), 0)
    sizes = zip(update.shape[::-1], (*shape[::-1], *[1] * extra), strict=False)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(f"cannot write {update.type} to a selection of the shape {shape}")
    return build.broadcast_to(build.reshape(update, update.shape[extra:]), shape)


def _update_for(update: ArrayLike, dtype: DType, combine: str) -> Value:
    """Setting converts as NumPy's assignment does. Arithmetic must not round its operand first."""
    given = values.result_dtype(update)
    loses_imaginary = given in dtypes.COMPLEX and dtype not in dtypes.COMPLEX
    if loses_imaginary or (combine != "set" and not holds_kind(dtype, update)):
        raise DTypeError(
            f"an array of {dtypes.NAMES[dtype]} cannot take an update of {dtypes.NAMES[given]}",
            "convert one of them with astype",
        )
    return to_value(update, dtype)


def _default_fill(dtype: DType) -> Any:
    if dtype in dtypes.INEXACT:
        return math.nan
    return dtypes.finite_range(dtype)[0 if dtype in dtypes.SIGNED else 1]


@operation
def _read(
    x: ArrayLike, plan: Plan, numbers: Sequence[ArrayLike], mode: str | None, fill: ArrayLike | None
) -> Value:
    value = to_value(x)
    selection = _Selection(value, plan, numbers, mode)
    if mode not in ("fill", "drop"):
        return selection.read(None)
    return selection.read(
        to_value(_default_fill(value.dtype) if fill is None else fill, value.dtype)
    )


@operation
def _write(
    x: ArrayLike,
    plan: Plan,
    numbers: Sequence[ArrayLike],
    update: ArrayLike,
    combine: str,
    mode: str | None,
    unique: bool,
) -> Value:
    value = to_value(x)
    return _Selection(value, plan, numbers, mode).write(
        _update_for(update, value.dtype, combine), combine, unique
    )


@operation
def _write_where(
    x: ArrayLike, mask: ArrayLike, axis: int, update: ArrayLike, combine: str
) -> Value:
    """Writes an update that is the same all over the mask, which needs no count of it."""
    value, chosen = to_value(x), to_value(mask)
    before, after = value.shape[:axis], value.shape[axis + chosen.rank :]
    new = _fitted(_update_for(update, value.dtype, combine), (*before, 1, *after))
    new = build.reshape(new, (*before, *[1] * chosen.rank, *after))
    chosen = build.broadcast(chosen, value.shape, range(axis, axis + chosen.rank))
    old = build.select(chosen, value, 0) if combine == "mul" else value
    return build.select(chosen, _COMBINE[combine](old, new), value)


def _lone_mask(items: list[Any]) -> int | None:
    """The axis at which a mask starts, if the key takes all of each other axis."""
    parts = [item for item in items if item is not Ellipsis]
    whole = [type(item) is slice and item.start is item.stop is item.step is None for item in parts]
    if whole.count(False) != 1 or not keys.is_mask(parts[whole.index(False)]):
        return None
    return whole.index(False)


@user_facing
def get(
    x: ArrayLike, key: Any, mode: str | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """`x[key]`."""
    check_choice(mode, MODES, "the mode of an index")
    if mode is None and fill_value is not None:
        mode = "fill"
    type = type_of(x)
    plan, numbers = keys.plan_for(keys.items_of(key, type), type, mode in (None, "raise"))
    return _read(x, plan, numbers, mode, fill_value)


@user_facing
def update(
    x: ArrayLike,
    key: Any,
    new: ArrayLike,
    combine: str,
    mode: str | None = None,
    unique: bool = False,
) -> Array:
    """A copy of x, with `x[key]` combined with new values."""
    check_choice(mode, MODES, "the mode of an index")
    type = type_of(x)
    items = keys.items_of(key, type)
    if type.dtype == dtypes.bool_:
        combine = _ON_BOOLS.get(combine, combine)
    if isinstance(new, list | tuple) and combine == "set" and known(new) is not None:
        new = values.host_array(new, type.dtype)
    if (axis := _lone_mask(items)) is not None:
        mask = next(filter(keys.is_mask, items))
        keys.check_mask(mask, type, axis)
        after, sizes = type.rank - axis - mask.ndim, () if is_weak(new) else type_of(new).shape
        if len(sizes) <= after or sizes[-after - 1] == 1:
            return _write_where(x, mask, axis, new, combine)
        unique = True
    plan, numbers = keys.plan_for(items, type, mode in (None, "raise"))
    return _write(x, plan, numbers, new, combine, mode, bool(unique))


class Selected:
    """`x.at[key]`. Its methods return new arrays, and leave x as it is.

    An index that is known to be out of range is an error. A traced one is clamped by `get` and
    skipped by the others. `mode` chooses otherwise, for known indices too: "clip" clamps, "fill"
    or "drop" gives `fill_value` or skips, "wrap" counts around, and "raise" fails the call.
    `unique_indices` promises that no element is picked twice, which makes writing quicker.
    """

    __slots__ = ("_array", "_key")

    def __init__(self, array: Array, key: Any) -> None:
        self._array, self._key = array, key

    def get(self, *, mode: str | None = None, fill_value: ArrayLike | None = None) -> Array:
        """`x[key]`. The default fill is NaN, True, or the integer that is furthest from 0."""
        return get(self._array, self._key, mode, fill_value)

    def set(
        self, values: ArrayLike, *, mode: str | None = None, unique_indices: bool = False
    ) -> Array:
        """x with `x[key] = values`. Where an index repeats, the last value stays."""
        return update(self._array, self._key, values, "set", mode, unique_indices)

    def add(
        self, values: ArrayLike, *, mode: str | None = None, unique_indices: bool = False
    ) -> Array:
        """x with the values added. Where an index repeats, each of its values is."""
        return update(self._array, self._key, values, "add", mode, unique_indices)

    def multiply(
        self, values: ArrayLike, *, mode: str | None = None, unique_indices: bool = False
    ) -> Array:
        """x multiplied by the values. Where an index repeats, by each of its values."""
        return update(self._array, self._key, values, "mul", mode, unique_indices)

    def min(
        self, values: ArrayLike, *, mode: str | None = None, unique_indices: bool = False
    ) -> Array:
        """x with each selected element the smallest of itself and its values."""
        return update(self._array, self._key, values, "min", mode, unique_indices)

    def max(
        self, values: ArrayLike, *, mode: str | None = None, unique_indices: bool = False
    ) -> Array:
        """x with each selected element the largest of itself and its values."""
        return update(self._array, self._key, values, "max", mode, unique_indices)


class At:
    """`x.at`."""

    __slots__ = ("_array",)
    __iter__ = None

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Selected:
        return Selected(self._array, key)
