"""Shares arrays with NumPy, PyTorch and others through DLPack."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from hostler.dsl.numpy.creation import asarray
from hostler.errors import DTypeError, ExchangeError, user_facing
from hostler.ir import dtypes
from hostler.ir.types import TensorType
from hostler.runtime import buffers, devices, pjrt
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.devices import Device, DeviceLike

# From dlpack.h: DLDeviceType, and DLDataTypeCode as the start of our names.
_CPU, _CUDA = 1, 2
_KINDS = {0: "i{}", 1: "u{}", 2: "f{}", 4: "bf{}", 5: "c{}", 6: "bool"}
_KINDS |= {
    7: "f8e3m4",
    8: "f8e4m3",
    10: "f8e4m3fn",
    11: "f8e4m3fnuz",
    12: "f8e5m2",
    13: "f8e5m2fnuz",
}


def _device_of(x: Array) -> Device:
    if x._placed is None:
        x._host("DLPack", "exchange the function's result, outside it")
    if not isinstance(x.device, Device):
        raise ExchangeError("DLPack has no sharded arrays", "exchange each of x.addressable_shards")
    return x.device


def _device(code: int, index: int) -> Device:
    if code not in (_CPU, _CUDA):
        raise ExchangeError(f"hostler has no device of DLPack's type {int(code)}")
    return devices.resolve("cpu" if code == _CPU else f"gpu:{index}")


@user_facing
def dlpack_device(self: Array, /) -> tuple[int, int]:
    device = _device_of(self)
    return (_CPU, 0) if device.platform == "cpu" else (_CUDA, device.index)


@user_facing
def to_dlpack(
    self: Array,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule that shares this array's memory, which the consumer must not write to."""
    x = self
    if dl_device is not None and tuple(dl_device) != dlpack_device(x):
        if copy is False:
            raise ExchangeError(f"an array on {x.device} reaches another device only as a copy")
        x, copy = asarray(x, device=_device(*dl_device)), False
    _device_of(x)
    # Once the array is ready, it is so on every stream.
    buffers.wait(x._data)
    return pjrt.to_dlpack(buffers.copy(x._data) if copy else x._data, None)


def _describe(capsule: Any) -> tuple[TensorType, bool]:
    """The type of a capsule's array, and whether it is row-major with no gaps."""
    tensor = pjrt.read_dlpack(capsule)
    name = _KINDS.get(tensor.code, "").format(tensor.bits)
    if name not in dtypes.BY_NAME or tensor.lanes != 1:
        raise DTypeError(
            f"hostler has no dtype of DLPack's code {tensor.code} and {tensor.bits} bits"
        )
    type = TensorType([tensor.shape[axis] for axis in range(tensor.rank)], dtypes.BY_NAME[name])
    dense, stride = True, 1
    for axis in reversed(range(tensor.rank if tensor.strides else 0)):
        dense &= tensor.shape[axis] == 1 or tensor.strides[axis] == stride
        stride *= tensor.shape[axis]
    return type, dense


@user_facing
def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of x, which must then not change, unless `copy` is true.

    Sharing needs x to be row-major and, on the CPU, aligned as XLA asks. Otherwise it is copied,
    or with `copy=False` refused.
    """
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"a {type(x).__name__} does not support DLPack", "use hl.asarray")
    own = _device(*x.__dlpack_device__())
    shared = _share(x, own)
    if shared is None and (copy is False or own.platform != "cpu"):
        raise ExchangeError("this array's memory cannot be shared", "make it contiguous first")
    if shared is None:
        return asarray(np.from_dlpack(x), device=device or own)
    return asarray(shared, device=device, copy=copy)


def _share(x: Any, device: Device) -> Array | None:
    handle = device._handle
    stream = None if device.platform == "cpu" else pjrt.waiting_stream(handle)
    # NumPy refuses a read-only array, and XLA one that is not aligned.
    with contextlib.suppress(BufferError, pjrt.XlaError):
        capsule = x.__dlpack__(stream=stream)
        type, dense = _describe(capsule)
        placed = Placed(type, device, True)
        if type.size == 0:
            return Array(buffers.to_device(np.empty(type.shape, type.dtype), placed), placed)
        if dense:
            return Array(
                pjrt.from_dlpack(capsule, placed, device._sharding, handle, stream, False), placed
            )
    return None
