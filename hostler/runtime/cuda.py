"""The CUDA plugin of jaxlib. Its private calls stay here.

The plugin's own package imports `jax`, so its files are found without importing it.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os
import re
from collections.abc import Mapping
from typing import Any

from hostler.compiler import mlir
from hostler.errors import ArgumentError, DeviceError
from hostler.runtime import pjrt

INSTALL_HINT = (
    'install the cuda extra, pip install ".[cuda]" in hostler\'s source, and an NVIDIA driver'
)
# JAX loads the same library as "cuda", and a name can be taken once. jaxlib deserializes a GPU's
# executables only if a plugin has one of the names that it knows, of which this is the other.
_NAME = "gpu"
# Linux's driver, and WSL's.
_GPU_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")


def plugin_path() -> str | None:
    """The newest CUDA plugin that is installed."""
    spec = importlib.util.find_spec("jax_plugins")
    folders = spec.submodule_search_locations if spec else None
    pattern = os.path.join("xla_cuda*", "xla_cuda_plugin.so")
    found = [
        path
        for root in folders or ()
        for path in glob.glob(os.path.join(glob.escape(root), pattern))
    ]
    return max(found, default=None)


def gpu_is_present() -> bool:
    """Whether the driver shows a GPU that CUDA_VISIBLE_DEVICES does not hide."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    return visible.startswith((*"0123456789", "GPU-", "MIG-")) and any(map(glob.glob, _GPU_FILES))


@functools.cache
def plugin() -> Any:
    """The plugin's C API, loaded once."""
    path = plugin_path()
    if path is None:
        raise DeviceError("there is no GPU: jaxlib's CUDA plugin is not installed", INSTALL_HINT)
    version = _plugin_version()
    if version and mlir.version_numbers(version) != mlir.JAXLIB_VERSION:
        own = ".".join(map(str, mlir.JAXLIB_VERSION))
        raise DeviceError(
            f"the CUDA plugin has the version {version}, and must have jaxlib's, {own}",
            f'pip install "jax-{_generation()}-plugin[with-cuda]=={own}"',
        )
    return pjrt.xla_client.load_pjrt_plugin_dynamically(_NAME, path)


def _plugin_version() -> str | None:
    with contextlib.suppress(ImportError):
        return str(_plugin_module("version").__version__)
    return None


def _memory_fraction() -> float:
    text = os.environ.get("HOSTLER_GPU_MEMORY_FRACTION", "").strip() or "0.95"
    if not re.fullmatch(r"0?\.[0-9]*[1-9][0-9]*|1(\.0*)?", text):
        raise ArgumentError(f"HOSTLER_GPU_MEMORY_FRACTION is above 0 and at most 1, not {text!r}")
    return float(text)


def client(distributed_client: Any = None, **options: Any) -> pjrt.Client:
    """A client that takes GPU memory as it is needed. `options` are the plugin's."""
    try:
        plugin()
        if not pjrt.xla_client.pjrt_plugin_initialized(_NAME):
            pjrt.xla_client.initialize_pjrt_plugin(_NAME)
        options = {"preallocate": False, "memory_fraction": _memory_fraction(), **options}
        return pjrt.xla_client.make_c_api_client(_NAME, options, distributed_client)
    except pjrt.XlaError as error:
        raise DeviceError("there is no GPU that CUDA can use", str(error), INSTALL_HINT) from None


def visible_count() -> int:
    """How many GPUs this process can see. It starts no client."""
    with contextlib.suppress(ImportError, RuntimeError):
        return int(_plugin_module("_versions").cuda_device_count())
    return 0


def _generation() -> str:
    """Such as "cuda13"."""
    return os.path.basename(os.path.dirname(plugin_path() or "")).removeprefix("xla_")


def _plugin_module(name: str) -> Any:
    """A module of the plugin's other package, which holds its kernels and does not import jax."""
    return importlib.import_module(f"jax_{_generation()}_plugin.{name}")


def _register(targets: Mapping[str, Any]) -> None:
    extension = _plugin_module("cuda_plugin_extension")
    for name, handler in targets.items():
        extension.register_custom_call_target(plugin(), name, handler, "CUDA", 1)


@functools.cache
def register_callbacks() -> None:
    """Lets compiled code call Python on the host."""
    extension = _plugin_module("cuda_plugin_extension")
    for name, description in extension.ffi_types().items():
        extension.register_custom_type(plugin(), name, description)
    _register(extension.ffi_handlers())


@functools.cache
def register_profiler() -> None:
    """Adds the GPU's kernels to what XLA's profiler records."""
    pjrt.profiler().register_plugin_profiler(plugin())


@functools.cache
def register_solvers() -> None:
    """Makes cuSOLVER's targets known."""
    if "cusolver" in dict(libraries()):
        listed = _plugin_module("_solver").registrations()
        listed |= _plugin_module("_linalg").registrations()
        _register({n: call for n, call in listed.items() if n.endswith(("_ffi", "_permutation"))})


@functools.cache
def libraries() -> tuple[tuple[str, int], ...]:
    """The version of each of NVIDIA's libraries that can be loaded."""
    from hostler.specialize.kernels.gpu import nvrtc

    found = [("nvrtc", nvrtc.version())]
    # cuSOLVER takes long to load, and is linked when it is called, so its build's version serves.
    for query in ("cuda_driver_get", "cudnn_get", "cusolver_build"):
        with contextlib.suppress(ImportError, RuntimeError):
            version = getattr(_plugin_module("_versions"), f"{query}_version")()
            found.append((query.rpartition("_")[0], int(version)))
    return tuple(library for library in found if library[1])


def multiprocessors(device: pjrt.DeviceHandle) -> int:
    return int(device.core_count)


def compute_capability(device: pjrt.DeviceHandle) -> tuple[int, ...]:
    return tuple(map(int, str(device.compute_capability).split(".")))
