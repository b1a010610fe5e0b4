"""Guards the ops that other StableHLO runtimes crash on, refuse, or answer unlike XLA.

A guarded op is a composite whose body stays within what every runtime agrees on. At load,
`specialize.native` puts the op itself back, so XLA never pays for the guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostler.ir import dims, dtypes, ops
from hostler.ir.builder import emit, emit_all
from hostler.ir.dims import Dim
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Graph, Value
from hostler.ir.table import RuleTable
from hostler.transforms import scatters
from hostler.transforms.decompose.core import body_of
from hostler.transforms.rewrite import rewrite
from hostler.transforms.simplify import simplify

# (op, *operands) -> the list of results, or None where this use of the op is safe as it is.
GUARDS = RuleTable()


def guard(graph: Graph) -> Graph:
    return rewrite(graph, _guarded) if any(map(GUARDS.find, graph.op_classes)) else graph


def _guarded(op: ops.Op, operands: list[Value]) -> Sequence[Value] | None:
    rule = GUARDS.find(type(op))
    return rule(op, *operands) if rule else None


@GUARDS.rule(ops.Scatter)
def _scatter(op: ops.Scatter, x: Value, updates: Value, *indices: Value) -> list[Value]:
    if x.type.size == 0 or updates.type.size == 0:
        return [x]
    # Lowering keeps XLA from merging these two, and cannot see through a composite.
    x = emit(ops.Barrier(), x) if isinstance(x.op, ops.DynamicSlice) else x
    return with_body(op, _scatter_in_range, [x, updates, *indices])


@GUARDS.rule(ops.DotGeneral)
def _dot_general(op: ops.DotGeneral, x: Value, y: Value) -> list[Value] | None:
    """IREE's compiler divides by the size of an empty operand."""
    is_empty = x.type.size == 0 or y.type.size == 0
    return [prims.zeros(*op.result_types(x.type, y.type))] if is_empty else None


@GUARDS.rule(ops.Convert)
def _convert(op: ops.Convert, x: Value) -> list[Value] | None:
    saturates = x.dtype in dtypes.FLOAT and op.dtype in dtypes.INTEGER
    return with_body(op, _saturated, [x]) if saturates else None


@GUARDS.rule(ops.Pad)
def _pad(op: ops.Pad, x: Value, fill: Value) -> list[Value] | None:
    """IREE's compiler crashes on a complex fill."""
    return with_body(op, _by_parts, [x, fill]) if x.dtype in dtypes.COMPLEX else None


def _by_parts(op: ops.Op, *operands: Value) -> Value:
    return prims.make_complex(*(emit(op, *map(f, operands)) for f in (prims.real, prims.imag)))


@GUARDS.rule(ops.Reverse)
def _reverse(op: ops.Reverse, x: Value) -> list[Value] | None:
    """IREE refuses to reverse unsigned integers."""
    return with_body(op, _as_signed, [x]) if x.dtype in dtypes.UNSIGNED else None


def _as_signed(op: ops.Op, x: Value) -> Value:
    signed = prims.bitcast(x, dtypes.integer_of_width(x.dtype, signed=True))
    return prims.bitcast(emit(op, signed), x.dtype)


@GUARDS.rule(ops.Reshape)
def _reshape(op: ops.Reshape, x: Value) -> list[Value] | None:
    """`scatters.only_last` gathers integers, for which XLA drops the maximum again."""
    return _squeeze(op, [x]) if isinstance(x.op, ops.Gather) and x.dtype in dtypes.INDEX else None


@GUARDS.rule(ops.Sort)
def _sort(op: ops.Sort, *operands: Value) -> list[Value] | None:
    return emit_all(op, *map(_hidden_broadcast, operands)) if len(operands) == 2 else None


def _hidden_broadcast(x: Value) -> Value:
    """IREE's compiler crashes on a sort of two arrays, if one is a broadcast of an argument."""
    if not isinstance(x.op, ops.Broadcast):
        return x
    return with_body(ops.Convert(x.dtype), lambda _, y: emit(ops.Barrier(), y), [x])[0]


