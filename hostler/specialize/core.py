"""Fits a portable artifact to one call on one device or mesh, just before it is compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from hostler.compiler import mlir, mlir_types, modules, platforms, refine
from hostler.errors import ArgumentError
from hostler.ir.types import TensorType
from hostler.runtime import pjrt
from hostler.runtime.sharding import Mesh, NamedSharding, Target
from hostler.specialize import partition
from hostler.specialize.tuning import may_gain, tune

if TYPE_CHECKING:
    from hostler.specialize.kernels.effects import HostEffects
    from hostler.specialize.kernels.table import Choice


@dataclass(frozen=True)
class Options:
    """`kernels="portable"` keeps vendor kernels out. `donated` inputs may become outputs.

    `symbolic` says that the artifact has sizes to fix. On a mesh each input has a sharding, and
    each output has one or None, which leaves it to the partitioner.
    """

    kernels: str = "auto"
    donated: tuple[int, ...] = ()
    symbolic: bool = False
    in_shardings: tuple[NamedSharding, ...] = ()
    out_shardings: tuple[NamedSharding | None, ...] = ()

    def __post_init__(self) -> None:
        if self.kernels not in ("auto", "portable"):
            raise ArgumentError(f'kernels is "auto" or "portable", not {self.kernels!r}')


class Specialized(NamedTuple):
    bytecode: bytes
    # XLA's flags for this compile.
    flags: dict[str, Any]
    choices: Sequence[Choice] = ()
    effects: HostEffects | None = None
    tuning: Sequence[str] = ()


# An artifact names each kind of op that it holds, so most need no closer look.
_SITE_NAMES = (b"composite_v", b"cholesky_v", b"triangular_solve_v")


def specialize(
    bytecode: bytes,
    input_types: Sequence[TensorType],
    output_types: Sequence[TensorType],
    target: Target,
    options: Options,
) -> Specialized:
    """The order is: fix the sizes, then swap kernels, then mark shardings and donations."""
    mesh, device = (target, target.local_devices[0]) if isinstance(target, Mesh) else (None, target)
    has_sites = any(name in bytecode for name in _SITE_NAMES)
    tunes = device.platform == "gpu" and options.kernels == "auto" and may_gain(bytecode)
    if b"lapack_" in bytecode and device.platform == "cpu":
        # Another producer's module may call LAPACK by name.
        pjrt.register_lapack()
    branches = platforms.BY_PLATFORM.encode() in bytecode
    if not (options.symbolic or options.donated or has_sites or tunes or mesh or branches):
        return Specialized(bytecode, {})
    # The kernels load with the first program that may need them.
    from hostler.specialize.kernels.swap import Swapper

    with mlir.context():
        module = mlir.deserialize(bytecode)
        if branches:
            platforms.keep_branches_for(module, device.platform)
        if options.symbolic:
            refine.fix_sizes_as_declared(module, input_types, output_types)
        if partition.CONSTRAINT.encode() in bytecode:
            partition.apply_constraints(module, mesh)
        forbidden = 'kernels="portable"' if options.kernels == "portable" else None
        if mesh and mesh.size > 1:
            forbidden = forbidden or partition.NO_KERNELS
            partition.guard_scatters(module, mesh)
        swapper = Swapper(module, device, forbidden)
        if has_sites:
            swapper.run()
        flags, tuning = tune(module) if tunes else ({}, [])
        if mesh:
            partition.mark_main(
                module, options.in_shardings, options.out_shardings, options.donated
            )
            if swapper.effects.callbacks:
                partition.run_effects_once(module)
        elif options.donated:
            _alias_donated(module, input_types, output_types, options.donated)
        effects = swapper.effects if swapper.effects.callbacks else None
        return Specialized(
            mlir.serialize(module, mlir.NEWEST_VERSION), flags, swapper.choices, effects, tuning
        )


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
