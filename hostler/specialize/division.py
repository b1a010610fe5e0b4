"""Keeps float divisions as exact as StableHLO defines them.

XLA multiplies by the reciprocal of a constant or broadcast divisor, so that 41 / 41 is below 1,
and regroups chains of divisions. On a GPU its float32 division is also approximate.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.mlir import ir, stablehlo
from hostler.compiler.modules import splat_of

# Up to this many divisors a GPU's time goes to the launch, and not to their float64 reciprocals.
_FEW_ELEMENTS = 2**16


def may_need(bytecode: bytes) -> bool:
    """An artifact names each kind of op that it holds."""
    return b"divide_v" in bytecode


def keep_exact(module: mlir.Module, platform: str) -> None:
    for op in [op for op in modules.operations(module) if op.name == "stablehlo.divide"]:
        (x, y), type = op.operands, op.result.type
        inexact = isinstance(type.element_type, ir.FloatType | ir.ComplexType)
        if not (inexact and type.has_static_shape) or _loses_nothing(x, y):
            continue
        with ir.InsertionPoint(op), op.location:
            if platform != "gpu" or not isinstance(type.element_type, ir.F32Type):
                _hide_operands(op)
            elif splat_of(y) is not None or math.prod(_unrepeated(y).type.shape) <= _FEW_ELEMENTS:
                op.result.replace_all_uses_with(_through_float64(x, y))
                op.erase()


def _unrepeated(x: Any) -> Any:
    while modules.maker(x) == "stablehlo.broadcast_in_dim":
        x = x.owner.operands[0]
    return x


def _loses_nothing(x: Any, y: Any) -> bool:
    """For a reciprocal, a divisor such as 8, and a softmax, whose exponentials are rounded."""
    fraction, exponent = math.frexp(splat_of(y) or 0)
    is_power = abs(fraction) == 0.5 and abs(exponent) < 14
    return is_power or splat_of(x) == 1 or modules.maker(x) == "stablehlo.exponential"


def _hide_operands(op: Any) -> None:
    """XLA cannot see through a choice. This one changes only quotients that are NaN anyway."""
    x, y = op.operands
    # A sum is quicker, but in some 8-bit floats it overflows to NaN.
    is_tiny = getattr(x.type.element_type, "width", 32) <= 8
    both = stablehlo.maximum(x, y) if is_tiny else stablehlo.add(x, y)
    is_nan = stablehlo.compare(both, both, stablehlo.ComparisonDirectionAttr.get("NE"))
    op.operands[1] = stablehlo.select(is_nan, both, y)
    if modules.maker(x) == "stablehlo.divide":
        op.operands[0] = stablehlo.select(is_nan, both, x)


def _through_float64(x: Any, y: Any) -> Any:
    """A float64 reciprocal is close enough for the product to round to the float32 quotient."""

    def wide(like: Any) -> Any:
        return ir.RankedTensorType.get(like.type.shape, ir.F64Type.get())

    def reciprocal(y: Any) -> Any:
        if modules.maker(y) == "stablehlo.broadcast_in_dim":
            axes = y.owner.attributes["broadcast_dimensions"]
            return stablehlo.broadcast_in_dim(wide(y), reciprocal(y.owner.operands[0]), axes)
        one = mlir_types.constant(np.ones(()))
        ones = stablehlo.broadcast_in_dim(wide(y), one, [])
        return stablehlo.divide(ones, stablehlo.convert(wide(y), y))

    product = stablehlo.multiply(stablehlo.convert(wide(x), x), reciprocal(y))
    return stablehlo.convert(x.type, product)
