"""Memory and communication per device of a fully sharded training step. Nothing is run.

python benchmarks/sharded_memory.py          a small GPT on 1 to 16 virtual CPU devices
python benchmarks/sharded_memory.py --large  7 billion parameters on 64
"""

import math
import sys
import time
from pathlib import Path

import numpy as np

import hostler as hl

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import train_sharded as gpt

SMALL = gpt.Config(vocabulary=8192, context=64, width=512, heads=8, layers=8)
LARGE = gpt.Config(vocabulary=51200, context=2048, width=4096, heads=32, layers=34)


def stand_in(shape, dtype=np.float32):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def report(config, strategy, mesh, rows):
    weights = gpt.make_weights(config, lambda _, shape: stand_in(shape))
    optimizer = {"step": stand_in((), np.int32), "mean": weights, "square": weights}
    started = time.perf_counter()
    found = gpt.make_step(config, strategy, mesh).explain(
        {"weights": weights, "optimizer": optimizer}, stand_in((rows, config.context + 1), np.int32)
    )
    count = sum(math.prod(w.shape) for w in hl.tree.leaves(weights))
    print(f"{count:,} parameters, {rows} rows, {strategy}, {time.perf_counter() - started:.1f} s")
    print(found, end="\n\n", flush=True)


def main():
    large = "--large" in sys.argv[1:]
    hl.set_cpu_device_count(64 if large else 16)
    cpus, names = hl.devices("cpu"), ("data", "model")
    if large:
        report(LARGE, "fully-sharded", hl.make_mesh((64, 1), names, devices=cpus), 64)
        report(LARGE, "both", hl.make_mesh((16, 4), names, devices=cpus), 64)
    for count in () if large else (1, 2, 4, 8, 16):
        report(SMALL, "fully-sharded", hl.make_mesh((count, 1), names, devices=cpus), 16)


if __name__ == "__main__":
    main()
