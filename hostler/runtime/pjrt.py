"""jaxlib's PJRT: clients, buffers and executables. Its private calls stay here.

Some of jaxlib's own helpers import `jax` from C++. Nothing here calls one of those.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxlib import xla_client as _xla_client

from hostler.compiler import mlir
from hostler.runtime.protobuf import field

_jax: Any = importlib.import_module("jaxlib._jax")
xla_client: Any = _xla_client

Client = Any
DeviceHandle = Any
Buffer = Any
LoadedExecutable = Any
HloSharding = Any

# Arrays changed within a minor version.
_HAS_OLD_ARRAYS = mlir.JAXLIB_VERSION < (0, 11, 2)

XlaError: type[Exception] = _jax.JaxRuntimeError
# A deleted buffer gives a ValueError.
RUN_ERRORS = (XlaError, ValueError)
TreeRegistry = _jax.pytree.PyTreeRegistry
TreeDef = Any
AttributeKey = _jax.pytree.GetAttrKey
DictKey = _jax.pytree.DictKey
SequenceKey = _jax.pytree.SequenceKey


def stop_recording_stacks() -> None:
    """jaxlib walks Python's stack at each run, a tenth of a small call, for JAX's messages alone.

    The switch is for the whole process, and for good: an array made while it was off would fail.
    """
    if "jax" not in sys.modules:
        _jax.set_tracebacks_enabled(False)


def cpu_client(count: int | None = None, threads: int = 0, **cluster: Any) -> Client:
    """With no `count` of devices, XLA's own flag decides. With no `threads`, each core has one."""
    # The client has no argument for its pools' size, and reads this as it starts.
    before = os.environ.get("PJRT_NPROC")
    if threads:
        os.environ["PJRT_NPROC"] = str(threads)
    try:
        return _kept_for_ever(xla_client.make_cpu_client(num_devices=count, **cluster))
    finally:
        os.environ.pop("PJRT_NPROC", None)
        os.environ.update({} if before is None else {"PJRT_NPROC": before})


# When one of XLA's limits on joining passes it ends the process, so the caller keeps its own.
_NO_LIMIT = 10_000_000


def coordinator(address: str, count: int, timeout: int, heartbeat_timeout: int) -> Any:
    """Starts the service that processes find each other through. Times are in seconds."""
    service = _jax.get_distributed_runtime_service(
        address,
        count,
        heartbeat_timeout=heartbeat_timeout,
        cluster_register_timeout=_NO_LIMIT,
        shutdown_timeout=timeout,
    )
    return _kept_for_ever(service)


def _kept_for_ever(held: Any) -> Any:
    """Its destructor would hold up the exit, to wait for lost peers, threads or endless loops."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    return held


def member(address: str, index: int, timeout: int, heartbeat_timeout: int) -> Any:
    """A client of that service, which has yet to `connect()`.

    When a peer is lost, XLA logs that and aborts. It takes a callback for this, but cannot call it.
    """
    client = _jax.get_distributed_runtime_client(
        address,
        index,
        init_timeout=_NO_LIMIT,
        shutdown_timeout=timeout,
        heartbeat_timeout=heartbeat_timeout,
        shutdown_on_destruction=False,
    )
    return _kept_for_ever(client)


def gloo(member: Any, address: str) -> Any:
    return _jax.make_gloo_tcp_collectives(member, hostname=address)


class SingleDevice(_jax.SingleDeviceSharding):  # type: ignore[misc]
    """What jaxlib asks of a sharding, for an array on one device."""

    memory_kind = None

    def _to_xla_hlo_sharding(self, rank: int) -> Any:
        return xla_client.HloSharding.replicate()


class Tiled(_jax.GSPMDSharding):  # type: ignore[misc]
    """What jaxlib asks of a sharding, for an array on several devices."""

    memory_kind = None

    def _to_xla_hlo_sharding(self, rank: int) -> HloSharding:
        return self._hlo_sharding


def hlo_sharding(text: str) -> HloSharding:
    return xla_client.HloSharding.from_string(text)


def tile_grid(sharding: HloSharding) -> np.ndarray[Any, Any] | None:
    """Which partition holds each block, perhaps with a last axis of copies. None if not split."""
    if not sharding.is_tiled():
        return None
    return np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())


def output_shardings(executable: LoadedExecutable) -> list[HloSharding]:
    """Empty for a program of one partition."""
    return list(map(xla_client.HloSharding.from_proto, executable.get_output_shardings() or ()))


def join(blocks: Sequence[Buffer], aval: Any, sharding: Any) -> Buffer:
    """One array of a buffer on each of this process's devices, in the same memory."""
    return _jax.ArrayImpl(aval, sharding, list(blocks), True, _skip_checks=True)


