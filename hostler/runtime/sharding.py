"""Meshes of devices, and how an array is split over one. Equal ones are one object."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from hostler.errors import ArgumentError, DeviceError, ShapeError
from hostler.ir.types import TensorType
from hostler.runtime import devices as device_registry
from hostler.runtime import pjrt
from hostler.runtime.devices import Device, DeviceLike
from hostler.specialize.shardings import AbstractSharding, MeshAxes, PartitionSpec
from hostler.specialize.target import Target

Index = tuple[slice, ...]


P = PartitionSpec


class Mesh:
    """A grid of devices of one platform, with a name for each axis. `hl.make_mesh` makes one."""

    __module__ = "hostler"
    _interned: dict[Any, Mesh] = {}
    devices: np.ndarray[Any, Any]
    axis_names: tuple[str, ...]
    shape: Mapping[str, int]
    size: int
    platform: str
    kind: str
    _flat: tuple[Device, ...]
    _axes: MeshAxes

    def __new__(cls, devices: Any, axis_names: str | Sequence[str]) -> Mesh:
        names, grid = _axis_names(axis_names), np.array(devices, object)
        if grid.ndim != len(names) or not grid.size:
            raise ShapeError(
                f"a mesh with the axes {names} needs a grid of devices with {len(names)} axes, "
                f"not of shape {grid.shape}",
                "hl.make_mesh(shape, axis_names) makes the grid",
            )
        flat = tuple(map(device_registry.resolve_any, grid.flat))
        if len(set(flat)) != len(flat):
            twice = next(device for device in flat if flat.count(device) > 1)
            raise DeviceError(f"a mesh holds each device once, and {twice} is there twice")
        if len({device.platform for device in flat}) > 1:
            raise DeviceError("a mesh cannot hold both CPUs and GPUs")
        self = super().__new__(cls)
        self.devices = np.array(flat, object).reshape(grid.shape)
        self.devices.flags.writeable = False
        self.axis_names, self._flat = names, flat
        self._axes = tuple(zip(names, grid.shape, strict=True))
        self.shape = MappingProxyType(dict(self._axes))
        self.size, self.platform, self.kind = grid.size, flat[0].platform, flat[0].kind
        return cls._interned.setdefault((flat, grid.shape, names), self)

    @functools.cached_property
    def local_devices(self) -> tuple[Device, ...]:
        """Those of this process."""
        local = tuple(device for device in self._flat if device.is_local)
        if not local:
            raise DeviceError(f"this process has no device in {self}")
        return local

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.devices, self.axis_names)

    def __repr__(self) -> str:
        axes = "".join(f"{name}={size}, " for name, size in self.shape.items())
        listed = [str(device) for device in self._flat]
        return f"Mesh({axes}{' '.join(listed if self.size < 3 else [listed[0], '..', listed[-1]])})"


def _axis_names(given: str | Sequence[str]) -> tuple[str, ...]:
    names: Any = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(n, str) and n for n in names) or len(set(names)) != len(names):
        raise ArgumentError(f"the axes of a mesh need distinct names, not {given!r}")
    return tuple(names)


def make_mesh(
    axis_shapes: int | Sequence[int],
    axis_names: str | Sequence[str],
    *,
    devices: Sequence[Device] | None = None,
) -> Mesh:
    """A mesh of the first devices of the default platform, in all processes, or of `devices`."""
    shape: Any = tuple(axis_shapes) if isinstance(axis_shapes, tuple | list) else (axis_shapes,)
    names = _axis_names(axis_names)
    if len(shape) != len(names) or not all(
        isinstance(size, numbers.Integral) and int(size) > 0 for size in shape
    ):
        raise ShapeError(f"a mesh needs a positive size for each of {names}, not {axis_shapes!r}")
    if devices is None:
        devices = device_registry.devices(device_registry.default_device().platform)
    count = math.prod(map(int, shape))
    if count > len(devices):
        raise DeviceError(
            f"a mesh of shape {shape} needs {count} devices, and has {len(devices)} to choose from",
            f"for virtual ones, call hl.set_cpu_device_count({count}) before any other work, "
            'and pass devices=hl.devices("cpu")',
        )
    return Mesh(np.array(list(devices)[:count], object).reshape(shape), names)


class NamedSharding:
    """How an array is split over a mesh: each device holds one shard, which may be replicated."""

    __module__ = "hostler"
    _interned: dict[Any, NamedSharding] = {}
    mesh: Mesh
    spec: PartitionSpec
    platform: str
    _abstract: AbstractSharding

    def __new__(cls, mesh: Mesh, spec: PartitionSpec) -> NamedSharding:
        if not isinstance(mesh, Mesh) or not isinstance(spec, PartitionSpec):
            given = f"a {type(mesh).__name__} and a {type(spec).__name__}"
            raise ArgumentError(f"NamedSharding takes a Mesh and a PartitionSpec, not {given}")
        found = cls._interned.get((mesh, spec))
        if found is not None:
            return found
        self = super().__new__(cls)
        self.mesh, self.spec, self.platform = mesh, PartitionSpec(*spec._split), mesh.platform
        self._abstract = AbstractSharding(mesh._axes, self.spec)
        return cls._interned.setdefault((mesh, spec), self)

    @property
    def is_fully_replicated(self) -> bool:
        return math.prod(self._abstract.counts(len(self.spec))) == 1

    @property
    def is_fully_addressable(self) -> bool:
        """Whether every device belongs to this process."""
        return all(device.is_local for device in self.mesh._flat)

    def shard_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of each device's block of an array of this shape."""
        self._abstract.check(
            TensorType(shape, np.dtype(np.float32)), "an array", f"of shape {tuple(shape)}"
        )
        return tuple(
            n // count for n, count in zip(shape, self._abstract.counts(len(shape)), strict=True)
        )

    def _tiles(self, rank: int) -> np.ndarray[Any, Any]:
        """For each device: which part of each axis it holds, then which copy of that block."""
        positions = np.arange(self.mesh.size).reshape(self.mesh.devices.shape)
        return _coordinates(
            positions.transpose(self._abstract.order()).reshape(*self._abstract.counts(rank), -1)
        )

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def _blocks(self, shape: tuple[int, ...]) -> dict[Device, tuple[Index, int]]:
        """For each device: where its shard is in the array, and which replica of that it is."""
        sizes = self.shard_shape(shape)
        return {
            device: (
                tuple(slice(i * n, (i + 1) * n) for i, n in zip(parts, sizes, strict=True)),
                copy,
            )
            for device, (*parts, copy) in zip(
                self.mesh._flat, self._tiles(len(shape)).tolist(), strict=True
            )
        }

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def _for_jaxlib(self, rank: int) -> Any:
        return pjrt.Tiled(
            [device._handle for device in self.mesh._flat],
            pjrt.hlo_sharding(self._abstract.hlo(rank)),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedSharding, (self.mesh, self.spec)

    def __repr__(self) -> str:
        return f"NamedSharding({self.mesh}, {self.spec})"


def _coordinates(grid: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Row i says where the number i stands in the grid."""
    return np.stack(np.unravel_index(np.argsort(grid, axis=None), grid.shape), axis=1)


def from_xla(chosen: pjrt.HloSharding, mesh: Mesh, type: TensorType) -> tuple[NamedSharding, bool]:
    """A sharding near to what the partitioner chose, and whether it is the same.

    It is not where the partitioner splits an array by a part of a mesh axis, or unevenly.
    """
    grid = pjrt.tile_grid(chosen)
    if grid is None:
        return replicated(mesh), bool(chosen.is_replicated()) or mesh.size == 1
    tiles = _coordinates(grid)[:, : type.rank]
    by_position = tiles.reshape(*mesh.devices.shape, type.rank)
    steps: list[list[tuple[int, str]]] = [[] for _ in type.shape]
    for axis, (name, size) in enumerate(mesh.shape.items()):
        along = np.moveaxis(by_position, axis, 0).reshape(size, -1, type.rank)[:, 0]
        for index in range(type.rank if size > 1 else 0):
            step = int(along[1, index] - along[0, index])
            if step > 0 and (np.diff(along[:, index]) == step).all():
                steps[index].append((-step, name))
                break
    split = [[name for _, name in sorted(found)] for found in steps]
    divides = [
        not size % math.prod(mesh.shape[name] for name in names)
        for size, names in zip(type.shape, split, strict=True)
    ]
    near = NamedSharding(
        mesh, PartitionSpec(*(n if fits else None for n, fits in zip(split, divides, strict=True)))
    )
    return near, np.array_equal(near._tiles(type.rank)[:, :-1], tiles)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


# Where an array is, and where a program runs.
Place = Device | NamedSharding
DeviceOrMesh = Device | Mesh
PlaceLike = DeviceLike | NamedSharding | Mesh


def resolve_place(given: PlaceLike) -> Place:
    """A mesh stands for a whole copy on each of its devices."""
    if isinstance(given, NamedSharding):
        return given
    if isinstance(given, PartitionSpec):
        raise ArgumentError(f"{given} names no mesh", f"write hl.NamedSharding(mesh, hl.{given})")
    return replicated(given) if isinstance(given, Mesh) else device_registry.resolve(given)


def devices_of(place: Place) -> DeviceOrMesh:
    return place.mesh if isinstance(place, NamedSharding) else place


def target_of(device: DeviceOrMesh) -> Target:
    if isinstance(device, Mesh):
        return device.local_devices[0]._target._replace(mesh=device._axes)
    return device._target


def check_device_or_mesh(device: Any, mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ArgumentError(f"mesh is a Mesh, from hl.make_mesh, not a {type(mesh).__name__}")
    if mesh is not None and device is not None:
        raise ArgumentError("give a device or a mesh, not both")
