"""Which of our CUDA kernels a card would be given, and that they compile. This needs no GPU."""

import numpy as np
import pytest

import hostler as hl
from hostler.compiler import mlir, modules
from hostler.ir.types import TensorType
from hostler.specialize.core import specialize
from hostler.specialize.kernels.gpu import nvrtc
from hostler.specialize.kernels.gpu.index import Index, flatten, unflatten
from hostler.specialize.target import Target

LIBRARIES = (("cuda_driver", 13000), ("cudnn", 91200), ("cusolver", 12003), ("nvrtc", 13000))
H100, A100, T4 = (
    Target("gpu", mlir.JAXLIB_VERSION, c, LIBRARIES) for c in ((9, 0), (8, 0), (7, 5))
)


@pytest.fixture
def sources(monkeypatch):
    """Collects each kernel's source, and compiles none."""
    found = []
    monkeypatch.setattr(nvrtc, "ptx_of", lambda source, _: found.append(source) or "")
    return found


def specialized(artifact, target=H100):
    entry, weights = artifact._contents.entries["main"], artifact.weights
    held = [
        TensorType(weights[name].shape, weights[name].dtype) for name in entry.signature.weights
    ]
    return specialize(entry, [*entry.signature.input_types, *held], target)


def layer(x, caches, at, scale, weights):
    def rotated(x):
        return hl.nn.rotary_embedding(x, at[None])

    normal = hl.jit(hl.nn.rms_norm)(x, scale)
    q, k, v = ((normal @ w.T).reshape(1, 1, -1, 32) for w in weights[:3])
    caches = [
        old.at[:, at].set(new[:, 0]) for old, new in zip(caches, (rotated(k), v), strict=True)
    ]
    mixed = hl.nn.attention(rotated(q), *caches, mask=hl.arange(caches[0].shape[1]) <= at)
    x = x + mixed.reshape(x.shape) @ weights[3].T
    normal = hl.nn.layer_norm(x, scale)
    return x + (hl.nn.silu(normal @ weights[4].T) * (normal @ weights[5].T)) @ weights[6].T, caches


def decoder(layers, capacity=64):
    weights = [
        [hl.asarray(np.ones((128, 128), hl.bfloat16)) for _ in range(7)] for _ in range(layers)
    ]

    def step(x, caches, at, scales):
        for i, own in enumerate(weights):
            x, caches[i] = layer(x, caches[i], at, scales[i], own)
        return x, caches

    caches = [[f"bf16[1,{capacity},4,32]"] * 2] * layers
    return hl.export(step, "bf16[1,128]", caches, "i32[]", ["bf16[128]"] * layers)


def ops_of_main(program):
    with mlir.context():
        module = mlir.deserialize(program.bytecode)
        return [op.name for op in modules.operations(mlir.main_function(module))]


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_each_further_layer_of_a_decoder_adds_five_launches_and_nothing_else(sources, bits):
    two, three = (
        ops_of_main(specialized(hl.quantize(decoder(n), bits) if bits else decoder(n)))
        for n in (2, 3)
    )
    assert sorted(three) == sorted([*two, *["func.call"] * 5])
    assert len(set(sources)) <= 5


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (T4, "compute capability 8.0"),
        (H100._replace(libraries=LIBRARIES[:3]), "NVRTC is not installed"),
        (H100._replace(libraries=(*LIBRARIES[:3], ("nvrtc", 13020))), "nvidia-cuda-nvrtc 13.0"),
    ],
)
def test_without_a_fit_compiler_the_portable_form_runs_and_says_why(sources, target, reason):
    choices = specialized(decoder(1), target).choices
    assert not sources and all(choice.kernel is None for choice in choices)
    assert {c.site for c in choices if reason in c.reason} == {
        "stablehlo.dot_general",
        "hostler.attention",
    }


def test_a_kernel_that_does_not_compile_takes_only_itself_out(monkeypatch):
    def compile(source, _):
        if "cache_attention(Site" in source:
            raise hl.CompileError("no such type")
        return ""

    monkeypatch.setattr(nvrtc, "ptx_of", compile)
    (failed,) = [choice for choice in specialized(decoder(1)).choices if choice.kernel is None]
    assert failed.site == "hostler.attention" and "no such type" in failed.reason


def test_a_write_is_taken_in_behind_repeated_heads(sources):
    def step(q, cache, new, at):
        cache = cache.at[:, :, at].set(new)
        repeated = hl.repeat(cache, 4, axis=1)
        return hl.nn.softmax(q @ repeated.mT) @ repeated, cache

    specs = "f32[1,8,1,64]", "f32[1,2,128,64]", "f32[1,2,64]", "i32[]"
    left = ops_of_main(specialized(hl.export(step, *specs)))
    assert "stablehlo.dynamic_update_slice" not in left


def shuffled(x, w):
    for _ in range(24):
        x = hl.tanh(x.reshape(1, 3, 80).mT.reshape(1, 240))
    return x @ w


