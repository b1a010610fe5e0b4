"""Random bits."""

from __future__ import annotations

from hostler.errors import DTypeError, ShapeError
from hostler.ir import dtypes
from hostler.ir.ops.base import Op, Types, attributed
from hostler.ir.types import TensorType

STATE = TensorType((2,), dtypes.uint64)


@attributed
class Rng(Op):
    """ThreeFry bits from a state of (key, counter). The results are the next state and the bits."""

    type: TensorType

    def result_types(self, state: TensorType) -> Types:
        if state is not STATE:
            error = DTypeError if state.shape == STATE.shape else ShapeError
            raise error(f"the state of rng is {STATE}, not {state}")
        self.check_dtype(self.type, dtypes.INTEGER, "results")
        if not self.type.is_static:
            raise ShapeError(
                f"rng needs a fixed shape, not {self.type}", "hl.random takes any shape"
            )
        return (state, self.type)
