"""The faults of XLA that hostler steers around, and the test that guards each.

A row with `flags` is applied from here, to each compile that may meet the fault. Any other row
names the code that applies it. Code in `compiler/` and `transforms/` shapes the artifact, which may
later meet any jaxlib, so it does not ask for the version, except to keep its own passes alive.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hostler.compiler import mlir, modules, zero_divisors
from hostler.specialize.target import Target, Version

_SINGLE_OPS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


class Workaround(NamedTuple):
    fault: str
    remedy: str
    test: str
    # "cpu", "gpu", or None for both.
    platform: str | None = None
    # The first jaxlib without the fault, or None where none is known.
    fixed_in: Version | None = None
    # The first with it. The C runner's CPU plugin is older than any jaxlib that hostler runs on.
    since: Version = ()
    flags: tuple[tuple[str, Any], ...] = ()
    # Whether a program, given as bytecode, may meet the fault.
    is_at_risk: Callable[[bytes], bool] = lambda bytecode: True

    def applies_to(self, target: Target) -> bool:
        is_fixed = self.fixed_in is not None and target.jaxlib >= self.fixed_in
        is_faulty = target.jaxlib >= self.since and not is_fixed
        return self.platform in (None, target.platform) and is_faulty


def _orders_reads_of_a_large_array(bytecode: bytes) -> bool:
    if b"optimization_barrier_v" not in bytecode or b"while_v" not in bytecode:
        return False
    with mlir.context():
        module = mlir.deserialize(bytecode)
        found = modules.operations(module)
        pairs = [op for op in found if op.name.endswith("barrier") and len(op.operands) == 2]
        return any(math.prod(op.operands[1].type.shape) > 2**12 for op in pairs)


WORKAROUNDS = [
    Workaround(
        "YNNPACK's fused reductions are wrong on many large shapes, and crash on 7 axes",
        "YNNPACK gets only single products and convolutions, though its reductions are faster",
        "test_a_product_that_feeds_a_reduction",
        "cpu",
        fixed_in=(0, 11, 2),
        since=(0, 9),
        flags=(("xla_cpu_experimental_ynn_fusion_type", _SINGLE_OPS),),
    ),
    Workaround(
        "a loop copies a whole array to write a row, if a read of that array may come later",
        "specialize/in_place.py orders them with a barrier",
        "test_a_loop_over_rows_never_copies_its_table",
    ),
    Workaround(
        "barriers are removed before fusion, which undoes that order",
        "a program that orders such reads keeps its barriers",
        "test_a_loop_over_rows_never_copies_its_table",
        "cpu",
        fixed_in=(0, 11, 2),
        # XLA compiles a small loop as one kernel, and aborts on a barrier within that.
        flags=(("xla_disable_hlo_passes", "cse_barrier_expander,small-while-loop-hoisting"),),
        is_at_risk=_orders_reads_of_a_large_array,
    ),
    Workaround(
        "a loop over small arrays spends nine tenths of its time between its kernels",
        "specialize/small_loops.py raises XLA's limit for compiling it as one kernel",
        "test_a_loop_over_small_arrays_is_one_kernel",
        "cpu",
        fixed_in=(0, 12),
    ),
    Workaround(
        "a whole bfloat16 array is widened to write a row of it, or to read one in a loop",
        "specialize/kernels/cpu/windows.py copies the rows",
        "test_a_loop_neither_widens_nor_copies_a_table_and_a_cache",
        "cpu",
        fixed_in=(0, 12),
    ),
    Workaround(
        "constants are folded as unsigned in a comparison, and lose NaN in a minimum or a maximum",
        "preparation/rewrites.py hides each constant from MLIR's folder",
        "test_arithmetic_on_constants_is_that_of_arguments",
        "cpu",
        fixed_in=(0, 10),
    ),
    Workaround(
        "folding an integer division by a constant 0 kills the process",
        "compiler/zero_divisors.py divides by another number there, and selects the result",
        "test_an_integer_divisor_may_fold_to_zero",
        fixed_in=zero_divisors.FIXED_IN,
    ),
    Workaround(
        "a dynamic slice of a dynamic slice is merged into one, which loses a clamp",
        "compiler/lowering/structure.py puts a barrier between them",
        "test_a_dynamic_slice_of_a_dynamic_slice_clamps_twice",
        fixed_in=(0, 12),
    ),
    Workaround(
        "on a mesh, a lone write into a slice corrupts the devices that it misses",
        "specialize/partition.py puts a barrier before the scatter",
        "check_a_scatter_of_fewer_writes_than_devices_adds_each_once",
        fixed_in=(0, 12),
    ),
    Workaround(
        "the partitioner aborts when it splits a scatter's writes unevenly",
        "specialize/partition.py keeps those writes whole",
        "check_a_scatter_of_fewer_writes_than_devices_adds_each_once",
    ),
    Workaround(
        "from jaxlib 0.12, a product with a vector is ten times slower at the highest precision",
        "specialize/precision.py asks for the default, which on a CPU is the same",
        "test_a_product_with_a_vector_is_true_float32_at_the_default_precision",
        "cpu",
    ),
    Workaround(
        "float64 log1p loses two digits near -0.4",
        "compiler/lowering/corrections.py takes log(1 + x) there",
        "test_float64_log1p_and_atanh_keep_every_digit",
    ),
    Workaround(
        "an integer power reads only the low 6 bits of its exponent",
        "compiler/lowering/corrections.py squares and multiplies",
        "test_a_constant_integer_exponent_may_be_large_or_negative",
    ),
    Workaround(
        "complex sin and sinh cancel near 0",
        "compiler/lowering/corrections.py computes each part alone",
        "test_complex_ops_on_both_sides_of_their_cuts_near_zero_and_at_nan",
    ),
    Workaround(
        "complex functions ignore the sign of a zero, and give NaN at infinity",
        "compiler/lowering/complex_edges.py selects the values of C99",
        "test_complex_functions_follow_c99_on_cuts_and_at_infinity",
    ),
    Workaround(
        "a division by a constant or a broadcast becomes a product, so 41 / 41 is below 1",
        "specialize/division.py hides the divisor, or on a GPU takes the product in float64",
        "test_quotients_are_correctly_rounded",
    ),
    Workaround(
        "OpenBLAS's geev scales an extreme matrix, and does not scale the eigenvalues back",
        "specialize/kernels/linalg.py balances and scales such a matrix first",
        "test_eigenvalues_survive_a_diagonal_similarity",
        "cpu",
    ),
    Workaround(
        "a chain of divisions becomes one, by a product that overflows",
        "transforms/derivatives/elementwise.py multiplies by a reciprocal",
        "test_slopes_hold_where_a_square_would_overflow",
    ),
    Workaround(
        "a convolution over more than three axes aborts",
        "transforms/expand/windows.py folds an axis into the batch and the channels",
        "test_convolution_over_four_axes_is_a_sum_of_those_over_three",
        "gpu",
    ),
    Workaround(
        "a direct call of cuBLASLt aborts",
        "specialize/kernels/matmul.py writes the formula that XLA turns into that call",
        "test_the_fused_matmul_matches_the_portable_form",
        "gpu",
    ),
    Workaround(
        "fusing a program's only result into what an effect reads aborts",
        "specialize/core.py returns the result through a barrier",
        "test_a_result_may_also_feed_a_print",
        "gpu",
    ),
    Workaround(
        "TopK loses its order at a NaN",
        "specialize/kernels/selection.py ranks NaN as a number, or guards the kernel",
        "test_top_k_of_long_rows_with_nans_and_ties",
        "gpu",
    ),
    Workaround(
        "cuDNN's backward pass scores the missing keys of a tile as 0",
        "specialize/kernels/attention.py pads the keys, or guards the kernel",
        "test_very_low_and_very_high_scores",
        "gpu",
    ),
    Workaround(
        "cuDNN's attention takes a bias with no axis of queries, and gives wrong results",
        "specialize/kernels/attention.py expands it, for a block of queries at a time",
        "test_a_long_sequence_with_a_mask_of_keys_runs_in_blocks",
        "gpu",
    ),
    Workaround(
        "in a command buffer, a loop whose condition is a carried bool runs one step too many",
        "specialize/tuning.py gives each such condition a kernel",
        "test_a_loop_on_a_carried_flag_stops_in_time",
        "gpu",
    ),
    Workaround(
        "a program that runs in the caller's thread ignores Ctrl-C",
        "runtime/interrupts.py starts a long loop from another thread",
        "test_ctrl_c_ends_the_wait_for_an_endless_loop",
    ),
    Workaround(
        "a result of 2**36 elements or 512 GiB kills the compiler",
        "runtime/buffers.py refuses it",
        "test_a_huge_result_is_an_error_and_no_crash",
        "cpu",
    ),
    Workaround(
        "a size in bytes that overflows aborts",
        "ir/types.py and ir/ops/structure.py refuse more than 2**48 elements",
        "test_sizes_that_would_overflow_are_refused",
    ),
    Workaround(
        "the coordinator shares a port that is taken, and crashes on an address of another host",
        "runtime/distributed.py binds the address first",
        "test_a_port_that_is_taken_is_named",
    ),
    Workaround(
        "the process is ended when the wait for a peer runs out",
        "runtime/distributed.py keeps the time itself",
        "test_a_peer_that_never_arrives_is_an_error",
    ),
    Workaround(
        "jaxlib 0.11 takes minutes to compile two gamma draws from a split key",
        "dsl/random/continuous.py draws both gammas of a beta at once",
        "test_gamma_and_beta_fit",
    ),
    Workaround(
        "a rounding between two wider operations may be left out",
        "dsl/optim.py compares a weight with its master copy by their bits",
        "test_a_weight_that_changed_between_steps_replaces_its_master_copy",
    ),
    Workaround(
        "loading an executable crashes when the process has no memory mapping left",
        "runtime/executable_cache.py evicts before that",
        "test_mappings_stay_flat_over_many_shapes",
        "cpu",
    ),
]


def flags_for(target: Target, bytecode: bytes) -> dict[str, Any]:
    """The XLA flags that this program needs on this target, whatever its options."""
    rows = [row for row in WORKAROUNDS if row.flags and row.applies_to(target)]
    return dict(flag for row in rows if row.is_at_risk(bytecode) for flag in row.flags)
