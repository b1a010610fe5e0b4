"""Removes what no output needs, down to single carries of a loop. Effects stay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hostler.ir import ops
from hostler.ir.builder import copy_node, emit_all
from hostler.ir.graph import Graph, Node, Value
from hostler.transforms.dependence import Flags, either, flagged, unflagged
from hostler.transforms.rewrite import rebuild


class _Trimmed(NamedTuple):
    """A smaller op, and which of the old operands and results it has."""

    op: ops.Op
    operands: Flags
    results: Flags


def remove_dead_code(graph: Graph) -> Graph:
    return prune(graph, (True,) * len(graph.outputs))[0]


def prune(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, Flags]:
    """The graph with only the wanted outputs, and which of its inputs that graph reads."""
    return graph.derived((prune, tuple(wanted)), lambda: _prune(graph, wanted))


def keep_inputs(graph: Graph, kept: Sequence[bool]) -> Graph:
    """The graph without some inputs that it does not read."""
    return graph if all(kept) else Graph(flagged(graph.inputs, kept), graph.nodes, graph.outputs)


def _prune(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, Flags]:
    outputs = flagged(graph.outputs, wanted)
    live = set(outputs)
    kept: list[Node] = []
    trimmed: dict[Node, _Trimmed] = {}
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.results) and not node.op.has_effects:
            continue
        kept.append(node)
        if not node.op.region_fields:
            live.update(node.operands)
            continue
        smaller = _trim(node, tuple(result in live for result in node.results))
        live.update(flagged(node.operands, smaller.operands))
        if any(
            new is not old for new, old in zip(smaller.op.regions, node.op.regions, strict=True)
        ):
            trimmed[node] = smaller
    used = tuple(value in live for value in graph.inputs)
    if len(kept) == len(graph.nodes) and all(wanted) and not trimmed:
        return graph, used
    kept.reverse()
    if not trimmed:
        return Graph(graph.inputs, kept, outputs), used

    remaining = set(kept)

    def visit(node: Node, operands: list[Value]) -> Sequence[Any]:
        if node not in remaining:
            return [None] * len(node.results)
        if node not in trimmed:
            return copy_node(node, operands)
        op, kept_operands, kept_results = trimmed[node]
        return unflagged(emit_all(op, *flagged(operands, kept_operands)), kept_results)

    return rebuild(Graph(graph.inputs, graph.nodes, outputs), visit), used


def _trim(node: Node, wanted: Flags) -> _Trimmed:
    op = node.op
    if isinstance(op, ops.Cond):
        pruned = [prune(branch, wanted) for branch in op.branches]
        used = tuple(map(any, zip(*(reads for _, reads in pruned), strict=True)))
        branches = tuple(keep_inputs(branch, used) for branch, _ in pruned)
        return _Trimmed(ops.Cond(branches), (True, *used), wanted)
    if isinstance(op, ops.While):
        condition, tested = prune(op.condition, (True,))
        body, used, wanted = _prune_loop(op, either(wanted, tested[: op.carry_count]))
        used = either(used, tested)
        smaller = op.replace(condition=keep_inputs(condition, used), body=keep_inputs(body, used))
        return _Trimmed(smaller, used, wanted)
    if isinstance(op, ops.Scan):
        body, used, wanted = _prune_loop(op, wanted)
        carry, xs, _ = op.split(used)
        counts = {"carry_count": sum(carry), "xs_count": sum(xs)}
        return _Trimmed(op.replace(body=keep_inputs(body, used), **counts), used, wanted)
    # A named function keeps its signature, so that all its calls still share it.
    everything = (True,) * len(node.operands), (True,) * len(node.results)
    return _Trimmed(op.map_regions(remove_dead_code), *everything)


def _prune_loop(op: ops.Loop, wanted: Flags) -> tuple[Graph, Flags, Flags]:
    """The body, the operands it needs, and the results it gives: a carry that is read stays."""
    count = op.carry_count
    while True:
        body, used = prune(op.body, wanted)
        carry = either(wanted[:count], used[:count])
        if carry == wanted[:count]:
            return body, carry + used[count:], wanted
        wanted = carry + wanted[count:]
