"""The tables of derivative rules. For most ops one row, in any one of the first five, is enough."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hostler.ir import ops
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
