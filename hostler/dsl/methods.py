"""Gives `Array` its operators, and the methods that are named after functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hostler.dsl import (
    creation,
    elementwise,
    indexing,
    manipulation,
    products,
    promotion,
    reductions,
    values,
)
from hostler.dsl.array import Array, WeakScalar
from hostler.dsl.staging import user_facing
from hostler.dsl.tracing import is_array_like
from hostler.ir import dtypes
from hostler.ir.builder import state

_ARITHMETIC = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "pow": elementwise.pow,
    "matmul": products.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
}
_COMPARISONS = {
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
}
_UNARY = {"neg": elementwise.negative, "abs": elementwise.abs, "invert": elementwise.bitwise_invert}
_WIDEST = {int: dtypes.int64, float: dtypes.float64, complex: dtypes.complex128}


def _among_python_scalars(function: Callable[..., Array], *operands: Any) -> Array:
    """An operator on traced Python scalars alone computes as widely as Python, and stays weak."""
    kind = values.result_kind(*operands)
    if function is elementwise.divide:
        kind = promotion.to_inexact(kind)
    # A loop carries its scalars in 32 bits, and gains nothing from more.
    narrow = all(x._data.dtype == x.dtype for x in operands if isinstance(x, WeakScalar))
    dtype = promotion.settle(kind) if narrow else _WIDEST[kind]  # type: ignore[index]
    result = function(*[values.to_value(x, dtype) for x in operands])
    return result if result.dtype == dtypes.bool_ else WeakScalar(result._data)


def _operator(function: Callable[..., Array], reflected: bool = False) -> Callable[..., Any]:
    @user_facing
    def method(self: Array, *others: Any) -> Any:
        if others and not (is_array_like(others[0]) or isinstance(others[0], list | tuple)):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        weak = type(self) is WeakScalar and all(isinstance(values.kind_of(x), type) for x in others)
        if weak and state.builder is not None:
            return _among_python_scalars(function, *operands)
        return function(*operands)

    return method


def _reshape(self: Array, *shape: Any) -> Array:
    return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda self, axis=None, **options: function(self, axis=axis, **options)


def attach() -> None:
    members: dict[str, Any] = {
        **{
            f"__{name}__": _operator(f) for name, f in (_ARITHMETIC | _COMPARISONS | _UNARY).items()
        },
        **{f"__r{name}__": _operator(f, reflected=True) for name, f in _ARITHMETIC.items()},
        **{
            name: _reduction(getattr(reductions, name)) for name in ("sum", "mean", "max", "argmax")
        },
        "__getitem__": indexing.getitem,
        "astype": creation.astype,
        "reshape": _reshape,
        "T": property(lambda self: manipulation.permute_dims(self, range(self.ndim)[::-1])),
    }
    for name, member in members.items():
        setattr(Array, name, member)
