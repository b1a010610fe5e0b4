"""The tables of derivative rules. For most ops one row, in any one of the first five, is enough."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.table import RuleTable

Values = list[Value]
# None is a zero that is never computed.
Tangents = list[Value | None]
Pullback = Callable[[Tangents], Tangents]

# An elementwise op: for each operand, (t, result, *operands) -> t times that partial derivative.
PARTIALS: dict[type[ops.Op], tuple[Callable[..., Value], ...]] = {}
# An op that is linear in all its inexact operands together, and one that is linear in each alone.
# The rule is the transpose: (op, cotangent, operands, index) -> the cotangent of that operand.
LINEAR, BILINEAR = RuleTable(), RuleTable()
# (op, *operands) -> the list of results by simpler ops, which are differentiated in its place; or
# None where the op's other rules apply.
EQUIVALENTS = RuleTable()
# (op, operands, results, tangents) -> the results' tangents. Reverse mode transposes this.
TANGENTS = RuleTable()
# (op, operands, results, cotangents, which operands want one) -> the operands' cotangents. Goes
# with a row of TANGENTS whose transpose would be slow, or would need the op's own again.
PULLBACKS = RuleTable()

# An op with regions, whose own run changes with its derivative, has a row in both of these.
# (op, operands, tangents) -> (results, their tangents).
FORWARD = RuleTable()
# (op, operands, which want a cotangent, which results will get one) -> (results, pullback).
REVERSE = RuleTable()

# A composite with a row in none of these is differentiated through its body.
ALL = (LINEAR, BILINEAR, EQUIVALENTS, TANGENTS, FORWARD)


def or_zeros(tangents: Sequence[Value | None], like: Sequence[Value]) -> Values:
    return [t or prims.zeros(x.type) for t, x in zip(tangents, like, strict=True)]


def present(tangents: Sequence[Value | None]) -> tuple[bool, ...]:
    return tuple([tangent is not None for tangent in tangents])


def empty_sums(like: Sequence[Value]) -> Values:
    """Zeros for a loop to add cotangents to. In bfloat16, a sum of ones would stop at 256."""
    return [prims.full(x.shape, 0, dtypes.accumulator(x.dtype)) for x in like]


def finished_sums(sums: Sequence[Value], like: Sequence[Value]) -> Values:
    return [prims.convert(total, x.dtype) for total, x in zip(sums, like, strict=True)]


def accumulate(total: Value | None, part: Value | None) -> Value | None:
    """`total + part`, in the dtype of total. A part that is mostly zeros costs only its others."""
    if total is None or part is None:
        return total or part
    node = part.node
    if node and isinstance(node.op, ops.DynamicUpdate | ops.Scatter):
        target, update, *starts = node.operands
        if prims.splat_of(target) == 0:
            update = prims.convert(update, total.dtype)
            if isinstance(node.op, ops.DynamicUpdate):
                window = prims.dynamic_slice(total, starts, update.shape)
                return prims.dynamic_update(total, window + update, starts)
            if node.op.combine == "add":
                return emit(node.op, total, update, *starts)
    return total + prims.convert(part, total.dtype)
