"""Products, factorizations and solves."""

from __future__ import annotations

from hostler.errors import DTypeError, ShapeError
from hostler.ir import dtypes
from hostler.ir.dtypes import DType
from hostler.ir.ops.base import Axes, Op, Types, attributed
from hostler.ir.ops.reduction import without_axes
from hostler.ir.types import TensorType


@attributed
class DotGeneral(Op):
    """Sums products over pairs of axes. The result has batch, left and right axes, in that order.

    Narrow floats accumulate in float32. `dtype` asks for a wider result of the same kind. A
    float32 product is true float32 unless `tf32` lets a GPU round its operands to 10 bits.
    """

    contracting: tuple[Axes, Axes]
    batch: tuple[Axes, Axes] = ((), ())
    dtype: DType | None = None
    tf32: bool = False

    def free_axes(self, side: int, rank: int) -> Axes:
        """The axes of the left (0) or right (1) operand that are neither batch nor summed."""
        bound = self.contracting[side] + self.batch[side]
        return tuple(axis for axis in range(rank) if axis not in bound)

    def result_types(self, x: TensorType, y: TensorType) -> Types:
        self.check_same_dtype(x, y)
        self.check_dtype(x, dtypes.NUMBER)
        x_bound, y_bound = (self.contracting[side] + self.batch[side] for side in (0, 1))
        self.check_axes(x_bound, x)
        self.check_axes(y_bound, y)
        for verb, (left, right) in (("contract", self.contracting), ("batch", self.batch)):
            if len(left) != len(right):
                raise ShapeError(f"dot_general cannot {verb} the axes {left} with {right}")
            for a, b in zip(left, right, strict=True):
                if x.shape[a] != y.shape[b]:
                    raise ShapeError(
                        f"dot_general cannot {verb} {x} with {y}: {x.shape[a]} is not {y.shape[b]}"
                    )
        dtype = x.dtype if self.dtype is None else self.dtype
        if dtype != x.dtype:
            kinds = (dtypes.SIGNED, dtypes.UNSIGNED, dtypes.FLOAT, dtypes.COMPLEX)
            same_kind = any({dtype, x.dtype} <= kind for kind in kinds)
            if not same_kind or dtype.itemsize <= x.dtype.itemsize:
                raise DTypeError(f"dot_general cannot widen {x} to {dtypes.NAMES[dtype]}")
        batch = [x.shape[axis] for axis in self.batch[0]]
        shape = (*batch, *without_axes(x.shape, x_bound), *without_axes(y.shape, y_bound))
        return (TensorType(shape, dtype),)


def check_square(op: Op, a: TensorType) -> None:
    op.check_dtype(a, dtypes.INEXACT)
    if a.rank < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{op.name} takes square matrices, not {a}")


@attributed
class Cholesky(Op):
    """The triangular factor of Hermitian matrices, of which only that triangle is read.

    The other triangle of the result is zero. A matrix that is not positive definite gives NaN.
    """

    lower: bool = True

    def result_types(self, a: TensorType) -> Types:
        check_square(self, a)
        return (a,)


@attributed
class TriangularSolve(Op):
    """Solves `a @ x = b`, or `x @ a = b` if not `left`, reading one triangle of a.

    `transpose` solves with a's transpose, not conjugated. `unit_diagonal` takes the diagonal as 1.
    """

    lower: bool = True
    left: bool = True
    transpose: bool = False
    unit_diagonal: bool = False

    def result_types(self, a: TensorType, b: TensorType) -> Types:
        check_square(self, a)
        self.check_same_dtype(a, b)
        if b.rank != a.rank or b.shape[:-2] != a.shape[:-2]:
            raise ShapeError(f"triangular_solve needs the same batch axes in {a} and {b}")
        if (size := b.shape[-2 if self.left else -1]) != a.shape[-1]:
            raise ShapeError(
                f"triangular_solve cannot solve {a} for {b}: {a.shape[-1]} is not {size}"
            )
        return (b,)
