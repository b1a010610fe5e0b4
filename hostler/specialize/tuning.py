"""Fits a program's loops, products and launches to a GPU."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from hostler.compiler import mlir, mlir_types, modules
from hostler.compiler.mlir import ir
from hostler.specialize.counted_loops import integer, returned, trip_count
from hostler.specialize.long_sums import split_long_sum
from hostler.specialize.target import Target

# XLA makes no CUDA graph of under five kernels, though one takes the host less time to start.
SHORT_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}
_CALLS_IN_GRAPHS = ("__gpu$xla.gpu.ptx", "__cudnn$")
# A loop whose trip count is unknown runs as one CUDA graph, with its condition on the device.
COMMAND_BUFFERS = SHORT_GRAPHS | {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL"
}
# cuBLASLt is quicker than Triton, to run and to compile, on large half-precision products. On small
# ones Triton is, and the choice is one for the whole program.
CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_cublaslt": True}
# On true float32 they run alike, and Triton takes seconds to build its tiles. At this level XLA
# times cuBLASLt's algorithms, and does not also compare their results.
QUICKLY_TUNED = CUBLAS_ONLY | {"xla_gpu_autotune_level": 3}
# But for small products, whose time in a loop adds up.
FEW_TILES = {
    "xla_gpu_gemm_autotuner_override_file": str(Path(__file__).with_name("float32_tiles.textproto"))
}
SMALL_PRODUCT = 2**26
LARGE_SIDE = 256
MOST_COPIES = 16
# The ops of an unrolled body, which bounds what unrolling adds to the compile.
MOST_UNROLLED_OPS = 800


def may_gain(bytecode: bytes) -> bool:
    """An artifact names each kind of op that it holds."""
    return b"while_v" in bytecode or b"dot_general_v" in bytecode


def tune(module: mlir.Module, target: Target) -> tuple[dict[str, Any], list[str]]:
    """Changes the module. Returns XLA's flags, and what was done in words."""
    dots = [op for op in modules.operations(module) if op.name == "stablehlo.dot_general"]
    is_large, are_float32 = any(map(_is_large_and_half, dots)), all(map(_is_true_float32, dots))
    looped = list(modules.inside_loops(module))
    repeats_small = any(op.name == "stablehlo.dot_general" and _is_small(op) for op in looped)
    for dot in dots if are_float32 and not repeats_small else ():
        split_long_sum(dot, target)
    flags, notes = tune_loops(module)
    if not looped and _suits_one_graph(module):
        flags, notes = SHORT_GRAPHS, ["the kernels start as one CUDA graph"]
    if is_large:
        return flags | CUBLAS_ONLY, [*notes, "products run in cuBLASLt"]
    if dots and are_float32 and not repeats_small:
        return flags | QUICKLY_TUNED, [*notes, "float32 products run in cuBLASLt"]
    # An earlier XLA describes a tile otherwise.
    if dots and are_float32 and target.jaxlib >= (0, 11, 2):
        return flags | FEW_TILES, [*notes, "float32 products are tuned over a few small tiles"]
    return flags, notes


def _suits_one_graph(module: mlir.Module) -> bool:
    """With several results, a graph showed no gain."""
    calls, results = modules.custom_calls(module), mlir.main_function(module).type.results
    return bool(calls) and len(results) == 1 and all(x.startswith(_CALLS_IN_GRAPHS) for x in calls)


def _is_small(dot: Any) -> bool:
    """For matrices, the three sizes multiply to the square of the multiplications."""
    sizes = [math.prod(x.type.shape) for x in (*dot.operands, dot.result)]
    return math.prod(sizes) < SMALL_PRODUCT**2


def _is_true_float32(dot: Any) -> bool:
    is_float32 = isinstance(dot.operands[0].type.element_type, ir.F32Type)
    return is_float32 and "HIGHEST" in str(mlir.attributes(dot).get("precision_config"))


