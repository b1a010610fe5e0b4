"""What a program with symbolic sizes needs of them, and how a call's shapes fix them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from hostler.errors import ShapeError
from hostler.ir import dims
from hostler.ir.dims import Shape, Size, Symbol

_assumed: ContextVar[list[tuple[Size, Size]] | None] = ContextVar("assumed", default=None)


def fits(small: Size, large: Size) -> bool:
    """Whether `small <= large` can hold. If only the call can tell, it becomes a constraint."""
    if isinstance(small, int) and isinstance(large, int):
        return small <= large
    if dims.upper_bound(large - small) < 0:
        return False
    if not dims.always_at_most(small, large) and (assumed := _assumed.get()) is not None:
        assumed.append((small, large))
    return True


@contextlib.contextmanager
def collecting() -> Iterator[list[tuple[Size, Size]]]:
    """Gathers each `(small, large)` that type rules assume while the block runs."""
    assumed: list[tuple[Size, Size]] = []
    token = _assumed.set(assumed)
    try:
        yield assumed
    finally:
        _assumed.reset(token)


class Solution(NamedTuple):
    """`symbol = (shapes[argument][axis] - offset) // scale`; offset names earlier symbols only."""

    symbol: Symbol
    argument: int
    axis: int
    scale: int
    offset: Size


def solve(shapes: Sequence[Shape]) -> list[Solution]:
    """How to read each named size off arguments of these shapes."""
    pending = [
        (argument, axis, size)
        for argument, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, dims.Dim)
    ]
    solved: dict[Symbol, Solution] = {}
    while pending:
        waiting = []
        for argument, axis, size in pending:
            unknown = set(dims.symbols_of(size)) - solved.keys()
            if not unknown:
                continue
            symbol = min(unknown, key=str)
            scale = dict(size.terms).get((symbol,), 0)
            offset = size - scale * dims.from_atom(symbol)
            if unknown.isdisjoint(dims.symbols_of(offset)):
                solved[symbol] = Solution(symbol, argument, axis, scale, offset)
            else:
                waiting.append((argument, axis, size))
        if len(waiting) == len(pending):
            raise ShapeError(
                f"the named sizes in {waiting[0][2]} cannot be read off the arguments",
                "each name needs an axis of its own, such as n or 2*n+1",
            )
        pending = waiting
    return list(solved.values())


def bind(declared: Sequence[Shape], given: Sequence[Shape]) -> dict[str, Size]:
    """The value of each named size in `declared`, read off the shapes `given`, unchecked."""
    values: dict[str, Size] = {}
    for symbol, argument, axis, scale, offset in solve(declared):
        values[symbol.name] = (given[argument][axis] - dims.substitute(offset, values)) // scale
    return values


class Constraint(NamedTuple):
    """`small <= large`, and the op and line that need it."""

    small: Size
    large: Size
    reason: str = ""


def bind_checked(
    names: Sequence[str],
    declared: Sequence[Shape],
    given: Sequence[Shape],
    needs: Sequence[Constraint] = (),
) -> dict[str, Size]:
    """`bind`, for named arguments of the right ranks. Raises unless the shapes meet all needs."""
    values, solutions = bind(declared, given), solve(declared)

    def has(argument: int, axis: int) -> str:
        return f"the argument {names[argument]!r} has size {given[argument][axis]} on axis {axis}"

    def sources(*sizes: Size) -> list[Solution]:
        used = {symbol for size in sizes for symbol in dims.symbols_of(size)}
        return [solution for solution in solutions if solution.symbol in used]

    def explain(found: Sequence[Solution]) -> list[str]:
        return [f"{s.symbol} is {values[s.symbol.name]}: {has(s.argument, s.axis)}" for s in found]

    for symbol, argument, axis, scale, offset in solutions:
        value, wanted = values[symbol.name], declared[argument][axis]
        if dims.substitute(offset, values) + scale * value != given[argument][axis]:
            message = f"{has(argument, axis)}, which is not {wanted} for any whole {symbol}"
            raise ShapeError(message, *explain(sources(offset)))
        low = not fits(symbol.lower, value)
        if low or (symbol.upper is not None and not fits(value, symbol.upper)):
            limit = f"at least {symbol.lower}" if low else f"at most {symbol.upper}"
            raise ShapeError(f"{has(argument, axis)}, so {symbol} is {value}, and must be {limit}")
    for argument, shape in enumerate(declared):
        for axis, wanted in enumerate(shape):
            if (value := dims.substitute(wanted, values)) != given[argument][axis]:
                shown = value if isinstance(wanted, int) else f"{wanted} = {value}"
                message = f"{has(argument, axis)}, and must have {shown}"
                raise ShapeError(message, *explain(sources(wanted)))
    for small, large, reason in needs:
        low_side, high_side = dims.substitute(small, values), dims.substitute(large, values)
        if not fits(low_side, high_side):
            found = sources(small, large)
            subject = has(found[0].argument, found[0].axis) if found else "no arguments fit"
            need = f"{small} <= {large}: {low_side} is more than {high_side}"
            if small * small == 4 * large and isinstance(small, dims.Dim):
                need = f"{small // 2} != 1"
            raise ShapeError(
                f"{subject}, and the program needs {need}",
                *explain(found[1:]),
                *([f"it is needed by {reason}"] if reason else []),
            )
    return values
