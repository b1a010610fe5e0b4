"""The time and the peak host memory of loading and running a large bundle, on Linux.

python benchmarks/large_bundle.py [GIB]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE = 4096


def peak_gib():
    return int(re.search(r"VmHWM:\s*([0-9]+)", Path("/proc/self/status").read_text())[1]) / 2**20


def write(path, gib):
    import numpy as np

    import hostler as hl

    count = round(float(gib) * 2**30 / (4 * SIDE * SIDE))
    layers = [np.full((SIDE, SIDE), index + 1, np.float32) for index in range(count)]
    artifact = hl.export(lambda x: sum(x @ layer for layer in layers), f"f32[batch,{SIDE}]")
    start = time.perf_counter()
    artifact.save(path)
    print(
        f"saved {Path(path).stat().st_size / 2**30:.2f} GiB in {time.perf_counter() - start:.1f} s"
    )


def load(path, gib):
    empty = peak_gib()
    import numpy as np

    import hostler as hl

    start = time.perf_counter()
    model = hl.load(path)
    print(f"loaded in {time.perf_counter() - start:.1f} s, peak {peak_gib() - empty:.2f} GiB")
    count = len(model.weights)
    y = model(np.full((1, SIDE), 1 / SIDE, np.float32))
    np.testing.assert_allclose(y, count * (count + 1) / 2, rtol=1e-5)
    print(f"ran on {y.device}, peak {peak_gib() - empty:.2f} GiB above an empty process")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        {"write": write, "load": load}[sys.argv[1]](*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for step in ("write", "load"):
                arguments = [step, f"{folder}/large.hostler", (*sys.argv[1:], "1")[0]]
                subprocess.run([sys.executable, __file__, *arguments], check=True)
