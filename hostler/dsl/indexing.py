"""`x[key]`, for ints, slices, None and `...`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from hostler.dsl.array import Array, ArrayLike
from hostler.dsl.staging import operation, user_facing
from hostler.dsl.values import to_value
from hostler.ir import build, dtypes
from hostler.ir.errors import IndexingError
from hostler.ir.graph import Value


@operation
def _window(x: ArrayLike, starts: Sequence[ArrayLike], spans: Any, steps: Any, shape: Any) -> Value:
    value = to_value(x)
    if all(isinstance(start, int) for start in starts):
        stops = tuple(start + span for start, span in zip(starts, spans, strict=True))  # type: ignore[operator]
        value = build.slice_all(value, tuple(starts), stops)  # type: ignore[arg-type]
    else:
        value = build.dynamic_slice(value, [to_value(s, dtypes.int64) for s in starts], spans)
    value = build.reverse(value, [axis for axis, step in enumerate(steps) if step < 0])
    return build.reshape(
        build.slice_all(value, (0,) * value.rank, value.shape, list(map(abs, steps))), shape
    )


@user_facing
def getitem(x: Array, key: Any) -> Array:
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    at = [item is Ellipsis for item in items].index(True)
    taken = sum(item is not None for item in items) - 1
    if taken > x.ndim:
        raise IndexingError(f"{taken} indices are too many for {x._type}")
    items[at : at + 1] = [slice(None)] * (x.ndim - taken)
    starts: list[Any] = []
    spans, steps, shape = [], [], []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(starts)]
        if isinstance(item, slice):
            picked = range(size)[item]
            starts.append(min(picked[0], picked[-1]) if picked else 0)
            spans.append(abs(picked[-1] - picked[0]) + 1 if picked else 0)
            steps.append(picked.step)
            shape.append(len(picked))
            continue
        if isinstance(item, Array) and item._placed is None:
            index = to_value(item, dtypes.int64)
            starts.append(build.select(index < 0, index + size, index))
        elif -size <= operator.index(item) < size:
            starts.append(operator.index(item) % size)
        else:
            raise IndexingError(
                f"the index {item} is out of range for axis {len(starts)} of {x._type}"
            )
        spans.append(1)
        steps.append(1)
    return _window(x, starts, spans, steps, shape)
