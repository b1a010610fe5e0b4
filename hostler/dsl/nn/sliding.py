"""The arguments that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hostler.errors import ArgumentError, ShapeError
from hostler.ir import dims, ops
from hostler.ir.dims import Size
from hostler.ir.types import TensorType
from hostler.tracing.values import to_int, to_size


def _one_per_axis(name: str, role: str, given: Any, count: int) -> Sequence[Any]:
    listed = given if isinstance(given, tuple | list) else [given] * count
    if len(listed) != count:
        raise ShapeError(f"{name} slides over {count} axes, and its {role!r} has {len(listed)}")
    return listed


def per_axis(name: str, role: str, given: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """One int for all the axes of space, or one for each."""
    listed = _one_per_axis(name, role, given, count)
    sizes = tuple(to_int(size, f"the {role!r} of {name}") for size in listed)
    if min(sizes) < least:
        raise ArgumentError(f"the {role!r} of {name} is at least {least}, not {given}")
    return sizes


def data_axes(name: str, x: TensorType, channels_last: bool) -> ops.Axes:
    """Where (batch, channel, *space) lie."""
    if x.rank < 3:
        layout = "[batch, *space, channels]" if channels_last else "[batch, channels, *space]"
        raise ShapeError(f"{name} takes 'x' as {layout}, not {x}")
    return (0, x.rank - 1, *range(1, x.rank - 1)) if channels_last else tuple(range(x.rank))


def to_padding(
    name: str, given: Any, space: Sequence[Size], reaches: Sequence[Size], strides: Sequence[int]
) -> ops.Padding:
    """An int, an int or a (before, after) pair for each axis, "valid" or "same"."""
    if isinstance(given, str):
        if given.lower() not in ("same", "valid"):
            raise ArgumentError(
                f"the 'padding' of {name} is 'same', 'valid' or sizes, not {given!r}"
            )
        listed = zip(space, reaches, strides, strict=True)
        totals = [dims.max_size(reach - 1 - (size - 1) % step, 0) for size, reach, step in listed]
        same = given.lower() == "same"
        return tuple((total // 2, total - total // 2) if same else (0, 0) for total in totals)
    pairs = []
    for ends in _one_per_axis(name, "padding", given, len(space)):
        if isinstance(ends, tuple | list) and len(ends) != 2:
            raise ShapeError(f"the 'padding' of an axis in {name} is (before, after), not {ends}")
        low, high = ends if isinstance(ends, tuple | list) else (ends, ends)
        pairs.append((to_size(low), to_size(high)))
    return tuple(pairs)


def check_fits(
    name: str, role: str, space: Sequence[Size], reaches: Sequence[Size], padding: ops.Padding
) -> None:
    for axis, (size, reach, (low, high)) in enumerate(zip(space, reaches, padding, strict=True)):
        if dims.upper_bound(size + low + high - reach) < 0:
            raise ShapeError(
                f"the {role!r} of {name} spans {reach} on axis {axis} of space, "
                f"and 'x' has only {size + low + high} with its padding"
            )
