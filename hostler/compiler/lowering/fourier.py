"""Lowering of the Fourier transform."""

from __future__ import annotations

from typing import Any

from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue, stablehlo
from hostler.ir import ops
from hostler.ir.emit import prims
from hostler.ir.graph import Node, Value


@LOWERINGS.rule(ops.Fft)
def _fft(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    op: Any = node.op

    def of_real_signal(spectrum: Value) -> Value:
        twice = prims.iota(spectrum.shape, -1) * 2
        is_real = prims.equal(twice, 0) | prims.equal(twice, op.lengths[-1])
        return prims.make_complex(
            prims.real(spectrum), prims.select(is_real, 0, prims.imag(spectrum))
        )

    if op.kind == "irfft":
        # A CPU ignores these imaginary parts, but what a GPU makes of them is undefined.
        x = scope.compose(of_real_signal, node, node.operands, x)
    return stablehlo.fft(x, stablehlo.FftTypeAttr.get(op.kind.upper()), op.lengths)
