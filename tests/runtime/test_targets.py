"""What each kind of device would be given. `specialize` needs none of them to be here."""

import re

import pytest

import hostler as hl
from hostler.compiler import mlir, modules
from hostler.ir.specs import parse_type
from hostler.runtime import hlo, pjrt
from hostler.specialize.core import Options, specialize
from hostler.specialize.shardings import AbstractSharding
from hostler.specialize.target import Target

LIBRARIES = (("cuda_driver", 13000), ("cudnn", 91200), ("cusolver", 12003))
H100, A100, T4 = (
    Target("gpu", mlir.JAXLIB_VERSION, capability, LIBRARIES)
    for capability in ((9, 0), (8, 0), (7, 5))
)
CPU = Target("cpu", mlir.JAXLIB_VERSION, cpu_features=("avx2",))
FLASH = "__cudnn$fmhaSoftmax"


def given(target, function, *specs, sizes=None, **options):
    """The custom calls of the module that XLA would get, and what `specialize` says of it."""
    entry = hl.export(function, *specs)._contents.entries["main"]
    types = [parse_type(spec, None).substitute(sizes or {}) for spec in specs]
    program = specialize(entry, types, target, Options(**options))
    with mlir.context():
        return modules.custom_calls(mlir.deserialize(program.bytecode)), program


def attend(q):
    return hl.nn.attention(q, q, q, causal=True)


def attention_gradient(q):
    return hl.grad(lambda q: attend(q).sum())(q)


@pytest.mark.parametrize(
    ("target", "width", "calls", "reason"),
    [
        (H100, 64, [FLASH], ""),
        (A100, 64, [FLASH], ""),
        (H100, 256, [FLASH], ""),
        (A100, 256, [], "up to 128"),
        (T4, 64, [], "compute capability 8.0"),
        (H100._replace(libraries=()), 64, [], "not installed"),
        (CPU, 64, [], "on the CPU"),
    ],
)
def test_attention_gets_cudnn_where_the_card_has_it(target, width, calls, reason):
    found, program = given(target, attend, f"bf16[2,n,4,{width}]", sizes={"n": 128})
    assert found == calls and reason in program.choices[0].reason
    assert list(map(str, program.output_types)) == [f"bf16[2,128,4,{width}]"]


@pytest.mark.parametrize(
    ("target", "calls"),
    [(H100, [FLASH, FLASH + "Backward"]), (A100, [FLASH, FLASH + "Backward"]), (T4, [])],
)
def test_the_gradient_of_attention_gets_both_passes(target, calls):
    assert given(target, attention_gradient, "f16[2,128,4,64]")[0] == calls


@pytest.mark.parametrize(
    ("target", "calls"),
    [
        *((card, ["cusolver_potrf_ffi"]) for card in (H100, A100, T4)),
        (T4._replace(libraries=()), []),
        (CPU, ["lapack_spotrf_ffi"]),
    ],
)
def test_cholesky_gets_the_platforms_library(target, calls):
    assert given(target, hl.linalg.cholesky, "f32[64,64]")[0] == calls
    assert given(target, hl.linalg.cholesky, "f32[64,64]", kernels="portable")[0] == []


@pytest.mark.parametrize(
    ("target", "kernel"), [(H100, "cuBLASLt"), (A100, "cuBLASLt"), (T4, None), (CPU, None)]
)
def test_a_large_half_precision_layer_gets_an_epilogue(target, kernel):
    def layer(x, w):
        return hl.nn.gelu(x @ w, approximate=True)

    _, program = given(target, layer, "f16[512,256]", "f16[256,256]")
    assert [choice.kernel for choice in program.choices] == [kernel]
    assert ("xla_gpu_enable_cublaslt" in program.flags) == (target is not CPU)


@pytest.mark.parametrize("target", [H100, A100, T4, CPU])
def test_only_a_gpu_runs_loops_in_command_buffers(target):
    _, program = given(target, lambda x: hl.while_loop(lambda c: c < 9, hl.exp, x), "f32[]")
    assert ("xla_gpu_enable_command_buffer" in program.flags) == (target is not CPU)


def test_a_mesh_of_cards_gets_shardings_and_no_vendor_kernel():
    mesh = (("data", 2), ("model", 4))
    split = AbstractSharding(mesh, hl.P(None, None, "model"))
    options = {"in_shardings": (split,), "out_shardings": (None,)}
    calls, program = given(H100._replace(mesh=mesh), attend, "bf16[2,128,4,64]", **options)
    assert calls == [] and "cannot partition" in program.choices[0].reason
    with mlir.context():
        text = mlir.to_text(mlir.deserialize(program.bytecode))
    marks = re.findall(r'mhlo.sharding = "(.*?)"', text)
    assert marks == ["{devices=[1,1,4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}"]


@pytest.mark.parametrize(
    ("mask", "is_guarded"), [("bool[2,1,1,70]", False), ("bool[1,1,64,70]", True)]
)
def test_only_a_mask_that_differs_between_queries_needs_a_guard(mask, is_guarded):
    def gradient(q, k, mask):
        return hl.grad(lambda q: hl.nn.attention(q, k, k, mask=mask, causal=True).sum())(q)

    calls, program = given(H100, gradient, "bf16[2,64,4,64]", "bf16[2,70,2,64]", mask)
    assert calls == ["__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"]
    assert (b"if_v" in program.bytecode) == is_guarded


@pytest.mark.parametrize("length", [2048, 2050, 16384])
def test_a_mask_of_keys_is_expanded_for_a_block_of_queries_at_a_time(length):
    def gradient(q, mask):
        return hl.grad(lambda q: hl.nn.attention(q, q, q, mask=mask, causal=True).sum())(q)

    _, program = given(H100, gradient, f"bf16[4,{length},2,64]", f"bool[4,1,1,{length}]")
    with mlir.context():
        text = mlir.to_text(mlir.deserialize(program.bytecode))
    rows = re.findall(r"tensor<4x1x([0-9]+)x[0-9]{4,}xbf16>", text)
    assert max(map(int, rows)) == (2048 if length == 2048 else 1024)


def test_a_batch_beyond_a_cuda_grid_keeps_the_portable_form():
    assert given(H100, attend, "bf16[65535,4,1,16]")[0] == [FLASH]
    assert given(H100, attend, "bf16[65536,4,1,16]")[0] == []


def test_xla_still_knows_the_trip_count_of_an_unrolled_loop():
    _, program = given(
        H100, lambda x: hl.fori_loop(0, 5000, lambda i, c: hl.sin(c) * i, x), "f32[4]"
    )
    assert "unrolled 10 times" in program.tuning[0]
    plan = pjrt.Plan((hl.devices("cpu")[0]._handle,), {})
    text = pjrt.compile(program.bytecode, plan).get_hlo_text()
    assert [step.steps for step, _ in hlo.executed(text) if step.opcode == "while"] == [500]


def test_only_a_gpu_gets_a_barrier_between_a_result_and_a_print():
    def function(x):
        hl.debug_print("{}", y := x + 1)
        return y

    found = [given(target, function, "f32[4]")[1].bytecode for target in (H100, CPU)]
    assert [b"optimization_barrier" in bytecode for bytecode in found] == [True, False]


@pytest.mark.parametrize(("rows", "is_exact"), [(1, True), (2**16, True), (2**16 + 1, False)])
def test_a_gpu_divides_in_float64_by_all_but_the_largest_divisors(rows, is_exact):
    _, program = given(H100, hl.divide, f"f32[{rows},100000]", f"f32[{rows},1]")
    with mlir.context():
        assert ("f64" in str(mlir.deserialize(program.bytecode))) == is_exact
