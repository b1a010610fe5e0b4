"""Lowering of convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostler.compiler import mlir_types
from hostler.compiler.lowering.arithmetic import precision
from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue, stablehlo
from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph
from hostler.ir.emit import prims
from hostler.ir.emit.regions import better_of
from hostler.ir.graph import Node, Value
from hostler.ir.types import TensorType


def _padding(padding: Sequence[Any]) -> Any:
    return mlir_types.dense_attribute(np.array(padding, np.int64))


@LOWERINGS.rule(ops.Conv)
def _conv(scope: Scope, node: Node, x: MlirValue, w: MlirValue) -> MlirValue:
    op: Any = node.op
    (batch, channel, *space), (outputs, inputs, *window) = op.input_axes, op.kernel_axes
    result = (*op.output_axes[:2], list(op.output_axes[2:]))
    axes = stablehlo.ConvDimensionNumbers.get(
        batch, channel, space, inputs, outputs, window, *result
    )
    return stablehlo.convolution(
        scope.result_type(node),
        x,
        w,
        axes,
        op.groups,
        op.batch_groups,
        window_strides=op.strides,
        padding=_padding(op.padding),
        lhs_dilation=op.input_dilation,
        rhs_dilation=op.kernel_dilation,
        precision_config=precision(node.operands[0].dtype, op.tf32),
    )


@LOWERINGS.rule(ops.PoolSum, ops.PoolMax)
def _pool(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    dtype = node.operands[0].dtype
    if isinstance(node.op, ops.PoolSum):
        return _reduce_window(scope, node, [(x, 0, dtype)], lambda a, b: [a + b])[0]
    lowest = dtypes.full_range(dtype)[0]
    return _reduce_window(scope, node, [(x, lowest, dtype)], lambda *v: [prims.maximum(*v)])[0]


@LOWERINGS.rule(ops.PoolArgmax)
def _pool_argmax(scope: Scope, node: Node, x: MlirValue) -> MlirValue:
    op: Any = node.op
    dtype, index = node.operands[0].dtype, dtypes.int32
    places = scope.compose(lambda v: prims.flat_positions(v.shape, op.axes), node, node.operands, x)
    arrays = [(x, dtypes.full_range(dtype)[0], dtype), (places, dtypes.full_range(index)[1], index)]
    return _reduce_window(scope, node, arrays, lambda *v: better_of(v[:2], v[2:], True))[1]


def _reduce_window(
    scope: Scope,
    node: Node,
    arrays: Sequence[tuple[MlirValue, Any, dtypes.DType]],
    combine: Callable[..., Sequence[Value]],
) -> Sequence[MlirValue]:
    """Each of `arrays` is an operand, the identity of `combine` for it, and its dtype."""
    op: Any = node.op
    given, result = node.operands[0].type, node.results[0].type

    def on_all_axes(sizes: Sequence[Any], default: Any) -> list[Any]:
        own = dict(zip(op.axes, sizes, strict=True))
        return [own.get(axis, default) for axis in range(given.rank)]

    operands, padding = [x for x, _, _ in arrays], on_all_axes(op.padding, (0, 0))
    identities = [scope.constant(identity, dtype) for _, identity, dtype in arrays]
    if not all(isinstance(size, int) for ends in padding for size in ends):
        low, high = zip(*padding, strict=True)
        plan = [scope.shape(sizes) for sizes in (low, high, [0] * given.rank)]
        larger = [size + sum(ends) for size, ends in zip(given.shape, padding, strict=True)]
        operands = [
            stablehlo.dynamic_pad(scope.type(TensorType(larger, dtype)), x, fill, *plan)
            for (x, _, dtype), fill in zip(arrays, identities, strict=True)
        ]
        padding = [(0, 0)] * given.rank
    reduction = stablehlo.ReduceWindowOp(
        [scope.type(result.with_dtype(dtype)) for _, _, dtype in arrays],
        operands,
        identities,
        on_all_axes(op.window, 1),
        window_strides=on_all_axes(op.strides, 1),
        window_dilations=on_all_axes(op.dilation, 1),
        padding=_padding(padding),
    )
    body = closed_graph(combine, [TensorType((), dtype) for _, _, dtype in arrays] * 2)
    for step in body.nodes:
        step.location = node.location
    with scope.block(reduction.body, body.input_types) as arguments:
        stablehlo.return_(scope.run(body, arguments))
    return list(reduction.results)
