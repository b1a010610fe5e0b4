"""What a program is specialized for, as plain data."""

from __future__ import annotations

from typing import NamedTuple

from hostler.specialize.shardings import MeshAxes

Version = tuple[int, ...]
# How the targets of custom calls start that run our own C++.
CPP_PREFIX = "hostler$cpu$"
NEEDS_PYTHON = "only Python can call it"


class Target(NamedTuple):
    """A kind of device, with its software. It need not exist on this machine."""

    # "cpu" or "gpu".
    platform: str
    jaxlib: Version
    # A GPU's, such as (9, 0).
    compute_capability: Version = ()
    # Each installed library ("cudnn", "cusolver", "cuda_driver", "nvrtc"), with its version.
    libraries: tuple[tuple[str, int], ...] = ()
    # The host processor's instruction sets, such as "avx2".
    cpu_features: tuple[str, ...] = ()
    # Empty for one device.
    mesh: MeshAxes = ()
    # A GPU's. Our kernels divide their work by it, and are right with any number.
    multiprocessors: int = 132
    # False for the C runner, which cannot reach what lives in jaxlib's extension modules.
    has_python: bool = True

    def has(self, library: str) -> bool:
        return library in dict(self.libraries)