def sliced_cache(x, w):
    cache = hl.ops.dynamic_update_slice(w.reshape(1, 240, 1, 240), x[None, None], (0, 3, 0, 0))
    return hl.nn.attention(x[None, None, :, :8], cache[..., :8], cache[..., 2:10]), cache


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((y := x @ w) @ w.T, y @ w),
        lambda x, w: hl.cumprod(x, axis=-1) @ w,
        shuffled,
        sliced_cache,
    ],
)
def test_tangled_ops_give_a_valid_program_and_short_sources(sources, function):
    program = specialized(hl.export(function, "f32[1,240]", "f32[240,240]"))
    assert all(choice.kernel for choice in program.choices) and "func.call" in ops_of_main(program)
    assert all(len(source.partition("struct Site {")[2]) < 10_000 for source in sources)


@pytest.mark.parametrize("has_product", [False, True])
def test_a_loop_of_random_draws_is_still_unrolled(sources, has_product):
    def walk(x, w):
        def step(x, key):
            return (x @ w if has_product else x) + hl.random.normal(key, x.shape), None

        return hl.scan(step, x, hl.random.split(hl.random.key(0), 200))[0]

    assert "unrolled" in specialized(hl.export(walk, "f32[4,128]", "f32[128,128]")).tuning[0]


def elman(xs, w):
    return hl.scan(lambda h, x: (hl.tanh(x + h @ w),) * 2, xs[0], xs)[1]


@pytest.mark.parametrize(
    ("target", "width", "outcome"),
    [(H100, 512, "CUDA recurrence"), (A100, 128, "CUDA recurrence"), (A100, 512, "registers")],
)
def test_a_recurrence_needs_a_cluster_that_holds_its_weight(sources, target, width, outcome):
    artifact = hl.export(elman, f"f32[9,32,{width}]", f"f32[{width},{width}]")
    (choice,) = specialized(artifact, target).choices
    assert outcome in (choice.kernel or choice.reason)


@pytest.mark.parametrize(
    ("mask", "is_window"),
    [
        (lambda i, j: (j <= i) & (j > i - 9), True),
        (lambda i, j: (j <= i + 1) & (j > i - 9), False),
        (lambda i, j: (j <= i) & ((j > i - 9) | (j == 0)), False),
        (lambda i, j: (j <= i) & (j.astype(hl.uint32) > (i - 9).astype(hl.uint32)), False),
    ],
)
def test_only_a_causal_band_is_taken_for_a_window(mask, is_window):
    def attend(q):
        return hl.nn.attention(q, q, q, mask(hl.arange(64)[:, None], hl.arange(64)))

    (choice,) = specialized(hl.export(attend, "bf16[1,64,2,32]")).choices
    assert (choice.kernel == "cuDNN sliding window") == is_window


@pytest.mark.parametrize(("size", "is_graph"), [(4, True), (64, False)])
def test_a_short_program_is_one_graph_if_it_can_hold_every_kernel(sources, size, is_graph):
    program = specialized(hl.export(hl.linalg.svdvals, f"f32[9,{size},3]"))
    assert ("xla_gpu_graph_min_graph_size" in program.flags) == is_graph


def test_a_long_sum_of_a_small_result_is_split(rng):
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in ((8192, 40), (33, 8192)))
    program = specialized(hl.export(lambda a, b: a.T @ b.T, a, b))
    assert "stablehlo.reduce" in ops_of_main(program)
    np.testing.assert_allclose(hl.load(program.bytecode)(a, b), np.float64(a).T @ b.T, atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_positions_behind_reshapes_and_transposes_are_numpys(seed):
    rng, at = np.random.default_rng(seed), Index.variable("at", 360)
    shapes = [(360,), (6, 60), (4, 9, 10), (2, 1, 12, 15), (5, 3, 4, 6)]
    expected = np.arange(360)
    for shape in (shapes[i] for i in rng.integers(len(shapes), size=3)):
        order = rng.permutation(len(shape))
        position = unflatten(at, shape)
        at = flatten([position[axis] for axis in order], [shape[axis] for axis in order])
        own = np.unravel_index(expected, shape)
        expected = np.ravel_multi_index([own[i] for i in order], [shape[i] for i in order])
    found = eval(str(at).replace("/", "//"), {"at": np.arange(360)})
    assert found.tolist() == expected.tolist() and at.low <= 0 <= 359 <= at.high


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.version(), reason="NVRTC is not installed")
def test_every_kernel_compiles_with_no_warning(sources):
    def others(x, xs, w, q, a, half):
        product = half[:4] @ half
        return (
            hl.top_k(x, 5),
            hl.cumsum(x),
            elman(xs, w),
            hl.nn.attention(q, q, q),
            hl.linalg.cholesky(a),
            product,
            w[:1] @ w,
            hl.scan(lambda s, r: (hl.maximum(hl.sin(s @ a), r), s), a, x[:32].astype(a.dtype)),
        )

    specialized(hl.quantize(decoder(1, capacity=2048), 4))
    specs = "f32[9000]", "f32[9,1,200]", "f32[200,200]", "f32[1,64,1,8]", "f64[4,4]", "f16[128,128]"
    specialized(hl.export(others, *specs))
    specialized(hl.export(lambda x, i: x.at[i].set(x), "f32[2097152]", "i32[2097152]"))
    specialized(hl.export(hl.linalg.svd, "f32[9,3,2]"))
    names = {source.rpartition("(Site{")[0].split()[-1] for source in sources}
    assert len(names) == 12
    assert [nvrtc.compile(source, (9, 0))[1] for source in sources] == [""] * len(sources)
