"""Arrays on a device, and transfers to and from the host."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from hostler.ir.errors import DeviceError
from hostler.ir.types import TensorType
from hostler.runtime import pjrt
from hostler.runtime.devices import Device
from hostler.runtime.pjrt import Buffer

_interned: dict[tuple[TensorType, Device, bool], Placed] = {}


class Placed:
    """A type on a device: all that dispatch needs to know of a buffer. Equal ones are one object.

    A `committed` array is where the user put it. Any other follows the arrays it is used with.
    """

    __slots__ = ("committed", "device", "dtype", "handler", "shape", "type")
    weak_type = False
    type: TensorType
    device: Device
    committed: bool
    shape: Any
    dtype: Any
    handler: Any

    def __new__(cls, type: TensorType, device: Device, committed: bool) -> Placed:
        found = _interned.get((type, device, committed))
        if found is not None:
            return found
        self = super().__new__(cls)
        self.type, self.device, self.committed = type, device, committed
        self.shape, self.dtype = type.shape, type.dtype
        self.handler = pjrt.result_handler(self, device._sharding)
        return _interned.setdefault((type, device, committed), self)


def device_error(doing: str, error: Exception) -> DeviceError:
    text = str(error).strip()
    if any(word in text.lower() for word in ("deleted", "donated", "invalid buffer")):
        return donated_error()
    if "RESOURCE_EXHAUSTED" in text or "Out of memory" in text:
        return DeviceError(f"the device ran out of memory while {doing}", text.splitlines()[0])
    return DeviceError(f"the device failed while {doing}", *text.splitlines()[:3])


def check_result_sizes(types: Iterable[TensorType], device: Device) -> None:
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
    try:
        return pjrt.put(array, placed, device._sharding, device._handle, share)
    except pjrt.XlaError as error:
        raise device_error(f"copying {placed.type} to {device}", error) from None


def wait(buffer: Buffer) -> None:
    if buffer.is_deleted():
        raise donated_error()
    try:
        buffer.block_until_ready()
    except pjrt.XlaError as error:
        raise device_error(f"computing {buffer.aval.type}", error) from None


def to_host(buffer: Buffer) -> np.ndarray[Any, Any]:
    """The buffer's values, read-only."""
    if buffer.is_deleted():
        raise donated_error()
    try:
        return pjrt.fetch(buffer)
    except pjrt.XlaError as error:
        raise device_error(f"computing {buffer.aval.type}", error) from None


def move(buffer: Buffer, placed: Placed) -> Buffer:
    """The buffer itself if it is on that device, else a copy there."""
    if buffer.aval.device is placed.device:
        return buffer
    return to_device(to_host(buffer), placed)


def copy(buffer: Buffer) -> Buffer:
    return to_device(to_host(buffer), buffer.aval)
