"""Adds up cotangents. A read of a few elements costs only those, also at each step of a loop."""

from __future__ import annotations

from collections.abc import Sequence

from hostler.ir import dtypes, ops
from hostler.ir.builder import copy_node, emit, interpret
from hostler.ir.emit import prims
from hostler.ir.graph import Graph, Node, Value
from hostler.transforms.loops import inline_calls

Values = list[Value]


def empty_sums(like: Sequence[Value]) -> Values:
    """Zeros for a loop to add cotangents to. In bfloat16, a sum of ones would stop at 256."""
    return [prims.full(x.shape, 0, dtypes.accumulator(x.dtype)) for x in like]


def finished_sums(sums: Sequence[Value], like: Sequence[Value]) -> Values:
    return [prims.convert(total, x.dtype) for total, x in zip(sums, like, strict=True)]


def accumulate(total: Value | None, part: Value | None) -> Value | None:
    """`total + part`, in the dtype of total. A part that is mostly zeros costs only its others."""
    if total is None or part is None:
        return total or part
    node = part.node
    if node and isinstance(node.op, ops.DynamicUpdate | ops.Scatter):
        target, update, *starts = node.operands
        if prims.splat_of(target) == 0:
            update = prims.convert(update, total.dtype)
            if isinstance(node.op, ops.DynamicUpdate):
                return _add_window(total, update, starts)
            if node.op.combine == "add":
                return emit(node.op, total, update, *starts)
    return total + prims.convert(part, total.dtype)


def _add_window(total: Value, update: Value, starts: Sequence[Value]) -> Value:
    window = prims.dynamic_slice(total, starts, update.shape)
    return prims.dynamic_update(total, window + update, starts)


def inline_adding(backward: Graph, arguments: Values, totals: Values) -> Values:
    """`inline`, with the last outputs added to `totals`.

    Where an output sums writes into zeros, each write goes straight to its total.
    """
    graph, totals = inline_calls(backward), list(totals)
    first = len(graph.outputs) - len(totals)
    owner = {
        partial: index
        for index, output in enumerate(graph.outputs[first:])
        for partial in _partial_sums(graph, output) or ()
        if output.dtype == totals[index].dtype
    }
    known = dict(zip(graph.inputs, arguments, strict=True))

    def visit(node: Node, operands: Values) -> Sequence[Value]:
        owned = {slot: owner[y] for slot, y in enumerate(node.results) if y in owner}
        for slot, index in owned.items():
            operands[slot] = totals[index]
        if owned and isinstance(node.op, ops.Add):
            results: Sequence[Value] = operands[:1]
        elif owned and isinstance(node.op, ops.DynamicUpdate):
            update = known[_added_window(node) or node.operands[1]]
            results = [_add_window(operands[0], update, operands[2:])]
        else:
            results = copy_node(node, operands)
        for slot, index in owned.items():
            totals[index] = results[slot]
        known.update(zip(node.results, results, strict=True))
        return results

    found = interpret(graph, arguments, visit)
    for index, output in enumerate(graph.outputs[first:]):
        if output not in owner:
            totals[index] = accumulate(totals[index], found[first + index]) or totals[index]
    return found[:first] + totals


def _partial_sums(graph: Graph, total: Value, start: Value | None = None) -> Values | None:
    """The values on the way to `total`, if it only adds writes to `start` or to zeros.

    None if it is anything else, or if anything else reads one of them.
    """
    uses = graph.use_counts
    found, pending, has_start = [], [(total, 1)], start is None
    while pending:
        x, readers = pending.pop()
        if prims.splat_of(x) == 0:
            continue
        if uses[x] != readers:
            return None
        if x is start:
            has_start = True
            continue
        if (node := x.node) is None:
            return None
        op, slot = node.op, node.results.index(x)
        if isinstance(op, ops.Add):
            pending += [(operand, 1) for operand in node.operands]
        elif isinstance(op, ops.DynamicUpdate) and prims.splat_of(node.operands[0]) == 0:
            pass
        elif isinstance(op, ops.DynamicUpdate) and _added_window(node):
            new = node.operands[1]
            if new.node is None or (uses[new], uses[new.node.operands[0]]) != (1, 1):
                return None
            pending.append((node.operands[0], 2))
        elif (isinstance(op, ops.Scatter) and op.combine == "add") or (
            isinstance(op, ops.Scan)
            and slot < op.carry_count
            and _partial_sums(op.body, op.body.outputs[slot], op.body.inputs[slot])
        ):
            pending.append((node.operands[slot], 1))
        else:
            return None
        found.append(x)
    return found if has_start else None


def _added_window(write: Node) -> Value | None:
    """The `update`, if `_add_window` made this node."""
    target, new, *starts = write.operands
    if new.node is None or not isinstance(new.node.op, ops.Add):
        return None
    read, update = new.node.operands[0].node, new.node.operands[1]
    is_read = read and isinstance(read.op, ops.DynamicSlice) and read.operands == (target, *starts)
    return update if is_read else None
