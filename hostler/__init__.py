"""hostler: NumPy-like code, compiled to one portable StableHLO artifact that runs on any device."""

import typing as _typing

from hostler.ir import pauses as _pauses

with _pauses.importing():
    from hostler.dsl.array import Array
    from hostler.dsl.exchange import from_dlpack
    from hostler.dsl.jit import jit
    from hostler.dsl.namespace import *  # noqa: F403
    from hostler.dsl.numpy import info as _info
    from hostler.dsl.numpy import methods as _methods
    from hostler.dsl.program import parse, trace
    from hostler.ir.errors import (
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
    from hostler.runtime.devices import Device, devices, local_devices, set_cpu_device_count
    from hostler.runtime.sharding import Mesh, NamedSharding, PartitionSpec, make_mesh

P = PartitionSpec
__version__ = "0.1.0"
__array_api_version__ = _info.API_VERSIONS[-1]
__array_namespace_info__ = _info.NamespaceInfo
_methods.attach()

# These load on first use, so that a program pays only for the parts that it needs.
if _typing.TYPE_CHECKING:
    from hostler.compiler.artifact import Artifact
    from hostler.compiler.summary import describe
    from hostler.dsl import linalg, nn, ops, optim, random, tree
    from hostler.dsl.autodiff import (
        grad,
        hessian,
        jacfwd,
        jacrev,
        jvp,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from hostler.dsl.checkpoints import load_checkpoint, save_checkpoint
    from hostler.dsl.control import cond, fori_loop, scan, switch, while_loop
    from hostler.dsl.custom import checkpoint, custom_jvp, custom_vjp
    from hostler.dsl.debugging import check, debug_nans, debug_print
    from hostler.dsl.export import export
    from hostler.dsl.model import Model, load
    from hostler.dsl.sharded import device_put, make_array_from_callback, with_sharding_constraint
    from hostler.dsl.vmap import vmap
    from hostler.runtime import distributed
else:
    _LATER = {
        name: module
        for module, names in {
            "hostler.compiler.artifact": "Artifact",
            "hostler.compiler.summary": "describe",
            "hostler.dsl": "linalg nn ops optim random tree",
            "hostler.dsl.autodiff": (
                "grad hessian jacfwd jacrev jvp stop_gradient value_and_grad vjp"
            ),
            "hostler.dsl.checkpoints": "load_checkpoint save_checkpoint",
            "hostler.dsl.control": "cond fori_loop scan switch while_loop",
            "hostler.dsl.custom": "checkpoint custom_jvp custom_vjp",
            "hostler.dsl.debugging": "check debug_nans debug_print",
            "hostler.dsl.export": "export",
            "hostler.dsl.model": "Model load",
            "hostler.dsl.sharded": "device_put make_array_from_callback with_sharding_constraint",
            "hostler.dsl.vmap": "vmap",
            "hostler.runtime": "distributed",
        }.items()
        for name in names.split()
    }
    __all__ = [name for name in (*globals(), *_LATER) if not name.startswith("_")]

    def __getattr__(name):
        if name not in _LATER:
            raise AttributeError(f"module 'hostler' has no attribute {name!r}")
        globals()[name] = getattr(__import__(_LATER[name], fromlist=[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LATER})
