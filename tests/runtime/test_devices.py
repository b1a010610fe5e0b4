import os
import subprocess
import sys

import numpy as np
import pytest

import hostler as hl
from hostler.runtime import cuda


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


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
