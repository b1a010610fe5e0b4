"""Arrays on a device, and transfers to and from the host."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from hostler.errors import DeviceError, Error
from hostler.ir.types import TensorType
from hostler.runtime import devices, pjrt
from hostler.runtime.devices import Device
from hostler.runtime.pjrt import Buffer
from hostler.runtime.sharding import DeviceOrMesh, Index, NamedSharding, Place

_interned: WeakValueDictionary[tuple[TensorType, Place, bool], Placed] = WeakValueDictionary()
_interning = threading.Lock()


class Placed:
    """A type on a device: all that dispatch needs to know of a buffer. Equal ones are one object.

    A `committed` array is where the user put it. Any other follows the arrays it is used with.
    The `device` of an array on a mesh is its sharding.
    """

    __slots__ = ("__weakref__", "committed", "device", "dtype", "shape", "type")
    weak_type = False
    type: TensorType
    device: Place
    committed: bool
    shape: Any
    dtype: Any

    def __new__(cls, type: TensorType, device: Place, committed: bool) -> Placed:
        found = _interned.get((type, device, committed))
        if found is not None:
            return found
        if isinstance(device, NamedSharding):
            device._abstract.check(type)
        self = super().__new__(cls)
        self.type, self.device, self.committed = type, device, committed
        self.shape, self.dtype = type.shape, type.dtype
        with _interning:
            return _interned.setdefault((type, device, committed), self)

    def for_jaxlib(self) -> Any:
        place = self.device
        return place._sharding if isinstance(place, Device) else place._for_jaxlib(self.type.rank)


def device_error(doing: str, error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    text = str(error).strip()
    if any(word in text.lower() for word in ("deleted", "donated", "invalid buffer")):
        return donated_error()
    if "RESOURCE_EXHAUSTED" in text or "Out of memory" in text:
        return DeviceError(f"the device ran out of memory while {doing}", text.splitlines()[0])
    if "gloo" in text.lower():
        return DeviceError(f"another process was lost while {doing}", *text.splitlines()[:1])
    return DeviceError(f"the device failed while {doing}", *text.splitlines()[:3])


def check_result_sizes(types: Iterable[TensorType], device: DeviceOrMesh) -> None:
    """From 2**36 elements or 512 GiB, XLA's CPU compiler overflows and kills the process."""
    for type in types if device.platform == "cpu" else ():
        if type.size * max(type.dtype.itemsize, 8) >= 2**39:
            gibibytes = type.size * type.dtype.itemsize // 2**30
            raise DeviceError(f"the result {type} is too large for {device}: {gibibytes} GiB")


def donated_error() -> DeviceError:
    return DeviceError(
        "an array is used after it was donated",
        "a donated argument gives its memory to the results: go on with those",
    )


def to_device(array: np.ndarray[Any, Any], placed: Placed, share: bool = False) -> Buffer:
    """A copy of the array. With `share`, which promises that it never changes, perhaps no copy."""
    device = placed.device
    if isinstance(device, NamedSharding):
        blocks = local_blocks(device, placed.shape, lambda index: array[index] if index else array)
        return from_blocks(blocks, placed, share)
    if devices.is_forked:
        # XLA would hand any other array to its threads.
        array = np.asarray(array, order="C")
        if device.platform != "cpu":
            devices.refuse_if_forked()
    try:
        return pjrt.put(array, placed, device._sharding, device._handle, share)
    except pjrt.XlaError as error:
        raise device_error(f"copying {placed.type} to {device}", error) from None


def block_key(index: Index) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in index)


def local_blocks(sharding: NamedSharding, shape: Any, make: Callable[[Index], Any]) -> list[Any]:
    """`make(index)` for each of this process's devices. Those that share a block share a call."""
    layout, made, blocks = sharding._blocks(shape), {}, []
    for device in sharding.mesh.local_devices:
        index = layout[device][0]
        if (key := block_key(index)) not in made:
            made[key] = make(index)
        blocks.append(made[key])
    return blocks


