"""Sorting, scans, searching and indexing against JAX, compiled, on the default device.

    python benchmarks/arrays.py [--size 1048576]

Prints the best milliseconds of a call, and those of the first call, which compiles.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import hostler as hl

CASES = {
    "sort": lambda xp, x, i: xp.sort(x),
    "argsort": lambda xp, x, i: xp.argsort(x),
    "cumsum": lambda xp, x, i: xp.cumsum(x),
    "cumsum of 1024 rows": lambda xp, x, i: xp.cumsum(x.reshape(1024, -1), axis=1),
    "cumsum down 1024 rows": lambda xp, x, i: xp.cumsum(x.reshape(1024, -1), axis=0),
    "associative_scan": lambda xp, x, i: (hl if xp is hl else jax.lax).associative_scan(
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x)
    )[1],
    "searchsorted": lambda xp, x, i: xp.searchsorted(xp.arange(x.size), i),
    "x[i]": lambda xp, x, i: x[i],
    "x.at[i].add": lambda xp, x, i: x.at[i].add(x),
}


def measure(function, *arguments):
    """The result, the first call's milliseconds, and the best of the later calls'."""
    times = []
    while len(times) < 4 or (sum(times[1:]) < 300 and len(times) < 200):
        start = time.perf_counter()
        result = function(*arguments).block_until_ready()
        times.append((time.perf_counter() - start) * 1000)
    return np.asarray(result), times[0], min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2**20, help="a multiple of 1024")
    size = parser.parse_args().size
    rng = np.random.default_rng(0)
    inputs = rng.random(size, np.float32), rng.integers(0, size, size, np.int32)
    print(f"{size} float32 on {hl.devices()[0].kind}, JAX {jax.__version__}")
    print(f"{'ms':24}{'hostler':>10}{'JAX':>10}{'first call':>14}{'JAX':>10}")
    for name, case in CASES.items():
        ours, theirs = (
            measure(jit(lambda x, i, xp=xp, case=case: case(xp, x, i)), *map(xp.asarray, inputs))
            for jit, xp in ((hl.jit, hl), (jax.jit, jnp))
        )
        np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-4, err_msg=name)
        print(f"{name:24}{ours[2]:10.3f}{theirs[2]:10.3f}{ours[1]:14.0f}{theirs[1]:10.0f}")


if __name__ == "__main__":
    main()
