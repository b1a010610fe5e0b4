"""Puts arrays on a mesh, and constrains the shardings of a function's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hostler.dsl.numpy.creation import asarray
from hostler.errors import ArgumentError, ShapeError, user_facing
from hostler.ir import ops
from hostler.ir.builder import state
from hostler.ir.types import TensorType
from hostler.runtime import buffers, placement, trees
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import flatten_arrays, host_array
from hostler.runtime.sharding import Index, NamedSharding, resolve_place
from hostler.tracing import tracer, values


@user_facing
def device_put(x: Any, device: Any = None) -> Any:
    """A tree of arrays on a device or a sharding, or on a tree of them that is a prefix of it.

    With several processes, each passes the same whole array, and keeps its own blocks. In a traced
    function a sharding is a constraint, and a device has no effect.
    """
    leaves, structure = flatten_arrays(x, "the tree for device_put")
    places = trees.spread_prefix(device, structure, "the device")
    placed = []
    for leaf, place, path in zip(leaves, places, trees.paths(structure), strict=True):
        place = place if place is None else resolve_place(place)
        if isinstance(place, NamedSharding) and state.builder is not None:
            placed.append(_constrain(leaf, place, path))
            continue
        if isinstance(place, NamedSharding) and path:
            place._abstract.check(_type_of(leaf), f"the array at {path}")
        placed.append(asarray(leaf, device=place))
    return structure.unflatten(placed)


def _type_of(leaf: Any) -> TensorType:
    array = leaf if isinstance(leaf, Array) else host_array(leaf)
    return TensorType(array.shape, array.dtype)


@user_facing
def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """The same tree of arrays, which the partitioner must split as `shardings` says.

    `shardings` is a `PartitionSpec`, a `NamedSharding`, or a tree of them that is a prefix of x. A
    spec refers to the mesh that the program runs on, and does nothing on one device. The gradient
    gets the same constraint, and `vmap` leaves its own axis to the partitioner.
    """
    leaves, structure = flatten_arrays(x, "the tree to constrain")
    wanted = trees.spread_prefix(shardings, structure, "the sharding")
    return structure.unflatten(map(_constrain, leaves, wanted, trees.paths(structure)))


def _constrain(x: Any, sharding: Any, path: str) -> Any:
    if sharding is None or state.builder is not None:
        return values.constrain(x, sharding, path)
    array, (mesh, spec) = asarray(x), placement.mesh_and_spec(sharding)
    ops.check_split(spec._split, array._type, f"the array at {path}" if path else "the array")
    mesh = mesh or getattr(array.sharding, "mesh", None)
    return array if mesh is None else asarray(array, device=NamedSharding(mesh, spec))


@user_facing
def make_array_from_callback(
    shape: Any, sharding: NamedSharding, data_callback: Callable[[Index], Any]
) -> Array:
    """A sharded array that no process need hold whole.

    `data_callback` takes a tuple of slices and returns that block. It is called once for each
    distinct block that a device of this process holds.
    """
    if not isinstance(sharding, NamedSharding):
        raise ArgumentError(f"sharding is a NamedSharding, not a {type(sharding).__name__}")
    tracer.check_callable(data_callback, "data_callback")
    sizes = tuple(values.to_int(size, "a size") for size in values.to_shape(shape))
    blocks = buffers.local_blocks(sharding, sizes, lambda at: host_array(data_callback(at)))
    wanted = TensorType(sharding.shard_shape(sizes), blocks[0].dtype)
    for block in blocks:
        if (given := TensorType(np.shape(block), block.dtype)) is not wanted:
            raise ShapeError(f"data_callback must return blocks of type {wanted}, not {given}")
    placed = Placed(wanted.with_shape(sizes), sharding, True)
    return Array(buffers.from_blocks(blocks, placed), placed)
