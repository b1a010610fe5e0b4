"""The one order of every dtype, as integer keys.

NaN comes last, the two zeros are equal, and subnormal numbers keep their place, though a device
may take them for zero. Integers also sort quicker than floats.
"""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir import dtypes
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value


def order_key(x: Value) -> Value:
    """Integers that are in the same order as the real elements of x."""
    if x.dtype not in dtypes.FLOAT:
        return prims.convert(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    bits = prims.bitcast(prims.stop_gradient(x), dtypes.integer_of_width(x.dtype, signed=True))
    highest = dtypes.finite_range(bits.dtype)[1]
    magnitude = bits & highest
    return prims.select(prims.is_nan(x), highest, prims.select(bits < 0, -magnitude, magnitude))


def order_keys(x: Value) -> list[Value]:
    """The keys that order x, the weightiest first. A complex number goes by its real part first."""
    if x.dtype not in dtypes.COMPLEX:
        return [order_key(x)]
    return [order_key(part) for part in (prims.is_nan(x), prims.real(x), prims.imag(x))]


def sort_by(
    keys: Sequence[Value], riders: Sequence[Value], axis: int, stable: bool = True
) -> list[Value]:
    """The keys in ascending order, then the riders, moved with them."""

    def goes_before(a: list[Value], b: list[Value]) -> Value:
        before = a[len(keys) - 1] < b[len(keys) - 1]
        for n in reversed(range(len(keys) - 1)):
            before = (a[n] < b[n]) | (prims.equal(a[n], b[n]) & before)
        return before

    return regions.sort([*keys, *riders], goes_before, axis, stable)


def sort_along(x: Value, rider: Value, axis: int, descending: bool, stable: bool = True) -> Value:
    """The rider, in the order that sorts x."""
    keys = [~key if descending else key for key in order_keys(x)]
    return sort_by(keys, [rider], axis, stable)[-1]
