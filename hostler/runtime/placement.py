"""Decides where a call runs, and on a mesh how its arguments and results are sharded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hostler.artifact.signature import Signature
from hostler.errors import ArgumentError, DeviceError
from hostler.ir.dims import Size
from hostler.ir.ops import Split, check_split
from hostler.ir.types import TensorType
from hostler.runtime import devices, sharding, trees
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import Source, type_of
from hostler.runtime.pjrt import TreeDef
from hostler.runtime.sharding import DeviceOrMesh, Mesh, NamedSharding, PlaceLike
from hostler.specialize.shardings import PartitionSpec

# What a user asks of one array. None asks nothing.
RequestedSharding = NamedSharding | PartitionSpec | None


def requested_shardings(given: Any, structure: TreeDef, what: str) -> list[RequestedSharding]:
    """One for each leaf, from a prefix of the tree."""
    listed = trees.spread_prefix(given, structure, what)
    for requested in listed:
        if not isinstance(requested, RequestedSharding):
            raise ArgumentError(
                f"{what} holds a PartitionSpec, a NamedSharding or None for each array, "
                f"not a {type(requested).__name__}"
            )
    return listed


def argument_shardings(given: Any, args: Sequence[Any]) -> list[RequestedSharding]:
    """`in_shardings` for each leaf of the positional arguments."""
    prefix = tuple(given) if isinstance(given, list) else given
    return requested_shardings(prefix, trees.flatten(tuple(args))[1], "in_shardings")


def mesh_and_spec(requested: Any) -> tuple[Mesh | None, PartitionSpec]:
    if not isinstance(requested, NamedSharding | PartitionSpec):
        given = type(requested).__name__
        raise ArgumentError(f"a sharding is a PartitionSpec or a NamedSharding, not a {given}")
    if isinstance(requested, NamedSharding):
        return requested.mesh, requested.spec
    return None, requested


def split_of(requested: RequestedSharding, type: TensorType, what: str) -> Split | None:
    """The names of the mesh axes, which is all that a signature keeps."""
    if requested is None:
        return None
    check_split(split := mesh_and_spec(requested)[1]._split, type, what)
    return split


def choose_devices(
    sources: Iterable[Any], device: PlaceLike, requested: Sequence[RequestedSharding]
) -> tuple[DeviceOrMesh, bool]:
    """Where to run, and whether a user chose that.

    It is `device`, else the mesh that shardings name, else where the committed arrays are, else
    the default device.
    """
    named = (given.mesh for given in requested if isinstance(given, NamedSharding))
    chosen: dict[DeviceOrMesh, None] = dict.fromkeys(named)
    if device is not None:
        chosen[sharding.devices_of(sharding.resolve_place(device))] = None
    if len(chosen) > 1:
        raise DeviceError(
            f"a function runs in one place, and this one names {' and '.join(map(str, chosen))}",
            "a bare PartitionSpec follows whichever mesh the function runs on",
        )
    if not chosen:
        committed = (s for s in sources if isinstance(s, Placed) and s.committed)
        chosen = dict.fromkeys(sharding.devices_of(source.device) for source in committed)
    if len(chosen) > 1:
        raise DeviceError(
            f"the arrays are on different devices: {' and '.join(map(str, chosen))}",
            "move one with hl.asarray(x, device=...)",
        )
    found = next(iter(chosen), None) or devices.default_device()
    if requested and not isinstance(found, Mesh):
        raise DeviceError(
            f"the sharding {requested[0]} names no mesh, and no argument is on one",
            "give jit a mesh=, or use hl.NamedSharding(mesh, spec)",
        )
    return found, bool(chosen)


def on_mesh(split: Split | None, mesh: Mesh, type: TensorType, what: str) -> NamedSharding | None:
    """Raises unless the split suits an array of this type."""
    if split is None:
        return None
    found = NamedSharding(mesh, PartitionSpec(*split))
    found._abstract.check(type, what)
    return found


def current_sharding(source: Source, mesh: Mesh) -> NamedSharding:
    """An array from anywhere else is replicated."""
    place = source.device if isinstance(source, Placed) else None
    stays = isinstance(place, NamedSharding) and place.mesh is mesh
    return place if stays else sharding.replicated(mesh)  # type: ignore[return-value]


def shardings_for(
    signature: Signature, sizes: Mapping[str, Size], sources: Sequence[Source], mesh: Mesh
) -> tuple[list[NamedSharding], list[NamedSharding | None]]:
    """Of the arguments and weights, and of the results. None leaves one to the partitioner."""
    splits = dict(signature.weight_shardings)
    asked = [(port.sharding, f"the argument {port.name!r}") for port in signature.inputs]
    asked += [(splits.get(name), f"the weight {name!r}") for name in signature.weights]
    inputs = [
        on_mesh(split, mesh, type_of(source), what) or current_sharding(source, mesh)
        for (split, what), source in zip(asked, sources, strict=True)
    ]
    return inputs, [
        on_mesh(port.sharding, mesh, port.type.substitute(sizes), f"the {port.name}")
        for port in signature.outputs
    ]
