"""Fixes the symbolic sizes of a module for one call, since XLA takes only static shapes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.mlir import Module, func, ir, stablehlo
from hostler.compiler.signature import Entry
from hostler.ir.errors import ArtifactError, ShapeError
from hostler.ir.types import TensorType, show_types

# On a call that stands in for a composite: that composite's attributes.
_COMPOSITE = "hostler.composite"
_PASSES = (
    "func.func(stablehlo-canonicalize-dynamism)",
    "func.func(stablehlo-check-shape-assertions)",
    "symbol-dce",
)


def fix_sizes(module: Module, input_types: Sequence[TensorType]) -> list[TensorType]:
    """Gives `main` these argument types, and all else the types that follow. Returns its results'.

    Composites come out as composites, each with a decomposition of its own.
    """
    main = mlir.main_function(module)
    _separate_calls(module, main)
    types = ",".join(str(mlir_types.tensor_type(type)) for type in input_types)
    arguments = [f"stablehlo-refine-arguments{{types='{types}'}}"] if types else []
    try:
        mlir.run_passes(module, [*arguments, "stablehlo-refine-shapes"])
        _size_bitcasts(module)
        mlir.run_passes(module, _PASSES)
    except ir.MLIRError as error:
        cause = "".join(str(found.message) for found in error.error_diagnostics[:1])
        cause = re.sub(r"^'[\w.]+' op ", "", cause).partition("\n")[0]
        given = show_types(input_types)
        raise ShapeError(f"the program cannot take {given}"[:300], cause[:500]) from None
    _restore_composites(module)
    results = [mlir_types.read_type(type, "out") for type in main.type.results]
    if not all(type.is_static for type in results):
        raise ShapeError(f"the sizes of the results {show_types(results)} depend on the data")
    return results


def fix_sizes_as_declared(
    module: Module, input_types: Sequence[TensorType], output_types: Sequence[TensorType]
) -> None:
    """`fix_sizes`, where a manifest has said what the results are."""
    results = fix_sizes(module, input_types)
    if results != list(output_types):
        raise ArtifactError(
            f"the manifest says that the program returns {show_types(output_types)}, "
            f"and it returns {show_types(results)}"
        )


def fixed_entry(entry: Entry, input_types: Sequence[TensorType]) -> tuple[bytes, list[TensorType]]:
    """The entry alone as `main`, for these arguments, and the types of its results."""
    assert entry.signature is not None
    with mlir.context():
        module, results = modules.open_entry(entry), entry.signature.output_types
        if entry.signature.is_symbolic or not entry.signature.knows_outputs:
            results = fix_sizes(module, input_types)
        return mlir.serialize(module, mlir.NEWEST_VERSION), results


def _size_bitcasts(module: Module) -> None:
    """Refinement leaves the result of a bitcast that changes the width dynamic."""
    for op in modules.operations(module):
        if op.name == "stablehlo.bitcast_convert" and op.operands[0].type.has_static_shape:
            known, type = op.operands[0].type.shape, op.result.type
            shape = [*known, *type.shape[len(known) :]][: type.rank]
            op.result.set_type(ir.RankedTensorType.get(shape, type.element_type))


def _separate_calls(module: Module, main: Any) -> None:
    """Refinement takes no composite, and refines a function for one set of argument types."""
    originals = modules.functions(module)
    pending, count = [(main, ["main"])], 0
    while pending:
        caller, chain = pending.pop()
        for op in [op for op in modules.operations(caller) if op.name in modules.CALLEE]:
            attribute = modules.CALLEE[op.name]
            name = modules.text_of(op, attribute)
            if name in chain:
                raise ShapeError(f"the function {name!r} calls itself, which XLA cannot run")
            copy = originals[name].operation.clone(ir.InsertionPoint(module.body))
            count += 1
            symbol = modules.unused_name(f"{name}.call{count}", originals)
            modules.set_text(copy, "sym_name", symbol)
            modules.set_text(copy, "sym_visibility", "private")
            op.attributes[attribute] = ir.FlatSymbolRefAttr.get(symbol)
            if op.name != "func.call":
                _call_in_place_of(op, copy, symbol)
            pending.append((copy, [*chain, name]))
    mlir.run_passes(module, ["symbol-dce"])


def _call_in_place_of(composite: Any, callee: Any, symbol: str) -> None:
    # Refinement drops leading integer operands that are constant. A float in front shields them.
    with ir.InsertionPoint(composite), composite.location:
        shield = stablehlo.constant(mlir_types.dense_attribute(np.zeros((), np.float32)))
        types = [result.type for result in composite.results]
        call = func.CallOp(types, symbol, [shield, *composite.operands])
    attributes = modules.attributes_of(callee)
    block = callee.entry_block
    block.add_argument(shield.type, callee.location)
    for _ in attributes:
        old = block.arguments[0]
        old.replace_all_uses_with(block.add_argument(old.type, callee.location))
        block.erase_argument(0)
    modules.retype(callee, [{}, *attributes])
    call.attributes[_COMPOSITE] = ir.DictAttr.get(mlir.attributes(composite))
    _replace(composite, call)


def _types(values: Any) -> list[Any]:
    return [value.type for value in values]


def _restore_composites(module: Module) -> None:
    functions = modules.functions(module)
    calls = [op for op in modules.operations(module) if op.name == "func.call"]
    for call in calls:
        if _COMPOSITE not in call.attributes:
            continue
        callee = functions[modules.text_of(call, "callee")]
        attributes = modules.attributes_of(callee)[1:]
        callee.entry_block.erase_argument(0)
        modules.retype(callee, attributes)
        held = {named.name: named.attr for named in call.attributes[_COMPOSITE]}
        with ir.InsertionPoint(call), call.location:
            operands = list(call.operands)[1:]
            name = stablehlo.CompositeOp.OPERATION_NAME
            _replace(call, ir.Operation.create(name, _types(call.results), operands, held))


def _replace(old: Any, new: Any) -> None:
    for before, after in zip(old.results, new.results, strict=True):
        before.replace_all_uses_with(after)
    old.erase()
