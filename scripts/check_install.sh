#!/usr/bin/env bash
# Installs hostler from a wheel, then from a git URL of the last commit. Each install must
# export, save, load and run a program outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

python3 -m venv venv
source venv/bin/activate
pip wheel --quiet --no-deps --wheel-dir dist "$checkout"

for source in dist/*.whl "git+file://$checkout"; do
    pip install --quiet --no-compile "$source"
    python - <<'PYTHON'
import importlib.resources
import sys

import numpy as np

import hostler as hl

assert hl.__file__.startswith(sys.prefix), hl.__file__
assert importlib.resources.files("hostler").joinpath("py.typed").is_file()
w, x = np.eye(3, dtype=np.float32) / 2, np.arange(6, dtype=np.float32).reshape(2, 3)
hl.export(lambda x: hl.tanh(x @ w), "f32[batch,3]").save("model.hostler")
np.testing.assert_allclose(hl.load("model.hostler")(x), np.tanh(x @ w), rtol=1e-5)
np.save("x.npy", x)
PYTHON
    hostler run model.hostler x.npy -o y.npz
    python - <<'PYTHON'
import numpy as np

(y,) = np.load("y.npz").values()
np.testing.assert_allclose(y, np.tanh(np.load("x.npy") / 2), rtol=1e-5)
PYTHON
    echo "ok: $source"
    pip uninstall --quiet --yes hostler
    rm model.hostler y.npz
done
