"""From a prepared graph to the bytes of a portable artifact."""

from __future__ import annotations

from hostler.compiler import mlir
from hostler.compiler.lowering import lower
from hostler.ir.errors import CompileError
from hostler.ir.graph import Graph


def passes(symbolic: bool, target: str) -> list[str]:
    steps = ["func.func(chlo-legalize-to-stablehlo)"]
    if symbolic:
        # CHLO sizes its constants with the shape dialect, which is not portable.
        steps.append("func.func(shape-legalize-to-stablehlo)")
    if target != mlir.NEWEST_VERSION:
        steps.append(f"stablehlo-compatibility-expander{{target={target}}}")
    return [*steps, "canonicalize", "cse", "symbol-dce"]


def build_module(graph: Graph, target: str, locations: bool) -> mlir.Module:
    """Lowers, verifies, legalizes and simplifies, in the current context."""
    module = lower(graph, locations)
    module.operation.verify()
    mlir.run_passes(module, passes(not all(t.is_static for t in graph.input_types), target))
    return module


def compile_graph(
    graph: Graph, target: str = mlir.NEWEST_VERSION, locations: bool = False
) -> bytes:
    """The portable artifact of a graph that `transforms.expand.prepare` has been over."""
    try:
        with mlir.context():
            return mlir.serialize(build_module(graph, target, locations), target)
    except mlir.MlirFailure as failure:
        raise CompileError(
            f"the program cannot be written as StableHLO {target}", str(failure)
        ) from None
