"""Lowering of the Fourier transform."""

from __future__ import annotations

from typing import Any

from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue, stablehlo
from hostler.ir import build, ops
from hostler.ir.graph import Node, Value


@LOWERINGS.rule(ops.Fft)
def _fft(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    op: Any = node.op

    def of_real_signal(spectrum: Value) -> Value:
        twice = build.iota(spectrum.shape, -1) * 2
        is_real = build.equal(twice, 0) | build.equal(twice, op.lengths[-1])
        return build.make_complex(
            build.real(spectrum), build.select(is_real, 0, build.imag(spectrum))
        )

    if op.kind == "irfft":
        # A CPU ignores these imaginary parts, but what a GPU makes of them is undefined.
        x = scope.compose(of_real_signal, node, node.operands, x)
    return stablehlo.fft(x, stablehlo.FftTypeAttr.get(op.kind.upper()), op.lengths)
