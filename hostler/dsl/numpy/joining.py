"""Functions that join arrays, and that split one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from hostler.dsl.numpy.arguments import flattened, has_items, require
from hostler.dsl.numpy.keys import span_of
from hostler.dsl.numpy.manipulation import with_rank
from hostler.errors import ShapeError
from hostler.ir import dims
from hostler.ir.builder import describe_origins
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import Array, ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import promote, to_axis, to_shape, to_size, to_value


def _parts(arrays: Sequence[ArrayLike], name: str) -> list[Value]:
    if not (listed := list(arrays)):
        raise ShapeError(f"{name} needs at least one array")
    return promote(*listed)


@operation(lists="arrays")
def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Value:
    """The arrays, joined along an axis. With None they are flattened first."""
    parts = _parts(arrays, "concat")
    if axis is None:
        return prims.concat([flattened(part) for part in parts], 0)
    return prims.concat(parts, to_axis(axis, parts[0].rank, "concat"))


@operation(lists="arrays")
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Value:
    """The arrays, joined along a new axis."""
    first, *rest = parts = _parts(arrays, "stack")
    for other in rest:
        if other.shape != first.shape:
            message = f"stack needs one shape, and got {first.type} and {other.type}"
            raise ShapeError(message, *describe_origins([first, other]))
    return prims.stack(parts, to_axis(axis, first.rank + 1, "stack"))


@operation(lists="arrays")
def vstack(arrays: Sequence[ArrayLike], /) -> Value:
    """The arrays, joined along the first axis, with vectors as rows."""
    return prims.concat([with_rank(part, 2) for part in _parts(arrays, "vstack")], 0)


@operation(lists="arrays")
def hstack(arrays: Sequence[ArrayLike], /) -> Value:
    """The arrays, joined along the second axis. Vectors are joined end to end."""
    parts = [with_rank(part, 1) for part in _parts(arrays, "hstack")]
    return prims.concat(parts, min(parts[0].rank - 1, 1))


@operation(lists="arrays")
def column_stack(arrays: Sequence[ArrayLike], /) -> Value:
    """The arrays, joined along the second axis, with vectors as columns."""
    parts = _parts(arrays, "column_stack")
    return prims.concat([x if x.rank > 1 else prims.reshape(x, (x.type.size, 1)) for x in parts], 1)


def append(x: ArrayLike, /, values: ArrayLike, axis: int | None = None) -> Array:
    """`concat([x, values], axis)`."""
    return concat([x, values], axis)


@operation("x")
def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Value, ...]:
    """The slices of x along an axis, each without that axis."""
    value = to_value(x)
    along = to_axis(axis, value.rank, "unstack")
    rows = range(value.shape[along])
    return tuple(prims.squeeze(prims.slice_axis(value, along, n, n + 1), along) for n in rows)


def _split(x: ArrayLike, places: Any, axis: int, evenly: bool) -> list[Value]:
    value = to_value(x)
    along = to_axis(axis, value.rank, "split")
    size = value.shape[along]
    if has_items(places):
        cuts = [None, *to_shape(places), None]
    else:
        count = int(to_size(places))
        if count < 1 or (evenly and isinstance(size, int) and size % count):
            raise ShapeError(f"cannot split axis {along} of {value.type} into {count} equal parts")
        extra = 0 if evenly else size % count
        value = require(value, size, size // count * count + extra)
        cuts = [n * (size // count) + dims.min_size(n, extra) for n in range(count + 1)]
        return [prims.slice_axis(value, along, *ends) for ends in itertools.pairwise(cuts)]  # type: ignore[arg-type]
    parts = []
    for ends in itertools.pairwise(cuts):
        start, span, assumed = span_of(slice(*ends), size)
        for small, large in assumed:
            value = require(value, small, large)
        parts.append(prims.slice_axis(value, along, start, start + span.extent))
    return parts


@operation("x")
def split(x: ArrayLike, /, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """x cut into a number of equal parts, or cut at a list of positions."""
    return _split(x, indices_or_sections, axis, evenly=True)


@operation("x")
def array_split(x: ArrayLike, /, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """As `split`, but the first parts may be one longer than the rest."""
    return _split(x, indices_or_sections, axis, evenly=False)
