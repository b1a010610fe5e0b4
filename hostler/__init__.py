"""hostler: NumPy-like code, compiled to one portable StableHLO artifact that runs on any device."""

from hostler.compiler.artifact import Artifact
from hostler.compiler.summary import describe
from hostler.dsl import linalg, nn, ops, optim, random, tree
from hostler.dsl.array import Array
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
from hostler.dsl.control import cond, fori_loop, scan, switch, while_loop
from hostler.dsl.custom import checkpoint, custom_jvp, custom_vjp
from hostler.dsl.debugging import check, debug_nans, debug_print
from hostler.dsl.exchange import from_dlpack
from hostler.dsl.export import export
from hostler.dsl.jit import jit
from hostler.dsl.model import Model, load
from hostler.dsl.namespace import *  # noqa: F403
from hostler.dsl.numpy import info as _info
from hostler.dsl.numpy import methods as _methods
from hostler.dsl.program import parse, trace
from hostler.dsl.sharded import device_put, make_array_from_callback, with_sharding_constraint
from hostler.dsl.vmap import vmap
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
