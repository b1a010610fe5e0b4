"""Tests run on the default device: the GPU where there is one, unless HOSTLER_DEVICE=cpu."""

import os

import numpy as np
import pytest

import hostler as hl


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "HOSTLER_CACHE_DIR" not in os.environ:
            patch.setenv("HOSTLER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def gpu():
    try:
        return hl.devices("gpu")[0]
    except hl.DeviceError:
        pytest.skip("no GPU")
