"""Derivatives of reductions, sorts, scatters and triangular algebra."""

from __future__ import annotations

from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph, emit, inline
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.transforms import scatters
from hostler.transforms.batching import vectorize
from hostler.transforms.dependence import Flags
from hostler.transforms.derivatives.linear import read_back
from hostler.transforms.derivatives.tables import (
    EQUIVALENTS,
    PULLBACKS,
    TANGENTS,
    Tangents,
    Values,
)

EQUIVALENTS[ops.Map] = vectorize.map_at_once
EQUIVALENTS[ops.Reduce] = vectorize.reduce_by_pairs


@TANGENTS.rule(ops.Barrier)
def _barrier(op: ops.Op, xs: Values, ys: Values, ts: Tangents) -> Tangents:
    return ts


@EQUIVALENTS.rule(ops.ReduceProd)
def _reduce_prod(op: ops.ReduceProd, x: Value) -> Values:
    """As a tree of products, which needs no division and so is right where an element is zero."""
    wide = prims.convert(x, dtypes.accumulator(x.dtype))
    times = closed_graph(lambda a, b: [a * b], [wide.type.scalar] * 2)
    one = prims.constant(1, wide.dtype)
    (product,) = vectorize.reduce_by_pairs(ops.Reduce(op.axes, times), wide, one)
    return [prims.convert(product, x.dtype)]


@TANGENTS.rule(ops.ReduceMax, ops.ReduceMin)
def _reduce_extreme(op: ops.Fold, xs: Values, ys: Values, ts: Values) -> Tangents:
    """Ties share the derivative equally."""
    (x,), (y,), (t,) = xs, ys, ts
    wide = dtypes.accumulator(x.dtype)
    chosen = prims.equal(x, prims.spread(y, x.shape, op.axes))
    total = prims.reduce_sum(prims.convert(prims.select(chosen, t, 0), wide), op.axes)
    return [prims.convert(total / prims.reduce_sum(prims.convert(chosen, wide), op.axes), x.dtype)]


@EQUIVALENTS.rule(ops.Sort)
def _sort(op: ops.Sort, *operands: Value) -> Values:
    """Finds the order, then gathers by it."""
    fixed = [prims.stop_gradient(x) for x in operands]
    arrays, captures = fixed[: op.count], fixed[op.count :]

    def goes_before(a: Values, b: Values) -> Value:
        return inline(op.comparator, [*a[:-1], *b[:-1], *captures])[0]

    positions = prims.iota(arrays[0].shape, op.axis)
    *in_order, order = regions.sort([*arrays, positions], goes_before, op.axis, op.stable)
    return [
        prims.take_along(x, order, op.axis) if x.dtype in dtypes.INEXACT else done
        for x, done in zip(operands, in_order, strict=False)
    ]


@EQUIVALENTS.rule(ops.Scatter)
def _scatter(op: ops.Scatter, x: Value, updates: Value, *listed: Value) -> Values | None:
    starts = list(listed)
    overlaps = scatters.may_overlap(op, starts[0])
    if op.combine == "set" and overlaps:
        return [scatters.set_last_update(op, x, updates, *starts)]
    if op.combine == "mul":
        return [_scatter_product(op, x, updates, starts, overlaps)]
    if op.combine in ("min", "max"):
        return [_scatter_extreme(op, x, updates, starts)]
    return None


def _scatter_product(
    op: ops.Scatter, x: Value, updates: Value, starts: Values, overlaps: bool
) -> Value:
    def multiply(target: Value, factors: Value, *at: Value) -> Value:
        windows, _ = read_back(op, target, factors, list(at))
        return emit(ops.Scatter(op.axes, "set", unique=True), target, windows * factors, *at)

    if not overlaps:
        return multiply(x, updates, *starts)
    # One update at a time: dividing a factor out of the product would fail where it is zero.
    rows = [prims.flatten_axes(v, range(starts[0].rank)) for v in (updates, *starts)]
    return regions.scan(lambda c, row: ([multiply(*c, *row)], []), [x], rows, rows[0].shape[0])[0][
        0
    ]


def _scatter_extreme(op: ops.Scatter, x: Value, updates: Value, starts: Values) -> Value:
    """The extreme, with the derivative of the mean of the values that reach it."""
    best = emit(op, prims.stop_gradient(x), prims.stop_gradient(updates), *starts)
    windows, written = read_back(op, best, updates, starts)
    kept, taken = prims.equal(x, best), prims.equal(updates, windows) & written
    add = op.replace(combine="add")
    count = emit(add, prims.convert(kept, x.dtype), prims.convert(taken, x.dtype), *starts)
    total = emit(add, prims.select(kept, x, 0), prims.select(taken, updates, 0), *starts)
    mean = total / count
    return prims.select(prims.is_finite(mean), best + (mean - prims.stop_gradient(mean)), best)


@TANGENTS.rule(ops.Cholesky)
def _cholesky(op: ops.Cholesky, xs: Values, ys: Values, ts: Values) -> Tangents:
    """dL = L Φ(L⁻¹ dA L⁻ᴴ), where Φ keeps the lower triangle and half the diagonal."""
    factor, t = (v if op.lower else prims.adjoint(v) for v in (ys[0], ts[0]))
    size = factor.shape[-1]
    halved = prims.triangle(1 - 0.5 * prims.eye(size, size, t.dtype), lower=True)
    read = prims.triangle(t, lower=True) * halved
    inner = emit(ops.TriangularSolve(), factor, read + prims.adjoint(read))
    inner = emit(ops.TriangularSolve(left=False, transpose=True), prims.conj(factor), inner)
    change = factor @ (inner * halved)
    return [change if op.lower else prims.adjoint(change)]


def _read_part(op: ops.TriangularSolve, a: Value) -> Value:
    offset = 0 if not op.unit_diagonal else -1 if op.lower else 1
    return prims.triangle(a, op.lower, offset)


@TANGENTS.rule(ops.TriangularSolve)
def _triangular_solve(op: ops.TriangularSolve, xs: Values, ys: Values, ts: Tangents) -> Tangents:
    (da, db), (x,) = ts, ys
    if da is not None:
        da = prims.matrix_transpose(_read_part(op, da)) if op.transpose else _read_part(op, da)
        shift = da @ x if op.left else x @ da
        db = -shift if db is None else db - shift
    return [db and emit(op, xs[0], db)]


@PULLBACKS.rule(ops.TriangularSolve)
def _triangular_solve_back(
    op: ops.TriangularSolve, xs: Values, ys: Values, cts: Values, wanted: Flags
) -> Tangents:
    for_b = emit(op.replace(transpose=not op.transpose), xs[0], cts[0])
    if not wanted[0]:
        return [None, for_b]
    solution = prims.matrix_transpose(ys[0])
    outer = for_b @ solution if op.left else solution @ for_b
    return [-_read_part(op, prims.matrix_transpose(outer) if op.transpose else outer), for_b]
