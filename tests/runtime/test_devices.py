import importlib.util
import subprocess
import types

import numpy as np
import pytest

import hostler as hl
from hostler.compiler import mlir
from hostler.runtime import cuda, devices
from tests.processes import run_python


def test_a_whole_job_is_silent_and_never_asks_for_jax():
    printed = run_python("""
import sys

class Watch:
    def find_spec(self, name, path=None, target=None):
        if name == "jax":
            print("jax was asked for")

sys.meta_path.insert(0, Watch())
import hostler as hl

slow = {"lark", "typer", "rich", "scipy", "opt_einsum", "safetensors"}
print(sorted(slow & sys.modules.keys()), "jaxlib" in sys.modules)
y = hl.jit(lambda x: hl.sum(x * 2), donate_argnums=0)(hl.asarray([1.0, 2.0]))
print(y.block_until_ready(), hl.load(hl.export(hl.sin, "f32[]"))(y * 0))
""")
    assert printed == ["[] False", "6.0 0.0"]


def test_the_environment_chooses_the_default_device():
    code = "import hostler as hl; print(hl.asarray(1).device, hl.devices()[0])"
    assert run_python(code, HOSTLER_DEVICE=" CPU ") == ["cpu:0 cpu:0"]


def test_a_missing_gpu_says_what_to_install():
    if cuda.plugin_path() is not None:
        pytest.skip("the CUDA plugin is installed")
    for ask in (lambda: hl.devices("gpu"), lambda: hl.jit(hl.sin, device="gpu")(1.0)):
        with pytest.raises(hl.DeviceError, match=r"(?s)no GPU.*pip install .*\[cuda\]"):
            ask()


@pytest.mark.parametrize(("name", "message"), [("tpu", "not a device"), ("cpu:99", "no cpu:99")])
def test_an_unknown_device_is_refused(name, message):
    with pytest.raises(hl.DeviceError, match=message):
        hl.asarray(1, device=name)


@pytest.mark.parametrize("shape", [[2**18, 2**18], [2**47]])
def test_a_huge_result_is_an_error_and_no_crash(shape):
    with pytest.raises(hl.DeviceError, match="too large for cpu:0"):
        hl.ops.iota(shape, device="cpu")


def test_running_out_of_gpu_memory_is_an_error(gpu):
    with pytest.raises((hl.DeviceError, hl.CompileError)):
        hl.ops.iota([2**18, 2**18], dtype=hl.float64, device=gpu).block_until_ready()


def test_a_result_stays_where_its_operand_was_put(gpu):
    x = np.arange(3, dtype=np.float32)
    here, there = hl.asarray(x, device="cpu"), hl.asarray(x, device=gpu)
    assert [(y + hl.asarray(x)).device.platform for y in (here, there)] == ["cpu", "gpu"]
    np.testing.assert_array_equal(hl.jit(lambda a, b: a + b, device=gpu)(here, there), 2 * x)
    with pytest.raises(hl.DeviceError, match="different devices"):
        here + there


@pytest.fixture
def broken_gpu(monkeypatch, tmp_path):
    """The driver shows a GPU, whose plugin is of another version."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(cuda, "_GPU_FILES", [str(tmp_path / "nvidia[0-9]*")])
    monkeypatch.setattr(cuda, "plugin_path", lambda: "jax_plugins/xla_cuda13/xla_cuda_plugin.so")
    monkeypatch.setattr(
        cuda, "_plugin_module", lambda _: types.SimpleNamespace(__version__="0.9.1")
    )
    monkeypatch.setattr(cuda, "plugin", cuda.plugin.__wrapped__)
    monkeypatch.setattr(devices, "_started", {"cpu": hl.devices("cpu")})
    monkeypatch.delenv("HOSTLER_DEVICE", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_gpu_that_cannot_be_used_is_not_passed_over_in_silence(broken_gpu):
    jaxlib = ".".join(map(str, mlir.JAXLIB_VERSION))
    with pytest.warns(UserWarning, match=f"(?s)runs on the CPU.*0.9.1.*=={jaxlib}") as caught:
        assert devices.default_device.__wrapped__().platform == "cpu"
    assert caught[0].filename == __file__
    with pytest.raises(hl.DeviceError, match="must have jaxlib's"):
        hl.devices("gpu")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "value"),
    [("CUDA_VISIBLE_DEVICES", ""), ("CUDA_VISIBLE_DEVICES", "-1"), ("HOSTLER_DEVICE", "cpu")],
)
def test_a_gpu_that_the_user_hides_gives_no_warning(broken_gpu, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert devices.default_device.__wrapped__().platform == "cpu"


@pytest.mark.parametrize("text", ["0", "1.5", "half", "-0.5", "nan"])
def test_a_bad_share_of_gpu_memory_is_named(monkeypatch, text):
    monkeypatch.setenv("HOSTLER_GPU_MEMORY_FRACTION", text)
    with pytest.raises(hl.ArgumentError, match="HOSTLER_GPU_MEMORY_FRACTION"):
        cuda._memory_fraction()


_USES = {
    "hostler": """
import hostler as hl
x = hl.linalg.cholesky(4 * hl.eye(8))
hl.check(x[0, 0] == 2)
print(x.device.platform, float(x.sum()))
""",
    "jax": """
import jax, jax.numpy as jnp
x = jnp.linalg.cholesky(4 * jnp.eye(8))
jax.debug.callback(lambda _: None, x)
print(x.device.platform, float(x.sum()))
""",
}


@pytest.mark.parametrize("order", [("jax", "hostler"), ("hostler", "jax")], ids="-".join)
def test_jax_and_hostler_both_get_the_gpu(gpu, order):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("no JAX")
    code = "".join(_USES[name] for name in order * 2)
    assert run_python(code, XLA_PYTHON_CLIENT_PREALLOCATE="false") == ["gpu 16.0"] * 4


@pytest.mark.parametrize(("setting", "share"), [("", 0.95), ("0.25", 0.25)])
def test_the_share_of_gpu_memory_is_nearly_all_or_as_set(gpu, setting, share):
    code = "import hostler as hl; print(hl.devices()[0]._handle.memory_stats()['bytes_limit'])"
    (limit,) = run_python(code, HOSTLER_GPU_MEMORY_FRACTION=setting)
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = int(subprocess.check_output(query).split()[0])
    assert int(limit) / 2**20 == pytest.approx(share * mebibytes, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import jax"])
def test_jax_works_beside_hostler_and_keeps_its_source_lines_if_it_came_first(first):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("no JAX")
    printed = run_python(
        f"""{first}
import hostler as hl
x = hl.ones(2) + 1
import jax
print(float(jax.grad(lambda y: y * y)(float(x[0]))), float((x * x).sum()))
print(jax.make_jaxpr(lambda y: y * y)(1.0).eqns[0].source_info.traceback is not None)
""",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    assert printed == ["4.0 8.0", str(bool(first))]
