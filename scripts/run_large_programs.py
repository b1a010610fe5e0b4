"""Compares random programs on large arrays with NumPy. docs/conformance.md has the method."""

import argparse
import importlib.metadata
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests import large_programs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many programs to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--device", help="cpu or gpu; without it, hostler's default")
    parser.add_argument("--kernels", choices=["auto", "portable"], default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="how many child processes")
    parser.add_argument("--no-workarounds", action="store_true", help="leave out their XLA flags")
    given = parser.parse_args()

    seeds, began, failed = range(given.start, given.start + given.count), time.monotonic(), []
    options = given.device, given.kernels, given.jobs, not given.no_workarounds
    for seed, fault in large_programs.run(seeds, *options):
        if fault:
            failed.append(seed)
            print(f"seed {seed}: {fault}\n{large_programs.draw(seed).source}\n", flush=True)
        if sys.stderr.isatty():
            print(f"{seed - given.start + 1} of {given.count}", end="\r", file=sys.stderr)
    print(
        f"jaxlib {importlib.metadata.version('jaxlib')}, device {given.device or 'default'}, "
        f"kernels {given.kernels}: {len(failed)} of {given.count} programs failed "
        f"in {time.monotonic() - began:.0f} s {failed or ''}"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
