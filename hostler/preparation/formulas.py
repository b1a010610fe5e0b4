"""Sizes and checks on ints as the formulas that the C runner evaluates, in prefix order."""

from __future__ import annotations

from collections.abc import Sequence

from hostler.artifact.int_checks import Formula
from hostler.ir import dims

# The position is the code, here and in native/src/formula.c.
OPERATORS = (
    *("number", "size", "axis", "input", "if", "unless", "neg", "pos", "abs", "invert"),
    *("add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"),
    *("eq", "ne", "lt", "le", "gt", "ge", "max"),
)


def encoded(formula: Formula, sizes: Sequence[str]) -> list[int]:
    """Beside an int check's terms, it takes ("axis", input, axis) and ("max", a, b)."""
    match formula:
        case int() if -(2**63) <= formula < 2**63:
            return [OPERATORS.index("number"), formula]
        case int():
            return encoded(("add", ("lshift", formula >> 62, 62), formula % 2**62), sizes)
        case dims.Dim():
            terms = [_folded("mul", [factor, *atoms]) for atoms, factor in formula.terms]
            return encoded(_folded("add", terms), sizes)
        case dims.Symbol():
            return [OPERATORS.index("size"), sizes.index(formula.name)]
        case dims.Quotient():
            return encoded(("floordiv", *formula), sizes)
        case dims.Positive():
            return encoded(("max", formula.size, 0), sizes)
        case ("axis" | "input" as name, *positions):
            return [OPERATORS.index(name), *positions]
    name, *operands = formula
    return [OPERATORS.index(name), *(word for x in operands for word in encoded(x, sizes))]


def _folded(operator: str, terms: Sequence[Formula]) -> Formula:
    """As a balanced tree, since the runner limits a formula's depth."""
    if (half := len(terms) // 2) == 0:
        return terms[0]
    return operator, _folded(operator, terms[:half]), _folded(operator, terms[half:])
