"""The devices of this process and its peers. A client starts when it is first needed."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import re
import threading
from typing import Any

from hostler.compiler import mlir
from hostler.errors import ArgumentError, DeviceError, warn
from hostler.runtime import cuda, pjrt
from hostler.specialize import settings
from hostler.specialize.target import Target

_settings: dict[str, dict[str, Any]] = {"cpu": {}, "gpu": {}}
_started: dict[str, list[Device] | DeviceError] = {}
_starting = threading.Lock()
# Whether this process was forked from one whose devices were in use.
is_forked = False
# XLA starts a thread for each.
MAX_CPU_DEVICES = MAX_CPU_THREADS = 1024


class Device:
    """One CPU or GPU. `platform` is "cpu" or "gpu", and `kind` names the model.

    `index` counts the devices of the process `process_index`.
    """

    __module__ = "hostler"

    def __init__(self, platform: str, index: int, handle: pjrt.DeviceHandle) -> None:
        self.platform = platform
        self.index = index
        self.kind: str = handle.device_kind
        self.process_index: int = handle.process_index
        self.is_local: bool = handle.process_index == handle.client.process_index()
        self._handle = handle
        self._sharding = pjrt.SingleDevice(handle)

    @functools.cached_property
    def _target(self) -> Target:
        if self.platform == "cpu":
            return Target("cpu", mlir.JAXLIB_VERSION, cpu_features=_cpu_features())
        capability, count = (
            cuda.compute_capability(self._handle),
            cuda.multiprocessors(self._handle),
        )
        return Target(
            "gpu", mlir.JAXLIB_VERSION, capability, cuda.libraries(), multiprocessors=count
        )

    def __str__(self) -> str:
        return f"{self.platform}:{self.index}" + ("" if self.is_local else f"@{self.process_index}")

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return resolve, (str(self),)


def _cpu_features() -> tuple[str, ...]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as listing:
        for line in listing:
            if line.startswith(("flags", "Features")):
                return tuple(line.partition(":")[2].split())
    # Code compiled here then serves this machine alone.
    return (os.uname().nodename,)


DeviceLike = Device | str | None


def _list(platform: str, client: pjrt.Client) -> list[Device]:
    by_process: dict[int, list[Device]] = {}
    for handle in sorted(client.devices(), key=lambda handle: (handle.process_index, handle.id)):
        own = by_process.setdefault(handle.process_index, [])
        own.append(Device(platform, len(own), handle))
    return [device for own in by_process.values() for device in own]


def configure(platform: str, **settings: Any) -> None:
    """Gives the platform's client, which has not started, these arguments."""
    _settings[platform].update(settings)


def refuse_if_forked() -> None:
    if is_forked:
        raise DeviceError(
            "this process was forked after hostler had used a device, and XLA's threads are gone",
            'start it with spawn, as in multiprocessing.get_context("spawn").Pool()',
        )


def _after_fork() -> None:
    """The child can still hold arrays on the CPU, so that a pool's worker gets its arguments."""
    global is_forked, _starting
    is_forked = any(isinstance(found, list) for found in _started.values())
    _starting = threading.Lock()
    default_device.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


def any_started() -> bool:
    return bool(_started)


def set_cpu_device_count(count: int) -> None:
    """Splits this process's CPU into virtual devices. Call it before anything uses the CPU."""
    if not isinstance(count, numbers.Integral) or not 1 <= count <= MAX_CPU_DEVICES:
        raise ArgumentError(f"the count of devices is from 1 to {MAX_CPU_DEVICES}, not {count!r}")
    if "cpu" in _started and (found := len(local_devices("cpu"))) != count:
        raise DeviceError(
            f"the CPU is in use already, with a device count of {found}",
            "call hl.set_cpu_device_count first, before any array or device is asked for",
        )
    configure("cpu", count=int(count))


