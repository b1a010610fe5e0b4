"""Reads a type written as text, such as "f32[batch,784]"."""

from __future__ import annotations

import ast
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from hostler.errors import ArgumentError, ParseError
from hostler.ir import dims, dtypes
from hostler.ir.dims import Dim, Size
from hostler.ir.types import TensorType

Bounds = Mapping[str, tuple[int, int | None]]

MAX_SPEC_LENGTH = 500
MAX_SIZE_LENGTH = 4000
MAX_TERMS = 64
OPERATIONS: dict[str, Callable[[Any, Any], Size]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": dims.max_size,
    "min": dims.min_size,
}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}


def parse_type(text: str, bounds: Bounds | None = None) -> TensorType:
    """The type that a spec names. `bounds` gives named sizes their lowest and highest values."""
    parts = re.fullmatch(r"\s*(\w+)\s*(\[.*\])\s*", text[:MAX_SPEC_LENGTH], re.DOTALL)
    if parts is None or len(text) > MAX_SPEC_LENGTH:
        raise ParseError(f"{text[:80]!r} is not a type", "write f32[4,3], f32[batch,784] or i32[]")
    name = parts[1].lower()
    dtype = dtypes.BY_NAME[name] if name in dtypes.BY_NAME else dtypes.as_dtype(name)
    return TensorType(parse_sizes(parts[2], bounds), dtype)


def parse_size(text: str, bounds: Bounds | None = None) -> Size:
    """One size, as `str` prints it."""
    sizes = parse_sizes(f"[{text}]", bounds) if len(text) <= MAX_SIZE_LENGTH else []
    if len(sizes) != 1:
        raise ParseError(f"{text[:80]!r} is not a size")
    return sizes[0]


def is_size_name(name: str) -> bool:
    """Whether a spec, which is read as Python, can hold the name."""
    is_normal = unicodedata.is_normalized("NFKC", name)
    return name.isidentifier() and is_normal and not keyword.iskeyword(name)


def named_size(name: str, bounds: Bounds | None) -> Size:
    given: Any = (bounds or {}).get(name, (0, None))
    match given:
        case (int(low), int() | None as high) if low >= 0 and (high is None or low <= high):
            return Dim.named(name, low, high)
    raise ArgumentError(
        f"the bounds of {name} are {given!r}",
        "write (lowest, highest) with 0 <= lowest <= highest, or (lowest, None)",
    )


def combine(operation: str, left: Size, right: Size) -> Size:
    """One step of a size written as text. A product of sums soon has too many terms."""
    size = OPERATIONS[operation](left, right)
    terms = dims.terms_of(size)
    if len(terms) > MAX_TERMS or len(str(size)) > MAX_SIZE_LENGTH:
        raise ParseError(f"a size has more than {MAX_TERMS} terms or {MAX_SIZE_LENGTH} characters")
    if any(abs(coefficient) >= 2**63 for _, coefficient in terms):
        raise ParseError("a number in a size does not fit 64 bits")
    return size


def parse_sizes(text: str, bounds: Bounds | None = None) -> list[Size]:
    """The sizes in a bracketed list. The text is parsed as Python, and never run."""
    error = ParseError(
        f"{text[:80]!r} is not a list of sizes",
        "a size is made of integers and names, with + - * // % min max",
    )

    def size(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)) if not isinstance(value, bool):
                return value
            case ast.Name(id=name):
                return named_size(name, bounds)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -size(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return combine(_OPERATORS[type(op)], size(left), size(right))
            case ast.Call(func=ast.Name(id="max" | "min" as name), args=[a, b], keywords=[]):
                return combine(name, size(a), size(b))
        raise error

    try:
        listed = ast.parse(text, mode="eval").body
        if isinstance(listed, ast.List):
            return [size(item) for item in listed.elts]
    except (SyntaxError, ZeroDivisionError, RecursionError, MemoryError, UnicodeError):
        pass
    raise error
