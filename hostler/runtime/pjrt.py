"""jaxlib's PJRT: clients, buffers and executables. Its private calls stay here.

Some of jaxlib's own helpers import `jax` from C++. Nothing here calls one of those.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# XLA reads this once, as it loads. Its failures reach us as exceptions, so its log is only noise.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from jaxlib import version as _version
from jaxlib import xla_client as _xla_client

_jax: Any = importlib.import_module("jaxlib._jax")
xla_client: Any = _xla_client

Client = Any
DeviceHandle = Any
Buffer = Any
LoadedExecutable = Any

JAXLIB_VERSION: str = _version.__version__
_IS_0_10 = JAXLIB_VERSION.startswith("0.10.")

XlaError: type[Exception] = _jax.JaxRuntimeError
TreeRegistry = _jax.pytree.PyTreeRegistry
TreeDef = Any
AttributeKey = _jax.pytree.GetAttrKey
DictKey = _jax.pytree.DictKey


def cpu_client() -> Client:
    return xla_client.make_cpu_client()


class SingleDevice(_jax.SingleDeviceSharding):  # type: ignore[misc]
    """What jaxlib asks of a sharding, for an array that lies whole on one device."""

    memory_kind = None

    def _to_xla_hlo_sharding(self, rank: int) -> Any:
        return xla_client.HloSharding.replicate()


def put(source: Any, aval: Any, sharding: Any, device: DeviceHandle, share: bool = False) -> Buffer:
    """A NumPy array, or a buffer of the same client, on a device.

    `aval` has `shape`, `dtype` and `weak_type`. With `share` the buffer may go on using the
    array's memory, which must then never change.
    """
    modes = xla_client.HostBufferSemantics
    mode = modes.ZERO_COPY if share else modes.IMMUTABLE_ONLY_DURING_CALL
    return _jax.batched_device_put(aval, sharding, [source], [device], True, False, mode, True)


def fetch(buffer: Buffer) -> np.ndarray[Any, Any]:
    """The buffer's values, read-only. Waits until they are ready."""
    array = _fetch_by_address(buffer) if _IS_0_10 else buffer._to_np_array_did_copy()[0]
    array.flags.writeable = False
    return array


def _fetch_by_address(buffer: Buffer) -> np.ndarray[Any, Any]:
    """jaxlib 0.10 has no other way to read a buffer that does not import jax."""
    aval = buffer.aval
    count = math.prod(aval.shape) * aval.dtype.itemsize
    if buffer.platform() != "cpu":
        device = next(iter(buffer._sharding._internal_device_list))
        (buffer,) = _jax.batched_copy_array_to_devices_with_sharding(
            [buffer],
            [xla_client.DeviceList((device,))],
            [_PinnedHost(device, "pinned_host")],
            [_jax.ArrayCopySemantics.ALWAYS_COPY],
        )
    buffer.block_until_ready()
    array = np.empty(aval.shape, aval.dtype)
    if count:
        # The first field of a DLPack tensor is the address of its data.
        capsule = _jax.buffer_to_dlpack_managed_tensor(buffer)
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.memmove(array.ctypes.data, ctypes.c_void_p.from_address(tensor), count)
    return array


class _PinnedHost(SingleDevice):
    memory_kind = "pinned_host"  # type: ignore[assignment]


def result_handler(aval: Any, sharding: Any) -> Any:
    """Gives a result of an executable its `aval`."""
    unchecked = {"_skip_checks": True} if _IS_0_10 else {}
    return _jax.array_result_handler(aval, sharding, True, **unchecked)


def compile_options(device: DeviceHandle, flags: Mapping[str, Any]) -> Any:
    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    options.env_option_overrides = list(flags.items())
    return options


def compile(bytecode: bytes, device: DeviceHandle, flags: Mapping[str, Any]) -> LoadedExecutable:
    """`flags` are XLA's, for this compile alone."""
    devices = xla_client.DeviceList((device,))
    return device.client.compile_and_load(bytecode, devices, compile_options(device, flags))


def runner(
    executable: LoadedExecutable, handlers: Sequence[Any]
) -> Callable[[Sequence[Buffer]], list[Buffer]]:
    """A function that starts a run and returns its results, which may not be ready yet."""
    execute, listed = executable.execute_sharded, list(handlers)
    return lambda buffers: execute(buffers).consume_with_handlers(listed)
