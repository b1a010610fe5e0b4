"""How an array is split over the named axes of a mesh, whichever devices that mesh has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hostler.errors import ArgumentError, ShapeError
from hostler.ir.ops import Split, check_split
from hostler.ir.types import TensorType

# The name and the size of each axis.
MeshAxes = tuple[tuple[str, int], ...]


class PartitionSpec:
    """For each axis of an array, the mesh axis that splits it, a tuple of them, or None.

    Axes that are left out are not split, so `P("data")` equals `P("data", None)`, and `P()` asks
    for a whole copy on each device.
    """

    __module__ = "hostler"
    __slots__ = ("_given", "_split")

    def __init__(self, *axes: str | Sequence[str] | None) -> None:
        split = []
        for axis in axes:
            names = () if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
            if not all(isinstance(name, str) for name in names):
                raise ArgumentError(
                    f"a PartitionSpec holds names of mesh axes, tuples of them and None, "
                    f"not {axis!r}"
                )
            split.append(tuple(map(str, names)))
        self._given = tuple(names[0] if len(names) == 1 else names or None for names in split)
        while split and not split[-1]:
            split.pop()
        self._split: Split = tuple(split)
        check_split(self._split)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, axis: Any) -> Any:
        return self._given[axis]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartitionSpec) and self._split == other._split

    def __hash__(self) -> int:
        return hash(self._split)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._given))})"


@dataclass(frozen=True)
class AbstractSharding:
    """A spec on a mesh of this shape."""

    mesh: MeshAxes
    spec: PartitionSpec

    def __post_init__(self) -> None:
        for name in (name for names in self.spec._split for name in names):
            if name not in dict(self.mesh):
                raise ArgumentError(
                    f"{self.spec} names the axis {name!r}, which the mesh does not have",
                    f"its axes are {', '.join(map(repr, dict(self.mesh)))}; "
                    "an axis of size 1 splits nothing",
                )

    def check(self, type: TensorType, what: str = "an array", shown: str = "") -> None:
        check_split(self.spec._split, type, what)
        for axis, (size, count) in enumerate(zip(type.shape, self.counts(type.rank), strict=True)):
            if isinstance(size, int) and size % count:
                axes = ", ".join(f"{name}={size}" for name, size in self.mesh)
                raise ShapeError(
                    f"{self.spec} splits axis {axis} of {what} {shown or type} into {count} parts, "
                    f"and {count} does not divide {size}",
                    f"the mesh has {axes}; pad the array, or split another axis",
                )

    def counts(self, rank: int) -> list[int]:
        """Into how many parts each axis is split."""
        counts = [math.prod(dict(self.mesh)[name] for name in names) for names in self.spec._split]
        return counts + [1] * (rank - len(counts))

    def order(self) -> list[int]:
        """The mesh axes that split the array, in its order, then those that replicate it."""
        used = [list(dict(self.mesh)).index(name) for names in self.spec._split for name in names]
        return used + [axis for axis in range(len(self.mesh)) if axis not in used]

    def hlo(self, rank: int) -> str:
        """The sharding in the text form of XLA's `HloSharding`."""
        counts, sizes = self.counts(rank), [size for _, size in self.mesh]
        if math.prod(counts) == 1:
            return "{replicated}"
        copies = math.prod(sizes) // math.prod(counts)
        counts, suffix = (
            (counts, "") if copies == 1 else ([*counts, copies], " last_tile_dim_replicate")
        )
        tiles, mesh, order = (",".join(map(str, part)) for part in (counts, sizes, self.order()))
        transposed = f"T({order})" if len(sizes) > 1 else ""
        return f"{{devices=[{tiles}]<=[{mesh}]{transposed}{suffix}}}"
