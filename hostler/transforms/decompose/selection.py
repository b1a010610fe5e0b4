"""The plain form of top-k: a whole sort."""

from __future__ import annotations

from hostler.ir import ops
from hostler.ir.emit import ordering, prims
from hostler.ir.graph import Value
from hostler.transforms.decompose.core import DECOMPOSITIONS


@DECOMPOSITIONS.rule(ops.TopK)
def _top_k(op: ops.TopK, x: Value) -> list[Value]:
    order = ordering.sort_along(x, prims.iota(x.shape, -1), x.rank - 1, descending=True)
    indices = prims.slice_axis(order, -1, 0, op.k)
    return [prims.take_along(x, indices, -1), indices]
