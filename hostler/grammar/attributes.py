"""Reads sizes, types, literals and the attributes of any op, as its type hints describe them."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from hostler.grammar.syntax import Source, Syntax, suggestion
from hostler.ir import dims, dtypes, ops, printer, specs
from hostler.ir.dims import Dim, Size
from hostler.ir.dtypes import DType
from hostler.ir.graph import Graph
from hostler.ir.types import TensorType

_CONSTANTS = {"true": True, "false": False, "none": None, "nan": math.nan, "inf": math.inf}
_EXPECTED = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


class Attributes:
    """Reads within one graph, whose named sizes have `bounds`."""

    def __init__(
        self,
        source: Source,
        bounds: specs.Bounds,
        region: Callable[[Syntax], Graph],
        first_uses: dict[dims.Symbol, Syntax],
    ) -> None:
        self.source, self.bounds, self.region, self.first_uses = source, bounds, region, first_uses

    def read(self, syntax: Syntax, hint: Any) -> Any:
        origin, options = typing.get_origin(hint), typing.get_args(hint)
        if origin in (types.UnionType, typing.Union):
            return self._one_of(syntax, options)
        if origin is tuple:
            return self._tuple(syntax, options)
        if origin is np.dtype:
            return self.dtype(syntax)
        if hint is TensorType:
            return self.type(syntax)
        if hint is Graph:
            return self.region(syntax)
        if hint is bytes:
            with self.source.blaming(syntax):
                return printer.decode_bytes(self.read(syntax, str))
        if hasattr(hint, "_fields") or dataclasses.is_dataclass(hint):
            return hint(*self._tuple(syntax, tuple(typing.get_type_hints(hint).values())))
        if origin is typing.Literal:
            return self.read(syntax, type(options[0]))
        return self._untyped(syntax) if hint is Any else self._scalar(syntax, hint)

    def _one_of(self, syntax: Syntax, options: tuple[Any, ...]) -> Any:
        if type(None) in options and (syntax.kind, syntax.parts) == ("NAME", "none"):
            return None
        rest = [option for option in options if option is not type(None)]
        if set(rest) == {int, Dim}:
            return self.size(syntax)
        return self.read(syntax, rest[0]) if len(rest) == 1 else self._untyped(syntax)

    def _tuple(self, syntax: Syntax, hints: tuple[Any, ...]) -> tuple[Any, ...]:
        if syntax.kind not in ("list", "pair"):
            raise self.source.error(syntax, "expected a list, such as [0, 1]")
        items = syntax.parts[1:] if syntax.kind == "list" else syntax.parts
        hints = hints[:1] * len(items) if hints[1:] == (...,) else hints
        if len(hints) != len(items):
            raise self.source.error(syntax, f"expected {len(hints)} items, and found {len(items)}")
        return tuple(map(self.read, items, hints))

    def _scalar(self, syntax: Syntax, hint: Any) -> Any:
        value = self.constant(syntax)
        if hint is float and type(value) is int and abs(value) < 2**63:
            return float(value)
        if type(value) is not hint:
            raise self.source.error(syntax, f"expected {_EXPECTED.get(hint, 'none')}")
        if hint is int and not -(2**63) <= value < 2**63:
            raise self.source.error(syntax, "expected an integer that fits 64 bits")
        return value

    def _untyped(self, syntax: Syntax) -> Any:
        if syntax.kind == "list":
            return self._tuple(syntax, (Any, ...))
        if syntax.kind == "NAME" and syntax.parts in dtypes.BY_NAME:
            return self.dtype(syntax)
        if syntax.kind == "type":
            return self.type(syntax)
        value = self.constant(syntax)
        return self.size(syntax) if value is NotImplemented or type(value) is int else value

    def constant(self, syntax: Syntax) -> Any:
        """A number, a string, a bool or None, else NotImplemented."""
        kind, parts = syntax.kind, syntax.parts
        if kind == "NUMBER":
            return self.source.number(syntax)
        if kind == "NAME":
            return _CONSTANTS.get(parts.lower(), NotImplemented)
        if kind == "STRING":
            try:
                return json.loads(parts, strict=False)
            except ValueError:
                raise self.source.error(syntax, "expected a string with JSON's escapes") from None
        if kind == "unary" and parts[0].parts == "-":
            value = self.constant(parts[1])
            return -value if type(value) in (int, float) else NotImplemented
        return NotImplemented

    def dtype(self, syntax: Syntax) -> DType:
        name = syntax.parts.lower() if syntax.kind == "NAME" else ""
        if name not in dtypes.BY_NAME:
            raise self.source.error(
                syntax, "expected a dtype", f"there is {', '.join(dtypes.BY_NAME)}"
            )
        return dtypes.BY_NAME[name]

    def type(self, syntax: Syntax) -> TensorType:
        if syntax.kind != "type":
            raise self.source.error(syntax, "expected a type, such as f32[4,3]")
        name, *sizes = syntax.parts
        with self.source.blaming(syntax):
            return TensorType(list(map(self.size, sizes)), self.dtype(name))

    def size(self, syntax: Syntax) -> Size:
        kind, parts = syntax.kind, syntax.parts
        if kind == "NUMBER":
            return self._scalar(syntax, int)
        with self.source.blaming(syntax):
            if kind == "NAME" and specs.is_size_name(parts):
                size = specs.named_size(parts, self.bounds)
                self.first_uses.setdefault(next(dims.symbols_of(size)), syntax)
                return size
            if kind == "unary" and parts[0].parts == "-":
                return -self.size(parts[1])
            if kind == "call" and parts[0].parts in ("min", "max") and len(parts) == 3:
                return specs.combine(parts[0].parts, *map(self.size, parts[1:]))
            if kind == "chain" and all(sign.parts in specs.OPERATIONS for sign in parts[1::2]):
                size = self.size(parts[0])
                for sign, operand in zip(parts[1::2], parts[2::2], strict=True):
                    size = specs.combine(sign.parts, size, self.size(operand))
                return size
        raise self.source.error(
            syntax, "expected a size: integers and names, with + - * // % min max"
        )

    def literal(self, syntax: Syntax) -> ops.Literal:
        type, written = self.type(syntax.parts[0]), syntax.parts[1]
        if not type.is_static:
            raise self.source.error(syntax, "a literal has fixed sizes", "broadcast a scalar")
        if written.kind != "list":
            if type.size > printer.MAX_SPLAT:
                message = f"one value fills at most {printer.MAX_SPLAT} elements"
                raise self.source.error(syntax, message, "broadcast a scalar")
            return ops.Literal(type, self.element(written, type.dtype) * int(type.size))
        level = [written]
        for size in type.shape:
            for row in level:
                if row.kind != "list" or len(row.parts) - 1 != size:
                    raise self.source.error(row, f"expected a list of {size} items for {type}")
            level = [item for row in level for item in row.parts[1:]]
        return ops.Literal(type, b"".join([self.element(item, type.dtype) for item in level]))

    def element(self, syntax: Syntax, dtype: DType) -> bytes:
        if dtype in dtypes.COMPLEX:
            part = dtypes.real_part(dtype)
            if syntax.kind == "pair":
                return b"".join(self.element(item, part) for item in syntax.parts)
            return self.element(syntax, part) + bytes(part.itemsize)
        value, name = self.constant(syntax), dtypes.NAMES[dtype]
        if syntax.kind == "NUMBER" and syntax.parts[:2].lower() == "0x":
            if value.bit_length() > 8 * dtype.itemsize:
                raise self.source.error(syntax, f"expected at most the bits of one {name}")
            return bytes(value.to_bytes(dtype.itemsize, "little"))
        if dtype in dtypes.FLOAT and type(value) in (int, float):
            too_long = type(value) is int and value.bit_length() > 1023
            rounded = printer.float_bits(math.inf if too_long else float(value), dtype)
            held = float(np.frombuffer(rounded, dtype)[0])
            if not math.isfinite(held) and (_is_numeral(syntax) or str(held) != str(value)):
                raise self.source.error(syntax, f"expected a number within the range of {name}")
            return rounded
        if dtype in dtypes.BITS and type(value) is (bool if dtype == dtypes.bool_ else int):
            low, high = dtypes.finite_range(dtype)
            if not low <= value <= high:
                raise self.source.error(syntax, f"expected {low} to {high}, the range of {name}")
            return np.array(value, dtype).tobytes()
        wanted = bool if dtype == dtypes.bool_ else int if dtype in dtypes.INTEGER else float
        notes = suggestion(syntax.parts, _CONSTANTS) if syntax.kind == "NAME" else []
        raise self.source.error(syntax, f"expected {_EXPECTED[wanted]} for {name}", *notes)


def _is_numeral(syntax: Syntax) -> bool:
    return bool((syntax.parts[1] if syntax.kind == "unary" else syntax).kind == "NUMBER")
