"""A loaded model, called within a traced function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from hostler.artifact.entries import fixed_entry, open_entry
from hostler.artifact.int_checks import IntCheck
from hostler.artifact.signature import Entry, Port
from hostler.compiler import mlir
from hostler.errors import ShapeError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit, emit_all
from hostler.ir.graph import Graph, Value
from hostler.ir.types import TensorType, show_types
from hostler.runtime.bucket_plan import Padder
from hostler.runtime.launch import has_other_width, is_number_for
from hostler.tracing import program, tracer, values
from hostler.tracing.debugging import check
from hostler.tracing.padded import padded_graph


def add_call(
    name: str, entry: Entry, arguments: Sequence[Any], weights: Sequence[Any]
) -> list[Value]:
    """Adds the call to the current graph. The weights are captured, as any array is."""
    signature = entry.signature
    assert signature is not None
    operands = [_operand(x, port) for x, port in zip(arguments, signature.inputs, strict=True)]
    names = [port.name for port in signature.inputs]
    operands, sizes = program.fit_operands(
        names, signature.input_types, operands, signature.constraints
    )
    values.note_checks(signature.checks, arguments, sizes)
    operands += map(values.to_value, weights)
    takes = tuple(x.type for x in operands)
    if all(type.is_static for type in takes):
        bytecode, gives = fixed_entry(entry, takes)
    elif signature.knows_outputs:
        gives = [type.substitute(sizes) for type in signature.output_types]
        bytecode = _alone(entry)
    else:
        raise ShapeError(
            f"{name} does not say how its results' sizes follow from {show_types(takes)}",
            "call it with fixed sizes",
        )
    read = functools.partial(_read, unrecorded=not signature.derivatives)
    results = emit_all(ops.CallModule(name, takes, tuple(gives), bytecode, read), *operands)
    if signature.derivatives == "kept":
        return results
    caveat = ops.Unrecorded(certain=bool(signature.derivatives))
    return [emit(caveat, y) if y.dtype in dtypes.INEXACT else y for y in results]


def padder_of(name: str, entry: Entry, weights: Sequence[TensorType]) -> Padder:
    signature = entry.signature
    assert signature is not None
    takes, gives = (*signature.input_types, *weights), tuple(signature.output_types)
    read = functools.cache(lambda: _read(ops.CallModule(name, takes, gives, _alone(entry))))
    return functools.partial(padded_graph, read)


def _alone(entry: Entry) -> bytes:
    with mlir.context():
        return mlir.serialize(open_entry(entry), mlir.NEWEST_VERSION)


def _read(op: ops.CallModule, unrecorded: bool = False) -> Graph:
    from hostler.importers.stablehlo.loaded import graph_of_call

    return graph_of_call(op, unrecorded)


def _operand(x: Any, port: Port) -> Value:
    """A scalar takes the input's dtype just when it would in a direct call."""
    if not is_number_for(tracer.parameter_of(values.to_traced(x)), port):
        value = values.to_value(x)
        return _with_width(value, port) if has_other_width(value.type, port) else value
    if port.type.dtype in dtypes.INTEGER:
        values.note_checks([IntCheck(("input", 0), port.type.dtype)], [x], {})
    return values.to_value(x, port.type.dtype)


def _with_width(x: Value, port: Port) -> Value:
    dtype = port.type.dtype
    (low, high), (least, most) = dtypes.finite_range(dtype), dtypes.finite_range(x.dtype)
    if least < low or most > high:
        fits = values.to_traced((x >= max(low, least)) & (x <= min(high, most)))
        check(
            fits, f"the argument {port.name!r} has a value that does not fit {dtypes.NAMES[dtype]}"
        )
    return values.to_value(x, dtype)
