"""Writes files under each of several Python environments, and runs them under every other.

python scripts/check_versions.py PYTHON PYTHON ...    # each with another jaxlib installed
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SUFFIXES = (".hostler", ".mlirbc", ".mlir")
ROOT = np.random.default_rng(0).normal(size=(4, 4))
MATRIX = ROOT @ ROOT.T + np.eye(4)


def write(folder, version):
    import hostler as hl

    def forward(x):
        def step(state, row):
            return hl.tanh(state @ MATRIX + row), state

        last, _ = hl.scan(step, hl.zeros(4, dtype=hl.float64), x)
        return last, hl.ops.cholesky(MATRIX + hl.sum(x * x) * hl.eye(4)), hl.sort(hl.sinh(x))

    for suffix in SUFFIXES:
        hl.export(forward, "f64[steps,4]").save(folder / (version + suffix))


def run(folder, version):
    import hostler as hl

    for path in sorted(folder.iterdir()):
        model = hl.load(path)
        for steps in (0, 3):
            x, last = np.random.default_rng(steps).normal(size=(steps, 4)), np.zeros(4)
            for row in x:
                last = np.tanh(last @ MATRIX + row)
            factor = np.linalg.cholesky(MATRIX + np.sum(x * x) * np.eye(4))
            for actual, expected in zip(model(x), (last, factor, np.sort(np.sinh(x))), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
        print(f"jaxlib {version} runs the {path.suffix} of jaxlib {path.stem}")


def main(arguments):
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] in ("--write", "--run"):
        step = write if arguments[0] == "--write" else run
        step(Path(arguments[1]), importlib.metadata.version("jaxlib"))
        return
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        for step in ("--write", "--run"):
            for python in arguments:
                subprocess.run([python, __file__, step, folder], env=environment, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
