"""MLIR's passes, which verify, legalize and clean up a lowered module."""

from __future__ import annotations

from hostler.compiler import mlir
from hostler.compiler.lowering import lower
from hostler.ir.graph import Graph


def legalizing_passes(symbolic: bool) -> list[str]:
    steps = ["func.func(chlo-legalize-to-stablehlo)"]
    if symbolic:
        # CHLO sizes its constants with the shape dialect, which is not portable.
        steps.append("func.func(shape-legalize-to-stablehlo)")
    return steps


def passes(symbolic: bool, target: str) -> list[str]:
    steps = legalizing_passes(symbolic)
    if target != mlir.NEWEST_VERSION:
        steps.append(f"stablehlo-compatibility-expander{{target={target}}}")
    return [*steps, "canonicalize", "cse", "symbol-dce"]


def build_module(graph: Graph, target: str, locations: bool) -> mlir.Module:
    """Lowers, verifies, legalizes and simplifies, in the current context."""
    module = lower(graph, locations)
    module.operation.verify()
    mlir.run_passes(module, passes(not all(t.is_static for t in graph.input_types), target))
    return module
