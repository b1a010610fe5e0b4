"""Decides where a call runs, and on a mesh how its arguments and results lie."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hostler.errors import ArgumentError, DeviceError
from hostler.ir import ops
from hostler.ir.graph import Graph
from hostler.ir.types import TensorType
from hostler.runtime import devices, sharding, trees
from hostler.runtime.buffers import Placed
from hostler.runtime.pjrt import TreeDef
from hostler.runtime.sharding import Mesh, NamedSharding, PartitionSpec, PlaceLike, Target

# What a user asks of one array. None asks nothing.
RequestedSharding = NamedSharding | PartitionSpec | None


def wishes(given: Any, structure: TreeDef, what: str) -> list[RequestedSharding]:
    """One for each leaf, from a prefix of the tree."""
    listed = trees.spread_prefix(given, structure, what)
    for wish in listed:
        if not isinstance(wish, RequestedSharding):
            raise ArgumentError(
                f"{what} holds a PartitionSpec, a NamedSharding or None for each array, "
                f"not a {type(wish).__name__}"
            )
    return listed


def argument_shardings(given: Any, args: Sequence[Any]) -> list[RequestedSharding]:
    """`in_shardings` for each leaf of the positional arguments."""
    prefix = tuple(given) if isinstance(given, list) else given
    return wishes(prefix, trees.flatten(tuple(args))[1], "in_shardings")


def spec_of(wish: NamedSharding | PartitionSpec) -> PartitionSpec:
    return wish.spec if isinstance(wish, NamedSharding) else wish


def meshes_in(graph: Graph) -> list[Mesh]:
    """Those that the function's constraints name."""
    if ops.ShardingConstraint not in graph.op_classes:
        return []
    held = (node.op.mesh for node in graph.walk() if isinstance(node.op, ops.ShardingConstraint))
    return [mesh for mesh in held if isinstance(mesh, Mesh)]


def choose_target(
    sources: Iterable[Any], requested: PlaceLike, named: Iterable[Mesh] = ()
) -> tuple[Target, bool]:
    """Where to run, and whether a user chose that.

    It is what was asked for, else the mesh that shardings name, else where the committed arrays
    are, else the default device.
    """
    chosen: dict[Target, None] = dict.fromkeys(named)
    if requested is not None:
        chosen[sharding.target_of(sharding.resolve_place(requested))] = None
    if len(chosen) > 1:
        raise DeviceError(
            f"a function runs in one place, and this one names {' and '.join(map(str, chosen))}",
            "a bare PartitionSpec follows whichever mesh the function runs on",
        )
    if not chosen:
        committed = (s for s in sources if isinstance(s, Placed) and s.committed)
        chosen = dict.fromkeys(sharding.target_of(source.device) for source in committed)
    if len(chosen) > 1:
        raise DeviceError(
            f"the arrays are on different devices: {' and '.join(map(str, chosen))}",
            "move one with hl.asarray(x, device=...)",
        )
    return next(iter(chosen), None) or devices.default_device(), bool(chosen)


def on_mesh(
    wish: RequestedSharding, mesh: Mesh, type: TensorType, what: str
) -> NamedSharding | None:
    """The wish as a sharding, if it suits an array of this type."""
    if wish is None:
        return None
    found = NamedSharding(mesh, spec_of(wish))
    found._check(type, what)
    return found


def current_sharding(source: Any, mesh: Mesh) -> NamedSharding:
    """An array from anywhere else is copied to each device."""
    place = source.device if isinstance(source, Placed) else None
    stays = isinstance(place, NamedSharding) and place.mesh is mesh
    return place if stays else sharding.replicated(mesh)  # type: ignore[return-value]