def blocks_of(buffer: Buffer, avals: Sequence[Any], shardings: Sequence[Any]) -> list[Buffer]:
    """The part on each of this process's devices, in the same memory."""
    with _without_jax():
        parts = buffer._arrays
    return [
        part._rewrap_with_aval_and_sharding(aval, sharding)
        for part, aval, sharding in zip(parts, avals, shardings, strict=True)
    ]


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
    array = _fetch_by_address(buffer) if _HAS_OLD_ARRAYS else buffer._to_np_array_did_copy()[0]
    array.flags.writeable = False
    return array


def _fetch_by_address(buffer: Buffer) -> np.ndarray[Any, Any]:
    """An old jaxlib has no other way to read a buffer that does not import jax."""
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
        capsule = to_dlpack(buffer, None)
        ctypes.memmove(array.ctypes.data, read_dlpack(capsule).data, count)
    return array


class _PinnedHost(SingleDevice):
    memory_kind = "pinned_host"  # type: ignore[assignment]


class DLTensor(ctypes.Structure):
    """The start of what a DLPack capsule points to, as dlpack.h lays it out."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def read_dlpack(capsule: Any) -> DLTensor:
    """Valid for as long as the capsule lives, unused."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return DLTensor.from_address(address)


@contextlib.contextmanager
def dlpack_as(capsule: Any, **fields: Any) -> Iterator[None]:
    """Describes a capsule's memory otherwise for a while. Its producer frees what it described."""
    tensor = read_dlpack(capsule)
    own = bytes(tensor)
    for name, value in fields.items():
        setattr(tensor, name, (ctypes.c_int64 * len(value))(*value) if name == "shape" else value)
    try:
        yield
    finally:
        ctypes.memmove(ctypes.addressof(tensor), own, len(own))


def to_dlpack(buffer: Buffer, stream: int | None) -> Any:
    return _jax.buffer_to_dlpack_managed_tensor(buffer, stream)


def waiting_stream(device: DeviceHandle) -> int:
    """The CUDA stream on which a producer must make its array ready."""
    return int(device.get_stream_for_external_ready_events())


class _WithoutJax(threading.local):
    """An import finder that refuses `jax`, in the threads that ask it to."""

    active = False

    def find_spec(self, name: str, *_: object) -> None:
        if self.active and name == "jax":
            raise ImportError(name)


@contextlib.contextmanager
def _without_jax() -> Iterator[None]:
    """For where jaxlib tries to import jax, to describe an array that we describe anyway."""
    finder = _WithoutJax()
    finder.active = True
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def from_dlpack(
    capsule: Any,
    aval: Any,
    sharding: Any,
    device: DeviceHandle,
    stream: int | None,
    copy: bool | None,
) -> Buffer:
    with _without_jax():
        buffer = _jax.dlpack_managed_tensor_to_buffer(capsule, device, stream, copy)
    return buffer._rewrap_with_aval_and_sharding(aval, sharding)


def result_handler(aval: Any, sharding: Any) -> Any:
    """Gives a result of an executable its `aval`."""
    unchecked = {"_skip_checks": True} if _HAS_OLD_ARRAYS else {}
    return _jax.array_result_handler(aval, sharding, True, **unchecked)


class Plan(NamedTuple):
    """Where and how to compile. `flags` are XLA's, for this compile alone.

    A program for a mesh has `open_results`: for each result, whether the partitioner splits it as
    it sees fit.
    """

    devices: tuple[DeviceHandle, ...]
    flags: Mapping[str, Any]
    open_results: tuple[bool, ...] | None = None


