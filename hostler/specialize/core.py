"""Fits an entry point to one call on one target, just before XLA compiles it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from hostler.artifact.signature import Entry
from hostler.compiler import mlir, mlir_types, modules, platforms, zero_divisors
from hostler.errors import ArgumentError
from hostler.ir.ops import NATIVE_PREFIX, RECORD_PREFIX
from hostler.ir.types import TensorType
from hostler.specialize import (
    division,
    in_place,
    partition,
    precision,
    small_loops,
    tuning,
    workarounds,
)
from hostler.specialize.outcomes import Check, Choice
from hostler.specialize.shardings import AbstractSharding
from hostler.specialize.target import CPP_PREFIX, Target

if TYPE_CHECKING:
    from hostler.specialize.kernels.table import Site

_TUNING = "tuning"
# An artifact names each kind of op that it holds, so most need no closer look.
_SITE_NAMES = (b"composite_v", b"cholesky_v", b"triangular_solve_v", b"sort_v")
_MATCHED_NAMES = {
    "cpu": (b"dot_general_v", b"convolution_v", b"gather_v", b"scatter_v", b"_slice_v", b"reduce_"),
    "gpu": (b"dot_general_v", b"while_v"),
}
# A program with fewer arguments and weights than this does not wait for a C++ compiler.
LARGE_INPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Options:
    """`kernels="portable"` keeps kernels and tuning out. `donated` inputs may become outputs.

    On a mesh each input has a sharding, and each output has one or None, which leaves it to the
    partitioner. `refused` has some of `Specialized.optional` to leave out, or of the C++
    libraries, each with the reason. An `eager` operation seldom waits for a C++ compiler.
    """

    kernels: str = "auto"
    donated: tuple[int, ...] = ()
    in_shardings: tuple[AbstractSharding, ...] = ()
    out_shardings: tuple[AbstractSharding | None, ...] = ()
    refused: tuple[tuple[str, str], ...] = ()
    eager: bool = False

    def __post_init__(self) -> None:
        if self.kernels not in ("auto", "portable"):
            raise ArgumentError(f'kernels is "auto" or "portable", not {self.kernels!r}')


class Specialized(NamedTuple):
    bytecode: bytes
    output_types: Sequence[TensorType]
    # XLA's flags for this compile.
    flags: dict[str, Any]
    choices: Sequence[Choice] = ()
    # The prints, checks and pure callbacks, by the index that the program calls them by.
    effects: Sequence[Site] = ()
    tuning: Sequence[str] = ()
    # A key for each kernel, and for the tuning: the program also runs without any of them.
    optional: Sequence[str] = ()
    # With these, the program's last results are as `checks.py` says.
    checks: Sequence[Check] = ()


def specialize(
    entry: Entry,
    input_types: Sequence[TensorType],
    target: Target,
    options: Options = Options(),
) -> Specialized:
    """The order is: fix the sizes, swap kernels, tune, then mark shardings and donations.

    `input_types` are those of the arguments and then of the weights, with no symbolic size.
    """
    signature, bytecode, mesh = entry.signature, entry.bytecode, target.mesh
    assert signature is not None
    output_types, symbolic = signature.output_types, signature.is_symbolic
    if entry.self_contained:
        from hostler.artifact.entries import fixed_entry

        (bytecode, output_types), symbolic = fixed_entry(entry, input_types), False
    if CPP_PREFIX.encode() in bytecode:
        # That code trusts its operands' sizes, so only `Swapper` may call it.
        raise ArgumentError(f"a program may not hold the name {CPP_PREFIX!r}, which is reserved")
    size = sum(type.size * type.dtype.itemsize for type in input_types)
    is_large = size >= LARGE_INPUT_BYTES
    matches = target.platform == "gpu" or (is_large and not options.eager)
    names = _SITE_NAMES + _MATCHED_NAMES[target.platform] * matches
    has_sites = any(name in bytecode for name in names)
    tunes = target.platform == "gpu" and options.kernels == "auto" and tuning.may_gain(bytecode)
    joins = options.kernels == "auto" and small_loops.may_gain(bytecode, target)
    branches = platforms.BY_PLATFORM.encode() in bytecode
    divides, has_rows = division.may_need(bytecode), in_place.may_need(bytecode)
    has_products = precision.may_need(bytecode, target)
    # Fixing the sizes guards the divisors too.
    guards = not symbolic and zero_divisors.may_need(bytecode)
    mends = divides or guards or has_rows or has_products
    if not any((symbolic, options.donated, has_sites, tunes, joins, mesh, branches, mends)):
        return Specialized(bytecode, output_types, workarounds.flags_for(target, bytecode))
    # These load with the first program that may need them.
    from hostler.compiler.refine import fix_sizes_as_declared
    from hostler.specialize.checks import return_checks
    from hostler.specialize.kernels.swap import Swapper
    from hostler.specialize.native import inline_records, restore_native_ops

    with mlir.context():
        module, refused = mlir.deserialize(bytecode), dict(options.refused)
        if branches:
            platforms.keep_branches_for(module, target.platform)
        if RECORD_PREFIX.encode() in bytecode:
            inline_records(module)
        if symbolic:
            sizes = signature.bind(input_types[: len(signature.inputs)])
            output_types = [type.substitute(sizes) for type in output_types]
            fix_sizes_as_declared(module, input_types, output_types)
        if NATIVE_PREFIX.encode() in bytecode:
            restore_native_ops(module, target)
        if partition.CONSTRAINT.encode() in bytecode:
            partition.apply_constraints(module, mesh)
        forbidden = 'kernels="portable"' if options.kernels == "portable" else None
        if math.prod(dict(mesh).values()) > 1:
            forbidden = forbidden or partition.NO_KERNELS
            partition.guard_scatters(module, mesh)
        checks = return_checks(module, target) if b"hostler.check" in bytecode and not mesh else []
        swapper = Swapper(module, target, forbidden, refused, options.eager and not is_large)
        if has_sites:
            swapper.run(matches)
        if divides or swapper.swapped:
            division.keep_exact(module, target.platform)
        if guards:
            zero_divisors.guard(module)
        if has_products:
            precision.use_default(module)
        if has_rows:
            in_place.order_reads(module)
        tunes |= target.platform == "gpu" and bool(swapper.swapped)
        flags, notes = tuning.tune(module, target) if tunes and _TUNING not in refused else ({}, [])
        if joins and _TUNING not in refused:
            flags, notes = small_loops.tune(module)
        optional = [*swapper.swapped, *([_TUNING] if notes else [])]
        notes += [refused[_TUNING]] if _TUNING in refused else []
        if swapper.effects and target.platform == "gpu":
            _shield_result(module)
        if mesh:
            partition.mark_main(
                module, options.in_shardings, options.out_shardings, options.donated
            )
            if swapper.effects:
                partition.run_effects_once(module)
        elif options.donated:
            _alias_donated(module, input_types, output_types, options.donated)
        bytecode = mlir.serialize(module, mlir.NEWEST_VERSION)
    flags = flags | workarounds.flags_for(target, bytecode)
    return Specialized(
        bytecode, output_types, flags, swapper.choices, swapper.effects, notes, optional, checks
    )


def _shield_result(module: mlir.Module) -> None:
    """XLA aborts when it fuses a program's only result into what a print or a check reads."""
    *_, end = mlir.main_function(module).body.blocks[0].operations
    if len(end.operands) == 1 and len(list(end.operands[0].uses)) > 1:
        with mlir.ir.InsertionPoint(end), end.location:
            end.operands[0] = mlir.stablehlo.OptimizationBarrierOp(list(end.operands)).results[0]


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
