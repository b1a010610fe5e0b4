"""The memory and the time of the gradient of a `while_loop`, by its number of steps.

    python benchmarks/while_gradient.py

Each row is a new process, so its peak is its own. JAX has no reverse mode through `while_loop`, so
the check is against hostler's forward mode.
"""

import multiprocessing
import os
import resource
import statistics
import time

import numpy as np

import hostler as hl

STEPS = (1_000, 10_000, 100_000)
BATCH, WIDTH = 16, 64


def energy(w, x, stop):
    def step(state):
        time, x = state
        return time + 1, x + (hl.tanh(x @ w) - x) / stop

    return (hl.while_loop(lambda state: state[0] < stop, step, (0.0, x))[1] ** 2).sum()


def measure(steps):
    rng = np.random.default_rng(0)
    w, direction = rng.normal(size=(2, WIDTH, WIDTH)) / np.sqrt(WIDTH)
    arguments = [hl.asarray(a) for a in (w, rng.normal(size=(BATCH, WIDTH)), np.float64(steps))]
    forward, gradient = hl.jit(energy), hl.jit(hl.grad(energy))
    along = hl.jvp(lambda w: energy(w, *arguments[1:]), (w,), (direction,))[1]
    np.testing.assert_allclose((gradient(*arguments) * direction).sum(), along, rtol=1e-9)
    forward(*arguments).block_until_ready()
    samples = [[], []]
    for _ in range(5 if steps < STEPS[-1] else 1):
        for function, times in zip((forward, gradient), samples, strict=True):
            start = time.perf_counter()
            function(*arguments).block_until_ready()
            times.append(time.perf_counter() - start)
    once, both = map(statistics.median, samples)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{steps:>8,} {once * 1e3:>11.1f} {both * 1e3:>12.1f} {both / once:>6.1f} "
        f"{gradient.explain(*arguments).temporary_bytes:>16,} {peak:>17.0f}"
    )


if __name__ == "__main__":
    # Every process compiles, so that their peaks compare.
    os.environ["HOSTLER_CACHE_MB"] = "0"
    print("   steps  forward ms  gradient ms  ratio  temporary bytes  process peak MiB")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, STEPS):
            print(row)
