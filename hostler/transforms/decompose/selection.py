"""The plain form of top-k: a whole sort."""

from __future__ import annotations

from hostler.ir import build, ops, ordering
from hostler.ir.graph import Value
from hostler.transforms.decompose.core import DECOMPOSITIONS


@DECOMPOSITIONS.rule(ops.TopK)
def _top_k(op: ops.TopK, x: Value) -> list[Value]:
    order = ordering.sort_along(x, build.iota(x.shape, -1), x.rank - 1, descending=True)
    indices = build.slice_axis(order, -1, 0, op.k)
    return [build.take_along(x, indices, -1), indices]
