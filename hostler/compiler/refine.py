"""Fixes the symbolic sizes of a module for one call, since XLA takes only static shapes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostler.compiler import mlir, mlir_types, modules, zero_divisors
from hostler.compiler.mlir import Module, func, ir, stablehlo
from hostler.errors import ArtifactError, ShapeError
from hostler.ir.types import TensorType, show_types

MAX_CALL_DEPTH = 200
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
    _separate_calls(module, mlir.main_function(module))
    _copy_constants_to_calls(module)
    zero_divisors.guard(module)
    try:
        mlir.run_passes(module, [*argument_passes(input_types), "stablehlo-refine-shapes"])
        _size_bitcasts(module)
        mlir.run_passes(module, _PASSES)
    except ir.MLIRError as error:
        cause = _failed_assertion(module) or _cause(error)
        given = show_types(input_types)
        raise ShapeError(f"the program cannot take {given}"[:300], cause[:500]) from None
    _restore_composites(module)
    return result_types(module)


def argument_passes(input_types: Sequence[TensorType]) -> list[str]:
    types = ",".join(str(mlir_types.tensor_type(type)) for type in input_types)
    return [f"stablehlo-refine-arguments{{types='{types}'}}"] if types else []


def result_types(module: Module) -> list[TensorType]:
    results = [mlir_types.read_type(t, "out") for t in mlir.main_function(module).type.results]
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


def _cause(error: Any) -> str:
    message = "".join(str(found.message) for found in error.error_diagnostics[:1])
    return re.sub(r"^'[\w.]+' op ", "", message).partition("\n")[0]


def _failed_assertion(module: Module) -> str:
    """What the producer says of these sizes, which is clearer than the op that they broke."""

    def constant(value: Any) -> Any:
        known = modules.maker(value) == "stablehlo.constant"
        return np.array(value.owner.attributes["value"]).item() if known else "?"

    for op in modules.operations(module):
        if modules.text_of(op, "call_target_name") == "shape_assertion":
            holds, *shown = map(constant, op.operands)
            if not holds:
                message = modules.text_of(op, "error_message")
                for index, value in enumerate(shown):
                    message = message.replace(f"{{{index}}}", str(value))
                return message
    return ""


def _size_bitcasts(module: Module) -> None:
    """Refinement leaves the result of a bitcast that changes the width dynamic."""
    for op in modules.operations(module):
        if op.name == "stablehlo.bitcast_convert" and op.operands[0].type.has_static_shape:
            known, type = op.operands[0].type.shape, op.result.type
            shape = [*known, *type.shape[len(known) :]][: type.rank]
            op.result.set_type(ir.RankedTensorType.get(shape, type.element_type))


def _separate_calls(module: Module, main: Any) -> None:
    """Inlines each call, and gives each composite a decomposition of its own.

    Refinement takes no composite, refines a function for one set of argument types, and finds a
    callee's sizes only in its leading arguments.
    """
    originals, numbers = modules.functions(module), itertools.count()

    def separate(caller: Any, chain: list[str]) -> None:
        for op in [op for op in modules.operations(caller) if op.name in modules.CALLEE]:
            name = modules.text_of(op, modules.CALLEE[op.name])
            if name in chain or len(chain) > MAX_CALL_DEPTH:
                raise ShapeError(f"calls of {name!r} nest more than {MAX_CALL_DEPTH} deep")
            if originals[name].is_external:
                raise ArtifactError(f"the function {name!r} is called, and has no body")
            copy = originals[name].operation.clone(ir.InsertionPoint(module.body))
            symbol = modules.unused_name(f"{name}.call{next(numbers)}", originals)
            modules.set_text(copy, "sym_name", symbol)
            modules.set_text(copy, "sym_visibility", "private")
            separate(copy, [*chain, name])
            if op.name == "func.call":
                mlir.inline(op, copy)
                copy.erase()
            else:
                op.attributes["decomposition"] = ir.FlatSymbolRefAttr.get(symbol)
                _shield(op, copy, symbol)

    separate(main, ["main"])
    mlir.run_passes(module, ["symbol-dce"])


def _copy_constants_to_calls(module: Module) -> None:
    """Refinement visits the users of a repeated constant in that constant's place.

    It refines a call only once, so that must not be before the other operands have their sizes.
    """
    for call in [op for op in modules.operations(module) if op.name == "func.call"]:
        for index, operand in enumerate(call.operands):
            if modules.maker(operand) == "stablehlo.constant":
                call.operands[index] = operand.owner.clone(ir.InsertionPoint(call)).result


def _shield(op: Any, callee: Any, symbol: str) -> None:
    """Makes a composite a call that takes one more float first, and returns it last.

    Refinement drops leading integer operands that are constant, and a whole call whose results
    are all such or which has none. The float stops both.
    """
    block, count = callee.entry_block, len(op.operands)
    with ir.InsertionPoint(op), op.location:
        zero = mlir_types.constant(np.float32(0))
        call = func.CallOp([*_types(op.results), zero.type], symbol, [zero, *op.operands])
    call.attributes[_COMPOSITE] = ir.DictAttr.get(mlir.attributes(op))
    passed = block.add_argument(zero.type, callee.location)
    for _ in range(count):
        old = block.arguments[0]
        old.replace_all_uses_with(block.add_argument(old.type, callee.location))
        block.erase_argument(0)
    _set_results(callee, [*_terminator(callee).operands, passed])
    modules.retype(callee, [{}] * (count + 1))
    modules.replace(op, call)


def _restore_composites(module: Module) -> None:
    functions = modules.functions(module)
    calls = [op for op in modules.operations(module) if op.name == "func.call"]
    for call in calls:
        callee = functions[modules.text_of(call, "callee")]
        operands, results = list(call.operands)[1:], _types(call.results)[:-1]
        _set_results(callee, list(_terminator(callee).operands)[:-1])
        callee.entry_block.erase_argument(0)
        modules.retype(callee, [{}] * len(operands))
        held = {named.name: named.attr for named in call.attributes[_COMPOSITE]}
        with ir.InsertionPoint(call), call.location:
            name = stablehlo.CompositeOp.OPERATION_NAME
            modules.replace(call, ir.Operation.create(name, results, operands, held))


def _types(values: Any) -> list[Any]:
    return [value.type for value in values]


def _terminator(function: Any) -> Any:
    return function.entry_block.operations[-1].operation


def _set_results(function: Any, values: Sequence[Any]) -> None:
    old = _terminator(function)
    with ir.InsertionPoint(old), old.location:
        func.ReturnOp(values)
    old.erase()
    type = ir.FunctionType.get(function.type.inputs, _types(values))
    function.attributes["function_type"] = ir.TypeAttr.get(type)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]
