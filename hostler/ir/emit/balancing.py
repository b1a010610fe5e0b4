"""Diagonal similarities that make each row about as large as its column (Osborne, 1960).

QR steps make errors in proportion to a matrix's largest element, which this shrinks.
"""

from __future__ import annotations

import math

from hostler.ir import dtypes
from hostler.ir.emit import prims, regions
from hostler.ir.emit.matrices import exponent, largest_magnitude, like, power_of_two
from hostler.ir.emit.prims import absolute, equal, select
from hostler.ir.graph import Value

_MOST_SWEEPS = 100


def balanced(a: Value, wanted: Value) -> list[Value]:
    """D⁻¹ a D, and the diagonal of log₂ D. D is the identity unless the scalar `wanted` holds."""
    index, sizes = prims.iota(a.shape[-1:], 0), absolute(a)
    # A row or a column of zeros lets its partner shrink, down to the smallest element.
    least = prims.reduce_min(select(sizes > 0, sizes, largest_magnitude(a, [-2, -1])), [-2, -1])

    def even_out(k: Value, moved: Value, a: Value, logs: Value) -> list[Value]:
        tops = (prims.reduce_max(absolute(prims.get_row(a, k, axis)), -1) for axis in (-2, -1))
        row, column = (prims.sqrt(select(top > 0, top, least))[..., None] for top in tops)
        ratio = prims.maximum(row, column) / prims.minimum(row, column)
        step = select(equal(index, k), power_of_two(prims.minimum(ratio, 2.0**60)), 1)
        factors = select(row > column, step, 1 / step)
        scaled = a * like(factors, a)[..., None, :] * like(1 / factors, a)[..., None]
        a = select(equal(index[:, None], index), a, scaled)
        return [moved | prims.reduce_any(step > 1), a, logs + exponent(factors)]

    def sweep(count: Value, moved: Value, *state: Value) -> list[Value]:
        still = prims.zeros(moved.type)
        return [count + 1, *regions.for_loop(0, a.shape[-1], even_out, [still, *state])]

    def going(count: Value, moved: Value, *_: Value) -> Value:
        return moved & (count < _MOST_SWEEPS)

    logs = prims.full(a.shape[:-1], 0, least.dtype)
    return regions.while_loop(going, sweep, [prims.constant(0, dtypes.int32), wanted, a, logs])[2:]


def unbalanced(vectors: Value, logs: Value) -> Value:
    """D times the columns, each at a scale of its own, since D may span more than the dtype."""
    used, logs = prims.not_equal(vectors, 0), logs[..., None]
    top = prims.reduce_max(select(used, logs + exponent(absolute(vectors)), -math.inf), -2, True)
    return vectors * like(prims.power(2, select(used, logs - top, 0)), vectors)
