"""A matmul with its bias and GELU as one cuBLASLt kernel, through XLA's own custom call."""

from __future__ import annotations

import json

from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.runtime import cuda
from hostler.runtime.kernels.table import Site, kernel
from hostler.runtime.kernels.vendor_call import VendorCall

_WORKSPACE = TensorType((32 * 2**20,), dtypes.int8)
FEWEST_ROWS = 512


def _refusal(site: Site) -> str | None:
    if not site.is_exactly(ops.Linear):
        return "its types or attributes are not those of hostler's op"
    (x, w), result = site.operands[:2], site.results[0]
    reasons = {
        "XLA fuses any epilogue but the tanh GELU as well": site.options["activation"]
        != "gelu_tanh",
        "it takes bf16 and f16": x.dtype not in (dtypes.bfloat16, dtypes.float16),
        "it needs compute capability 8.0": cuda.compute_capability(site.device._handle) < (8, 0),
        "it takes widths that are multiples of 8": not w.size or any(size % 8 for size in w.shape),
        f"it pays from {FEWEST_ROWS} rows": result.size < FEWEST_ROWS * result.shape[-1],
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@kernel("hostler.linear", "cuBLASLt", "gpu", _refusal)
def _linear(site: Site, x: Value, w: Value, *bias: Value) -> list[Value]:
    result = site.results[0]
    rows = result.size // result.shape[-1]
    x = build.matrix_transpose(x) if site.options["transpose_x"] else x
    config = {
        "alpha_real": 1,
        "dot_dimension_numbers": {
            "lhs_contracting_dimensions": [1],
            "rhs_contracting_dimensions": [int(site.options["transpose_w"])],
        },
        "precision_config": {"operand_precision": ["DEFAULT", "DEFAULT"]},
        "epilogue": "BIAS_GELU" if bias else "GELU",
        "lhs_stride": x.type.size,
        "rhs_stride": w.type.size,
    }
    results = (result.with_shape((rows, result.shape[-1])), _WORKSPACE)
    call = VendorCall("__cublas$lt$matmul", results, json.dumps({"gemm_backend_config": config}))
    product = emit_all(call, build.reshape(x, (rows, x.shape[-1])), w, *bias)[0]
    return [build.reshape(product, result.shape)]
