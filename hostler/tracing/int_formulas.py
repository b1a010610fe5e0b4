"""Arithmetic on a function's Python ints, done again at each call to see that its result fits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hostler.ir import dtypes, ops
from hostler.ir.emit import prims
from hostler.ir.graph import Value

# Takes the function's arguments, which are Python ints or, in another trace, traced ones.
Formula = Callable[[Sequence[Any]], Any]

# Every call pays for a formula, so a longer one goes unchecked.
_MAX_TERMS = 32


def _count(n: Any) -> Any:
    """An exponent or a shift. Past 64 nothing more fits, and Python would take long to say so."""
    return min(max(n, 0), 64 + n % 2) if type(n) is int else n


_OPERATORS: dict[type, Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Abs: operator.abs,
    ops.Pow: lambda a, b: a ** _count(b),
    ops.ShiftLeft: lambda a, b: a << _count(b),
    ops.Convert: lambda a: a,
}


def formula_of(value: Value, positions: Mapping[Value, int]) -> Formula | None:
    """How `value` follows from the inputs at `positions`, if by short and plain arithmetic."""
    room = _MAX_TERMS

    def read(x: Value) -> Formula | None:
        nonlocal room
        room -= 1
        if x in positions:
            return operator.itemgetter(positions[x])
        if x.node is None or x.dtype != dtypes.int64 or room < 0:
            return None
        if (known := prims.splat_of(x)) is not None:
            number = int(known)
            return lambda _: number
        if (apply := _OPERATORS.get(type(x.node.op))) is None:
            return None
        parts = list(filter(None, map(read, x.node.operands)))
        if len(parts) < len(x.node.operands):
            return None
        return lambda arguments: apply(*[part(arguments) for part in parts])

    return read(value)


def int_at(use: int | Formula, arguments: Sequence[Any]) -> Any:
    """The argument at a position, or what a formula makes of the arguments."""
    return arguments[use] if isinstance(use, int) else use(arguments)