def set_cpu_thread_count(count: int) -> None:
    """Sets how many threads a program on the CPU computes with. Call it before any uses the CPU."""
    if not isinstance(count, numbers.Integral) or not 1 <= count <= MAX_CPU_THREADS:
        raise ArgumentError(f"the count of threads is from 1 to {MAX_CPU_THREADS}, not {count!r}")
    if "cpu" in _started and _settings["cpu"].get("threads") != count:
        raise DeviceError(
            "the CPU is in use already, and its threads have started",
            "call hl.set_cpu_thread_count first, before any array or device is asked for",
        )
    configure("cpu", threads=int(count))


def _cpu_client(threads: int = 0, **others: Any) -> pjrt.Client:
    threads = threads or settings.whole_number("HOSTLER_CPU_THREADS", 0, "threads")
    configure("cpu", threads=threads)
    return pjrt.cpu_client(threads=min(threads, MAX_CPU_THREADS), **others)


_CLIENTS: dict[str, Any] = {"cpu": _cpu_client, "gpu": cuda.client}


def _platform_devices(platform: str) -> list[Device]:
    if platform == "gpu" and platform not in _started:
        refuse_if_forked()
    with _starting:
        if platform not in _started:
            pjrt.stop_recording_stacks()
            try:
                _started[platform] = _list(platform, _CLIENTS[platform](**_settings[platform]))
            except DeviceError as error:
                _started[platform] = error
    found = _started[platform]
    if isinstance(found, DeviceError):
        raise DeviceError(found.message, *found.notes)
    return list(found)


def _parse(name: object) -> tuple[str, int]:
    parts = re.fullmatch(r"(cpu|gpu|cuda)(?::([0-9]{1,6}))?", str(name).strip().lower())
    if parts is None:
        raise DeviceError(f"{name!r} is not a device", 'write "cpu", "gpu" or "gpu:1"')
    return "cpu" if parts[1] == "cpu" else "gpu", int(parts[2] or 0)


def _gpus() -> list[Device]:
    try:
        return _platform_devices("gpu")
    except DeviceError as error:
        if cuda.gpu_is_present():
            notes = "".join(f"\n  {note}" for note in error.notes)
            warn(
                f"this machine has an NVIDIA GPU, and hostler runs on the CPU: {error.message}"
                f"{notes}\n  set HOSTLER_DEVICE=cpu if that is what you want"
            )
        return []


def devices(platform: str | None = None) -> list[Device]:
    """The devices of the default platform, or of "cpu", "gpu" or "all". The default one is first.

    They are those of all processes. Asking for "gpu" where there is none raises a `DeviceError`
    that says what to install.
    """
    if platform not in (None, "all"):
        return _platform_devices(_parse(platform)[0])
    default = default_device()
    every = _gpus() + _platform_devices("cpu") if platform else _platform_devices(default.platform)
    # Every process must see one order.
    alone = all(device.is_local for device in every)
    return sorted(every, key=lambda d: (d.platform != default.platform, alone and d is not default))


def local_devices(platform: str | None = None) -> list[Device]:
    """As `devices`, but only those of this process."""
    return [device for device in devices(platform) if device.is_local]


@functools.cache
def default_device() -> Device:
    """The device that HOSTLER_DEVICE names, else the first GPU, else the CPU."""
    if is_forked:
        return resolve("cpu")
    if name := os.environ.get("HOSTLER_DEVICE", "").strip():
        return resolve(name)
    return next(device for device in _gpus() or _platform_devices("cpu") if device.is_local)


def resolve(device: DeviceLike) -> Device:
    if device is None:
        return default_device()
    if isinstance(device, Device):
        if not device.is_local:
            raise DeviceError(
                f"{device} belongs to process {device.process_index}",
                "use one of hl.local_devices(), or a mesh",
            )
        return device
    platform, index = _parse(device)
    found = local_devices(platform)
    if index >= len(found):
        raise DeviceError(
            f"there is no {platform}:{index}", f"there is {', '.join(map(str, found))}"
        )
    return found[index]


def resolve_any(device: DeviceLike) -> Device:
    """It may be another process's."""
    return device if isinstance(device, Device) else resolve(str(device))
