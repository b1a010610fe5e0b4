"""Shorthand for stacks of matrices, which factorizations and their derivatives share."""

from __future__ import annotations

import ml_dtypes

from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.graph import Value


def epsilon(x: Value) -> float:
    return float(ml_dtypes.finfo(x.dtype).eps)


def diagonal(a: Value) -> Value:
    """Of square matrices. A mask and a sum, which fuse where a gather would not."""
    return build.reduce_sum(
        build.select(build.eye(a.shape[-2], a.shape[-1], dtypes.bool_), a, 0), -1
    )


def identity_like(a: Value) -> Value:
    return build.broadcast_to(build.eye(a.shape[-2], a.shape[-1], a.dtype), a.shape)


def like(x: Value, other: Value) -> Value:
    """A real value in the dtype of one that may be complex."""
    return build.convert(x, other.dtype)


def squared_magnitude(x: Value) -> Value:
    return build.real(x * build.conj(x))


def largest_magnitude(x: Value, axes: int | list[int]) -> Value:
    """A scale to divide by, so that squares neither overflow nor vanish: 1 for all zeros."""
    largest = build.reduce_max(build.absolute(build.stop_gradient(x)), axes, keepdims=True)
    return build.select(largest <= 0, 1, largest)


def length(x: Value, axis: int) -> Value:
    """The Euclidean length along an axis, which is kept."""
    scale = largest_magnitude(x, axis)
    return scale * build.sqrt(build.reduce_sum(squared_magnitude(x / like(scale, x)), axis, True))


def phase(x: Value) -> Value:
    """x / |x|, and 1 at zero."""
    return build.select(build.equal(x, 0), 1, build.sign(x))


def take_rows(a: Value, order: Value) -> Value:
    batch = [build.iota(order.shape, axis) for axis in range(order.rank - 1)]
    return build.take(a, range(order.rank), [*batch, order])


def solve_with_lu(lu: Value, order: Value, b: Value, transpose: bool) -> Value:
    lower = ops.TriangularSolve(lower=True, transpose=transpose, unit_diagonal=True)
    upper = ops.TriangularSolve(lower=False, transpose=transpose)
    if not transpose:
        return emit(upper, lu, emit(lower, lu, take_rows(b, order)))
    rows = emit(lower, lu, emit(upper, lu, b))
    batch = [build.iota(order.shape, axis) for axis in range(order.rank - 1)]
    return build.put(build.zeros(b.type), range(order.rank), [*batch, order], rows, unique=True)
