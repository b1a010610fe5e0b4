"""A call of a vendor's code, as an op. It exists only between loading and compiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hostler.compiler import mlir_types
from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue, ir, stablehlo
from hostler.ir import dtypes, ops
from hostler.ir.graph import Node
from hostler.ir.types import TensorType

# The axes from the fastest varying to the slowest.
Layout = tuple[int, ...]

_TYPED_FFI, _STATUS_RETURNING = 4, 2


def row_major(rank: int) -> Layout:
    return tuple(reversed(range(rank)))


def column_major(rank: int) -> Layout:
    """Each matrix by columns, and the batch by rows."""
    return (rank - 2, rank - 1, *row_major(rank - 2))


@dataclass(frozen=True)
class VendorCall(ops.Op, abstract=True):
    """`config` is the typed attributes of an FFI target, or the string that another one parses.

    `layouts` lists the operands, then the results; a missing one is row-major. `aliases` has
    (operand, result) pairs that share memory.
    """

    target: str
    results: ops.Types
    config: tuple[tuple[str, Any], ...] | str = ()
    layouts: tuple[Layout | None, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()
    side_effect: bool = False

    def result_types(self, *operands: TensorType) -> ops.Types:
        return self.results


def _attribute(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype in dtypes.INTEGER:
        return ir.IntegerAttr.get(mlir_types.element_type(value.dtype), int(value))
    return mlir_types.plain_attribute(value)


def _layouts(layouts: Sequence[Layout]) -> Any:
    index = ir.IndexType.get()
    return ir.ArrayAttr.get(
        [ir.DenseIntElementsAttr.get(np.array(axes, np.int64), type=index) for axes in layouts]
    )


@LOWERINGS.rule(VendorCall)
def _lower(scope: Scope, node: Node, *operands: MlirValue) -> list[MlirValue]:
    op: Any = node.op
    values = [*node.operands, *node.results]
    given = [*op.layouts, *[None] * (len(values) - len(op.layouts))]
    layouts = [layout or row_major(x.rank) for layout, x in zip(given, values, strict=True)]
    typed = not isinstance(op.config, str)
    config = (
        ir.DictAttr.get({k: _attribute(v) for k, v in op.config})
        if typed
        else _attribute(op.config)
    )
    aliases = [
        stablehlo.OutputOperandAlias.get([result] if len(node.results) > 1 else [], operand, [])
        for operand, result in op.aliases
    ]
    call = stablehlo.CustomCallOp(
        scope.result_types(node),
        operands,
        op.target,
        has_side_effect=op.side_effect,
        backend_config=config,
        api_version=_attribute(np.int32(_TYPED_FFI if typed else _STATUS_RETURNING)),
        operand_layouts=_layouts(layouts[: len(operands)]),
        result_layouts=_layouts(layouts[len(operands) :]),
        output_operand_aliases=ir.ArrayAttr.get(aliases),
    )
    return list(call.results)
