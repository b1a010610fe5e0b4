"""A matmul with its bias and activation as one Triton kernel, which XLA compiles.

XLA aborts on a direct call of cuBLASLt, and does not itself fuse a half-precision GELU into one.
"""

from __future__ import annotations

import numpy as np

from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.graph import Value
from hostler.runtime import cuda, pjrt
from hostler.runtime.kernels.table import Site, kernel
from hostler.runtime.kernels.vendor_call import VendorCall

# (rows, columns, depth) of a tile, warps, and pipeline stages.
TILING = (128, 128, 64, 4, 3)
# Beyond this depth the product outweighs a pass over its result, and cuBLAS multiplies faster.
DEEPEST = 1024
FEWEST_TILES = 128


def _refusal(site: Site) -> str | None:
    if not site.is_exactly(ops.Linear):
        return "its types or attributes are not those of hostler's op"
    (x, w), result = site.operands[:2], site.results[0]
    rows, columns, depth = TILING[:3]
    width = result.shape[-1]
    reasons = {
        "it is for relu, gelu_tanh and silu": site.options["activation"]
        not in ("relu", "gelu_tanh", "silu"),
        "it takes bf16 and f16": x.dtype not in (dtypes.bfloat16, dtypes.float16),
        "it needs compute capability 9.0": cuda.compute_capability(site.device._handle) != (9, 0),
        "it needs jaxlib 0.11": not pjrt.JAXLIB_VERSION.startswith("0.11."),
        "it takes x as it is, not transposed": site.options["transpose_x"],
        f"its tiles of {rows}×{depth}×{columns} must divide the product": (
            not w.size or x.shape[-1] % depth or width % columns or result.size // width % rows
        ),
        f"it pays from {FEWEST_TILES} tiles, up to a depth of {DEEPEST}": (
            result.size < FEWEST_TILES * rows * columns or x.shape[-1] > DEEPEST
        ),
        "it takes fewer than 2**31 elements": max(x.size, w.size, result.size) >= 2**31,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@kernel("hostler.linear", "Triton matmul", "gpu", _refusal)
def _linear(site: Site, x: Value, w: Value, *bias: Value) -> list[Value]:
    from hostler.runtime.kernels import triton_matmul

    result, tiling, options = site.results[0], triton_matmul.Tiling(*TILING), site.options
    rows, depth, columns = (
        int(result.size // result.shape[-1]),
        int(x.shape[-1]),
        int(result.shape[-1]),
    )
    problem = triton_matmul.Problem(
        rows, depth, columns, x.dtype, options["transpose_w"], bool(bias), options["activation"]
    )
    counts = {"grid_x": rows // tiling.rows * (columns // tiling.columns), "grid_y": 1, "grid_z": 1}
    counts |= {"num_warps": tiling.warps, "num_stages": tiling.stages}
    config = {
        "name": triton_matmul.NAME,
        "ir": triton_matmul.write_kernel(problem, tiling),
        "debug": False,
    }
    config |= {name: np.int32(count) for name, count in counts.items()}
    call = VendorCall(
        "__gpu$xla.gpu.triton", (result.with_shape((rows, columns)),), tuple(config.items())
    )
    return [build.reshape(emit(call, build.reshape(x, (rows, depth)), w, *bias), result.shape)]
