"""jaxlib's MLIR: contexts, dialects, passes and serialization. Its private calls stay here."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib import version as _version
from jaxlib.mlir import ir as _ir
from jaxlib.mlir import passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo as _chlo
from jaxlib.mlir.dialects import func as _func
from jaxlib.mlir.dialects import stablehlo as _stablehlo

# The stubs of these modules differ between jaxlib versions, so they are not checked against.
ir: Any = _ir
chlo: Any = _chlo
func: Any = _func
stablehlo: Any = _stablehlo

Module = Any
MlirValue = Any

NEWEST_VERSION: str = stablehlo.get_current_version()
OLDEST_VERSION: str = stablehlo.get_minimum_version()


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:3]))


JAXLIB_VERSION = version_numbers(_version.__version__)


class MlirFailure(Exception):
    """MLIR refused something. Callers turn this into an error that a user can act on."""

    def __init__(self, diagnostics: Sequence[tuple[str, str]]) -> None:
        super().__init__("; ".join(message for message, _ in diagnostics))
        # Each message, with its location as MLIR prints it.
        self.diagnostics = list(diagnostics)


@functools.cache
def _registry() -> Any:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    stablehlo.register_stablehlo_passes()
    return registry


@contextlib.contextmanager
def context(foreign: bool = False) -> Iterator[Any]:
    """A fresh, current context, in which failures raise `MlirFailure` and nothing is logged.

    A context never frees its constants, so each job gets its own. `foreign` adds the dialects
    that other producers leave in their modules.
    """
    fresh = ir.Context()
    fresh.enable_multithreading(False)
    fresh.append_dialect_registry(_registry())
    fresh.dialects["func"]
    stablehlo.register_dialect(fresh)
    chlo.register_dialect(fresh)
    if foreign:
        importlib.import_module("jaxlib.mlir.dialects.sdy").register_dialect(fresh)
        importlib.import_module("jaxlib.mlir.dialects.mhlo").register_mhlo_dialect(fresh)
    reported: list[tuple[str, str]] = []

    def record(diagnostic: Any) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            reported.append((str(diagnostic.message), str(diagnostic.location)))
        return True

    with fresh, ir.Location.unknown(), fresh.attach_diagnostic_handler(record):
        try:
            yield fresh
        except ir.MLIRError as error:
            found = [(str(d.message), str(d.location)) for d in error.error_diagnostics]
            raise MlirFailure(found or reported or [(str(error), "")]) from None
        except _Refused as error:
            raise MlirFailure(reported or [(str(error), "")]) from None


class _Refused(Exception):
    """A call failed whose reasons went to the context's diagnostic handler."""


def run_passes(module: Module, passes: Sequence[str]) -> None:
    """Runs the passes in order. The module is verified after each."""
    passmanager.PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


def serialize(module: Module, target: str) -> bytes:
    """The module as a portable artifact. This uses the module up."""
    try:
        return bytes(stablehlo.serialize_portable_artifact(module, target))
    except ValueError as error:
        raise _Refused(error) from None


def deserialize(bytecode: bytes) -> Module:
    """Damaged bytecode can kill the process, so pass only what is known to be whole."""
    try:
        return stablehlo.deserialize_portable_artifact(ir.Context.current, bytecode)
    except ValueError as error:
        raise _Refused(error) from None


def parse(data: bytes) -> Module:
    """Text or bytecode as it is, in whichever dialects. It is as unsafe as `deserialize`."""
    # The bindings load the vhlo and quant dialects only for a pass that uses them.
    run_passes(ir.Module.create(), ["vhlo-legalize-to-stablehlo"])
    return ir.Module.parse(data)


def refine_as_xla_does(module: Module) -> Module:
    """The module with the sizes that follow from main's. It is inlined, and loses composites."""
    extension: Any = importlib.import_module("jaxlib._jax")
    try:
        refined = parse(extension.mlir.refine_polymorphic_shapes(to_bytecode(module)))
    except extension.JaxRuntimeError as error:
        raise _Refused(error) from None
    # It writes a top-k of a symbolic size as CHLO.
    run_passes(refined, ["func.func(chlo-legalize-to-stablehlo)"])
    return refined


def inline(call: Any, callee: Any) -> None:
    """Puts a copy of the callee's body in the place of a call."""
    operands = list(call.operands)
    with ir.InsertionPoint(call):
        results = _jax_mlir_ext.inlined_func_call(callee.operation, operands, call.location)
    for before, after in zip(call.results, results, strict=True):
        before.replace_all_uses_with(after)
    call.erase()


def to_bytecode(module: Module) -> bytes:
    written = io.BytesIO()
    module.operation.write_bytecode(written)
    return written.getvalue()


def attributes(op: Any) -> dict[str, Any]:
    listed = (op.attributes[index] for index in range(len(op.attributes)))
    return {named.name: named.attr for named in listed}


def to_text(module: Module, locations: bool = True) -> str:
    return str(module.operation.get_asm(enable_debug_info=locations))


def main_function(module: Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]
