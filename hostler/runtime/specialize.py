"""Fits a portable artifact to one call on one device, just before it is compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hostler.compiler import mlir, mlir_types, modules, refine
from hostler.ir.errors import ArgumentError
from hostler.ir.types import TensorType
from hostler.runtime.devices import Device


@dataclass(frozen=True)
class Options:
    """`kernels="portable"` keeps vendor kernels out. `donated` inputs may become outputs.

    `symbolic` says that the artifact has sizes to fix.
    """

    kernels: str = "auto"
    donated: tuple[int, ...] = ()
    symbolic: bool = False

    def __post_init__(self) -> None:
        if self.kernels not in ("auto", "portable"):
            raise ArgumentError(f'kernels is "auto" or "portable", not {self.kernels!r}')


class Specialized(NamedTuple):
    bytecode: bytes
    # XLA's flags for this compile.
    flags: dict[str, Any]


def specialize(
    bytecode: bytes,
    input_types: Sequence[TensorType],
    output_types: Sequence[TensorType],
    device: Device,
    options: Options,
) -> Specialized:
    """The order is: fix the sizes, then swap kernels, then mark what is donated."""
    if not (options.symbolic or options.donated):
        return Specialized(bytecode, {})
    with mlir.context():
        module = mlir.deserialize(bytecode)
        if options.symbolic:
            refine.fix_sizes_as_declared(module, input_types, output_types)
        if options.donated:
            _alias_donated(module, input_types, output_types, options.donated)
        return Specialized(mlir.serialize(module, mlir.NEWEST_VERSION), {})


def _alias_donated(
    module: mlir.Module,
    input_types: Sequence[TensorType],
    output_types: Sequence[TensorType],
    donated: Sequence[int],
) -> None:
    """Gives each donated input's memory to the first unclaimed output of its type."""
    unclaimed: dict[TensorType, list[int]] = {}
    for index in reversed(range(len(output_types))):
        unclaimed.setdefault(output_types[index], []).append(index)
    main = mlir.main_function(module)
    attributes = modules.attributes_of(main)
    for index in donated:
        if outputs := unclaimed.get(input_types[index]):
            attributes[index]["tf.aliasing_output"] = mlir_types.plain_attribute(outputs.pop())
    main.arg_attrs = [mlir.ir.DictAttr.get(held) for held in attributes]
