"""The batching rule of a check."""

from __future__ import annotations

from hostler.ir import ops
from hostler.ir.builder import emit_all
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.transforms.batching.core import BATCHING, Lanes
from hostler.transforms.dependence import Flags


@BATCHING.rule(ops.Check)
def _check(op: ops.Op, lanes: Lanes, xs: list[Value], batched: Flags) -> list[Value]:
    """The message shows the first lane that fails."""
    (holds,) = lanes.widen(xs[:1], batched[:1])
    by_lane = prims.reduce_all(holds, range(1, holds.rank))
    first = regions.arg_extreme(by_lane, 0, largest=False)
    listed = zip(xs[1:], batched[1:], strict=True)
    return emit_all(op, by_lane, *(prims.take(x, [0], [first]) if has else x for x, has in listed))
