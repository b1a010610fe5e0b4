"""The memory that the gradient of portable attention needs, against the plain formula.

    python benchmarks/attention_memory.py [--sequence 8192] [--heads 1] [--device cpu]

Each form runs in a process of its own. "planned" is the working memory that XLA lays out for the
program. On a CPU, "measured" is how far the run raises the process's peak resident memory.
"""

import argparse
import math
import multiprocessing
import resource
import time

import numpy as np

import hostler as hl
from hostler.transforms import patterns

WIDTH = 64


def plain(q, k, v, causal):
    scores = hl.einsum("bshd,bthd->bhst", q, k) / math.sqrt(WIDTH)
    if causal:
        scores = hl.where(hl.tril(hl.ones(scores.shape[2:], dtype=hl.bool)), scores, -math.inf)
    powers = hl.exp(scores - hl.stop_gradient(hl.max(scores, axis=-1, keepdims=True)))
    return hl.einsum("bhst,bthd->bshd", powers / hl.sum(powers, axis=-1, keepdims=True), v)


def portable(q, k, v, causal):
    return hl.nn.attention(q, k, v, causal=causal)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(attend, causal, options):
    # Or the compiler would recognize the plain formula, and run it in blocks too.
    patterns.PATTERNS.clear()

    def gradients(q, k, v, cotangent):
        return hl.vjp(lambda *xs: attend(*xs, causal), q, k, v)[1](cotangent)

    shape = (4, 1, options.sequence, options.heads, WIDTH)
    inputs = list(np.random.default_rng(0).standard_normal(shape, np.float32))
    model = hl.load(hl.export(gradients, *inputs), device=options.device, kernels="portable")
    planned, before = model.explain(*inputs).temporary_bytes / 2**20, peak_mib()
    for _ in range(2):
        start = time.perf_counter()
        results = [np.asarray(x) for x in model(*inputs)]
    return results, planned, peak_mib() - before, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print(f"f32[1,{options.sequence},{options.heads},{WIDTH}] on {options.device}")
    print(f"{'':18}{'planned MiB':>14}{'measured MiB':>14}{'seconds':>10}")
    for causal in (False, True):
        found = []
        for attend in (plain, portable):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results, planned, measured, seconds = pool.apply(measure, (attend, causal, options))
            name = attend.__name__ + ", causal" * causal
            shown = f"{measured:.0f}" if options.device == "cpu" else "-"
            print(f"{name:18}{planned:14.0f}{shown:>14}{seconds:10.3f}")
            found.append(results)
        np.testing.assert_allclose(*found, atol=1e-4)


if __name__ == "__main__":
    main()
