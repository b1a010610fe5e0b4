"""Reads a type written as text, such as "f32[batch,784]"."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from hostler.ir import dims, dtypes
from hostler.ir.dims import Dim, Size
from hostler.ir.errors import ParseError
from hostler.ir.types import TensorType

Bounds = Mapping[str, tuple[int, int | None]]

MAX_SPEC_LENGTH = 500
_OPERATORS: dict[type, Callable[[Any, Any], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"max": dims.max_size, "min": dims.min_size}


def parse_type(text: str, bounds: Bounds | None = None) -> TensorType:
    """The type that a spec names. `bounds` gives named sizes their lowest and highest values."""
    parts = re.fullmatch(r"\s*(\w+)\s*(\[.*\])\s*", text[:MAX_SPEC_LENGTH], re.DOTALL)
    if parts is None or len(text) > MAX_SPEC_LENGTH:
        raise ParseError(f"{text[:80]!r} is not a type", "write f32[4,3], f32[batch,784] or i32[]")
    return TensorType(parse_sizes(parts[2], bounds), dtypes.as_dtype(parts[1].lower()))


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
                return Dim.named(name, *(bounds or {}).get(name, ()))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -size(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](size(left), size(right))
            case ast.Call(func=ast.Name(id="max" | "min" as name), args=[a, b], keywords=[]):
                return _FUNCTIONS[name](size(a), size(b))
        raise error

    try:
        listed = ast.parse(text, mode="eval").body
        if isinstance(listed, ast.List):
            return [size(item) for item in listed.elts]
    except (SyntaxError, ZeroDivisionError):
        pass
    raise error
