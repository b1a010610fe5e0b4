"""Prints a graph in the `.hir` language, so that it parses back equal. See docs/hir.md."""

from __future__ import annotations

import base64
import collections
import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hostler.errors import ParseError
from hostler.ir import dims, dtypes, ops, symbolic
from hostler.ir.dims import Symbol
from hostler.ir.dtypes import DType
from hostler.ir.graph import Graph, Node, Value

# The most elements that one written value fills, so that a short text cannot claim much memory.
MAX_SPLAT = 4096
# A deeper region is printed as a definition of its own.
_MAX_INLINE_DEPTH = 6
_RESERVED = {"def", "return", "where", "true", "false", "none", "nan", "inf"}
_DIGEST_BYTES = 8


def print_graph(graph: Graph) -> str:
    return _Printer(graph).text()


class _Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED, *taken}
        self.counts: collections.Counter[str] = collections.Counter()

    def like(self, wish: str | None, fallback: str) -> str:
        stem = re.sub(r"\W+", "_", wish or "", flags=re.ASCII).strip("_")
        name = stem if stem.isidentifier() else ""
        prefix = f"{name}_" if name else fallback
        while not name or name in self.taken or name.lower() in _RESERVED:
            name = f"{prefix}{self.counts[prefix]}"
            self.counts[prefix] += 1
        self.taken.add(name)
        return name


class _Printer:
    def __init__(self, main: Graph) -> None:
        self.main = main
        self.uses = collections.Counter(id(r) for node in main.walk() for r in node.op.regions)
        self.names = _Names(["main", *ops.OPS])
        self.defined: dict[int, str] = {}
        self.definitions: list[str] = []
        self.file_sizes = {symbol.name: symbol for symbol in _symbols(main)}

    def text(self) -> str:
        main = f"def main{self.graph(self.main, {}, 0)}"
        return "\n\n".join([*self.definitions, main])

    def region(self, graph: Graph, op: ops.Op, sizes: Mapping[str, Symbol], depth: int) -> str:
        named = isinstance(op, ops.Call | ops.Composite)
        if not named and self.uses[id(graph)] == 1 and depth < _MAX_INLINE_DEPTH:
            return f"def{self.graph(graph, sizes, depth + 1)}"
        if id(graph) not in self.defined:
            text = self.graph(graph, self.file_sizes, 0)
            self.defined[id(graph)] = self.names.like(getattr(op, "function", None), "region")
            self.definitions.append(f"def {self.defined[id(graph)]}{text}")
        return self.defined[id(graph)]

    def graph(self, graph: Graph, inherited: Mapping[str, Symbol], depth: int) -> str:
        changed = [s for s in _symbols(graph) if inherited.get(s.name, Symbol(s.name)) != s]
        sizes = {**inherited, **{symbol.name: symbol for symbol in changed}}
        fresh, names = _Names(), {}

        def define(values: Iterable[Value], fallback: str) -> str:
            for value in values:
                names[value] = fresh.like(value.name, fallback)
            return ", ".join(f"{names[value]}: {value.type}" for value in values)

        def attribute(op: ops.Op, held: Any) -> str:
            if isinstance(held, Graph):
                return self.region(held, op, sizes, depth)
            if dataclasses.is_dataclass(held):
                held = tuple(vars(held).values())
            if isinstance(held, tuple):
                return f"[{', '.join(attribute(op, item) for item in held)}]"
            return plain_attribute(held)

        def expression(node: Node) -> str:
            op, parts = node.op, [names[operand] for operand in node.operands]
            if isinstance(op, ops.Literal):
                return literal(op)
            parts += [f"{name}={attribute(op, held)}" for name, held in stated_attributes(op)]
            return f"{op.name}({', '.join(parts)})"

        where = f" where {', '.join(map(_bound, changed))}" if changed else ""
        indent = "  " * depth
        lines = [f"({define(graph.inputs, 'arg')}){where} {{"]
        for node in graph.nodes:
            text, targets = expression(node), define(node.results, "v")
            if isinstance(node.op, ops.Literal):
                targets = names[node.results[0]]
            lines.append(f"{indent}  {targets}{targets and ' = '}{text}")
        lines.append(f"{indent}  return {', '.join(names[x] for x in graph.outputs)}".rstrip())
        return "\n".join([*lines, indent + "}"])


