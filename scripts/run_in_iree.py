"""Compiles a `.mlirbc` with IREE, an independent StableHLO consumer, and compares its results.

    python scripts/run_in_iree.py MODEL.mlirbc INPUT.npy ...

It needs the dependency group `consumers`.
"""

import sys
from pathlib import Path

import iree.compiler
import iree.runtime
import numpy as np

import hostler as hl

FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]


def in_iree(path, inputs):
    """The results of the file's `main`, as a list."""
    compiled = iree.compiler.compile_file(
        str(path), input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=FLAGS
    )
    results = iree.runtime.load_vm_flatbuffer(compiled, driver="local-sync")["main"](*inputs)
    return [np.array(y.to_host()) for y in (results if isinstance(results, tuple) else [results])]


if __name__ == "__main__":
    path, inputs = Path(sys.argv[1]), [np.load(name) for name in sys.argv[2:]]
    ours = hl.tree.leaves(hl.load(path)(*inputs))
    for theirs, expected in zip(in_iree(path, inputs), map(np.asarray, ours), strict=True):
        print(f"largest difference {abs(theirs - expected).max():.1e} in {expected.shape}")
        np.testing.assert_allclose(theirs, expected, rtol=1e-4, atol=1e-3)
