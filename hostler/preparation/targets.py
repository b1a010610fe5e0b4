"""The target that `--device` and `--arch` name. It need not exist on this machine."""

from __future__ import annotations

import re

from hostler.compiler import mlir
from hostler.errors import ArgumentError, DeviceError
from hostler.runtime import devices
from hostler.specialize.kernels.cpu import library
from hostler.specialize.kernels.gpu import nvrtc
from hostler.specialize.target import Target

# The jaxlib whose XLA is that of xla-cpu-pjrt 0.0.1. The GPU's plugin comes with each jaxlib.
_CPU_PLUGIN = (0, 8, 1)
# The oldest that any CUDA plugin of a supported jaxlib installs.
_CUDNN = 90800


def target_for(device: str, arch: str | None) -> Target:
    """With no `arch`, it is that of this machine's device."""
    device, arch = device.strip().lower(), None if arch is None else arch.strip().lower()
    if device not in ("cpu", "gpu"):
        raise ArgumentError(f"--device is cpu or gpu, not {device!r}")
    return (_cpu(arch) if device == "cpu" else _gpu(arch))._replace(has_python=False)


def _cpu(arch: str | None) -> Target:
    if arch is None:
        arch = library.instruction_set(devices.resolve("cpu")._target)
    if arch not in library.INSTRUCTION_SETS:
        known = ", ".join(library.INSTRUCTION_SETS)
        raise ArgumentError(f"a CPU's --arch is one of {known}, not {arch!r}")
    return Target("cpu", _CPU_PLUGIN, cpu_features=library.INSTRUCTION_SETS[arch])


def _gpu(arch: str | None) -> Target:
    if arch is None:
        try:
            return devices.resolve("gpu")._target
        except DeviceError:
            raise ArgumentError(
                "this machine has no GPU to prepare for", "name one, as in --arch sm_90"
            ) from None
    if (found := re.fullmatch(r"sm_?([1-9][0-9]?)([0-9])", arch)) is None:
        raise ArgumentError(f"a GPU's --arch is as in sm_90, not {arch!r}")
    compiler = nvrtc.version()
    libraries = ("cuda_driver", compiler), ("cudnn", _CUDNN), ("nvrtc", compiler)
    return Target("gpu", mlir.JAXLIB_VERSION, (int(found[1]), int(found[2])), libraries)


def arch_of(target: Target) -> str:
    if target.platform == "cpu":
        return library.instruction_set(target)
    return "sm_" + "".join(map(str, target.compute_capability))
