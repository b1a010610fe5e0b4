"""The process's memory and mappings, as a function with 40 results meets 900 shapes."""

import argparse
import os
from pathlib import Path

import numpy as np

import hostler as hl


def function(x):
    return [x * i + i for i in range(40)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caller", choices=("jit", "loaded"))
    parser.add_argument("--shapes", type=int, default=900)
    options = parser.parse_args()
    os.environ["HOSTLER_CACHE_MB"] = "0"
    jitted = options.caller == "jit"
    call = hl.jit(function) if jitted else hl.load(hl.export(function, "f32[n]"))
    for size in range(1, options.shapes + 1):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(call(x)[39], function(x)[39])
        if size % 100 == 0:
            mappings = Path("/proc/self/maps").read_text().count("\n")
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
                "SC_PAGESIZE"
            )
            print(f"{size} shapes: {resident >> 20} MiB, {mappings} mappings", flush=True)


if __name__ == "__main__":
    main()
