"""hostler: NumPy-like code, compiled to one portable StableHLO artifact that runs on any device."""

import typing as _typing

from hostler.ir import gc_pause as _pauses

with _pauses.importing():
    from hostler.dsl.namespace import *  # noqa: F403
    from hostler.dsl.numpy import info as _info
    from hostler.dsl.numpy import methods as _methods
    from hostler.dsl.numpy.dlpack import from_dlpack
    from hostler.errors import (
        ArgumentError,
        ArtifactError,
        CheckError,
        CompileError,
        DeviceError,
        DTypeError,
        Error,
        ExchangeError,
        IndexingError,
        IntegerRangeError,
        ParseError,
        ShapeError,
        TraceError,
    )
    from hostler.ir.graph import Graph
    from hostler.runtime.array import Array
    from hostler.runtime.devices import Device, devices, local_devices, set_cpu_device_count
    from hostler.runtime.sharding import Mesh, NamedSharding, PartitionSpec, make_mesh
    from hostler.tracing.jit import jit
    from hostler.tracing.program import parse, trace

P = PartitionSpec
__version__ = "0.1.0"
__array_api_version__ = _info.API_VERSIONS[-1]
__array_namespace_info__ = _info.NamespaceInfo
_methods.attach()

# These load on first use, so that a program pays only for the parts that it needs.
if _typing.TYPE_CHECKING:
    from hostler import distributed, linalg, nn, ops, optim, random, tree
    from hostler.artifact.artifact import Artifact
    from hostler.artifact.summary import describe
    from hostler.dsl.sharding import device_put, make_array_from_callback, with_sharding_constraint
    from hostler.runtime.model import Model, load
    from hostler.runtime.saved_state import load_checkpoint, save_checkpoint
    from hostler.tracing.autodiff import (
        grad,
        hessian,
        jacfwd,
        jacrev,
        jvp,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from hostler.tracing.control import cond, fori_loop, scan, switch, while_loop
    from hostler.tracing.custom import checkpoint, custom_jvp, custom_vjp
    from hostler.tracing.debugging import check, debug_nans, debug_print
    from hostler.tracing.export import export
    from hostler.tracing.vmap import vmap
else:
    _LATER = {
        name: module
        for module, names in {
            "hostler.artifact.artifact": "Artifact",
            "hostler.artifact.summary": "describe",
            "hostler.tracing.autodiff": (
                "grad hessian jacfwd jacrev jvp stop_gradient value_and_grad vjp"
            ),
            "hostler.runtime.saved_state": "load_checkpoint save_checkpoint",
            "hostler.tracing.control": "cond fori_loop scan switch while_loop",
            "hostler.tracing.custom": "checkpoint custom_jvp custom_vjp",
            "hostler.tracing.debugging": "check debug_nans debug_print",
            "hostler.tracing.export": "export",
            "hostler.runtime.model": "Model load",
            "hostler.dsl.sharding": "device_put make_array_from_callback with_sharding_constraint",
            "hostler.tracing.vmap": "vmap",
        }.items()
        for name in names.split()
    }
    _NAMESPACES = ("distributed", "linalg", "nn", "ops", "optim", "random", "tree")
    __all__ = [name for name in (*globals(), *_LATER, *_NAMESPACES) if not name.startswith("_")]

    def __getattr__(name):
        if name in _NAMESPACES:
            return __import__(f"hostler.{name}", fromlist=["_"])
        if name not in _LATER:
            raise AttributeError(f"module 'hostler' has no attribute {name!r}")
        globals()[name] = getattr(__import__(_LATER[name], fromlist=[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LATER, *_NAMESPACES})
