"""Layers that draw random numbers."""

from __future__ import annotations

from typing import Any

from hostler.dsl.nn.arguments import floats, to_fraction
from hostler.dsl.random.discrete import bernoulli
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_axes, to_value
from hostler.transforms.expand.activations import widened


@operation("key", "x")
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
        return prims.zeros(value.type)
    shape = [1 if axis in shared else size for axis, size in enumerate(value.shape)]
    scaled = prims.convert(widened(value) / (1 - rate), value.dtype)
    return prims.select(to_value(bernoulli(key, 1 - rate, shape)), scaled, 0)
