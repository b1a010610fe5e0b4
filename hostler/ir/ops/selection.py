"""Ops that choose elements by their rank."""

from __future__ import annotations

from hostler.errors import ShapeError
from hostler.ir import dtypes
from hostler.ir.constraints import fits
from hostler.ir.ops.base import CompositeOp, Types, attributed
from hostler.ir.types import TensorType


@attributed
class TopK(CompositeOp):
    """The k largest elements of the last axis, largest first, and their i32 indices.

    NaN is the largest, the two zeros are equal, and of equal elements the first comes first.
    """

    k: int

    def result_types(self, x: TensorType) -> Types:
        self.check_dtype(x, dtypes.ORDERED)
        if not x.rank or self.k < 0 or not fits(self.k, x.shape[-1]):
            raise ShapeError(f"top_k cannot take {self.k} elements from the last axis of {x}")
        largest = x.with_shape((*x.shape[:-1], self.k))
        return largest, largest.with_dtype(dtypes.int32)
