"""Products of vectors, matrices and tensors. Each is one `dot_general` or one multiplication."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from hostler.dsl.numpy import elementwise
from hostler.dsl.numpy.arguments import flattened
from hostler.dsl.numpy.manipulation import with_rank
from hostler.errors import ShapeError
from hostler.ir import dtypes, ops
from hostler.ir.builder import describe_origins, emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import Array, ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import promote, to_axes, to_axis, to_size, to_value

Labels = Sequence[Hashable]


def _dot(op: ops.DotGeneral, x: Value, y: Value) -> Value:
    if x.dtype != dtypes.bool_:
        return emit(op, x, y)
    return emit(op, prims.convert(x, dtypes.float32), prims.convert(y, dtypes.float32)) > 0


def contract(x: Value, left: Labels, y: Value, right: Labels, kept: Labels) -> tuple[Value, Labels]:
    """The product of labelled operands, summed over shared labels that are not `kept`."""
    shared = [label for label in left if label in right]
    batch = [label for label in shared if label in kept]
    summed = [label for label in shared if label not in kept]

    def axes(labels: Labels) -> tuple[ops.Axes, ops.Axes]:
        return tuple(map(left.index, labels)), tuple(map(right.index, labels))

    free = [label for label in (*left, *right) if label not in shared]
    return _dot(ops.DotGeneral(axes(summed), axes(batch)), x, y), [*batch, *free]


def _check_contracts(
    name: str, x: Value, y: Value, left: Sequence[int], right: Sequence[int]
) -> None:
    for a, b in zip(left, right, strict=True):
        if x.shape[a] != y.shape[b]:
            raise ShapeError(
                f"{name} cannot contract {x.type} with {y.type}: {x.shape[a]} is not {y.shape[b]}",
                *describe_origins([x, y]),
            )


def _over_batch(name: str, x: Value, y: Value, left: str, right: str, result: str) -> Value:
    """Contracts the labelled last axes. A batch axis that broadcasts is left out, not copied."""
    try:
        batch = prims.common_shape([x.shape[: -len(left)], y.shape[: -len(right)]])
    except ShapeError as error:
        message = f"{name} cannot combine the batch axes of {x.type} and {y.type}"
        raise ShapeError(
            f"{message}: {error.message.rpartition(': ')[2]}", *describe_origins([x, y])
        ) from None

    def labelled(value: Value, own: str) -> tuple[Value, Labels]:
        sizes = with_rank(value, len(batch) + len(own)).shape[: len(batch)]
        axes = [axis for axis, size in enumerate(sizes) if size != 1]
        shape = [*(sizes[axis] for axis in axes), *value.shape[-len(own) :]]
        return prims.reshape(value, shape), [*axes, *own]

    wanted = [*(axis for axis, size in enumerate(batch) if size != 1), *result]
    product, labels = contract(*labelled(x, left), *labelled(y, right), wanted)
    product = prims.transpose(product, map(labels.index, wanted))
    return prims.reshape(product, batch + product.shape[product.rank - len(result) :])


@operation("x1", "x2")
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Value:
    """The matrix product, over batch axes that broadcast. A vector has no axis of its own left."""
    x, y = promote(x1, x2)
    if not x.rank or not y.rank:
        raise ShapeError(
            f"matmul takes no scalars, and got {x.type} and {y.type}", *describe_origins([x, y])
        )
    summed = max(y.rank - 2, 0)
    _check_contracts("matmul", x, y, [-1], [summed])
    if y.rank <= 2 or x.rank == 1:
        return _dot(ops.DotGeneral(((x.rank - 1,), (summed,))), x, y)
    if x.shape[:-2] == y.shape[:-2]:
        batch = tuple(range(summed))
        return _dot(ops.DotGeneral(((x.rank - 1,), (summed,)), (batch, batch)), x, y)
    return _over_batch("matmul", x, y, "ij", "jk", "ik")


def _tensordot(name: str, x: Value, y: Value, left: Any, right: Any) -> Value:
    pairs = to_axes(left, x.rank, name), to_axes(right, y.rank, name)
    if len(pairs[0]) != len(pairs[1]):
        raise ShapeError(f"{name} cannot pair the axes {left} with {right}")
    _check_contracts(name, x, y, *pairs)
    return _dot(ops.DotGeneral(pairs), x, y)


@operation("x1", "x2")
def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: Any = 2) -> Value:
    """Sums products over the last `axes` of x1 and the first of x2, or over two lists of axes."""
    x, y = promote(x1, x2)
    if isinstance(axes, Sequence) and len(axes) == 2:
        return _tensordot("tensordot", x, y, *axes)
    if (count := int(to_size(axes))) < 0:
        raise ShapeError(f"tensordot cannot contract {count} axes")
    return _tensordot("tensordot", x, y, range(-count, 0), range(count))


@operation("a", "b")
def dot(a: ArrayLike, b: ArrayLike, /) -> Value | Array:
    """NumPy's `dot`: sums over the last axis of a and the last but one, or only one, of b."""
    x, y = promote(a, b)
    if not x.rank or not y.rank:
        return elementwise.multiply(x, y)
    return _tensordot("dot", x, y, -1, max(y.rank - 2, 0))


@operation("a", "b")
def inner(a: ArrayLike, b: ArrayLike, /) -> Value | Array:
    """Sums products over the last axis of each."""
    x, y = promote(a, b)
    return _tensordot("inner", x, y, -1, -1) if x.rank and y.rank else elementwise.multiply(x, y)


@operation("a", "b")
def vdot(a: ArrayLike, b: ArrayLike, /) -> Value:
    """The dot product of the flattened arrays, with a conjugated."""
    x, y = map(flattened, promote(a, b))
    return _tensordot("vdot", prims.conj(x), y, 0, 0)


def _vectors_last(name: str, x1: ArrayLike, x2: ArrayLike, axis: int) -> list[Value]:
    return [prims.move_axis(x, to_axis(axis, x.rank, name), -1) for x in promote(x1, x2)]


@operation("x1", "x2")
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Value:
    """The dot products of vectors along an axis, with x1 conjugated. The other axes broadcast."""
    x, y = _vectors_last("vecdot", x1, x2, axis)
    _check_contracts("vecdot", x, y, [-1], [-1])
    return _over_batch("vecdot", prims.conj(x), y, "i", "i", "")


@operation("x1", "x2")
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of each element of x1 times each of x2."""
    return elementwise.multiply(flattened(to_value(x1))[:, None], flattened(to_value(x2)))


@operation("x1", "x2")
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Value:
    """The cross products of vectors of 3 elements along an axis. The other axes broadcast."""
    x, y = _vectors_last("cross", x1, x2, axis)
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ShapeError(f"cross takes vectors of 3 elements, not {x.shape[-1]} and {y.shape[-1]}")
    parts = [x[..., a] * y[..., b] - x[..., b] * y[..., a] for a, b in ((1, 2), (2, 0), (0, 1))]
    return prims.stack(parts, axis)


@operation("a", "b")
def kron(a: ArrayLike, b: ArrayLike, /) -> Value:
    """The Kronecker product: a block of b for each element of a."""
    x, y = promote(a, b)
    x, y = with_rank(x, y.rank), with_rank(y, x.rank)
    blocks = elementwise.multiply(
        prims.expand_dims(x, range(1, 2 * x.rank, 2)), prims.expand_dims(y, range(0, 2 * y.rank, 2))
    )
    return prims.reshape(to_value(blocks), [m * n for m, n in zip(x.shape, y.shape, strict=True)])
