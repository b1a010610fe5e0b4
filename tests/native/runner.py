"""Builds native/, prepares folders for the default device, and runs programs on them."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler.cli.main import main

ROOT = Path(__file__).parents[2]
# A report must not pass for the exit status of an error. CUDA maps memory in the shadow's gap.
SANITIZERS = {
    "ASAN_OPTIONS": "exitcode=99:allocator_may_return_null=1:protect_shadow_gap=0",
    "LSAN_OPTIONS": f"suppressions={ROOT}/tests/native/leaks.txt:print_suppressions=0",
    "UBSAN_OPTIONS": "exitcode=99",
}


def platform():
    return hl.devices()[0].platform


def build(tmp_path_factory, sanitize):
    """The folder of the library and of every program. All workers share one build."""
    if shutil.which("cmake") is None:
        pytest.skip("no CMake")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"build-{sanitize}"
    options = [f"-DHOSTLER_SANITIZE={sanitize}", f"-DHOSTLER_PYTHON={sys.executable}"]
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = ["cmake", "-S", ROOT / "tests/native", "-B", folder, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if "pjrt_c_api.h is not found" in done.stderr:
            pytest.skip("xla-cpu-pjrt is not installed")
        assert done.returncode == 0, done.stderr
        subprocess.run(["cmake", "--build", folder, "-j", "4"], check=True)
    return folder


def prepare(artifact, folder, options="", status=0):
    """Runs the command on a bundle beside the folder."""
    if isinstance(artifact, hl.Artifact):
        artifact.save(artifact := folder.with_suffix(".hostler"))
    with pytest.raises(SystemExit) as stopped:
        main(
            ["prepare", str(artifact), "-o", str(folder), "--device", platform(), *options.split()]
        )
    assert stopped.value.code == status
    return folder


def execute(*command, status=0, **environment):
    """Its stdout or, if it is to fail, its stderr. A sanitizer's report fails the test."""
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        errors="replace",
        env=os.environ | SANITIZERS | environment,
        timeout=600,
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def save_inputs(folder, arrays):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index}.npy" for index in range(len(arrays))]
    for path, x in zip(paths, arrays, strict=True):
        np.save(path, x)
    return paths


def load_results(folder):
    return [np.load(folder / f"{index}.npy") for index in range(len(list(folder.iterdir())))]