def _compile_options(plan: Plan) -> Any:
    options, flags = xla_client.CompileOptions(), dict(plan.flags)
    if extra := flags.pop("xla_backend_extra_options", None):
        # No override sets this map, so its entry is merged into the build's debug options.
        key, value = extra.split("=")
        merged = field(3, field(3, field(500, field(1, key) + field(2, value))))
        options = options.ParseFromString(options.SerializeAsString() + merged)
    ids = np.array([[device.id for device in plan.devices]])
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    options.env_option_overrides = list(flags.items())
    if plan.open_results is not None:
        options.num_partitions = len(plan.devices)
        build = options.executable_build_options
        build.use_spmd_partitioning = True
        # GSPMD's marks are plain attributes, which every jaxlib reads from a portable artifact.
        build.use_shardy_partitioner = False
        build.allow_spmd_sharding_propagation_to_output = list(plan.open_results) or [False]
    return options


def serialized_options(plan: Plan) -> bytes:
    return bytes(_compile_options(plan).SerializeAsString())


def compile(bytecode: bytes, plan: Plan, callbacks: Sequence[Any] = ()) -> LoadedExecutable:
    """The program calls `callbacks` by their index."""
    devices, options = xla_client.DeviceList(plan.devices), _compile_options(plan)
    client = plan.devices[0].client
    if not callbacks:
        return client.compile_and_load(bytecode, devices, options)
    # Only the overload that takes a module also takes callbacks.
    with mlir.context():
        module = mlir.deserialize(bytecode)
        return client.compile_and_load(module, devices, options, list(callbacks))


def deserialize(stored: bytes, plan: Plan) -> LoadedExecutable:
    """An executable from the bytes of its `serialize()`."""
    devices, options = xla_client.DeviceList(plan.devices), _compile_options(plan)
    return plan.devices[0].client.deserialize_executable(stored, devices, options)


def describe_device(device: DeviceHandle) -> str:
    client = device.client
    return f"{client.platform} {client.platform_version} {device.device_kind} {device.id}"


def run_to_end(
    executable: LoadedExecutable, buffers: Sequence[Buffer], handlers: Sequence[Any]
) -> list[Buffer]:
    """Waits for the whole program, even for work that no result depends on."""
    started = executable.execute_sharded(buffers, with_tokens=True)
    started.consume_token().block_until_ready()
    return started.consume_with_handlers(handlers)


@functools.cache
def register_lapack() -> None:
    """Makes LAPACK's targets known. They are SciPy's, whose import takes a while."""
    lapack: Any = importlib.import_module("jaxlib.lapack")
    for name, handler, api_version in lapack.registrations()["cpu"]:
        xla_client.register_custom_call_target(name, handler, "cpu", api_version)
    lapack.prepare_lapack_call("potrf_ffi", np.float32)


def register_cpu_handler(target: str, address: int) -> None:
    """Makes an FFI handler known, given the address of its C function."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))(address, None, None)
    xla_client.register_custom_call_target(target, capsule, "cpu", 1)


def starter(executable: LoadedExecutable) -> Callable[[Sequence[Buffer]], Any]:
    """Starts a run. `results(started, handlers)` gives its buffers, which may not be ready yet."""
    return executable.execute_sharded


results: Callable[[Any, Sequence[Any]], list[Buffer]] = _jax.ExecuteResults.consume_with_handlers


class TraceEvent(NamedTuple):
    """Times are in nanoseconds."""

    name: str
    start: float
    end: float
    stats: Mapping[str, Any]


class Track(NamedTuple):
    """What the profiler saw on one thread of the host, or one stream of a device."""

    plane: str
    name: str
    events: Sequence[TraceEvent]


def profiler() -> Any:
    return importlib.import_module("jaxlib._profiler")


def record(work: Callable[[], object], planes: str) -> list[Track]:
    """Runs `work` under XLA's profiler, and keeps the planes whose names start so.

    This raises `XlaError` if the profiler is already running.
    """
    options = profiler().ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    session = profiler().ProfilerSession(options)
    try:
        work()
    finally:
        recorded = session.stop()
    reader: Any = importlib.import_module("jaxlib._profile_data")
    with warnings.catch_warnings():
        # jaxlib makes its iterators' types on first use, and gives them no module.
        warnings.simplefilter("ignore", DeprecationWarning)
        return [
            Track(
                plane.name,
                line.name,
                [TraceEvent(e.name, e.start_ns, e.end_ns, dict(e.stats)) for e in line.events],
            )
            for plane in reader.ProfileData.from_serialized_xspace(recorded).planes
            if plane.name.startswith(planes)
            for line in plane.lines
        ]
