"""Rebuilds a graph, and the regions in it, through one rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hostler.ir.builder import Builder, current, interpret
from hostler.ir.graph import Graph, Node, Value
from hostler.ir.ops import Op
from hostler.ir.table import Rule

# Adds the replacement of (op, operands) to the current graph, or returns None to keep the node.
Rewrite = Callable[[Op, list[Value]], Sequence[Value] | None]


def rebuild(graph: Graph, visit: Callable[[Node, list[Value]], Sequence[Value]]) -> Graph:
    """A graph with the same inputs, in which `visit` has stood in for each node."""
    with Builder(isolated=True) as builder:
        inputs = [builder.input(value.type, value.name) for value in graph.inputs]
        return builder.finish(interpret(graph, inputs, visit))


def rewrite(graph: Graph, rule: Rewrite) -> Graph:
    """Applies the rule once to each node, regions first. Operands are the rewritten ones."""

    def visit(node: Node, operands: list[Value]) -> Sequence[Value]:
        op = node.op
        if op.region_fields:
            op = op.map_regions(lambda region: rewrite(region, rule))
        results = rule(op, operands)
        if results is None:
            return current().add(op, operands, [result.type for result in node.results])
        return results

    return graph.derived(rule, lambda: rebuild(graph, visit))


def graph_of_rule(rule: Rule | None, op: Op, operands: Sequence[Value]) -> Graph | None:
    """What `rule(op, *operands)` builds. None without a rule, or if it gives None to decline."""
    if rule is None:
        return None
    location = current().location
    with Builder(isolated=True) as builder:
        builder.location = location
        results = rule(op, *[builder.input(x.type) for x in operands])
        return None if results is None else builder.finish(results)


def _drop_effect(op: Op, operands: list[Value]) -> Sequence[Value] | None:
    return [] if op.effectful else None


def without_effects(graph: Graph) -> Graph:
    """The graph to run when its work is only being repeated. Effectful ops have no results."""
    return rewrite(graph, _drop_effect) if graph.has_effects else graph
