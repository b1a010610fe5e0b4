"""Keeps an integer divisor of 0 from MLIR's folder, which may divide by it and kill the process."""

from __future__ import annotations

from typing import Any

from hostler.compiler import mlir, modules
from hostler.compiler.mlir import ir, stablehlo

FIXED_IN = (0, 11, 2)
_FOLDER_CRASHES = mlir.JAXLIB_VERSION < FIXED_IN


def may_need(bytecode: bytes) -> bool:
    return _FOLDER_CRASHES and (b"divide_v" in bytecode or b"remainder_v" in bytecode)


def guard(module: mlir.Module) -> None:
    """Any divisor may fold to 0. As in XLA, x / 0 has every bit set, and x % 0 is x."""
    if not _FOLDER_CRASHES:
        return
    for op in list(filter(_may_divide_by_zero, modules.operations(module))):
        x, y = op.operands
        with ir.InsertionPoint(op), op.location:
            # These ops need no static shape, and all fold, as they must in a quotient of sizes.
            zeros = stablehlo.subtract(y, y)
            is_zero = stablehlo.compare(y, zeros, stablehlo.ComparisonDirectionAttr.get("EQ"))
            all_bits = stablehlo.subtract(zeros, stablehlo.convert(y.type, is_zero))
            op.operands[1] = stablehlo.select(is_zero, all_bits, y)
        with ir.InsertionPoint.after(op), op.location:
            by_zero = all_bits if op.name == "stablehlo.divide" else x
            result = stablehlo.SelectOp(is_zero, by_zero, op.result, results=[op.result.type])
        op.result.replace_all_uses_except(result.result, result.operation)


def _may_divide_by_zero(op: Any) -> bool:
    is_division = op.name in ("stablehlo.divide", "stablehlo.remainder")
    if not (is_division and isinstance(op.result.type.element_type, ir.IntegerType)):
        return False
    return not modules.splat_of(op.operands[1])