def _is_large_and_half(dot: Any) -> bool:
    left, right = (x.type for x in dot.operands)
    if not isinstance(left.element_type, ir.BF16Type | ir.F16Type):
        return False
    axes = mlir.stablehlo.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"])
    terms, batch = (
        math.prod(left.shape[axis] for axis in listed)
        for listed in (axes.lhs_contracting_dimensions, axes.lhs_batching_dimensions)
    )
    smaller = min(math.prod(left.shape), math.prod(right.shape))
    return terms >= LARGE_SIDE and smaller >= LARGE_SIDE * terms * batch > 0


def tune_loops(module: mlir.Module) -> tuple[dict[str, Any], list[str]]:
    """Unrolls short, counted bodies, whose every step would otherwise wait for the host."""
    flags: dict[str, Any] = {}
    notes = []
    for loop in [op for op in modules.operations(module) if op.name == "stablehlo.while"][::-1]:
        trips = trip_count(loop)
        if trips is None:
            flags = COMMAND_BUFFERS
            _keep_condition_busy(loop)
        elif (copies := _copies(loop, trips)) > 1:
            _unroll(loop, copies)
            _count_by_one(loop, trips, copies)
            notes.append(f"a loop of {trips} steps is unrolled {copies} times")
    return flags, notes + ["data-dependent loops run in command buffers"] * bool(flags)


def _keep_condition_busy(loop: Any) -> None:
    """In a command buffer, a condition that runs no kernel is read before the body has ended."""
    end, hlo = returned(loop.regions[0].blocks[0]), mlir.stablehlo
    with ir.InsertionPoint(end), loop.location:
        true = mlir_types.constant(True)
        end.operands[0] = hlo.and_(end.operands[0], hlo.OptimizationBarrierOp([true]).results[0])


def _copies(loop: Any, trips: int) -> int:
    """The most that divide the trips, so that no step is left over."""
    inside = [op.name for op in modules.operations(loop)]
    if {"stablehlo.while", "stablehlo.custom_call"} & set(inside):
        return 1
    # A call may hide much, and counts as a short function would.
    size = len(inside) + 30 * sum(name in modules.CALLEE for name in inside)
    most = min(MOST_COPIES, MOST_UNROLLED_OPS // size, trips // 4)
    return max((count for count in range(1, most + 1) if trips % count == 0), default=1)


def _unroll(loop: Any, copies: int) -> None:
    end = returned(loop.regions[1].blocks[0])
    for clone in [loop.clone(ir.InsertionPoint(loop)) for _ in range(copies - 1)]:
        body = clone.regions[1].blocks[0]
        for argument, carried in zip(body.arguments, end.operands, strict=True):
            argument.replace_all_uses_with(carried)
        *steps, last = body.operations
        for op in steps:
            op.move_before(end)
        for index, value in enumerate(last.operands):
            end.operands[index] = value
        clone.erase()


def _count_by_one(loop: Any, trips: int, copies: int) -> None:
    """Else XLA loses an unrolled loop's trip count, and waits for the device after each pass."""
    condition, body = (region.blocks[0] for region in loop.regions)
    first, counter, hlo = loop.operands[0], body.arguments[0], mlir.stablehlo

    def constant(number: int) -> Any:
        scalar = ir.IntegerAttr.get(counter.type.element_type, number)
        return hlo.constant(ir.DenseElementsAttr.get_splat(counter.type, scalar))

    test = returned(condition).operands[0].owner
    with ir.InsertionPoint(loop), loop.location:
        start = integer(first) or 0
        one, stride, passes, stop = map(constant, (1, copies, trips // copies, start + trips))
        loop.operands[0], test.operands[1] = constant(0), passes
        loop.results[0].replace_all_uses_with(stop)
    with ir.InsertionPoint.at_block_begin(body), loop.location:
        done = hlo.multiply(counter, stride)
        counter.replace_all_uses_except(hlo.add(first, done), done.owner.operation)
        returned(body).operands[0] = hlo.add(counter, one)
