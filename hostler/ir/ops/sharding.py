"""Ops that say how a value is sharded over a mesh of devices. They change no value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hostler.errors import ArgumentError, ShapeError
from hostler.ir.ops.base import Axes, CompositeOp, Types
from hostler.ir.types import TensorType

# For each leading axis of an array, the names of the mesh axes that split it, slowest first.
Split = tuple[tuple[str, ...], ...]


def check_split(split: Split, type: TensorType | None = None, what: str = "an array") -> None:
    names = [name for axis in split for name in axis]
    if len(set(names)) != len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ArgumentError(f"the mesh axis {twice!r} can split only one axis of {what}, once")
    if type is not None and len(split) > type.rank:
        raise ShapeError(f"the sharding of {what} splits axis {len(split) - 1}, and it is {type}")


@dataclass(frozen=True)
class ShardingConstraint(CompositeOp):
    """The operand, split as `split` says. The partitioner chooses for the axes in `open`."""

    split: tuple[tuple[str, ...], ...]
    open: Axes = ()
    # The mesh that the user named, if any. It tells `jit` where to run, and is never saved.
    mesh: Any = field(default=None, compare=False, repr=False)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"split": self.split, "open": self.open}

    def result_types(self, x: TensorType) -> Types:
        check_split(self.split, x)
        self.check_axes(self.open, x)
        if any(names for axis, names in enumerate(self.split) if axis in self.open):
            raise ArgumentError(f"{self.name} cannot both split an axis and leave it open")
        return (x,)
