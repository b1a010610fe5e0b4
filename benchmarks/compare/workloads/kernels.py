"""Single operations."""

from functools import partial

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.compare.workload import NO_TRITON_GEMM, Program, Workload, normals


def attention(kit, quick, gradient):
    draw, shape = normals(), (1, 32, 2, 16) if quick else (4, 4096, 16, 64)
    *qkv, cotangent = (draw(*shape, dtype=bfloat16) for _ in range(4))
    if not gradient:
        return Program(kit.region(lambda q, k, v: [kit.attention(q, k, v)]), tuple(qkv))
    return Program(kit.vjp(kit.region(lambda q, k, v: kit.attention(q, k, v))), (qkv, cotangent))


def linear_gelu(kit, quick):
    rows, inner, columns = (32, 16, 24) if quick else (65536, 256, 1024)
    draw = partial(normals(), dtype=bfloat16)
    arguments = draw(rows, inner), draw(inner, columns, scale=inner**-0.5), draw(columns)
    return Program(kit.region(lambda x, w, b: [kit.linear_gelu(x, w, b)]), arguments)


def cholesky(kit, quick, batch, size):
    batch, size = (tuple(2 for _ in batch), 8) if quick else (batch, size)
    root = normals()(*batch, size, size, scale=size**-0.5)
    return Program(lambda a: [kit.cholesky(a)], (root @ root.mT + np.eye(size, dtype=np.float32),))


def sort(kit, quick):
    return Program(lambda x: [kit.sort(x)], (normals()(64 if quick else 2**20),))


_ONE_CALL = ("hostler", "jax", "torch")
WORKLOADS = [
    *(
        Workload(
            name,
            f"Causal attention, bf16, 4×4096×16×64, {'gradient' if gradient else 'forward'}",
            partial(attention, gradient=gradient),
            ("gpu",),
            {"jax+cudnn": {"cudnn": True}, "torch+cudnn": {"cudnn": True}},
            precision="bf16",
            tolerance=2e-2,
        )
        for name, gradient in (("attention", False), ("attention-grad", True))
    ),
    Workload(
        "linear-gelu",
        "Matmul + bias + GELU, bf16, 65536×256×1024",
        linear_gelu,
        ("gpu",),
        {"jax+cublaslt": {"xla": NO_TRITON_GEMM}},
        precision="bf16",
        tolerance=2e-2,
    ),
    *(
        Workload(
            name,
            f"Cholesky, {title}",
            partial(cholesky, batch=batch, size=size),
            ("gpu", "cpu"),
            libraries=_ONE_CALL,
        )
        for name, title, batch, size in (
            ("cholesky", "2048²", (), 2048),
            ("cholesky-batch", "1024×32²", (1024,), 32),
        )
    ),
    Workload("sort", "Sort of 2²⁰ f32", sort, ("cpu",), {}, _ONE_CALL, tolerance=0),
]