def with_body(op: ops.Op, body: Callable[..., Value], operands: Sequence[Value]) -> list[Value]:
    """Adds `op` as a composite, for which other runtimes run `body(op, *operands)`."""
    if any(map(_is_symbolic, op.attributes.values())):
        return [body(op, *operands)]
    return emit_all(_composite(op, body, tuple(regions.types_of(operands))), *operands)


def _is_symbolic(held: Any) -> bool:
    return any(map(_is_symbolic, held)) if isinstance(held, tuple) else isinstance(held, Dim)


@functools.lru_cache(maxsize=256)
def _composite(op: ops.Op, body: Callable[..., Value], types: ops.Types) -> ops.Composite:
    options = tuple(
        (name, dtypes.NAMES[held] if isinstance(held, np.dtype) else held)
        for name, held in op.attributes.items()
    )
    graph = simplify(body_of(lambda *operands: [body(op, *operands)], types))
    return ops.Composite(ops.NATIVE_PREFIX + op.name, 1, options, rewrite(graph, _squeeze))


def _squeeze(op: ops.Op, operands: list[Value]) -> list[Value] | None:
    """IREE cannot reshape to a symbolic size, but can take the maximum of one element."""
    if isinstance(op, ops.Reshape) and not (x := operands[0]).type.is_static:
        kept = ops.axes_within(op.shape, x.shape)
        if kept is not None and x.dtype in dtypes.ORDERED:
            return [prims.reduce_max(x, set(range(x.rank)) - set(kept))]
    return None


def _saturated(op: ops.Convert, x: Value) -> Value:
    """StableHLO leaves open what a float outside the integer's range gives."""
    x = prims.convert(x, dtypes.accumulator(x.dtype))
    low, high = dtypes.finite_range(op.dtype)
    # Both ends are exact, as one is 0 or a power of two, and so is the other.
    above, below = x >= float(high + 1), x < float(low)
    inside = emit(op, prims.select(above | below | prims.is_nan(x), 0, x))
    return prims.select(above, high, prims.select(below, low, inside))


def _scatter_in_range(op: ops.Scatter, x: Value, updates: Value, *starts: Value) -> Value:
    """Whole rows of the leading axes, and a write that changes nothing for each that is dropped.

    IREE takes few other forms, and writes outside the array where it should drop.
    """
    count, order = len(op.axes), [*op.axes, *(a for a in range(x.rank) if a not in op.axes)]
    points, rows = scatters.as_points(op, x, updates, starts)
    points = [prims.reshape(point, [point.type.size]) for point in points]
    rows = prims.flatten_axes(rows, range(rows.rank - (x.rank - count)))
    # Even an axis that turns out to be empty needs a row to name.
    room = [dims.max_size(1 - n, 0) if axis in op.axes else 0 for axis, n in enumerate(x.shape)]
    target = prims.transpose(prims.pad(x, (0,) * x.rank, tuple(room)), order)
    fit = points[0] >= 0
    if op.combine == "set":
        # It repeats the first write that is kept, or else rewrites the first row.
        total = rows.shape[0]
        first = prims.reduce_min(prims.select(fit, prims.iota([total], 0, dtypes.int64), total))
        first = prims.minimum(first, total)
        zero = prims.full([1], 0, points[0].dtype)
        spare = [prims.take(prims.concat([point, zero], 0), [0], [first]) for point in points]
        unchanged = prims.take(prims.concat([rows, target[(0,) * count][None]], 0), [0], [first])
    else:
        spare = [prims.constant(0, point.dtype) for point in points]
        unchanged = prims.constant(scatters.identity(op.combine, x.dtype), x.dtype)
    points = [prims.select(fit, *pair) for pair in zip(points, spare, strict=True)]
    rows = prims.select(prims.broadcast(fit, rows.shape, [0]), rows, unchanged)
    result = prims.put(target, range(count), points, rows, op.combine)
    result = prims.transpose(result, prims.inverse_permutation(order))
    return prims.slice_all(result, (0,) * x.rank, x.shape)
