"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from hostler.dsl.array import ArrayLike
from hostler.dsl.staging import operation
from hostler.dsl.values import promote
from hostler.ir import build, ops
from hostler.ir.builder import describe_origins, emit
from hostler.ir.errors import ShapeError
from hostler.ir.graph import Value


@operation
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Value:
    """The matrix product, over batch axes that broadcast. A vector has no axis of its own left."""
    x, y = promote(x1, x2)
    if not x.rank or not y.rank:
        raise ShapeError(
            f"matmul takes no scalars, and got {x.type} and {y.type}", *describe_origins([x, y])
        )
    summed = max(y.rank - 2, 0)
    if x.shape[-1] != y.shape[summed]:
        raise ShapeError(
            f"matmul cannot contract {x.type} with {y.type}: "
            f"{x.shape[-1]} is not {y.shape[summed]}",
            *describe_origins([x, y]),
        )
    if y.rank <= 2 or x.rank == 1:
        return emit(ops.DotGeneral(((x.rank - 1,), (summed,))), x, y)
    batch = build.common_shape([x.shape[:-2], y.shape[:-2]])
    return build.matmul(*(build.broadcast_to(v, batch + v.shape[-2:]) for v in (x, y)))
