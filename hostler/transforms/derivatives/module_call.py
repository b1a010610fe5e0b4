"""A finished module cannot be differentiated."""

from __future__ import annotations

from typing import NoReturn

from hostler.errors import TraceError
from hostler.ir import ops
from hostler.ir.builder import current
from hostler.transforms.derivatives.tables import EQUIVALENTS


@EQUIVALENTS.rule(ops.CallModule)
def _refuse(op: ops.CallModule, *operands: object) -> NoReturn:
    raise TraceError(
        f"{op.function} is a loaded module, which has no derivative",
        "export its gradient as an entry point, and join the two with hl.custom_vjp",
        location=current().location,
    )
