"""For `jit(buckets=True)`: which axes of a function's arguments have changed from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hostler.errors import ShapeError
from hostler.ir.dims import Dim, Size
from hostler.ir.types import TensorType
from hostler.runtime.conversion import Parameter, type_of
from hostler.runtime.launch import Callee

# The least recently used go, as each holds graphs.
MAX_FAMILIES = 256


class Family:
    """Calls that differ only in sizes. Axes that have always been equal share a named size."""

    def __init__(self, first: Sequence[Parameter]) -> None:
        self._first = _sizes(first)
        self._groups, self._varies = self._first, [False] * len(self._first)
        # Each symbolic trace, or why it failed.
        self._callees: dict[tuple[Parameter, ...], Callee | str] = {}

    def callee_for(
        self, parameters: Sequence[Parameter], trace: Callable[[Sequence[Parameter]], Callee | str]
    ) -> Callee | str:
        """One for every size of the axes that have changed, or why this call is exact."""
        for known in self._callees.values():
            if isinstance(found := _if_it_takes(known, parameters), Callee):
                return found
        general = self._generalized(parameters)
        if general == tuple(parameters):
            return "no size has changed yet"
        if general not in self._callees:
            self._callees[general] = trace(general)
        return _if_it_takes(self._callees[general], parameters)

    def _generalized(self, parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
        """Notes a call. Returns its parameters, with a name for each size that has ever changed."""
        sizes, numbers = _sizes(parameters), dict[tuple[Size, Size], int]()
        pairs = zip(self._groups, sizes, strict=True)
        self._groups = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
        self._varies = [
            v or a != b for v, a, b in zip(self._varies, self._first, sizes, strict=True)
        ]
        names: dict[Size, Size] = {}
        found = iter(
            names.setdefault(group, Dim.named(f"s{len(names)}", 1)) if varies else size
            for group, varies, size in zip(self._groups, self._varies, sizes, strict=True)
        )
        return tuple(
            p.with_shape([next(found) for _ in p.shape]) if isinstance(p, TensorType) else p
            for p in parameters
        )


def _if_it_takes(callee: Callee | str, parameters: Sequence[Parameter]) -> Callee | str:
    if isinstance(callee, Callee):
        try:
            callee.buckets.plan.signature.bind(list(map(type_of, parameters)))
        except ShapeError as error:
            return f"the shapes are exact: {error.message}"
    return callee


def _sizes(parameters: Sequence[Parameter]) -> list[Size]:
    return [size for p in parameters if isinstance(p, TensorType) for size in p.shape]


def without_sizes(parameter: Parameter) -> object:
    return (parameter.rank, parameter.dtype) if isinstance(parameter, TensorType) else parameter
