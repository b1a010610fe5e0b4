"""The values that the array API standard gives complex functions at infinities and NaN."""

from __future__ import annotations

from hostler.ir import ops
from hostler.ir.builder import emit
from hostler.ir.graph import Value


def apply(op: ops.Op, x: Value) -> Value:
    return emit(op, x)