def _symbols(graph: Graph) -> list[Symbol]:
    found = [s for type in graph.input_types for size in type.shape for s in dims.symbols_of(size)]
    return list(dict.fromkeys(found + [s for n in graph.nodes for s in symbolic.node_symbols(n)]))


def _bound(symbol: Symbol) -> str:
    return f"{symbol.lower} <= {symbol}" + ("" if symbol.upper is None else f" <= {symbol.upper}")


def stated_attributes(op: ops.Op) -> list[tuple[str, Any]]:
    """The attributes that differ from their defaults. A Python function has no text."""
    fields: Any = dataclasses.fields(op) if dataclasses.is_dataclass(op) else ()
    listed = ((field, getattr(op, field.name)) for field in fields if field.repr)
    return [
        (field.name, held)
        for field, held in listed
        if not (type(held) is type(field.default) and repr(held) == repr(field.default))
        and (isinstance(held, Graph) or not callable(held))
    ]


def plain_attribute(held: Any) -> str:
    if held is None or isinstance(held, bool | np.bool_):
        return str(held).lower()
    if isinstance(held, bytes):
        return f'"{base64.b64encode(held + _digest(held)).decode()}"'
    if isinstance(held, str):
        return json.dumps(held, ensure_ascii=not held.isprintable())
    return dtypes.NAMES[held] if isinstance(held, np.dtype) else str(held)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


def decode_bytes(text: str) -> bytes:
    """Bytes may be MLIR bytecode, which is only safe to read whole, so they carry a checksum."""
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        data = b""
    if data[-_DIGEST_BYTES:] != _digest(data[:-_DIGEST_BYTES]):
        raise ParseError("expected base64 that ends in its checksum, and this is damaged")
    return data[:-_DIGEST_BYTES]


def literal(op: ops.Literal) -> str:
    type, width = op.type, op.type.dtype.itemsize
    first = op.data[:width] or bytes(width)
    if type.size <= MAX_SPLAT and op.data == first * int(type.size):
        return f"{type}({_element(first, type.dtype)})"
    items = [_element(op.data[i : i + width], type.dtype) for i in range(0, len(op.data), width)]
    for size in map(int, reversed(type.shape)):
        items = [f"[{', '.join(items[i : i + size])}]" for i in range(0, len(items), size)]
    return f"{type}({items[0]})"


def _element(data: bytes, dtype: DType) -> str:
    """The shortest decimal that gives these bits, else the bits."""
    if dtype in dtypes.COMPLEX:
        part = dtypes.real_part(dtype)
        return f"({_element(data[: part.itemsize], part)}, {_element(data[part.itemsize :], part)})"
    scalar = np.frombuffer(data, dtype)[0]
    if dtype in dtypes.INTEGER or (dtype == dtypes.bool_ and data[0] < 2):
        return str(scalar).lower()
    if dtype in dtypes.FLOAT:
        with np.errstate(invalid="ignore"):
            value = float(scalar)
        sign = "-" if math.isnan(value) and data[-1] & 0x80 else ""
        for text in (sign + str(scalar).lstrip("-" * len(sign)), repr(value)):
            text = repr(float(text)) if text.lstrip("-").isdigit() else text
            if float_bits(float(text), dtype) == data:
                return text
    return f"0x{int.from_bytes(data, 'little'):0{2 * dtype.itemsize}x}"


def float_bits(value: float, dtype: DType) -> bytes:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(value).astype(dtype).tobytes()
