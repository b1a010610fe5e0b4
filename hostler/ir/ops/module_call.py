"""A call to a finished StableHLO module."""

from __future__ import annotations

from hostler.errors import ShapeError
from hostler.ir.ops.base import Op, Types, attributed
from hostler.ir.types import TensorType, show_types


@attributed
class CallModule(Op):
    """Calls `main` of a portable artifact. It is opaque, so it has no derivative."""

    function: str
    takes: tuple[TensorType, ...]
    gives: tuple[TensorType, ...]
    bytecode: bytes

    def result_types(self, *operands: TensorType) -> Types:
        if operands != self.takes:
            raise ShapeError(
                f"the module {self.function} takes {show_types(self.takes)}, "
                f"and is given {show_types(operands)}"
            )
        return self.gives
