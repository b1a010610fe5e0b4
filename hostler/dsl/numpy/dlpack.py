"""Shares arrays with NumPy, PyTorch and others through DLPack."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from hostler.dsl.numpy.creation import asarray
from hostler.errors import DTypeError, ExchangeError, user_facing
from hostler.ir import dtypes
from hostler.ir.dims import Shape
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.runtime import buffers, devices, pjrt
from hostler.runtime.array import Array
from hostler.runtime.buffers import Placed
from hostler.runtime.conversion import check_unmasked
from hostler.runtime.devices import Device, DeviceLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_value

# From dlpack.h: DLDeviceType, and DLDataTypeCode as the start of our names.
_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_KINDS = {0: "i{}", 1: "u{}", 2: "f{}", 4: "bf{}", 5: "c{}", 6: "bool"}
_KINDS |= {
    7: "f8e3m4",
    8: "f8e4m3",
    10: "f8e4m3fn",
    11: "f8e4m3fnuz",
    12: "f8e5m2",
    13: "f8e5m2fnuz",
}
# XLA's programs take no argument with less than the first, and every one with the second.
_LEAST_ALIGNMENT, _SAFE_ALIGNMENT = 16, 256


def _device_of(x: Array) -> Device:
    if x._placed is None:
        x._host("DLPack", "exchange the function's result, outside it")
    if not isinstance(x.device, Device):
        raise ExchangeError("DLPack has no sharded arrays", "exchange each of x.addressable_shards")
    return x.device


def _device(code: int, ordinal: int) -> Device:
    """DLPack counts GPUs as CUDA does, and a process may have been given only some of them."""
    if code in (_CPU, _CUDA_HOST):
        return devices.resolve("cpu")
    if code != _CUDA:
        raise ExchangeError(f"hostler has no device of DLPack's type {int(code)}")
    own = {device._handle.local_hardware_id: device for device in devices.local_devices("gpu")}
    if ordinal not in own:
        raise ExchangeError(f"this process uses the CUDA devices {list(own)}, and not {ordinal}")
    return own[ordinal]


@user_facing
def dlpack_device(self: Array, /) -> tuple[int, int]:
    device = _device_of(self)
    return (_CPU, 0) if device.platform == "cpu" else (_CUDA, device._handle.local_hardware_id)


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
        if dl_device[0] == _CUDA_HOST:
            raise ExchangeError("hostler has no arrays in pinned memory")
        x, copy = asarray(x, device=_device(*dl_device)), False
    _device_of(x)
    # Once the array is ready, it is so on every stream.
    buffers.wait(x._data)
    return pjrt.to_dlpack(buffers.copy(x._data) if copy else x._data, None)


def _describe(capsule: Any) -> tuple[TensorType, int, Shape, bool]:
    """An array's type, address and strides in elements, and if it is row-major with no gaps."""
    tensor = pjrt.read_dlpack(capsule)
    name = _KINDS.get(tensor.code, "").format(tensor.bits)
    if name not in dtypes.BY_NAME or tensor.lanes != 1:
        raise DTypeError(
            f"hostler has no dtype of DLPack's code {tensor.code} and {tensor.bits} bits"
        )
    type = TensorType([tensor.shape[axis] for axis in range(tensor.rank)], dtypes.BY_NAME[name])
    dense = tuple(math.prod(type.shape[axis + 1 :]) for axis in range(type.rank))
    strides = tuple(tensor.strides[: type.rank]) if tensor.strides else dense
    is_dense = all(n == 1 or a == b for n, a, b in zip(type.shape, strides, dense, strict=True))
    return type, (tensor.data or 0) + tensor.byte_offset, strides, is_dense


@user_facing
def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of x, which must then not change, unless `copy` is true.

    Sharing needs x to be row-major and aligned as XLA asks. Otherwise it is copied on its own
    device, or with `copy=False` refused. Pinned host memory is shared with the CPU.
    """
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    check_unmasked(x)
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"a {type(x).__name__} does not support DLPack", "use hl.asarray")
    own = _device(*x.__dlpack_device__())
    stream = None if own.platform == "cpu" else pjrt.waiting_stream(own._handle)
    # NumPy gives no such capsule for a read-only array, and XLA refuses one that is not aligned.
    with contextlib.suppress(BufferError, pjrt.XlaError):
        capsule = x.__dlpack__(stream=stream)
        found, address, _, is_dense = _describe(capsule)
        if found.size == 0:
            return asarray(np.empty(found.shape, found.dtype), device=device or own)
        if is_dense and address % _LEAST_ALIGNMENT == 0:
            return asarray(_share(capsule, found, own, stream), device=device, copy=copy)
    if copy is False:
        raise ExchangeError("this array's memory cannot be shared", "make it contiguous first")
    try:
        if own.platform == "cpu":
            # NumPy copies without a compile, but has no bfloat16 or float8.
            with contextlib.suppress(BufferError, RuntimeError):
                return asarray(np.from_dlpack(x), device=device or own)
        return asarray(_copy(x.__dlpack__(stream=stream), own, stream), device=device)
    except (BufferError, pjrt.XlaError) as error:
        raise ExchangeError("this array cannot be read through DLPack", str(error)) from None


def _share(capsule: Any, type: TensorType, device: Device, stream: Any, **fields: Any) -> Array:
    placed = Placed(type, device, True)
    with pjrt.dlpack_as(capsule, device_type=_CPU if stream is None else _CUDA, **fields):
        buffer = pjrt.from_dlpack(capsule, placed, device._sharding, device._handle, stream, False)
    return Array(buffer, placed)


def _copy(capsule: Any, device: Device, stream: Any) -> Array:
    """Shares all the memory that the array spans as one aligned vector, and gathers from that."""
    type, address, strides, _ = _describe(capsule)
    reaches: list[Any] = [
        (size - 1) * stride for size, stride in zip(type.shape, strides, strict=True)
    ]
    width = type.dtype.itemsize
    lowest = address + width * sum(min(reach, 0) for reach in reaches)
    base = lowest - lowest % _SAFE_ALIGNMENT
    first, rest = divmod(address - base, width)
    if rest:
        raise BufferError(f"its address is not a multiple of {width}")
    span = type.with_shape([first + sum(max(reach, 0) for reach in reaches) + 1])
    vector = {"data": base, "byte_offset": 0, "rank": 1, "shape": span.shape, "strides": None}
    memory = _share(capsule, span, device, stream, **vector)
    # The producer may write to its array as soon as this returns.
    return _strided(memory, first, type.shape, strides).block_until_ready()


@operation("memory", "first")
def _strided(memory: Array, first: int, shape: Shape, strides: Shape) -> Value:
    index = prims.broadcast(to_value(first, dtypes.int64), shape, ())
    for axis, stride in enumerate(strides):
        index = index + prims.iota(shape, axis, dtypes.int64) * stride
    return prims.take(to_value(memory), [0], [index])
