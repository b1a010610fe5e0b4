"""MiniLM, ResNet-18 and a Llama from C and from Python: first result, warm latency and memory.

    python -m benchmarks.native [--device gpu] [--only minilm resnet llama]

Each side runs in processes of its own, in turn: once with an empty cache of executables, and then
`--rounds` times with that cache. Inputs and results are on the host. The results must agree.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hostler as hl
from benchmarks.native.serve import PROMPT_BUCKETS
from examples import chat, resnet

HERE = Path(__file__).parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Workload(NamedTuple):
    artifact: hl.Artifact
    # Of `hostler prepare`.
    options: list[str]
    # By their titles. They only grow, so that Python never serves one from a larger bucket.
    requests: dict[str, list[np.ndarray]]
    # As a share of the largest result.
    tolerance: float


def minilm(source, device, rng):
    import torch
    import transformers

    # cuDNN's attention takes half precision.
    dtype = torch.bfloat16 if device == "gpu" else torch.float32
    module = transformers.AutoModel.from_pretrained(source or MINILM, dtype=dtype).eval()
    artifact = hl.from_torch(module, "i64[batch,n]", "i64[batch,n]", bounds={"n": (1, 512)})
    requests = {}
    for shape in [(1, 7), (1, 30), (3, 45), (5, 100), (8, 128)]:
        ids = rng.integers(module.config.vocab_size, size=shape)
        lengths = rng.integers(shape[1] // 2, shape[1], (shape[0], 1), endpoint=True)
        requests[f"{shape[0]}×{shape[1]}"] = [ids, np.int64(np.arange(shape[1]) < lengths)]
    options = ["--size", "batch=1:8", "--size", "n=1:128"]
    return Workload(artifact, options, requests, 2e-2 if device == "gpu" else 1e-5)


def resnet18(source, device, rng):
    weights = hl.nn.load_weights(source or resnet.checkpoint())
    artifact = hl.export(lambda images: resnet.forward(weights, images), "f32[batch,3,224,224]")
    requests = {f"batch {n}": [rng.standard_normal((n, 3, 224, 224), np.float32)] for n in (1, 7)}
    return Workload(artifact, ["--size", "batch=1:8"], requests, 1e-5)


def llama(source, device, rng):
    folder = chat.model_folder(source or chat.MODEL)
    artifact = chat.convert(folder, 256, "bf16" if device == "gpu" else "f32")
    options = ["--size", "n=1:32", "--buckets", f"n={PROMPT_BUCKETS[0]}", "--donate", "cache"]
    return Workload(artifact, options, {"a token": [rng.integers(3, 250, 20, np.int32)]}, 0)


WORKLOADS = {"minilm": minilm, "resnet": resnet18, "llama": llama}


class Run(NamedTuple):
    first: float
    medians: list[float]
    peak_mib: int
    results: list[np.ndarray]


def run(command, seconds, paths, folder):
    out, began = Path(tempfile.mkdtemp(dir=folder)), time.monotonic()
    variables = {"HOSTLER_CACHE_DIR": str(folder / "cache"), "TF_CPP_MIN_LOG_LEVEL": "3"}
    printed = subprocess.check_output(
        [*command, str(seconds), out, *paths], env=os.environ | variables, text=True
    )
    if "libpython" in printed:
        sys.exit(f"the C program has loaded Python:\n{printed}")
    first, medians, peak = (
        list(map(float, re.findall(rf"{key}:\s*(\S+)", printed)))
        for key in ("first", "median", "VmHWM")
    )
    results = [np.load(out / f"{index}.npy") for index in range(len(medians))]
    return Run(first[0] - began, medians, int(peak[0]) >> 10, results)


def compare(name, workload, program, options, folder):
    bundle, deploy, paths = folder / f"{name}.hostler", folder / name, []
    workload.artifact.save(bundle)
    command = ["prepare", bundle, "-o", deploy, "--device", options.device, *workload.options]
    subprocess.run([sys.executable, "-m", "hostler", *command], check=True)
    for x in (x for inputs in workload.requests.values() for x in inputs):
        paths.append(folder / f"{name}-{len(paths)}.npy")
        np.save(paths[-1], x)
    sides = [program, deploy], [sys.executable, HERE / "serve.py", bundle, options.device]
    cold = [run(side, 0, paths, folder) for side in sides]
    rounds = [
        [run(side, options.seconds, paths, folder) for side in sides] for _ in range(options.rounds)
    ]
    worst = max(
        np.abs(ours - theirs).max() / np.abs(theirs).max()
        for in_c, in_python in [cold, *rounds]
        for ours, theirs in zip(in_c.results, in_python.results, strict=True)
    )

    def show(what, unit, figures):
        in_c, in_python = np.median(figures, axis=0)
        print(f"{name:7}{what:24}{in_c:10.3f}{in_python:10.3f} {unit:4}{in_python / in_c:7.2f}x")

    print(f"{'':31}{'C':>10}{'Python':>10}")
    show("first result, compiling", "s", [[side.first for side in cold]])
    show("first result, cached", "s", [[side.first for side in pair] for pair in rounds])
    for index, title in enumerate(workload.requests):
        show(title, "ms", [[1e3 * side.medians[index] for side in pair] for pair in rounds])
    show("peak memory", "MiB", [[side.peak_mib for side in pair] for pair in rounds])
    print(f"{name:7}results differ by {worst:.1e} of the largest", flush=True)
    if not worst <= workload.tolerance:
        sys.exit(f"that is more than {workload.tolerance}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="for each request in a round")
    for name in WORKLOADS:
        parser.add_argument(f"--{name}", help="its checkpoint, if it is not to be downloaded")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build = Path(scratch, "build")
        settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DHOSTLER_PYTHON={sys.executable}"]
        for step in (["-S", HERE, "-B", build, *settings], ["--build", build, "-j", "4"]):
            subprocess.run(["cmake", *step], check=True, stdout=subprocess.DEVNULL)
        for name in options.only:
            rng = np.random.default_rng(0)
            workload = WORKLOADS[name](getattr(options, name), options.device, rng)
            compare(name, workload, build / "serve", options, Path(scratch))


if __name__ == "__main__":
    main()
