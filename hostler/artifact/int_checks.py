"""Checks that a call's Python ints and sizes, and arithmetic on them, fit the dtypes they take."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hostler.errors import IntegerRangeError
from hostler.ir import specs
from hostler.ir.dims import Dim
from hostler.ir.dtypes import DType
from hostler.location import Location

# An int, a symbolic size, ("input", position), or a key of `OPERATORS` or `GUARDS` with operands.
Formula = Any
# Every call pays for a formula, so a longer one goes unchecked.
MAX_TERMS = 32
_HUGE = 1 << 4096


def _count(n: Any) -> Any:
    """An exponent or a shift. Past 64 nothing more fits, and Python would take long to say so."""
    return min(max(n, 0), 64 + n % 2) if type(n) is int else n


def _power(a: Any, b: Any) -> Any:
    if type(a) is type(b) is int and b < 0 and abs(a) != 1:
        raise IntegerRangeError(
            f"the Python int {a} ** {b} is a fraction, and a traced int cannot hold that",
            "make the base a float, as in 10.0 ** n",
        )
    return a ** _count(b)


# By Python's names. As in a trace, a division by 0 gives 0.
OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "pow": _power,
    "lshift": lambda a, b: a << _count(b),
    "rshift": lambda a, b: a >> (max(b, 0) if type(b) is int else b),
    "floordiv": lambda a, b: 0 if type(b) is int and not b else a // b,
    "mod": lambda a, b: 0 if type(b) is int and not b else a % b,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "pos": operator.pos,
    "invert": operator.invert,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
# (guard, condition, value) is the value where the condition is as the guard wants, and else 0.
GUARDS = {"if": True, "unless": False}


class IntCheck(NamedTuple):
    """`value` must fit `dtype`. With no `location`, the error names the line of the call."""

    value: Formula
    dtype: DType
    location: Location | None = None


def evaluate(formula: Formula, arguments: Sequence[Any]) -> Any:
    """Of a formula with no sizes. Arguments are Python ints or, within another trace, traced."""
    if not isinstance(formula, tuple):
        return formula
    if formula[0] == "input":
        return arguments[formula[1]]
    if formula[0] in GUARDS:
        _, condition, value = formula
        is_taken = bool(evaluate(condition, arguments)) == GUARDS[formula[0]]
        return evaluate(value, arguments) if is_taken else 0
    result = OPERATORS[formula[0]](*[evaluate(part, arguments) for part in formula[1:]])
    return min(max(result, -_HUGE), _HUGE) if type(result) is int else result


def inputs_of(formula: Formula) -> list[int]:
    return [term[1] for term in terms(formula) if isinstance(term, tuple) and term[0] == "input"]


def terms(formula: Formula) -> Iterator[Formula]:
    """The formula and all its parts."""
    yield formula
    if isinstance(formula, tuple) and formula[0] != "input":
        for part in formula[1:]:
            yield from terms(part)


def with_sizes(formula: Formula, size: Callable[[Dim], Any]) -> Formula:
    if isinstance(formula, tuple):
        return tuple(with_sizes(part, size) for part in formula)
    return size(formula) if isinstance(formula, Dim) else formula


def to_json(formula: Formula) -> Any:
    if isinstance(formula, tuple):
        return list(map(to_json, formula))
    return str(formula) if isinstance(formula, Dim) else formula


def from_json(held: Any, bounds: specs.Bounds) -> Formula:
    if isinstance(held, list):
        return (held[0], *(from_json(part, bounds) for part in held[1:]))
    return specs.parse_size(held, bounds) if isinstance(held, str) else operator.index(held)
