"""Lowering of elementwise ops, products and solves."""

from __future__ import annotations

from typing import Any

from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue, chlo, ir, stablehlo
from hostler.ir import dtypes, ops
from hostler.ir.emit import prims
from hostler.ir.graph import Node

DIRECT: dict[type[ops.Op], Any] = {
    ops.Real: stablehlo.RealOp,
    ops.Imag: stablehlo.ImagOp,
    ops.Neg: stablehlo.NegOp,
    ops.Not: stablehlo.NotOp,
    ops.Ceil: stablehlo.CeilOp,
    ops.Floor: stablehlo.FloorOp,
    ops.Round: stablehlo.RoundNearestEvenOp,
    ops.IsFinite: stablehlo.IsFiniteOp,
    ops.Exp: stablehlo.ExpOp,
    ops.Expm1: stablehlo.Expm1Op,
    ops.Log: stablehlo.LogOp,
    ops.Log1p: stablehlo.Log1pOp,
    ops.Logistic: stablehlo.LogisticOp,
    ops.Sqrt: stablehlo.SqrtOp,
    ops.Rsqrt: stablehlo.RsqrtOp,
    ops.Sin: stablehlo.SineOp,
    ops.Cos: stablehlo.CosineOp,
    ops.Tan: stablehlo.TanOp,
    ops.Tanh: stablehlo.TanhOp,
    ops.Sinh: chlo.SinhOp,
    ops.Cosh: chlo.CoshOp,
    ops.Asin: chlo.AsinOp,
    ops.Acos: chlo.AcosOp,
    ops.Atan: chlo.AtanOp,
    ops.Asinh: chlo.AsinhOp,
    ops.Acosh: chlo.AcoshOp,
    ops.Atanh: chlo.AtanhOp,
    ops.Erf: chlo.ErfOp,
    ops.Erfc: chlo.ErfcOp,
    ops.ErfInv: chlo.ErfInvOp,
    ops.Add: stablehlo.AddOp,
    ops.Sub: stablehlo.SubtractOp,
    ops.Mul: stablehlo.MulOp,
    ops.Div: stablehlo.DivOp,
    ops.Rem: stablehlo.RemOp,
    ops.Pow: stablehlo.PowOp,
    ops.Atan2: stablehlo.Atan2Op,
    ops.Min: stablehlo.MinOp,
    ops.Max: stablehlo.MaxOp,
    ops.And: stablehlo.AndOp,
    ops.Or: stablehlo.OrOp,
    ops.Xor: stablehlo.XorOp,
    ops.ShiftLeft: stablehlo.ShiftLeftOp,
    ops.ShiftRightLogical: stablehlo.ShiftRightLogicalOp,
    ops.ShiftRightArithmetic: stablehlo.ShiftRightArithmeticOp,
    ops.Complex: stablehlo.ComplexOp,
    ops.Select: stablehlo.SelectOp,
}
_FORMULAS = [op for op, built in DIRECT.items() if built.OPERATION_NAME.startswith("chlo.")]


@LOWERINGS.rule(*DIRECT)
def direct(scope: Scope, node: Node, *operands: MlirValue) -> MlirValue:
    return DIRECT[type(node.op)](*operands).result


@LOWERINGS.rule(*_FORMULAS)
def formula(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    """CHLO spells these out in the operand's dtype, and a narrow one cannot hold the steps."""
    given = node.operands[0].type
    wide = given.with_dtype(dtypes.accumulator(given.dtype))
    if wide is given:
        return direct(scope, node, x)
    result = direct(scope, node, stablehlo.convert(scope.type(wide), x))
    return stablehlo.convert(scope.type(given), result)


# A kernel's graph is lowered as it is built, with no expansion.
LOWERINGS[ops.StopGradient] = lambda scope, node, x: x


@LOWERINGS.rule(ops.Abs)
def _abs(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    return x if node.operands[0].dtype in dtypes.UNSIGNED else stablehlo.abs(x)


@LOWERINGS.rule(ops.Sign)
def _sign(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    if node.operands[0].dtype in dtypes.UNSIGNED:
        return scope.compose(lambda value: prims.minimum(value, 1), node, node.operands, x)
    return stablehlo.sign(x)


@LOWERINGS.rule(ops.Square)
def _square(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    return stablehlo.multiply(x, x)


@LOWERINGS.rule(ops.Comparison)
def _compare(scope: Scope, node: Node, x: MlirValue, y: MlirValue) -> MlirValue:
    return stablehlo.compare(x, y, stablehlo.ComparisonDirectionAttr.get(node.op.name.upper()))


@LOWERINGS.rule(ops.Convert)
def _convert(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    return stablehlo.convert(scope.result_type(node), x)


def precision(dtype: dtypes.DType, tf32: bool) -> Any:
    """The precision of both operands of a product. By default a GPU rounds float32 to TF32."""
    exact = dtypes.real_part(dtype) == dtypes.float32 and not tf32
    return ir.ArrayAttr.get([stablehlo.PrecisionAttr.get("HIGHEST" if exact else "DEFAULT")] * 2)


@LOWERINGS.rule(ops.DotGeneral)
def _dot_general(scope: Scope, node: Node, x: MlirValue, y: MlirValue) -> MlirValue:
    op: Any = node.op
    axes = stablehlo.DotDimensionNumbers.get(*map(list, (*op.batch, *op.contracting)))
    config = precision(node.operands[0].dtype, op.tf32)
    return stablehlo.dot_general(scope.result_type(node), x, y, axes, precision_config=config)


@LOWERINGS.rule(ops.Cholesky)
def _cholesky(scope: Scope, node: Node, a: MlirValue) -> MlirValue:
    op: Any = node.op
    factor = stablehlo.cholesky(a, lower=ir.BoolAttr.get(op.lower))
    # StableHLO leaves the other triangle to the device.
    return scope.compose(lambda x: prims.triangle(x, op.lower), node, node.results, factor)


@LOWERINGS.rule(ops.TriangularSolve)
def _triangular_solve(scope: Scope, node: Node, a: MlirValue, b: MlirValue) -> MlirValue:
    op: Any = node.op
    flags = map(ir.BoolAttr.get, (op.left, op.lower, op.unit_diagonal))
    transpose = stablehlo.TransposeAttr.get("TRANSPOSE" if op.transpose else "NO_TRANSPOSE")
    return stablehlo.triangular_solve(a, b, *flags, transpose)


@LOWERINGS.rule(ops.Rng)
def _rng(scope: Scope, node: Node, state: MlirValue) -> list[MlirValue]:
    result = node.results[1].type
    unsigned = result.with_dtype(dtypes.integer_of_width(result.dtype, signed=False))
    algorithm = stablehlo.RngAlgorithmAttr.get("THREE_FRY")
    state, bits = stablehlo.rng_bit_generator(state.type, scope.type(unsigned), algorithm, state)
    return [
        state,
        bits if unsigned is result else stablehlo.bitcast_convert(scope.type(result), bits),
    ]
