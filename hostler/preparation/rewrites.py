"""What changes in a module when a PJRT plugin is to run it, with no Python beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.mlir import ir, stablehlo
from hostler.errors import ArtifactError
from hostler.ir import dtypes
from hostler.ir.types import TensorType
from hostler.specialize.kernels.gpu.source import PTX_CALL
from hostler.specialize.target import Target

PRINT = "hostler.debug_print"
# How the targets start that jaxlib's extension modules register.
_PYTHON_CALLS = ("lapack_", "cusolver_", "cu_", "xla_ffi_python", "xla_python")


def without_prints(bytecode: bytes) -> bytes:
    """A print's portable form does nothing."""
    with mlir.context():
        module = mlir.deserialize(bytecode)
        functions = modules.functions(module)
        for op in list(modules.operations(module)):
            if op.name == "stablehlo.composite" and modules.text_of(op, "name") == PRINT:
                mlir.inline(op, functions[modules.text_of(op, "decomposition")])
        return mlir.serialize(module, mlir.NEWEST_VERSION)


def shown_as(type: TensorType) -> TensorType:
    """How the runner gets an array for a check's message. C has no type for a narrow float."""
    is_narrow = type.dtype in dtypes.FLOAT and type.dtype.itemsize < 4
    return type.with_dtype(dtypes.float32) if is_narrow else type


def for_plugin(
    bytecode: bytes,
    target: Target,
    renamed: Mapping[str, str],
    shown: Sequence[TensorType],
    version: str,
) -> bytes:
    """`renamed` has new targets for custom calls, and `shown` new types for the last results."""
    with mlir.context():
        module = mlir.deserialize(bytecode)
        for op in list(modules.operations(module)):
            if op.name == "stablehlo.custom_call":
                _fit_call(op, renamed)
            elif op.name in ("stablehlo.constant", "stablehlo.iota") and target.jaxlib < (0, 10):
                _hide_from_folding(op)
        _convert_last_results(mlir.main_function(module), shown)
        return mlir.serialize(module, version)


def _fit_call(call: Any, renamed: Mapping[str, str]) -> None:
    if (name := modules.text_of(call, "call_target_name")).startswith(_PYTHON_CALLS):
        raise ArtifactError(
            f"the program holds the custom call {name!r}, which only Python can make",
            "if it is another producer's file, pass it through `hostler compile` first",
        )
    modules.set_text(call, "call_target_name", renamed.get(name, name))
    if name == PTX_CALL:
        # A driver refuses PTX of a later version than its own, whatever it holds. Our kernels need
        # nothing that the first driver of CUDA 13 lacks.
        config = modules.text_of(call, "backend_config")
        config = re.sub(r"\.version 9\.[0-9]+", ".version 9.0", config)
        modules.set_text(call, "backend_config", config)


def _hide_from_folding(constant: Any) -> None:
    """MLIR's folder does not see through this cast. XLA's own, which is right, first removes it."""
    with ir.InsertionPoint.after(constant), constant.location:
        hidden = stablehlo.bitcast_convert(constant.result.type, constant.result)
    constant.result.replace_all_uses_except(hidden, hidden.owner.operation)


def _convert_last_results(main: Any, types: Sequence[TensorType]) -> None:
    *_, end = main.entry_block.operations
    with ir.InsertionPoint(end), main.location:
        for index, type in enumerate(types, len(end.operands) - len(types)):
            wanted = mlir_types.tensor_type(type)
            end.operands[index] = stablehlo.convert(wanted, end.operands[index])
        function_type = ir.FunctionType.get(main.type.inputs, [y.type for y in end.operands])
        main.attributes["function_type"] = ir.TypeAttr.get(function_type)
