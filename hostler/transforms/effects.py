"""Keeps prints and checks in order, and makes checks for NaN.

XLA orders two ops only if one uses the other's result. So each effect takes a scalar from the one
before it, and gives one to the next.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from hostler.ir import dtypes, ops, symbolic
from hostler.ir.builder import closed_graph, copy_node, current, emit_all, inline, interpret
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Graph, Node, Value
from hostler.ir.types import TensorType
from hostler.transforms.rewrite import rebuild

Values = list[Value]

_TURN = TensorType((), dtypes.float32)


def order_effects(graph: Graph) -> Graph:
    """For an expanded graph, whose only regions with effects are of cond, while and calls."""
    if not graph.has_effects:
        return graph
    return closed_graph(lambda *xs: _run(graph, prims.zeros(_TURN), xs)[1:], graph.input_types)


def _run(graph: Graph, turn: Value, xs: Sequence[Value]) -> Values:
    """The next turn, then the graph's outputs."""

    def visit(node: Node, operands: Values) -> Sequence[Value]:
        nonlocal turn
        if not node.op.has_effects:
            return copy_node(node, operands)
        turn, *results = _run_node(node, turn, operands)
        return results

    outputs = interpret(graph, xs, visit)
    return [turn, *outputs]


def _in_turn(graph: Graph) -> Graph:
    types = [_TURN, *graph.input_types]
    return graph.derived(
        _in_turn, lambda: closed_graph(lambda turn, *xs: _run(graph, turn, xs), types)
    )


def _run_node(node: Node, turn: Value, xs: Values) -> Values:
    op = node.op
    if isinstance(op, ops.Cond):
        return emit_all(op.map_regions(_in_turn), xs[0], turn, *xs[1:])
    if isinstance(op, ops.While):
        tested = _in_turn(op.condition)
        condition = Graph(tested.inputs, tested.nodes, tested.outputs[1:])
        return emit_all(op.replace(condition=condition, body=_in_turn(op.body)), turn, *xs)
    if not isinstance(op, ops.EffectComposite):
        return emit_all(op.map_regions(_in_turn), turn, *xs)
    op = op.replace(body=_in_turn(op.body))
    if op.function != "hostler.check":
        return emit_all(op, turn, *xs)
    options = dict(op.options)
    if not options["file"]:
        options |= {"file": os.path.basename(node.location.file), "line": node.location.line}
    failing = op.replace(options=tuple(options.items()))
    # A check that holds does not call the host.
    return regions.cond(
        prims.reduce_all(xs[0]), [lambda: emit_all(failing, turn, *xs), lambda: [turn]]
    )


def _has_nan(values: Sequence[Value]) -> Value:
    found = prims.constant(False, dtypes.bool_)
    for x in values:
        if x.dtype in dtypes.INEXACT:
            found = found | prims.reduce_any(prims.is_nan(x))
    return found


def with_nan_checks(graph: Graph) -> Graph:
    """The graph with a check after each op, that it made no NaN out of operands that had none."""

    def visit(node: Node, operands: Values) -> Sequence[Value]:
        op = node.op
        if isinstance(op, ops.Wrapper):
            return inline(with_nan_checks(op.body), operands)
        if isinstance(op, ops.Composite):
            body = symbolic.body_at(op, regions.types_of(operands))
            return inline(with_nan_checks(body), operands)
        if isinstance(op, ops.Cond | ops.Loop):
            return current().emit(op.map_regions(with_nan_checks), operands)
        results = copy_node(node, operands)
        if operands and any(y.dtype in dtypes.INEXACT for y in results):
            check = ops.Check(ops.NAN_MESSAGE + op.name, *node.location)
            emit_all(check, _has_nan(operands) | ~_has_nan(results))
        return results

    return graph.derived(with_nan_checks, lambda: rebuild(graph, visit))
