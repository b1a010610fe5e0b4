"""The entry points of a module: their signatures, and each one as a module of its own."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from hostler.artifact.signature import MALFORMED, Entry, Port, Signature, plain_signature
from hostler.compiler import mlir, mlir_types, modules, platforms, refine, zero_divisors
from hostler.compiler.mlir import Module
from hostler.compiler.modules import functions, rename, set_text, text_of, unused_name
from hostler.errors import ArtifactError, CompileError
from hostler.ir.types import TensorType

# On a function of a self-contained module: its `Signature` as JSON, which other runtimes ignore.
SIGNATURE = "hostler.signature"


def open_entry(entry: Entry) -> Module:
    """The entry's module, with its function as `main` and with only what that needs."""
    module = mlir.deserialize(entry.bytecode)
    held = functions(module)
    if entry.function != "main":
        rename(module, {"main": unused_name("main", held), entry.function: "main"})
    for name, function in held.items():
        set_text(function, "sym_visibility", "public" if name == entry.function else "private")
        if SIGNATURE in function.attributes:
            del function.attributes[SIGNATURE]
    mlir.run_passes(module, ["symbol-dce"])
    return module


def check_signature(
    name: str, function: Any, signature: Signature, weights: Sequence[TensorType] = ()
) -> None:
    sides = (
        ("takes", [*signature.input_types, *weights], function.type.inputs),
        ("returns", signature.output_types, function.type.results),
    )
    for verb, declared, actual in sides:
        if len(declared) != len(actual):
            said, found = f"{len(declared)} arrays", str(len(actual))
        elif wrong := [p for p in zip(declared, actual, strict=True) if not _agree(*p)]:
            said, found = map(str, wrong[0])
        else:
            continue
        raise ArtifactError(f"its manifest says that {name!r} {verb} {said}, and it {verb} {found}")


def _agree(declared: TensorType, actual: Any) -> bool:
    return bool(mlir_types.tensor_type(declared) == actual)


def public_entries(bytecode: bytes) -> dict[str, Entry]:
    """The public functions of anyone's portable artifact."""
    with mlir.context():
        return _entries(mlir.deserialize(bytecode), bytecode)


def _entries(module: Module, bytecode: bytes) -> dict[str, Entry]:
    found = {}
    for name, function in functions(module).items():
        if function.is_external:
            continue
        if name == "main" or text_of(function, "sym_visibility") in ("", "public"):
            try:
                found[name] = Entry(bytecode, _signature(name, function), name, self_contained=True)
            except mlir_types.Unsupported as error:
                refusal = f"hostler has no array of type {error}"
                found[name] = Entry(bytecode, None, name, refusal, self_contained=True)
    return found


def _signature(name: str, function: Any) -> Signature:
    if SIGNATURE in function.attributes:
        try:
            signature = Signature.from_json(json.loads(text_of(function, SIGNATURE)))
        except MALFORMED as error:
            raise ArtifactError(f"the signature of {name!r} is malformed", repr(error)) from None
        if signature.weights:
            raise ArtifactError(f"the signature of {name!r} lists weights, and it has none")
        check_signature(name, function, signature)
        return signature

    def ports(stem: str, types: Any) -> list[Port]:
        names = [f"{stem}{index}" for index in range(len(types))]
        return list(map(Port, names, map(mlir_types.read_type, types, names)))

    return plain_signature(ports("arg", function.type.inputs), ports("out", function.type.results))


# JAX writes custom calls of these names for the dynamic ops that StableHLO lacks.
_XLA_DYNAMIC = "stablehlo.dynamic_"
# XLA has no quantized types.
_QUANTIZING = ("stablehlo.uniform_quantize", "stablehlo.uniform_dequantize")
_QUANTIZED_AS_INTEGERS = (
    "func.func(stablehlo-legalize-quantized-op-to-qdq)",
    "func.func(stablehlo-legalize-quant-to-math)",
    "func.func(chlo-legalize-to-stablehlo)",
)


def _dequantize(module: Module) -> None:
    if any(op.name in _QUANTIZING for op in modules.operations(module)):
        mlir.run_passes(module, _QUANTIZED_AS_INTEGERS)


def make_readable(module: Module) -> Module:
    """With no quantized type, and with the CPU's branch where JAX has one for each platform."""
    _dequantize(module)
    platforms.keep_branches_for(module, "cpu")
    return module


def fixed_entry(
    entry: Entry, input_types: Sequence[TensorType], target: str = mlir.NEWEST_VERSION
) -> tuple[bytes, list[TensorType]]:
    """The entry alone as `main`, for these arguments, and the types of its results."""
    assert entry.signature is not None
    try:
        with mlir.context():
            module, results = open_entry(entry), entry.signature.output_types
            if any(call.startswith(_XLA_DYNAMIC) for call in modules.custom_calls(module)):
                zero_divisors.guard(module)
                mlir.run_passes(module, refine.argument_passes(input_types))
                module = mlir.refine_as_xla_does(module)
                results = refine.result_types(module)
            elif entry.signature.is_symbolic or not entry.signature.knows_outputs:
                results = refine.fix_sizes(module, input_types)
            _dequantize(module)
            return mlir.serialize(module, target), results
    except mlir.MlirFailure as failure:
        cause = str(failure).partition("\n")[0][:500]
        raise CompileError(f"{entry.function} cannot be prepared for XLA", cause) from None
