"""Lets a loop change a few rows of a large array without copying the rest.

XLA moves a read of rows into each operation that uses them. If one of those may run after a write
to the array, the write goes to a copy. A barrier around the read and the array keeps their order.
"""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir import dims, ops
from hostler.ir.builder import current, emit_all
from hostler.ir.graph import Graph, Node, Value
from hostler.transforms.rewrite import rebuild

_READS, _WRITES = (ops.DynamicSlice, ops.Gather), (ops.DynamicUpdate, ops.Scatter)
# Below this many elements, a copy costs less than the fusion that a barrier prevents.
_LARGE = 2**12


def order_reads(graph: Graph, in_loop: bool = False) -> Graph:
    if graph.op_classes.isdisjoint(_WRITES) or not (in_loop or ops.While in graph.op_classes):
        return graph
    return graph.derived((order_reads, in_loop), lambda: _order_reads(graph, in_loop))


def _order_reads(graph: Graph, in_loop: bool) -> Graph:
    reads, nodes = _racing_reads(graph) if in_loop else {}, list(graph.nodes)
    for read, write in reads.items():
        if (start := nodes.index(write)) < (stop := nodes.index(read) + 1):
            nodes[start:stop] = _postponed(write, nodes[start + 1 : stop])
    latest: dict[Value, Value] = {}

    def visit(node: Node, operands: list[Value]) -> Sequence[Value]:
        op, types = node.op, [result.type for result in node.results]
        if op.region_fields and not isinstance(op, ops.Composite):
            repeats = in_loop or isinstance(op, ops.While)
            op = op.map_regions(lambda region: order_reads(region, repeats))
        operands = [latest.get(old, new) for old, new in zip(node.operands, operands, strict=True)]
        results = current().add(op, operands, types)
        if node not in reads:
            return results
        rows, latest[node.operands[0]] = emit_all(ops.Barrier(), results[0], operands[0])
        return [rows]

    return rebuild(Graph(graph.inputs, nodes, graph.outputs), visit)


def _racing_reads(graph: Graph) -> dict[Node, Node]:
    """Each read of a large array that is also written, with that write."""
    writes = {node.operands[0]: node for node in graph.nodes if isinstance(node.op, _WRITES)}
    users: dict[Value, list[Node | None]] = {output: [None] for output in graph.outputs}
    for node in graph.nodes:
        for operand in node.operands:
            users.setdefault(operand, []).append(node)

    def only_feeds(node: Node, write: Node) -> bool:
        user, *others = users.get(node.results[0], [None])
        if user is None or others:
            return False
        return user is write or (user.op.elementwise and only_feeds(user, write))

    return {
        node: write
        for node in graph.nodes
        if isinstance(node.op, _READS)
        and (write := writes.get(node.operands[0]))
        and not dims.always_at_most(node.operands[0].type.size, _LARGE)
        # XLA does update a window from its own old values in place.
        and not (node.operands[1:] == write.operands[2:] and only_feeds(node, write))
    }


def _postponed(first: Node, rest: Sequence[Node]) -> list[Node]:
    """The nodes, with the first after all that need not wait for it."""
    early, late, waiting = [], [first], set(first.results)
    for node in rest:
        if waiting.isdisjoint(node.operands) and not node.op.has_effects:
            early.append(node)
        else:
            late.append(node)
            waiting.update(node.results)
    return early + late
