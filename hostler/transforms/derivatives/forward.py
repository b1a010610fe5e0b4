"""Forward mode: one walk that carries a tangent beside each value."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from hostler.errors import TraceError
from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph, copy_node, emit, interpret
from hostler.ir.graph import Graph, Node, Value
from hostler.ir.table import Rule
from hostler.transforms.decompose.core import decompose
from hostler.transforms.dependence import HAS_DERIVATIVE, Flags, flagged, unflagged
from hostler.transforms.derivatives import tables
from hostler.transforms.derivatives.sums import accumulate
from hostler.transforms.derivatives.tables import Tangents, Values, or_zeros, present
from hostler.transforms.rewrite import graph_of_rule


def push_forward(
    graph: Graph, xs: Sequence[Value], ts: Sequence[Value | None]
) -> tuple[Values, Tangents]:
    """Adds the graph, and its derivative along `ts`, to the current one."""

    def visit(
        node: Node, pairs: list[tuple[Value, Value | None]]
    ) -> list[tuple[Value, Value | None]]:
        operands, tangents = [x for x, _ in pairs], [t for _, t in pairs]
        if not any(tangents) or not any(HAS_DERIVATIVE.results(node, present(tangents))):
            return [(result, None) for result in copy_node(node, operands)]
        return list(zip(*_differentiate(node, operands, tangents), strict=True))

    outputs = interpret(graph, list(zip(xs, ts, strict=True)), visit)
    return [y for y, _ in outputs], [t for _, t in outputs]


def forward_graph(graph: Graph, given: Flags, wanted: Flags) -> Graph:
    """The graph from (inputs, the given tangents) to (outputs, the wanted tangents)."""

    def both(*inputs: Value) -> Values:
        count = len(given)
        ys, ts = push_forward(graph, inputs[:count], unflagged(inputs[count:], given))
        return [*ys, *or_zeros(flagged(ts, wanted), flagged(ys, wanted))]

    types = [*graph.input_types, *flagged(graph.input_types, given)]
    return graph.derived((forward_graph, given, wanted), lambda: closed_graph(both, types))


def equivalent_graph(node: Node) -> Graph | None:
    """The simpler graph that is differentiated in place of a node, if there is one."""
    op, op_class = node.op, type(node.op)
    rule = tables.EQUIVALENTS.find(op_class)
    if isinstance(op, ops.CompositeOp) and not any(t.find(op_class) for t in tables.ALL):
        rule = decompose
    return graph_of_rule(rule, op, node.operands)


def tangent_rule(node: Node) -> Rule:
    rule = tables.TANGENTS.find(type(node.op))
    if rule is None:
        raise TraceError(f"{node.op.name} has no derivative", location=node.location)
    return rule


def _differentiate(node: Node, xs: Values, ts: Tangents) -> tuple[Values, Tangents]:
    op, op_class = node.op, type(node.op)
    if (simpler := equivalent_graph(node)) is not None:
        return push_forward(simpler, xs, ts)
    if rule := tables.FORWARD.find(op_class):
        return rule(op, xs, ts)
    ys = list(copy_node(node, xs))
    given = [(index, t) for index, t in enumerate(ts) if t is not None]
    if op_class in tables.PARTIALS:
        terms = [tables.PARTIALS[op_class][index](t, *ys, *xs) for index, t in given]
    elif tables.BILINEAR.find(op_class):
        terms = [emit(op, *xs[:index], t, *xs[index + 1 :]) for index, t in given]
    elif tables.LINEAR.find(op_class):
        listed = zip(xs, ts, strict=True)
        terms = [
            emit(
                op, *(or_zeros([t], [x])[0] if x.dtype in dtypes.INEXACT else x for x, t in listed)
            )
        ]
    else:
        return ys, tangent_rule(node)(op, xs, ys, ts)
    return ys, [functools.reduce(accumulate, terms, None)]
