"""The batching rule of a sharding constraint."""

from __future__ import annotations

from hostler.ir import ops
from hostler.ir.builder import emit
from hostler.ir.graph import Value
from hostler.transforms.batching.core import BATCHING, Lanes
from hostler.transforms.dependence import Flags


@BATCHING.rule(ops.ShardingConstraint)
def _constraint(op: ops.ShardingConstraint, lanes: Lanes, xs: list[Value], batched: Flags) -> Value:
    """The function says nothing of the lanes, so they stay split however they are."""
    shifted = op.replace(split=((), *op.split), open=(0, *(axis + 1 for axis in op.open)))
    return emit(shifted, *xs)
