"""Functions that make arrays."""

from __future__ import annotations

from typing import Any

from hostler.dsl import values
from hostler.dsl.array import Array, ArrayLike
from hostler.dsl.staging import operation, user_facing
from hostler.ir import build, dtypes
from hostler.ir.builder import escape_error, state
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.runtime import buffers, devices
from hostler.runtime.buffers import Placed
from hostler.runtime.devices import DeviceLike


@user_facing
def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> Array:
    """An array of `obj`. NumPy dtypes are kept; Python numbers give float32, int32 or complex64."""
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    if state.builder is not None:
        return Array(values.to_value(obj, wanted))
    if not isinstance(obj, Array):
        host = values.host_array(obj, wanted)
        placed = Placed(
            TensorType(host.shape, host.dtype), devices.resolve(device), device is not None
        )
        return Array(buffers.to_device(host, placed), placed)
    if obj._placed is None:
        raise escape_error(obj._data)
    if device is not None:
        placed = Placed(obj._type, devices.resolve(device), True)
        obj = Array(buffers.move(obj._data, placed), placed)
    if wanted is not None and wanted != obj.dtype:
        return astype(obj, wanted)
    return Array(buffers.copy(obj._data), obj._placed) if copy else obj


@operation
def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Value:
    """x in another dtype. Floats round toward zero to integers, and saturate."""
    return values.to_value(x, dtypes.as_dtype(dtype))


@operation
def full(
    shape: Any, fill_value: ArrayLike, *, dtype: Any = None, device: DeviceLike = None
) -> Value:
    """An array that repeats one value."""
    fill = values.to_value(fill_value, None if dtype is None else dtypes.as_dtype(dtype))
    return build.broadcast_to(fill, values.to_shape(shape))


def zeros(shape: Any, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of zeros, float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of ones, float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


@operation
def arange(stop: int, /, *, dtype: Any = None, device: DeviceLike = None) -> Value:
    """The integers from 0 up to, and without, `stop`."""
    return build.iota([values.to_size(stop)], 0, dtypes.as_dtype(int if dtype is None else dtype))
