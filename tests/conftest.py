"""Tests run on the default device: the GPU where there is one, unless HOSTLER_DEVICE=cpu."""

import numpy as np
import pytest

import hostler as hl


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def gpu():
    try:
        return hl.devices("gpu")[0]
    except hl.DeviceError:
        pytest.skip("no GPU")
