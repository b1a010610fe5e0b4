"""Layers that draw random numbers."""

from __future__ import annotations

from typing import Any

from hostler.dsl.array import ArrayLike
from hostler.dsl.nn.arguments import floats, to_fraction
from hostler.dsl.random import bernoulli
from hostler.dsl.staging import operation
from hostler.dsl.values import to_axes, to_value
from hostler.ir import build
from hostler.ir.graph import Value
from hostler.transforms.activations import widened


@operation
def dropout(
    key: ArrayLike, x: ArrayLike, rate: float = 0.5, *, training: bool = True, shared_axes: Any = ()
) -> Value:
    """Zeroes each element with probability `rate`, and divides the others by 1 - rate.

    Along `shared_axes` all elements have one fate. Without `training` it returns x.
    """
    (value,), rate = floats("dropout", x), to_fraction(rate, "the 'rate' of dropout")
    shared = to_axes(shared_axes, value.rank, "dropout")
    if not training or rate == 0:
        return value
    if rate == 1:
        return build.zeros(value.type)
    shape = [1 if axis in shared else size for axis, size in enumerate(value.shape)]
    scaled = build.convert(widened(value) / (1 - rate), value.dtype)
    return build.select(to_value(bernoulli(key, 1 - rate, shape)), scaled, 0)
