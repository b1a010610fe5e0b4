"""Attention and its backward pass by cuDNN's flash kernels, through XLA's own custom calls."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from hostler.ir import dtypes, ops
from hostler.ir.builder import emit_all
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.ir.types import TensorType
from hostler.specialize.kernels.table import Site, kernel
from hostler.specialize.kernels.vendor_call import VendorCall

Values = list[Value]

# cuDNN's results are [batch, heads, sequence, width], laid out with the sequence before the heads.
_HEADS_INSIDE = (3, 1, 2, 0)
_WORKSPACE = TensorType((0,), dtypes.uint8)
# The bias of a hidden key. It is finite, as a tile of only -inf would make the running softmax NaN.
_HIDDEN = {dtypes.bfloat16: -1e30, dtypes.float16: -6e4}
# For each product: the summed axes of both operands, then their batch axes.
_FORWARD_PRODUCTS = {"bmm1": (3, 3, (0, 2), (0, 2)), "bmm2": (3, 1, (0, 1), (0, 2))}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": (2, 1, (0, 1), (0, 2)),
    "bmm1_grad_gemm2": (3, 1, (0, 1), (0, 2)),
    "bmm2_grad_gemm1": (2, 1, (0, 1), (0, 2)),
    "bmm2_grad_gemm2": (3, 3, (0, 2), (0, 2)),
}


def _refusal(site: Site) -> str | None:
    backward = site.name.endswith("backward")
    if not site.is_exactly(ops.AttentionBackward if backward else ops.Attention):
        return "its types or attributes are not those of hostler's op"
    q, k, v = site.operands[:3]
    capability = site.target.compute_capability
    widest = 256 if capability >= (9, 0) and not backward else 128
    has_bias = site.options["has_bias"] or site.options["has_mask"]
    reasons = {
        "it takes bf16 and f16": q.dtype not in _HIDDEN,
        "it needs compute capability 8.0": capability < (8, 0),
        "it is not installed": not site.target.has("cudnn"),
        f"it takes one width, a multiple of 8 up to {widest}": (
            q.shape[3] != v.shape[3] or q.shape[3] % 8 or q.shape[3] > widest
        ),
        "one query or key is quicker without it": min(q.shape[1], k.shape[1]) < 2 or not q.size,
        "with a bias or a mask it takes even lengths": has_bias
        and (q.shape[1] % 2 or k.shape[1] % 2),
        "it gives no gradient of the bias": site.options.get("bias_gradient"),
        "it takes a positive scale": not 0 < site.options["scale"] < math.inf,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _config(site: Site, products: dict[str, Any]) -> str:
    q, k = site.operands[:2]
    scores = {
        "element_type": dtypes.NAMES[q.dtype].upper(),
        "dimensions": [q.shape[0], q.shape[2], q.shape[1], k.shape[1]],
        "layout": {"minor_to_major": [3, 2, 1, 0]},
        "is_dynamic_dimension": [False] * 4,
    }
    config = {
        "algorithm": {
            "math_type": "TENSOR_OP_MATH",
            "is_cudnn_frontend": True,
            "workspace_size": 0,
        },
        "fmha_scale": site.options["scale"],
        "intermediate_tensor_shape": scores,
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if site.options["causal"] else "NO_MASK",
        "max_seg_per_batch": 1,
    }
    for name, (left, right, left_batch, right_batch) in products.items():
        config[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": left_batch,
            "rhs_batch_dimensions": right_batch,
        }
    return json.dumps({"cudnn_fmha_backend_config": config})


def _one_bias(site: Site, rest: Sequence[Value]) -> tuple[Values, Value | None]:
    """The bias and the mask as at most one bias, and which queries see a key, as [B,H,S]."""
    if not rest:
        return [], None
    q, k = site.operands[:2]
    bias = rest[0] if site.options["has_bias"] else prims.constant(0, q.dtype)
    if site.options["has_mask"]:
        bias = prims.select(rest[-1], bias, -math.inf)
    bias = prims.broadcast_to(bias, (*bias.shape[:2], q.shape[1], k.shape[1]))
    visible = prims.not_equal(bias, -math.inf)
    bias = prims.select(visible, bias, _HIDDEN[q.dtype])
    sees = prims.reduce_any(
        prims.triangle(visible, lower=True) if site.options["causal"] else visible, -1
    )
    return [prims.select(sees[..., None], bias, 0)], sees


def _call(
    site: Site, backward: bool, operands: Values, has_bias: bool, results: Sequence[TensorType]
) -> Values:
    """Results of rank 4 are given and returned as [batch, sequence, heads, width]."""
    swap = (0, 2, 1, 3)
    types = [t.with_shape(t.shape[axis] for axis in swap) if t.rank == 4 else t for t in results]
    call = VendorCall(
        f"__cudnn$fmha{'ScaleBias' * has_bias}Softmax{'Backward' * backward}",
        (*types, _WORKSPACE),
        _config(site, _BACKWARD_PRODUCTS if backward else _FORWARD_PRODUCTS),
        (None,) * len(operands) + tuple(_HEADS_INSIDE if t.rank == 4 else None for t in types),
    )
    return [prims.transpose(y, swap) if y.rank == 4 else y for y in emit_all(call, *operands)[:-1]]


def _only_where(sees: Value | None, x: Value) -> Value:
    return x if sees is None else prims.select(prims.matrix_transpose(sees)[..., None], x, 0)


@kernel("hostler.attention", "cuDNN flash attention", "gpu", _refusal)
def _forward(site: Site, q: Value, k: Value, v: Value, *rest: Value) -> Values:
    bias, sees = _one_bias(site, rest)
    out, lse = _call(site, False, [q, k, v, *bias], bool(bias), site.results)
    return [_only_where(sees, out), lse if sees is None else prims.select(sees, lse, -math.inf)]


@kernel("hostler.attention_backward", "cuDNN flash attention", "gpu", _refusal)
def _backward(
    site: Site, q: Value, k: Value, v: Value, out: Value, lse: Value, d_out: Value, *rest: Value
) -> Values:
    bias, sees = _one_bias(site, rest)
    if sees is not None:
        # So large a log-sum-exp gives every key of a blind query the probability 0.
        lse = prims.select(sees, lse, 1e30)
    return _call(
        site, True, [q, k, v, lse, _only_where(sees, d_out), *bias, out], bool(bias), site.results
    )
