"""Checks that a graph is closed, in order and well typed."""

from __future__ import annotations

from hostler.errors import CompileError, Error
from hostler.ir.graph import Graph
from hostler.ir.types import show_types


def verify(graph: Graph) -> None:
    """Raises, at the line of the node at fault, unless the graph and its regions are valid."""
    _verify(graph, set())


def _verify(graph: Graph, verified: set[int]) -> None:
    verified.add(id(graph))
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise CompileError("a graph lists one value as two inputs")
    for node in graph.nodes:
        try:
            if not defined.issuperset(node.operands):
                raise CompileError(f"{node.op.name} uses a value that is not defined before it")
            if not defined.isdisjoint(node.results):
                raise CompileError(f"{node.op.name} defines a value a second time")
            expected = node.op.result_types(*[operand.type for operand in node.operands])
            actual = tuple(result.type for result in node.results)
            if actual != expected:
                raise CompileError(
                    f"{node.op.name} gives {show_types(expected)}, not {show_types(actual)}"
                )
        except Error as error:
            error.location = node.location
            raise
        defined.update(node.results)
    if not defined.issuperset(graph.outputs):
        raise CompileError("a graph returns a value that it does not define")
    for region in graph.regions:
        if id(region) not in verified:
            _verify(region, verified)
