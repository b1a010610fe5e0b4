"""Arrays and programs on a mesh. What needs several devices is in on_eight_devices.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler import P

SCRIPT = Path(__file__).with_name("on_eight_devices.py")
CHECKS = re.findall(r"^def check_(\w+)", SCRIPT.read_text("utf-8"), re.MULTILINE)


def run_python(*arguments, cwd=None, **variables):
    variables = os.environ | variables | {"HOSTLER_DEVICE": "cpu"}
    variables["PYTHONPATH"] = os.pathsep.join([str(SCRIPT.parents[2]), *sys.path])
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return json.loads(run_python(SCRIPT, cwd=tmp_path_factory.mktemp("eight")))


@pytest.mark.parametrize("name", CHECKS)
def test_on_eight_devices(name, failures):
    if failure := failures[f"check_{name}"]:
        pytest.fail(failure, pytrace=False)


def test_xlas_own_flag_gives_virtual_devices():
    code = "import hostler as hl; print(hl.make_mesh(3, 'x'))"
    printed = run_python("-c", code, XLA_FLAGS="--xla_force_host_platform_device_count=3")
    assert printed == "Mesh(x=3, cpu:0 .. cpu:2)\n"


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_sharded_path_runs_on_a_mesh_of_one_device(platform, request, rng, tmp_path):
    device = request.getfixturevalue("gpu") if platform == "gpu" else hl.devices("cpu")[0]
    mesh = hl.Mesh([[device]], ("data", "model"))
    x, w = rng.normal(size=(2, 8, 8)).astype(np.float32)

    def loss(w, x):
        return (hl.with_sharding_constraint(x @ w, P("data", "model")) ** 2).sum() / 2

    def descend(w, x):
        hl.check(hl.isfinite(w), "the weights are not finite")
        return w - hl.grad(loss)(w, x) / 8

    sharding = hl.NamedSharding(mesh, P(None, "model"))
    step = hl.jit(descend, in_shardings=(sharding, P("data")), donate_argnums=0)
    stepped = step(hl.device_put(w, sharding), x)
    assert stepped.sharding is sharding and stepped.addressable_shards[0].device is device
    assert step.explain(stepped, x).collectives == ()
    hl.save_checkpoint(tmp_path, stepped)
    opened = hl.load_checkpoint(tmp_path, sharding)
    np.testing.assert_allclose(hl.device_put(opened, mesh) * 8, 8 * w - x.T @ x @ w, atol=1e-4)

    artifact = hl.export(lambda x: loss(opened, x), "f32[n,8]", in_shardings=P("data"))
    artifact.save(tmp_path / "m.hostler")
    model = hl.load(tmp_path / "m.hostler", mesh=mesh)
    np.testing.assert_allclose(model(x), ((x @ np.asarray(opened)) ** 2).sum() / 2, 1e-5)
