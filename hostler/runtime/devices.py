"""The devices of this process. A client starts when one of its devices is first asked for."""

from __future__ import annotations

import functools
import os
import re
import threading

from hostler.ir.errors import DeviceError
from hostler.runtime import cuda, pjrt

_CLIENTS = {"cpu": pjrt.cpu_client, "gpu": cuda.client}
_started: dict[str, list[Device] | DeviceError] = {}
_starting = threading.Lock()


class Device:
    """One CPU or GPU. `platform` is "cpu" or "gpu", and `kind` names the model."""

    __module__ = "hostler"

    def __init__(self, platform: str, index: int, handle: pjrt.DeviceHandle) -> None:
        self.platform = platform
        self.index = index
        self.kind: str = handle.device_kind
        self._handle = handle
        self._sharding = pjrt.SingleDevice(handle)

    def __str__(self) -> str:
        return f"{self.platform}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return resolve, (str(self),)


DeviceLike = Device | str | None


def _platform_devices(platform: str) -> list[Device]:
    with _starting:
        if platform not in _started:
            try:
                handles = _CLIENTS[platform]().local_devices()
                _started[platform] = [
                    Device(platform, *numbered) for numbered in enumerate(handles)
                ]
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
    except DeviceError:
        return []


def devices(platform: str | None = None) -> list[Device]:
    """The devices of one platform, "cpu" or "gpu", or of both with the default device first.

    Asking for "gpu" where there is none raises a `DeviceError` that says what to install.
    """
    if platform is not None:
        return _platform_devices(_parse(platform)[0])
    default = default_device()
    every = _gpus() + _platform_devices("cpu")
    return sorted(
        every, key=lambda device: (device.platform != default.platform, device is not default)
    )


@functools.cache
def default_device() -> Device:
    """The device that HOSTLER_DEVICE names, else the first GPU, else the CPU."""
    if name := os.environ.get("HOSTLER_DEVICE", "").strip():
        return resolve(name)
    return (_gpus() or _platform_devices("cpu"))[0]


def resolve(device: DeviceLike) -> Device:
    if device is None:
        return default_device()
    if isinstance(device, Device):
        return device
    platform, index = _parse(device)
    found = _platform_devices(platform)
    if index >= len(found):
        raise DeviceError(
            f"there is no {platform}:{index}", f"there is {', '.join(map(str, found))}"
        )
    return found[index]
