"""Batching rules of convolution and pooling. The lanes join an axis that the op has already."""

from __future__ import annotations

from hostler.ir import ops
from hostler.ir.builder import emit, emit_all
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.transforms.batching.core import BATCHING, Lanes
from hostler.transforms.batching.rules import Values
from hostler.transforms.dependence import Flags
from hostler.transforms.expand.windows import merge_axes, split_axis

BATCHING[ops.Pool] = BATCHING[ops.Fold]


@BATCHING.rule(ops.Conv)
def _conv(op: ops.Conv, lanes: Lanes, xs: Values, batched: Flags) -> Values:
    (x, w), size = xs, lanes.size
    (single,) = op.result_types(
        *(v.type.with_shape(v.shape[has:]) for v, has in zip(xs, batched, strict=True))
    )

    def joined(value: Value, axis: int, inner: bool) -> Value:
        return merge_axes(prims.move_axis(value, 0, axis + inner), axis)

    if not all(batched):
        # As the inner part of an axis, the lanes leave its runs of groups in place.
        if batched[0]:
            y, axis = emit(op, joined(x, op.input_axes[0], True), w), op.output_axes[0]
        else:
            y, axis = emit(op, x, joined(w, op.kernel_axes[0], True)), op.output_axes[1]
        return [prims.move_axis(split_axis(y, axis, single.shape[axis], size), axis + 1, 0)]
    if not isinstance(size, int) or size == 0:
        return lanes.in_turn(lambda *operands: emit_all(op, *operands), xs, batched)
    if op.batch_groups == 1:
        op, x = op.replace(groups=op.groups * size), joined(x, op.input_axes[1], False)
    else:
        op, x = op.replace(batch_groups=op.batch_groups * size), joined(x, op.input_axes[0], False)
    y, axis = emit(op, x, joined(w, op.kernel_axes[0], False)), op.output_axes[1]
    return [prims.move_axis(split_axis(y, axis, size, single.shape[axis]), axis, 0)]
