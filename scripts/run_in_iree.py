"""Runs our files in IREE, an independent StableHLO consumer, and compares its results.

    python scripts/run_in_iree.py MODEL.mlirbc INPUT.npy ...    # against hostler's results
    python -m scripts.run_in_iree --table [CASE ...]            # the op table, against its oracles

It needs the dependency group `consumers`. IREE runs in child processes, since it can crash.
"""

import collections
import functools
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import hostler as hl
from hostler.ir import dtypes
from hostler.ir.types import TensorType

FLAGS = [
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--mlir-disable-threading",
]
SECONDS = 300
# IREE's names for our dtypes, where they differ. Its integers have no sign.
ELEMENTS = {"bool": "i1", "c64": "cf64", "c128": "cf128"} | {
    f"u{n}": f"i{n}" for n in (8, 16, 32, 64)
}


class Refused(Exception):
    """IREE gave an error."""


class Crashed(Exception):
    """IREE died of a signal, or did not finish."""


def _tool(name, *arguments):
    package = "iree.compiler" if name == "iree-compile" else "iree._runtime_libs"
    folder = Path(importlib.util.find_spec(package).submodule_search_locations[0])
    try:
        command = [next(folder.rglob(name)), *arguments]
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise Crashed(f"{name} did not finish") from None
    if done.returncode < 0:
        raise Crashed(f"{name} died of signal {-done.returncode}: {done.stderr[:200]}")
    if done.returncode:
        cause = re.search(r"error: (.*)", done.stderr)
        raise Refused((cause[1] if cause else done.stderr.strip())[:300])


def in_iree(path, *calls):
    """For each list of inputs, the list of results of the `.mlirbc` file's `main`."""
    signature = hl.Artifact.read(path)._contents.entries["main"].signature
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _tool("iree-compile", path, *FLAGS, "-o", folder / "module.vmfb")
        return [_run(folder, signature, list(map(np.asarray, inputs))) for inputs in calls]


def _run(folder, signature, inputs):
    options = [f"--module={folder}/module.vmfb", "--device=local-sync", "--function=main"]
    for number, x in enumerate(inputs):
        (folder / f"in{number}.bin").write_bytes(x.tobytes())
        element = ELEMENTS.get(dtypes.NAMES[x.dtype], dtypes.NAMES[x.dtype])
        options.append(
            f"--input={'x'.join([*map(str, x.shape), element])}=@{folder}/in{number}.bin"
        )
    sizes = signature.bind([TensorType(x.shape, x.dtype) for x in inputs])
    types = [type.substitute(sizes) for type in signature.output_types]
    outputs = {folder / f"out{number}.bin": type for number, type in enumerate(types)}
    _tool("iree-run-module", *options, *(f"--output=@{path}" for path in outputs))
    return [np.fromfile(path, type.dtype).reshape(type.shape) for path, type in outputs.items()]


def outcomes(case):
    """For a case of the op table, a verdict and its cause by default and with `simple_ops`.

    A verdict is "agrees", "differs", "refused" or "crashed".
    """
    dtype = next(d for d in (hl.float32, hl.complex64, case.dtype) if d in case.dtypes)
    calls = [case.inputs(np.random.default_rng(seed), dtype) for seed in range(3)]

    @functools.cache
    def outcome(_):
        try:
            for results, inputs in zip(in_iree(path, *calls), calls, strict=True):
                case.check(results, inputs)
        except (Refused, Crashed) as error:
            return type(error).__name__.lower(), str(error)
        except AssertionError as error:
            return "differs", " ".join(str(error).split())[:300]
        return "agrees", ""

    found = []
    with tempfile.TemporaryDirectory() as folder:
        for simple_ops in (False, True):
            path = Path(folder, "case.mlirbc")
            hl.export(case.function, *calls[0], simple_ops=simple_ops).save(path)
            # Most cases give the same file both ways.
            found.append(outcome(path.read_bytes()))
    return found


def report_table(names):
    from tests.table import CASES

    counts = {"default": collections.Counter(), "simple_ops": collections.Counter()}
    for case in (case for case in CASES if case.name in names or not names):
        for mode, (verdict, cause) in zip(counts, outcomes(case), strict=True):
            counts[mode][verdict] += 1
            if cause:
                print(f"{case.name}, {mode}: {verdict}: {cause}", flush=True)
    for mode, count in counts.items():
        print(f"{mode}: {dict(count)} of {count.total()}")


def compare(path, inputs):
    ours = hl.tree.leaves(hl.load(path)(*inputs))
    for theirs, expected in zip(in_iree(path, inputs)[0], map(np.asarray, ours), strict=True):
        difference = abs(theirs.astype(complex) - expected.astype(complex)).max(initial=0)
        print(f"largest difference {difference:.1e} in {expected.shape}")
        np.testing.assert_allclose(theirs, expected, rtol=1e-4, atol=1e-3)


if __name__ == "__main__":
    if sys.argv[1] == "--table":
        report_table(sys.argv[2:])
    else:
        compare(Path(sys.argv[1]), [np.load(name) for name in sys.argv[2:]])
