"""Lowering of the elementwise ops that XLA or CHLO, left alone, get wrong for some values."""

from __future__ import annotations

from functools import partial

from hostler.compiler.lowering import complex_edges
from hostler.compiler.lowering.arithmetic import direct, formula
from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Node, Value
from hostler.ir.table import Rule


@LOWERINGS.rule(ops.Log1p)
def _log1p(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    result = direct(scope, node, x)
    if node.operands[0].dtype != dtypes.float64:
        return result

    # XLA's float64 series loses two digits near -0.4, where 1 + x loses nothing.
    def mended(x: Value, series: Value) -> Value:
        return prims.select(x < -0.25, prims.log(x + 1), series)

    return scope.compose(mended, node, [*node.operands, *node.results], x, result)


@LOWERINGS.rule(ops.Atanh)
def _atanh(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    if node.operands[0].dtype != dtypes.float64:
        return formula(scope, node, x)
    return scope.compose(lambda x: (prims.log1p(x) - prims.log1p(-x)) / 2, node, node.operands, x)


@LOWERINGS.rule(ops.Pow)
def _pow(scope: Scope, node: Node, x: MlirValue, y: MlirValue) -> MlirValue:
    """XLA reads only the low 6 bits of an integer exponent."""
    if node.results[0].dtype in dtypes.INTEGER:
        known = prims.splat_of(node.operands[1])
        if known is None or not 0 <= known < 64:
            return scope.compose(_power_by_squaring, node, node.operands, x, y)
    return direct(scope, node, x, y)


def _power_by_squaring(base: Value, exponent: Value) -> Value:
    result, square, rest = prims.full_like(base, 1), base, exponent
    for _ in range(8 * base.dtype.itemsize):
        result = prims.select(prims.equal(rest & 1, 1), result * square, result)
        square, rest = square * square, rest >> 1
    if base.dtype in dtypes.UNSIGNED:
        return result
    return prims.select((exponent >= 0) | prims.equal(prims.absolute(base), 1), result, 0)


@LOWERINGS.rule(ops.Sin, ops.Sinh)
def _sine(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    """Of a complex number XLA takes a difference of exponentials, which cancels near 0."""
    circular = isinstance(node.op, ops.Sin)
    if node.results[0].dtype not in dtypes.COMPLEX:
        return (direct if circular else formula)(scope, node, x)

    def by_parts(z: Value) -> Value:
        a, b = (prims.imag(z), prims.real(z)) if circular else (prims.real(z), prims.imag(z))
        odd = emit(ops.Sinh(), a) * prims.cos(b)
        even = prims.select(prims.equal(b, 0), b, emit(ops.Cosh(), a) * prims.sin(b))
        return prims.make_complex(even, odd) if circular else prims.make_complex(odd, even)

    return scope.compose(by_parts, node, node.operands, x)


def _at_complex_edges(plain: Rule, scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    if node.operands[0].dtype not in dtypes.COMPLEX:
        return plain(scope, node, x)
    values = [*node.operands, *node.results]
    if repair := complex_edges.REPAIRS.get(type(node.op)):
        return scope.compose(repair, node, values, x, plain(scope, node, x))
    edges = complex_edges.EDGES[type(node.op)]
    folded = scope.compose(partial(complex_edges.reflected, edges), node, node.operands, x)
    return scope.compose(
        partial(complex_edges.mended, edges), node, values, x, plain(scope, node, folded)
    )


# Last, since this goes around the rules above.
_WITH_EDGES = [*complex_edges.REPAIRS, *complex_edges.EDGES]
LOWERINGS.update({op: partial(_at_complex_edges, LOWERINGS[op]) for op in _WITH_EDGES})
