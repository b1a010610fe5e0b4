"""Batching of calls to finished modules, which cannot be looked into."""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir import ops
from hostler.ir.builder import emit_all
from hostler.ir.graph import Value
from hostler.transforms.batching.core import BATCHING, Lanes
from hostler.transforms.dependence import Flags


@BATCHING.rule(ops.CallModule)
def _call_module(
    op: ops.CallModule, lanes: Lanes, operands: Sequence[Value], batched: Flags
) -> list[Value]:
    return lanes.in_turn(lambda *lane: emit_all(op, *lane), operands, batched)
