"""The eigenvectors of a general matrix: balancing, Hessenberg form, QR steps, back substitution."""

from __future__ import annotations

import math

from hostler.ir import dims, dtypes, ops
from hostler.ir.emit import prims, regions
from hostler.ir.emit.balancing import balanced, unbalanced
from hostler.ir.emit.matrices import (
    diagonal,
    epsilon,
    largest_magnitude,
    length,
    like,
)
from hostler.ir.emit.prims import absolute, conj, equal, get_row, select
from hostler.ir.graph import Value
from hostler.transforms.decompose.factorizations import Values, for_each_matrix, reflect, reflector

_MOST_STEPS_PER_VALUE = 60


def _hessenberg(a: Value) -> Values:
    """H and the unitary Z with a = Z H Zᴴ."""

    def step(k: Value, h: Value, z: Value) -> Values:
        v, tau = reflector(get_row(h, k, 1), k + 1)

        def from_right(x: Value) -> Value:
            return prims.adjoint(reflect(v, conj(tau), prims.adjoint(x)))

        return [from_right(reflect(v, conj(tau), h)), from_right(z)]

    size = a.shape[0]
    h, z = regions.for_loop(
        0, dims.max_size(size - 2, 0), step, [a, prims.eye(size, size, a.dtype)]
    )
    return [prims.triangle(h, lower=False, offset=-1), z]


def _active_block(count: Value, h: Value) -> Values:
    """The first and last row of the lowest block whose subdiagonal is not yet negligible."""
    index, sizes = prims.iota([h.shape[0] - 1], 0) + 1, absolute(diagonal(h))
    # Small beside its neighbours, which keeps small eigenvalues. If that is slow, small beside 1.
    late = count > _MOST_STEPS_PER_VALUE // 2 * h.shape[0]
    least = select(late, prims.constant(0.25, sizes.dtype), epsilon(h) ** 2)
    floor = epsilon(h) * prims.maximum(sizes[1:] + sizes[:-1], least)
    coupled = absolute(diagonal(h[1:, :-1])) > floor
    last = prims.reduce_max(select(coupled, index, 0))
    return [prims.reduce_max(select(~coupled & (index < last), index, 0)), last]


def _shift(count: Value, corner: Value) -> Value:
    """The corner's eigenvalue nearer its last element. Every tenth is off, to break cycles."""
    scale = like(largest_magnitude(corner, [0, 1]), corner)
    corner = corner / scale
    half, product = (corner[0, 0] - corner[1, 1]) / 2, corner[0, 1] * corner[1, 0]
    root = prims.sqrt(half * half + product)
    far = select(absolute(half + root) > absolute(half - root), half + root, half - root)
    nearer = corner[1, 1] - select(equal(far, 0), 0, product / far)
    return scale[0, 0] * select(
        equal(prims.rem(count, 10), 9),
        nearer + like(absolute(corner[1, 0]), far) * (0.6 + 0.4j),
        nearer,
    )


def _qr_step(count: Value, first: Value, last: Value, h: Value, z: Value) -> Values:
    size = h.shape[0]
    shift = _shift(count, prims.dynamic_slice(h, [last - 1, last - 1], (2, 2)))

    def chase(k: Value, h: Value, z: Value) -> Values:
        starts = equal(k, first)
        pair = prims.dynamic_slice(h, [k, select(starts, k, k - 1)], (2, 1))[:, 0]
        pair = pair - select(starts & equal(prims.iota([2], 0), 0), shift, 0)
        radius = length(pair, 0)[0]
        x, y = (select(equal(radius, 0), 1 - i, pair[i] / like(radius, pair)) for i in range(2))
        turn = prims.stack([prims.stack([conj(x), conj(y)]), prims.stack([-y, x])])
        h = prims.dynamic_update(h, turn @ prims.dynamic_slice(h, [k, 0], (2, size)), [k, 0])
        return [
            prims.dynamic_update(
                m, prims.dynamic_slice(m, [0, k], (size, 2)) @ prims.adjoint(turn), [0, k]
            )
            for m in (h, z)
        ]

    h, z = regions.for_loop(first, last, chase, [h, z])
    h = prims.triangle(h, lower=False, offset=-1)
    return [count + 1, *_active_block(count, h), h, z]


def _triangular_eigenvectors(t: Value) -> Value:
    size, eigenvalues = t.shape[0], diagonal(t)
    index = prims.iota([size], 0)
    floor = epsilon(t) * prims.maximum(absolute(eigenvalues), epsilon(t) ** 2)

    def substitute(step: Value, x: Value) -> Values:
        i = (size - 1) - step
        gaps = eigenvalues - get_row(eigenvalues, i)
        gaps = select(absolute(gaps) < floor, like(floor, gaps), gaps)
        row = select(index > i, (get_row(t, i)[None] @ x)[0] / gaps, get_row(x, i))
        x = prims.set_row(x, i, row)
        return [x / like(largest_magnitude(x, 0), x)]

    return regions.for_loop(0, size, substitute, [prims.eye(size, size, t.dtype)])[0]


@for_each_matrix(ops.Eig, ops.Eigvals)
def _eig(op: ops.Op, a: Value) -> Values:
    size, types = a.shape[0], op.result_types(a.type)
    # A step needs two rows. A row and a column of zeros add an eigenvalue that stays last.
    extra = dims.max_size(2 - size, 0)
    a, logs = balanced(prims.pad(a, (0, 0), (extra, extra)), prims.constant(True, dtypes.bool_))
    a = prims.convert(a, types[0].dtype)
    scale, zero = like(largest_magnitude(a, [0, 1]), a), prims.constant(0, dtypes.int32)
    h, z = _hessenberg(a / scale)
    _, _, last, t, z = regions.while_loop(
        lambda count, _, last, *__: (last > 0) & (count < _MOST_STEPS_PER_VALUE * size),
        _qr_step,
        [zero, *_active_block(zero, h), h, z],
    )
    eigenvalues = select(equal(last, 0), diagonal(t) * scale[0], math.nan)[:size]
    if len(types) == 1:
        return [eigenvalues]
    vectors = z @ _triangular_eigenvectors(prims.triangle(t, lower=False))
    return [eigenvalues, unbalanced(vectors, logs)[:size, :size]]
