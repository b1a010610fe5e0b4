"""Map, reduce and sort as whole-array code, for bodies that a device cannot run per element.

XLA takes only scalar arithmetic with no captures in such a body. Batching the body lifts that.
"""

from __future__ import annotations

from hostler.ir import dtypes, ops
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.transforms.batching.core import at_each_position

Values = list[Value]


def map_at_once(op: ops.Map, *operands: Value) -> Values:
    return at_each_position(op.body, operands[: op.count], operands[op.count :])


def reduce_by_pairs(op: ops.Reduce, *operands: Value) -> Values:
    """Combines neighbours until one is left, or row after row if their count is symbolic."""
    count = len(op.body.outputs)
    rows = [prims.flatten_axes(x, op.axes) for x in operands[:count]]
    length, shape = rows[0].shape[0], rows[0].shape[1:]
    total = [prims.broadcast(x, shape, ()) for x in operands[count : 2 * count]]

    def combine(first: Values, second: Values) -> Values:
        return at_each_position(op.body, [*first, *second], operands[2 * count :])

    if not isinstance(length, int):
        return regions.scan(lambda carry, row: (combine(carry, row), []), total, rows, length)[0]
    while length > 1:
        paired = length - length % 2
        merged = combine([x[0:paired:2] for x in rows], [x[1:paired:2] for x in rows])
        if length % 2:
            merged = [prims.concat([y, x[paired:]], 0) for y, x in zip(merged, rows, strict=True)]
        rows, length = merged, (length + 1) // 2
    return combine(total, [x[0] for x in rows]) if length else total


def sort_by_network(op: ops.Sort, *operands: Value) -> Values:
    """A bitonic network, as a loop over its stages. It is stable: ties go by first position."""
    arrays = [prims.move_axis(x, op.axis, 0) for x in operands[: op.count]]
    shape = arrays[0].shape
    length = prims.constant(shape[0], dtypes.int32)

    def goes_before(first: Values, second: Values) -> Value:
        return at_each_position(op.comparator, [*first, *second], operands[op.count :])[0]

    def stage(block: Value, stride: Value, *own: Value) -> Values:
        position = prims.iota(shape[:1], 0)
        # A block's first stage pairs mirror images. So every stage sorts upward, and the
        # elements that a length short of a power of two lacks would never have moved.
        partner = position ^ prims.select(prims.equal(stride * 2, block), block - 1, stride)
        partner = prims.select(partner < length, partner, position)
        *mine, my_origin = own
        *theirs, their_origin = other = [prims.take(x, [0], [partner]) for x in own]
        ahead, behind = goes_before(mine, theirs), goes_before(theirs, mine)
        i_am_first = prims.select(ahead ^ behind, ahead, my_origin < their_origin)
        keep = prims.equal(i_am_first, prims.broadcast(position < partner, shape, [0]))
        done = prims.equal(stride, 1)
        return [
            prims.select(done, block * 2, block),
            prims.select(done, block, stride / 2),
            *(prims.select(keep, x, y) for x, y in zip(own, other, strict=True)),
        ]

    first_stage = [prims.constant(2, dtypes.int32), prims.constant(1, dtypes.int32)]
    carry = [*first_stage, *arrays, prims.iota(shape, 0)]
    results = regions.while_loop(lambda block, *_: block / 2 < length, stage, carry)
    return [prims.move_axis(x, 0, op.axis) for x in results[2:-1]]
