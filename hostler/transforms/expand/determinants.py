"""Determinants and their derivatives, for matrices of any rank and scale."""

from __future__ import annotations

import functools
import math
import operator

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit, emit_all
from hostler.ir.emit import prims, regions
from hostler.ir.emit.matrices import (
    diagonal,
    exact_scale,
    exponent,
    identity_like,
    like,
    power_of_two,
)
from hostler.ir.emit.prims import absolute, equal, select
from hostler.ir.graph import Value
from hostler.ir.table import RuleTable

# Rows of `EXPANSIONS`.
FORMULAS = RuleTable()


def _is_ordinary(x: Value) -> Value:
    return prims.is_finite(absolute(x)) & prims.not_equal(x, 0)


def _log2(x: Value) -> tuple[Value, Value]:
    """The logarithms of magnitudes, as whole parts, which add up exactly, and the rest."""
    size = absolute(x)
    fraction = prims.log(select(_is_ordinary(x), size / power_of_two(size), 1)) * math.log2(math.e)
    return exponent(size), fraction


@FORMULAS.rule(ops.LuDeterminant)
def _determinant(op: ops.Op, a: Value, lu: Value, order: Value, odd: Value) -> list[Value]:
    pivots = diagonal(lu)
    product = prims.reduce_prod(pivots, -1)
    # A partial product may overflow or vanish where the whole one does not.
    size = prims.power(2, operator.add(*(prims.reduce_sum(part, -1) for part in _log2(pivots))))
    by_logs = prims.reduce_prod(prims.sign(pivots), -1) * like(size, a)
    product = select(_is_ordinary(product), product, by_logs)
    return [select(odd, -product, product)]


@FORMULAS.rule(ops.Cofactors)
def _cofactors(op: ops.Op, a: Value, *directions: Value) -> list[Value]:
    if directions or a.type.size == 0:
        return [_by_svd(a, *directions) if a.type.size != 0 else a]
    lu, order, odd = emit_all(ops.Lu(), a)
    determinant = emit(ops.LuDeterminant(), a, lu, order, odd)[..., None, None]
    inverse = emit(ops.LuSolve(transpose=True), a, lu, order, identity_like(a))
    quick = determinant * inverse
    sound = _is_ordinary(determinant) & prims.is_finite(absolute(quick))
    branches = [lambda: [select(sound, quick, _by_svd(a))], lambda: [quick]]
    return regions.cond(prims.reduce_all(sound), branches)


def _by_svd(a: Value, *directions: Value) -> Value:
    """The k-th derivative of the determinant, for k - 1 directions, with no small divisor.

    The determinant is affine in each singular value. So each of the k smallest can be replaced by
    plus and minus the largest of them, and the results of the 2**k matrices interpolated. That
    singular value then cancels: the determinant has it k times, and so have the k inverses.
    """
    count, size = len(directions) + 1, a.shape[-1]
    rows = exact_scale(a, -1)
    columns = exact_scale(a / like(rows, a), -2)

    def equilibrated(x: Value) -> Value:
        return x / like(rows, a) / like(columns, a)

    s, u, v = emit_all(ops.Svd(), equilibrated(a))
    from_end = (size - 1) - prims.iota([size], 0)
    small = from_end < count
    level = prims.reduce_max(select(small, s, 0), -1, keepdims=True)
    ratios = select(s > level, level / s, select(s < level, s / level, 1))
    # A leading axis runs over the choices of signs.
    choices = prims.iota((2**count, *s.shape), 0) >> prims.minimum(from_end, count)
    signs = like(1 - 2 * (choices & 1), s)
    weights = prims.reduce_prod(select(small, (signs + ratios) / 2, 1), -1, keepdims=True)
    inverse = like(select(small, signs, ratios), a)
    steps = [inverse[..., None] * (prims.adjoint(u) @ equilibrated(x) @ v) for x in directions]
    identity = prims.broadcast_to(identity_like(a), (2**count, *a.shape))
    found = _adjugate(identity, steps) * inverse[..., None, :]
    found = v @ prims.reduce_sum(like(weights, a)[..., None] * found, 0) @ prims.adjoint(u)

    unitary = u @ prims.adjoint(v)
    phase = emit(ops.LuDeterminant(), unitary, *emit_all(ops.Lu(), unitary))[..., None, None]
    whole, rest = (prims.reduce_sum(x, -1)[..., None, None] for x in _log2(select(small, 1, s)))
    for scales in (rows, columns):
        whole = whole + (prims.reduce_sum(exponent(scales), [-2, -1], True) - exponent(scales))
    cofactors = prims.matrix_transpose(found) * phase * like(prims.power(2, whole + rest), a)
    # A polynomial has no derivatives beyond its degree.
    vanishes = equal(prims.matrix_transpose(found), 0) | (
        prims.constant(size, dtypes.int64) < count
    )
    return select(vanishes, 0, cofactors)


def _adjugate(identity: Value, steps: list[Value]) -> Value:
    """The adjugate's derivative at the identity along all steps, from `a adj(a) = det(a) I`."""

    @functools.cache
    def along(chosen: frozenset[int]) -> Value:
        if not chosen:
            return identity
        terms = [steps[index] @ along(chosen - {index}) for index in sorted(chosen)]
        trace = prims.reduce_sum(diagonal(terms[0]), -1)[..., None, None]
        return functools.reduce(operator.sub, terms, trace * identity)

    return along(frozenset(range(len(steps))))