def from_blocks(blocks: Sequence[Any], placed: Placed, share: bool = False) -> Buffer:
    """A sharded array, from what `local_blocks` gives."""
    assert isinstance(placed.device, NamedSharding)
    type = placed.type.with_shape(placed.device.shard_shape(placed.shape))
    parts = [
        to_device(block, Placed(type, device, True), share)
        for block, device in zip(blocks, placed.device.mesh.local_devices, strict=True)
    ]
    return pjrt.join(parts, placed, placed.for_jaxlib())


def from_reader(read: Callable[[Index], Any], placed: Placed) -> Buffer:
    """An array from the blocks that this process needs, which `read` gives for keeps."""
    if isinstance(placed.device, NamedSharding):
        return from_blocks(local_blocks(placed.device, placed.shape, read), placed, True)
    return to_device(read(tuple(slice(0, size) for size in placed.shape)), placed, True)


class Shard(NamedTuple):
    """`data` is `array[index]`, on `device`. `replica_id` counts the copies of that block."""

    device: Device
    index: Index  # type: ignore[assignment]
    replica_id: int
    data: Any


def shards_of(buffer: Buffer) -> list[Shard]:
    """Those on this process's devices. Each `data` is a buffer."""
    _check_usable(buffer)
    type, place = buffer.aval.type, buffer.aval.device
    if isinstance(place, Device):
        return [Shard(place, tuple(slice(0, size) for size in type.shape), 0, buffer)]
    local, layout = place.mesh.local_devices, place._blocks(type.shape)
    block = type.with_shape(place.shard_shape(type.shape))
    avals = [Placed(block, device, True) for device in local]
    parts = pjrt.blocks_of(buffer, avals, [device._sharding for device in local])
    return [
        Shard(d, layout[d][0], layout[d][1], part) for d, part in zip(local, parts, strict=True)
    ]


def is_readable(placed: Placed) -> bool:
    """Whether this process holds every element."""
    place = placed.device
    if isinstance(place, Device):
        return True
    layout = place._blocks(placed.shape)
    held = {block_key(layout[device][0]) for device in place.mesh.local_devices}
    return held == {block_key(index) for index, _ in layout.values()}


def _assemble(buffer: Buffer) -> np.ndarray[Any, Any]:
    placed = buffer.aval
    if not is_readable(placed):
        raise DeviceError(
            f"parts of this {placed.type} are in other processes",
            "read x.addressable_shards, or have every process call hl.device_put(x, mesh) first",
        )
    distinct = {block_key(shard.index): shard for shard in shards_of(buffer)}
    if len(distinct) == 1:
        return pjrt.fetch(distinct.popitem()[1].data)
    whole = np.empty(placed.shape, placed.dtype)
    for shard in distinct.values():
        whole[shard.index] = pjrt.fetch(shard.data)
    whole.flags.writeable = False
    return whole


def _check_usable(buffer: Buffer) -> None:
    if buffer.is_deleted():
        raise donated_error()
    if devices.is_forked and not (buffer.aval.device.platform == "cpu" and buffer.is_ready()):
        devices.refuse_if_forked()


def wait(buffer: Buffer) -> None:
    _check_usable(buffer)
    try:
        buffer.block_until_ready()
    except pjrt.XlaError as error:
        raise device_error(f"computing {buffer.aval.type}", error) from None


def to_host(buffer: Buffer) -> np.ndarray[Any, Any]:
    """The buffer's values, read-only."""
    _check_usable(buffer)
    try:
        return pjrt.fetch(buffer) if type(buffer.aval.device) is Device else _assemble(buffer)
    except pjrt.XlaError as error:
        raise device_error(f"computing {buffer.aval.type}", error) from None


def move(buffer: Buffer, placed: Placed) -> Buffer:
    """The buffer itself if it is on that device, else a copy there."""
    if buffer.aval.device is placed.device:
        return buffer
    return to_device(to_host(buffer), placed)


def copy(buffer: Buffer) -> Buffer:
    if isinstance(buffer.aval.device, NamedSharding):
        return from_blocks([to_host(shard.data) for shard in shards_of(buffer)], buffer.aval)
    return to_device(to_host(buffer), buffer.aval)
