"""Lowering of a call to a finished module, whose functions join the module being built."""

from __future__ import annotations

import re
from typing import Any

from hostler.compiler import mlir, modules
from hostler.compiler.lowering.scope import LOWERINGS, Scope
from hostler.compiler.mlir import MlirValue, func, stablehlo
from hostler.ir import ops
from hostler.ir.graph import Node


def _cast(value: MlirValue, type: Any) -> MlirValue:
    """Between a fixed size and a dynamic one."""
    return value if value.type == type else stablehlo.convert(type, value)


@LOWERINGS.rule(ops.CallModule)
def _call_module(scope: Scope, node: Node, *operands: MlirValue) -> list[MlirValue]:
    op: Any = node.op
    # No traced function's symbol has a dot before a letter.
    name = "module." + re.sub(r"[^A-Za-z0-9_]", "_", op.function)
    callee = modules.link(scope.unit.module, mlir.deserialize(op.bytecode), name)
    modules.set_text(callee, "sym_visibility", "private")
    call = func.CallOp(callee, list(map(_cast, operands, callee.type.inputs)))
    return list(map(_cast, call.results, scope.result_types(node)))
