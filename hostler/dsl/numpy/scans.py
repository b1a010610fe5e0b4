"""Running sums, products and extremes, scans by any associative function, and differences."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from hostler.dsl.numpy import formulas, indexing
from hostler.dsl.numpy.arguments import along, exactly
from hostler.dsl.numpy.reductions import summable
from hostler.errors import ArgumentError, ShapeError
from hostler.ir import dims, dtypes
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.ir.types import show_types
from hostler.runtime import trees
from hostler.runtime.array import Array, ArrayLike
from hostler.runtime.conversion import flatten_arrays, result_dtype
from hostler.tracing import values
from hostler.tracing.eager import operation, staged
from hostler.tracing.values import to_axis, to_size, to_value

Values = list[Value]
Combine = Callable[[Values, Values], Values]
# Gives the prefixes of an input that is small enough for another method, and None for any other.
Shortcut = Callable[[Values], Values | None]

# Up to this many additions, a running sum is one masked reduction, which compiles far quicker.
_MAX_MASKED_TERMS = 2**12


def prefixes(combine: Combine, xs: Values, axis: int, shortcut: Shortcut | None = None) -> Values:
    """Element i of the result is elements 0 to i, combined in order."""
    size = xs[0].shape[axis]
    return (
        _by_pairs(combine, xs, axis, shortcut)
        if isinstance(size, int)
        else _by_doubling(combine, xs, axis)
    )


def _by_pairs(combine: Combine, xs: Values, axis: int, shortcut: Shortcut | None) -> Values:
    """Scans the sums of neighbours, which gives every second prefix. Linear work, log depth."""
    size = int(xs[0].shape[axis])
    if size < 2:
        return xs
    if shortcut and (results := shortcut(xs)):
        return results

    def part(arrays: Values, start: int, stop: int, step: int = 1) -> Values:
        return [prims.slice_axis(x, axis, start, stop, step) for x in arrays]

    half = size // 2
    odd = _by_pairs(
        combine, combine(part(xs, 0, size - 1, 2), part(xs, 1, size, 2)), axis, shortcut
    )
    even = part(xs, 0, 1)
    if size > 2:
        later = combine(part(odd, 0, (size - 1) // 2), part(xs, 2, size, 2))
        even = [prims.concat(pair, axis) for pair in zip(even, later, strict=True)]
    results = []
    for x, first, second in zip(xs, even, odd, strict=True):
        pairs = prims.stack([prims.slice_axis(first, axis, 0, half), second], axis + 1)
        woven = prims.reshape(pairs, prims.replaced(x.shape, axis, 2 * half))
        results.append(
            prims.concat([woven, *part([first], half, half + 1)], axis) if size % 2 else woven
        )
    return results


def _by_doubling(combine: Combine, xs: Values, axis: int) -> Values:
    """A loop for a symbolic length, in which each pass doubles how far back a prefix reaches."""
    size = xs[0].shape[axis]

    def step(reach: Value, *arrays: Value) -> Values:
        def earlier(x: Value) -> Value:
            starts = prims.replaced((0,) * x.rank, axis, size - reach)
            return prims.dynamic_slice(prims.concat([x, x], axis), starts, x.shape)

        combined = combine([earlier(x) for x in arrays], list(arrays))
        done = [prims.iota(x.shape, axis, dtypes.int64) < reach for x in arrays]
        return [reach * 2, *map(prims.select, done, arrays, combined)]

    first = prims.constant(1, dtypes.int64)
    return regions.while_loop(lambda reach, *_: reach < size, step, [first, *xs], checkpoints=8)[1:]


def running(combine: Callable[[Value, Value], Value], x: Value, axis: int) -> Value:
    (result,) = prefixes(lambda a, b: [combine(a[0], b[0])], [formulas.widened(x)], axis)
    return prims.convert(result, x.dtype)


def running_sum(x: Value, axis: int) -> Value:
    if x.dtype == dtypes.bool_:
        return running(operator.or_, x, axis)

    def at_once(xs: Values) -> Values | None:
        shape = (*xs[0].shape[: axis + 1], *xs[0].shape[axis:])
        if not dims.always_at_most(dims.product(shape), _MAX_MASKED_TERMS):
            return None
        reached = prims.iota(shape, axis + 1) <= prims.iota(shape, axis)
        return [
            prims.reduce_sum(prims.select(reached, prims.spread(xs[0], shape, axis), 0), axis + 1)
        ]

    (sums,) = prefixes(lambda a, b: [a[0] + b[0]], [formulas.widened(x)], axis, at_once)
    return prims.convert(sums, x.dtype)


@staged
def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """Every prefix of a tree of arrays along an axis, combined by an associative `fn(a, b)`.

    `fn` gets many elements at once, along that axis. With `reverse` the scan starts at the end,
    and `a` holds the elements nearer to that.
    """
    leaves, structure = flatten_arrays(elems, "the input of associative_scan")
    xs = [to_value(leaf) for leaf in leaves]
    positions = {(to_axis(axis, x.rank, "associative_scan"), x.shape[axis]) for x in xs}
    if len(positions) != 1:
        raise ShapeError(
            f"associative_scan needs one length along axis {axis}, "
            f"and got {show_types(regions.types_of(xs))}"
        )
    position = positions.pop()[0]

    def combine(a: Values, b: Values) -> Values:
        result = fn(structure.unflatten(map(Array, a)), structure.unflatten(map(Array, b)))
        given, found = flatten_arrays(result, "the result of the scanned function")
        ys = [values.weak_as(y, x.dtype) for y, x in zip(given, a, strict=False)]
        if found != structure or regions.types_of(ys) != regions.types_of(a):
            raise ShapeError(
                "the function of associative_scan must return what it takes, "
                f"{trees.describe(structure, regions.types_of(a))}, "
                f"not {trees.describe(found, [to_value(y).type for y in given])}"
            )
        return ys

    turned = [position] if reverse else []
    ys = prefixes(combine, [prims.reverse(x, turned) for x in xs], position)
    return structure.unflatten(Array(prims.reverse(y, turned)) for y in ys)


def _standard_axis(x: Value, axis: int | None, name: str) -> tuple[Value, int]:
    if axis is None and x.rank > 1:
        raise ArgumentError(f"{name} needs an axis for {x.type}, which has several")
    return along(x, axis, name)


@operation("x")
def cumulative_sum(
    x: ArrayLike, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Value:
    """The running sum, in the dtype that `sum` would use. `include_initial` puts a 0 first."""
    value, position = _standard_axis(summable(x, dtype), axis, "cumulative_sum")
    return prims.pad_axis(running_sum(value, position), position, int(include_initial), 0)


@operation("x")
def cumulative_prod(
    x: ArrayLike, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Value:
    """The running product, in the dtype that `prod` would use. `include_initial` puts a 1 first."""
    value, position = _standard_axis(summable(x, dtype), axis, "cumulative_prod")
    products = running(
        operator.and_ if value.dtype == dtypes.bool_ else operator.mul, value, position
    )
    return prims.pad_axis(products, position, int(include_initial), 0, 1)


@operation("x")
def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    """`cumulative_sum`, of x flattened if there is no axis."""
    return cumulative_sum(*along(to_value(x), axis, "cumsum"), dtype)


@operation("x")
def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    """`cumulative_prod`, of x flattened if there is no axis."""
    return cumulative_prod(*along(to_value(x), axis, "cumprod"), dtype)


def _running_extreme(name: str, x: ArrayLike, axis: int, reverse: bool) -> Value:
    value, position = along(to_value(x), axis, name)
    formulas.check_real(name, value)

    # A choice, unlike `maximum`, gives a tie's gradient to one element however the scan is grouped.
    def pick(a: Value, b: Value) -> Value:
        return prims.select((a > b if name == "cummax" else a < b) | prims.is_nan(a), a, b)

    turned = [position] if reverse else []
    return prims.reverse(running(pick, prims.reverse(value, turned), position), turned)


@operation("x")
def cummax(x: ArrayLike, /, axis: int = 0, reverse: bool = False) -> Value:
    """The running maximum. The gradient of a tie goes to the element met last."""
    return _running_extreme("cummax", x, axis, reverse)


@operation("x")
def cummin(x: ArrayLike, /, axis: int = 0, reverse: bool = False) -> Value:
    """The running minimum. The gradient of a tie goes to the element met last."""
    return _running_extreme("cummin", x, axis, reverse)


@operation("x", "prepend", "append")
def diff(
    x: ArrayLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Value:
    """The differences of neighbours along an axis, taken n times. Bools give where they change."""
    value = to_value(x)
    position, times = to_axis(axis, value.rank, "diff"), int(to_size(n))
    if times < 0:
        raise ArgumentError(f"diff cannot be taken {times} times")
    edge = prims.replaced(value.shape, position, 1)
    given = [part for part in (prepend, x, append) if part is not None]
    parts = exactly(*given)
    value = prims.concat(
        [part if part.rank else prims.broadcast_to(part, edge) for part in parts], position
    )
    before = [slice(None)] * position
    for _ in range(times):
        if value.shape[position] == 0:
            break
        later, earlier = (
            to_value(indexing.get(value, (*before, part))) for part in (slice(1, None), slice(-1))
        )
        value = later ^ earlier if value.dtype == dtypes.bool_ else later - earlier
    return prims.convert(value, result_dtype(*given))
