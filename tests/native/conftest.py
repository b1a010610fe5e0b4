import shutil

import numpy as np
import pytest

import hostler as hl
from tests.native import runner


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Every program here runs under AddressSanitizer and UndefinedBehaviorSanitizer."""
    return runner.build(tmp_path_factory, sanitize=True)


@pytest.fixture
def cpu_only():
    if runner.platform() != "cpu":
        pytest.skip("it is for the CPU")


@pytest.fixture(scope="session")
def service(built, tmp_path_factory):
    """The folder that service.h describes, with a full cache. Do not change it."""
    offset, steps = np.arange(64, dtype=np.float32), np.int32([1, 2, 3, 4])

    def spread(x, gain=2.0):
        hl.check(x.min() >= 0, "the least is {}, below 0", x.min())
        return x * gain + x.sum(1, keepdims=True) + x.shape[1] + hl.asarray(offset)[7]

    entries = {
        "spread": (spread, "f32[batch,n]", "f32[]"),
        "add": (lambda state, other: state + other * steps, "i32[4]", "i32[4]"),
        "order": (lambda x: hl.sort(x), "f32[16384]"),
    }
    artifact = hl.export(entries).with_files({"text/words.txt": b"one\0two"})
    options = "--size batch=1:3 --size n=1:32 --buckets batch=1,3 --donate state"
    folder = runner.prepare(artifact, tmp_path_factory.mktemp("service") / "deploy", options)
    runner.execute(built / "hostler-run", folder, "--warm")
    return folder


@pytest.fixture
def own_service(service, tmp_path):
    return shutil.copytree(service, tmp_path / "deploy")


@pytest.fixture
def run(built, tmp_path):
    """Calls a folder by `hostler-run`. Gives its results or, if it is to fail, its message."""

    def run(folder, *arrays, options=(), status=0, **environment):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        inputs = runner.save_inputs(tmp_path / "in", arrays)
        command = built / "hostler-run", folder, *inputs, "-o", out, *options
        said = runner.execute(*command, status=status, **environment)
        return said if status else runner.load_results(out)

    return run


@pytest.fixture
def prepared(tmp_path):
    """`prepared(function, *specs, options="--size n=1:8")` exports it and gives the folder."""

    def prepared(function, *specs, options="", **settings):
        artifact = hl.export(function, *specs, **settings)
        return runner.prepare(artifact, tmp_path / "deploy", options)

    return prepared
