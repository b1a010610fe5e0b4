"""Marks a module for XLA's SPMD partitioner, in the current context. The marks are never saved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hostler.artifact.signature import MALFORMED
from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.mlir import ir, stablehlo
from hostler.errors import ArtifactError, DTypeError
from hostler.ir import ops
from hostler.ir.types import TensorType
from hostler.specialize.shardings import AbstractSharding, MeshAxes, PartitionSpec

CONSTRAINT = "hostler.sharding_constraint"
NO_KERNELS = "XLA cannot partition a vendor kernel, and would gather its operands on each device"
_SHARDING = "mhlo.sharding"


def apply_constraints(module: mlir.Module, mesh: MeshAxes) -> None:
    """Gives each constraint its meaning on this mesh. With none, takes them out."""
    for op in list(modules.operations(module)):
        if op.name != "stablehlo.composite" or modules.text_of(op, "name") != CONSTRAINT:
            continue
        if "version" not in op.attributes or op.attributes["version"].value != 1:
            continue
        constraint, type = _read_constraint(op)
        value = op.operands[0]
        if mesh:
            sharding = AbstractSharding(mesh, PartitionSpec(*constraint.split))
            sharding.check(type, "the constrained array")
            value = _marked(value, sharding, constraint.open, op)
        op.results[0].replace_all_uses_with(value)
        op.erase()


def _marked(value: Any, sharding: AbstractSharding, open_axes: Sequence[int], reader: Any) -> Any:
    with ir.InsertionPoint(reader), reader.location:
        call = stablehlo.CustomCallOp([value.type], [value], "Sharding")
    modules.set_text(call, _SHARDING, sharding.hlo(value.type.rank))
    if open_axes:
        listed = ",".join(map(str, open_axes))
        modules.set_text(call, "backend_config", f"unspecified_dims=[{listed}]")
    return call.result


def guard_scatters(module: mlir.Module, mesh: MeshAxes) -> None:
    """Steers around two faults of XLA with a scatter of few writes."""
    whole, devices = AbstractSharding(mesh, PartitionSpec()), math.prod(dict(mesh).values())
    for op in [op for op in modules.operations(module) if op.name == "stablehlo.scatter"]:
        numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        count = len(op.results)
        # The partitioner aborts if it splits the list of writes unevenly, so that stays whole.
        for place in range(count, len(op.operands)):
            value = op.operands[place]
            shape = value.type.shape
            inner = [numbers.index_vector_dim] if place == count else numbers.update_window_dims
            free = [a for a, size in enumerate(shape) if a in inner or size % devices == 0]
            if len(free) < len(shape):
                op.operands[place] = _marked(value, whole, free, op)
        # A device that a lone write misses puts back what it read there. Before jaxlib 0.12, XLA
        # merges that read with a slice that made the operand, and reads from the wrong place.
        indices = enumerate(op.operands[count].type.shape)
        if math.prod(size for axis, size in indices if axis != numbers.index_vector_dim) == 1:
            with ir.InsertionPoint(op), op.location:
                for place in range(count):
                    barrier = stablehlo.OptimizationBarrierOp([op.operands[place]])
                    op.operands[place] = barrier.results[0]


def _read_constraint(op: Any) -> tuple[ops.ShardingConstraint, TensorType]:
    try:
        held = op.attributes["composite_attributes"]
        constraint = ops.ShardingConstraint(
            tuple(tuple(ir.StringAttr(name).value for name in names) for names in held["split"]),
            tuple(ir.IntegerAttr(axis).value for axis in held["open"]),
        )
        (operand,), (result,) = op.operands, op.results
        type = mlir_types.read_type(operand.type, "n")
        if operand.type != result.type:
            raise DTypeError("it changes the type")
        constraint.result_types(type)
    except (*MALFORMED, mlir_types.Unsupported) as error:
        raise ArtifactError("a sharding constraint is malformed", repr(error)[:200]) from None
    return constraint, type


def mark_main(
    module: mlir.Module,
    inputs: Sequence[AbstractSharding | None],
    outputs: Sequence[AbstractSharding | None],
    donated: Sequence[int],
) -> None:
    """The partitioner chooses where there is None, and XLA then finds a use for what is donated."""
    main = mlir.main_function(module)
    sides = (("arg_attrs", main.type.inputs, inputs), ("res_attrs", main.type.results, outputs))
    for which, types, shardings in sides:
        attributes = modules.attributes_of(main, which)
        for held, type, sharding in zip(attributes, types, shardings, strict=True):
            held.pop(_SHARDING, None)
            held.pop("tf.aliasing_output", None)
            if sharding is not None:
                held[_SHARDING] = ir.StringAttr.get(sharding.hlo(type.rank))
        for index in donated if which == "arg_attrs" else ():
            attributes[index]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        main.attributes[which] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def run_effects_once(module: mlir.Module) -> None:
    """A print or a check sees whole arrays, on the first device of the mesh."""
    for op in modules.operations(module):
        if modules.text_of(op, "call_target_name").startswith("xla_ffi_python_"):
            modules.set_text(op, _SHARDING, "{maximal device=0}")
