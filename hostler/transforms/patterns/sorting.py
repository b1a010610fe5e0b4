"""A sort by `<` or `>` on floats as one on integer keys, and a sort that is sliced as `TopK`."""

from __future__ import annotations

import numpy as np

from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph, emit_all
from hostler.ir.emit import ordering, prims
from hostler.ir.graph import Node, Value
from hostler.transforms.patterns.core import PATTERNS, Match, Pattern

# Top-k pays when the axis is at least this many times as long as k.
MIN_TOP_K_RATIO = 8
_TOP_K_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32)


def _plain_order(node: Node) -> tuple[int, bool] | None:
    """The operand that alone orders a sort, and whether it does so descending."""
    op = node.op
    assert isinstance(op, ops.Sort)
    inputs, test = op.comparator.inputs, op.comparator.outputs[0].node
    if test is None or not isinstance(test.op, ops.Lt | ops.Gt):
        return None
    for index in range(op.count):
        first, second = inputs[index], inputs[op.count + index]
        if test.operands in ((first, second), (second, first)):
            return index, isinstance(test.op, ops.Gt) == (test.operands[0] is first)
    return None


def _find_float_sort(node: Node) -> Match | None:
    op, order = node.op, _plain_order(node)
    assert isinstance(op, ops.Sort)
    if order is None or node.operands[order[0]].dtype not in dtypes.FLOAT:
        return None

    def by_keys(*arrays: Value) -> list[Value]:
        key = ordering.order_key(arrays[order[0]])
        return ordering.sort_by([~key if order[1] else key], arrays, op.axis, op.stable)[1:]

    return Match(node.operands[: op.count], (), by_keys)


def _is_like(x: Value, model: Value, argument: Value) -> bool:
    """Whether x is made from `argument` as `model` is from the input of its graph."""
    if model.node is None or x.node is None:
        return model.node is None and x is argument
    pairs = zip(x.node.operands, model.node.operands, strict=False)
    return x.op == model.op and all(_is_like(*pair, argument) for pair in pairs)


def _floats_behind(key: Value) -> Value | None:
    """The array of which this is the `order_key`."""
    is_nan = key.node.operands[0].node if key.node and isinstance(key.op, ops.Select) else None
    if is_nan is None or not isinstance(is_nan.op, ops.Ne):
        return None
    x = is_nan.operands[0]
    if x.dtype not in _TOP_K_DTYPES:
        return None
    model = closed_graph(lambda x: [ordering.order_key(x)], [x.type]).outputs[0]
    return x if _is_like(key, model, x) else None


def _mirrored(x: Value) -> Value:
    """Floats in the opposite order. Negating would leave NaN the largest, so all move up one."""
    key = ordering.order_key(x)
    infinity = int(np.array(np.inf, x.dtype).view(key.dtype))
    place = prims.select(prims.is_nan(x), -infinity, 1 - key)
    sign = dtypes.finite_range(key.dtype)[0]
    return prims.bitcast(prims.select(place < 0, -place | sign, place), x.dtype)


def _find_top_k(node: Node) -> Match | None:
    window, (source,) = node.op, node.operands
    assert isinstance(window, ops.Slice)
    flip = source.node if isinstance(source.op, ops.Reverse) else None
    source = flip.operands[0] if flip else source
    sort, op = source.node, source.op
    if sort is None or not isinstance(op, ops.Sort) or (order := _plain_order(sort)) is None:
        return None
    axis, (key, descending) = op.axis, (sort.operands[order[0]], order[1])
    size, start, stop = source.shape[axis], window.starts[axis], window.stops[axis]
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(stop, int)):
        return None
    if key.node is not None and isinstance(key.op, ops.Not):
        key, descending = key.node.operands[0], not descending
    x = key if key.dtype in _TOP_K_DTYPES else _floats_behind(key)
    k = min(stop, size - start)
    if x is None or not 0 < k * MIN_TOP_K_RATIO <= size:
        return None
    if flip and flip.op != ops.Reverse((axis,)):
        return None
    takes_end = k != stop
    # The end of a stable sort is the start of the opposite sort of the reversed array.
    backwards = takes_end != bool(flip)

    def top_k(x: Value, rider: Value) -> list[Value]:
        x = prims.stop_gradient(prims.move_axis(x, axis, -1))
        x = prims.reverse(x, -1) if backwards else x
        indices = emit_all(ops.TopK(k), x if descending != backwards else _mirrored(x))[1]
        indices = (size - 1) - indices if backwards else indices
        indices = prims.move_axis(prims.reverse(indices, -1) if takes_end else indices, -1, axis)
        skipped = size - k if takes_end else 0
        starts = prims.replaced(window.starts, axis, start - skipped)
        stops = prims.replaced(window.stops, axis, stop - skipped)
        taken = prims.take_along(rider, indices, axis)
        return [prims.slice_all(taken, starts, stops, window.steps)]

    rider = sort.operands[sort.results.index(source)]
    return Match([x, rider], [sort, *filter(None, [flip])], top_k)


_SORTS = frozenset({ops.Sort})
PATTERNS.append(Pattern(_SORTS, (ops.Slice,), _find_top_k, early=True))
PATTERNS.append(Pattern(_SORTS, (ops.Sort,), _find_float_sort))
