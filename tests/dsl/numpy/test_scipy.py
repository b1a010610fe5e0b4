"""SciPy, written for the array API standard, runs on hostler and exports."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hostler as hl

pytestmark = pytest.mark.slow


def test_scipy_gives_numpys_results_eagerly_and_from_artifacts(tmp_path):
    pytest.importorskip("scipy", minversion="1.17")
    script, saved = Path(__file__).with_name("scipy_on_hostler.py"), tmp_path / "results.npz"
    search = [str(Path(hl.__file__).parents[1]), *sys.path]
    environment = os.environ | {"SCIPY_ARRAY_API": "1", "PYTHONPATH": os.pathsep.join(search)}
    subprocess.run([sys.executable, script, saved], env=environment, check=True)
    with np.load(saved) as results:
        ways = [key.split()[0] for key in results]
        assert (ways.count("eager"), ways.count("artifact")) == (16, 13)
        for key, result in results.items():
            expected = results[f"numpy {key.split()[1]}"]
            assert result.shape == expected.shape, key
            np.testing.assert_allclose(result, expected, 1e-11, 1e-12, err_msg=key)
