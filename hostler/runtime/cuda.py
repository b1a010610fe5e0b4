"""The CUDA plugin of jaxlib. Its private calls stay here.

The plugin's own package imports `jax`, so its files are found without importing it.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from hostler.errors import DeviceError
from hostler.runtime import pjrt

INSTALL_HINT = (
    'install the cuda extra, pip install ".[cuda]" in hostler\'s source, and an NVIDIA driver'
)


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


@functools.cache
def plugin() -> Any:
    """The plugin's C API, loaded once."""
    path = plugin_path()
    if path is None:
        raise DeviceError("there is no GPU: jaxlib's CUDA plugin is not installed", INSTALL_HINT)
    return pjrt.xla_client.load_pjrt_plugin_dynamically("cuda", path)


def client(distributed_client: Any = None, **options: Any) -> pjrt.Client:
    """A client that takes GPU memory as it is needed. `options` are the plugin's."""
    try:
        plugin()
        if not pjrt.xla_client.pjrt_plugin_initialized("cuda"):
            pjrt.xla_client.initialize_pjrt_plugin("cuda")
        options = {"preallocate": False, **options}
        return pjrt.xla_client.make_c_api_client("cuda", options, distributed_client)
    except pjrt.XlaError as error:
        raise DeviceError("there is no GPU that CUDA can use", str(error), INSTALL_HINT) from None


def _plugin_module(name: str) -> Any:
    """A module of the plugin's other package, which holds its kernels and does not import jax."""
    version = os.path.basename(os.path.dirname(plugin_path() or "")).removeprefix("xla_")
    return importlib.import_module(f"jax_{version}_plugin.{name}")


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
def register_solvers() -> None:
    """Makes cuSOLVER's targets known."""
    if "cusolver" in dict(libraries()):
        listed = _plugin_module("_solver").registrations()
        listed |= _plugin_module("_linalg").registrations()
        _register({n: call for n, call in listed.items() if n.endswith(("_ffi", "_permutation"))})


@functools.cache
def libraries() -> tuple[tuple[str, int], ...]:
    """The version of each of NVIDIA's libraries that can be loaded."""
    found = []
    for name in ("cuda_driver", "cudnn", "cusolver"):
        with contextlib.suppress(ImportError, RuntimeError):
            found.append((name, int(getattr(_plugin_module("_versions"), f"{name}_get_version")())))
    return tuple(library for library in found if library[1])


def compute_capability(device: pjrt.DeviceHandle) -> tuple[int, ...]:
    return tuple(map(int, str(device.compute_capability).split(".")))
