"""Builds the graph that `.hir` text describes. It knows ops only through `ops.OPS`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostler.errors import Error
from hostler.grammar.attributes import Attributes
from hostler.grammar.syntax import Source, Syntax, suggestion
from hostler.ir import constraints, dims, ops, specs, symbolic
from hostler.ir.builder import Builder, emit, emit_all
from hostler.ir.emit import prims
from hostler.ir.graph import Graph, Value

# Tracing stops at 48, and a transform adds a few.
MAX_REGION_DEPTH = 64

_INFIX: dict[str, Callable[[], ops.Op]] = {
    "+": ops.Add,
    "-": ops.Sub,
    "*": ops.Mul,
    "/": ops.Div,
    "%": ops.Rem,
    "&": ops.And,
    "|": ops.Or,
    "^": ops.Xor,
    "==": ops.Eq,
    "!=": ops.Ne,
    "<": ops.Lt,
    "<=": ops.Le,
    ">": ops.Gt,
    ">=": ops.Ge,
}


def parse_graph(text: str, name: str) -> Graph:
    """The definition `main`, or else the last one. `name` stands for the file in messages."""
    source = Source(text, name)
    try:
        return _File(source).main()
    except RecursionError:
        raise source.error(0, "expressions nest too deep", "give some of them names") from None


class _File:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.defined: dict[str, Graph] = {}
        self.first_uses: dict[dims.Symbol, Syntax] = {}
        self.depths: dict[int, int] = {}

    def main(self) -> Graph:
        definitions = self.source.tree().parts
        main = next((d for d in definitions if d.parts[1].parts == "main"), definitions[-1])
        # What main says of a size holds for the whole file.
        bounds = self.bounds(main.parts[3], {})
        for definition in definitions:
            _, name, *rest = definition.parts
            if name.parts in self.defined:
                raise self.source.error(name, f"{name.parts} is defined twice")
            self.defined[name.parts] = self.graph(definition, rest, bounds)
        graph = self.defined[main.parts[1].parts]
        self.check_sizes(graph, main)
        return graph

    def check_sizes(self, graph: Graph, syntax: Syntax) -> None:
        with self.source.blaming(syntax):
            known = {s.symbol for s in constraints.solve([t.shape for t in graph.input_types])}
        if len({symbol.name for symbol in known}) < len(known):
            raise self.source.error(syntax, "a named size has two different bounds")
        used = (s for node in symbolic.own_nodes(graph) for s in symbolic.node_symbols(node))
        if (symbol := next((s for s in used if s not in known), None)) is not None:
            raise self.source.error(
                self.first_uses.get(symbol, syntax),
                f"expected a size that a parameter has, and found {symbol}",
                *suggestion(symbol.name, [other.name for other in known]),
            )

    def bounds(self, syntax: Syntax, inherited: specs.Bounds) -> specs.Bounds:
        bounds: dict[str, Any] = dict(inherited) if syntax.parts else inherited  # type: ignore[assignment]
        for bound in syntax.parts:
            low, name, high = bound.parts
            ends = (low and self.source.number(low)) or 0, high and self.source.number(high)
            bounds[name.parts] = ends
            with self.source.blaming(bound):
                specs.named_size(name.parts, bounds)
        return bounds

    def graph(self, whole: Syntax, parts: Sequence[Syntax], inherited: specs.Bounds) -> Graph:
        parameters, bounds, body = parts
        with Builder(isolated=True) as builder:
            scope = _Scope(self, self.bounds(bounds, inherited))
            for parameter in parameters.parts:
                name, type = parameter.parts
                if name.parts in scope.values:
                    raise self.source.error(name, f"two parameters are named {name.parts}")
                scope.values[name.parts] = builder.input(scope.attributes.type(type), name.parts)
            *statements, returns = body.parts
            for statement in statements:
                builder.location = self.source.location(statement)
                scope.run(statement)
            builder.location = self.source.location(returns)
            graph = builder.finish([x for part in returns.parts[1:] for x in scope.results(part)])
        depth = self.depths[id(graph)] = 1 + max(
            (self.depths[id(r)] for r in graph.regions), default=-1
        )
        if depth > MAX_REGION_DEPTH:
            raise self.source.error(whole, f"regions nest more than {MAX_REGION_DEPTH} deep")
        return graph


class _Scope:
    """The names within one graph. A graph is closed, so it sees no outer value."""

    def __init__(self, file: _File, bounds: specs.Bounds) -> None:
        self.file, self.source = file, file.source
        self.values: dict[str, Value] = {}
        self.attributes = Attributes(self.source, bounds, self.region, file.first_uses)

    def region(self, syntax: Syntax) -> Graph:
        if syntax.kind == "region":
            return self.file.graph(syntax, syntax.parts[1:], self.attributes.bounds)
        if syntax.kind == "NAME" and syntax.parts in self.file.defined:
            return self.file.defined[syntax.parts]
        notes = suggestion(syntax.parts, self.file.defined) if syntax.kind == "NAME" else []
        message = "expected def(...) {...}, or the name of an earlier def"
        raise self.source.error(syntax, message, *notes)

    def run(self, statement: Syntax) -> None:
        if statement.kind == "call":
            self.call(statement)
            return
        targets, expression = statement.parts
        results = self.results(expression)
        if len(results) != len(targets.parts):
            message = f"expected {len(results)} names, one for each result"
            raise self.source.error(targets, f"{message}, and found {len(targets.parts)}")
        for target, result in zip(targets.parts, results, strict=True):
            name, declared = target.parts
            if declared is not None and (type := self.attributes.type(declared)) is not result.type:
                raise self.source.error(declared, f"expected {result.type}, and found {type}")
            self.values[name.parts] = result

    def results(self, syntax: Syntax) -> list[Value]:
        return self.call(syntax) if syntax.kind == "call" else [self.value(syntax)]

    def value(self, syntax: Syntax) -> Value:
        kind, parts = syntax.kind, syntax.parts
        if kind == "NAME" and parts in self.values:
            return self.values[parts]
        if kind == "literal":
            return emit(self.attributes.literal(syntax))
        if kind == "call":
            if len(results := self.call(syntax)) != 1:
                raise self.source.error(syntax, f"expected one result, and found {len(results)}")
            return results[0]
        if self.is_number(syntax):
            message = "expected an array, and found a number with no array to take its type from"
            raise self.source.error(syntax, message, "give it a type, as in f32[](1.5)")
        if kind == "unary":
            operand = self.value(parts[1])
            return self.emit(syntax, ops.Neg() if parts[0].parts == "-" else ops.Not(), [operand])[
                0
            ]
        if kind == "chain":
            left: Value | Syntax = parts[0]
            for sign, right in zip(parts[1::2], parts[2::2], strict=True):
                left = self.infix(sign, left, right)
            assert isinstance(left, Value)
            return left
        if kind == "NAME":
            notes = suggestion(parts, self.values) or ["a def sees only its own parameters"]
            raise self.source.error(syntax, f"expected a value, and {parts} is not defined", *notes)
        raise self.source.error(syntax, "expected a value: a name, a call or a literal")

    def is_number(self, syntax: Syntax) -> bool:
        name = syntax.parts[1] if syntax.kind == "unary" else syntax
        if name.kind == "NAME" and name.parts in self.values:
            return False
        return type(self.attributes.constant(syntax)) in (bool, int, float)

    def infix(self, sign: Syntax, left: Value | Syntax, right: Syntax) -> Value:
        if sign.parts == "@":
            x, y = (side if isinstance(side, Value) else self.value(side) for side in (left, right))
            batch = tuple(range(x.rank - 2)) if y.rank > 2 else ()
            contracting = (x.rank - 1,), (max(y.rank - 2, 0),)
            return self.emit(sign, ops.DotGeneral(contracting, (batch, batch)), [x, y])[0]
        if sign.parts not in _INFIX:
            raise self.source.error(sign, f"{sign.parts} is for sizes", "divide arrays with /")
        return self.emit(sign, _INFIX[sign.parts](), self.alike([left, right]))[0]

    def alike(self, operands: Sequence[Value | Syntax]) -> list[Value]:
        """The operands of an elementwise op. A bare number takes the type of the last array."""
        found = [
            x if isinstance(x, Value) or self.is_number(x) else self.value(x) for x in operands
        ]
        arrays = [x for x in found if isinstance(x, Value)]

        def fill(number: Syntax) -> Value:
            like = arrays[-1] if arrays else self.value(number)
            scalar = np.frombuffer(self.attributes.element(number, like.dtype), like.dtype)
            return prims.broadcast(emit(ops.Literal.of(scalar.reshape(()))), like.shape, ())

        return [x if isinstance(x, Value) else fill(x) for x in found]

    def call(self, syntax: Syntax) -> list[Value]:
        name, *arguments = syntax.parts
        given = [argument for argument in arguments if argument.kind != "attribute"]
        settings = [argument.parts for argument in arguments if argument.kind == "attribute"]
        if name.parts in self.file.defined and not settings:
            op: ops.Op = ops.Call(name.parts, self.file.defined[name.parts])
        else:
            op = self.op(name, settings)
        operands = self.alike(given) if op.elementwise else list(map(self.value, given))
        if isinstance(op, ops.Composite):
            self.file.check_sizes(op.body, name)
        return self.emit(name, op, operands)

    def op(self, name: Syntax, settings: Sequence[Sequence[Syntax]]) -> ops.Op:
        op_class: Any = ops.OPS.get(name.parts)
        if op_class is None:
            notes = suggestion(name.parts, [*ops.OPS, *self.file.defined])
            message = f"expected an op or an earlier def, and found {name.parts}"
            raise self.source.error(name, message, *notes)
        hints, required = _fields(op_class)
        held = {}
        for key, written in settings:
            if key.parts not in hints or key.parts in held:
                listed = ", ".join(field for field in hints if field not in held) or "no more"
                message = f"expected an attribute of {name.parts} ({listed}), and found {key.parts}"
                raise self.source.error(key, message)
            held[key.parts] = self.attributes.read(written, hints[key.parts])
        if missing := [field for field in required if field not in held]:
            raise self.source.error(name, f"expected the attribute {missing[0]}= for {name.parts}")
        with self.source.blaming(name):
            return op_class(**held)

    def emit(self, syntax: Syntax, op: ops.Op, operands: Sequence[Value]) -> list[Value]:
        with self.source.blaming(syntax):
            try:
                return emit_all(op, *operands)
            except Error:
                raise
            except (TypeError, ValueError, LookupError, ArithmeticError):
                # Type rules count on the DSL for the number of operands, and for lists that agree.
                takes = ", ".join(
                    map(_parameter, inspect.signature(op.result_types).parameters.values())
                )
                raise self.source.error(
                    syntax,
                    f"expected the operands ({takes}) and attributes that fit them for {op.name}",
                    f"it is given ({', '.join(str(x.type) for x in operands)})",
                ) from None


def _parameter(parameter: inspect.Parameter) -> str:
    return parameter.name + ("..." if parameter.kind is parameter.VAR_POSITIONAL else "")


@functools.cache
def _fields(op_class: Any) -> tuple[dict[str, Any], list[str]]:
    """The type hint of each attribute, and the attributes that have no default."""
    if not dataclasses.is_dataclass(op_class):
        return {}, []
    hints, fields = typing.get_type_hints(op_class), dataclasses.fields(op_class)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    return {field.name: hints[field.name] for field in fields}, required
