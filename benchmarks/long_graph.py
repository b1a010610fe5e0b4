"""Shows that tracing and lowering take time in proportion to the length of a chain of ops.

python benchmarks/long_graph.py
"""

import gc
import time

import hostler as hl
from hostler.artifact.portable import compile_graph
from hostler.transforms.pipeline import prepare

LENGTHS = (10_000, 100_000)
RUNS = 3


def measure(length: int) -> tuple[float, float]:
    """The CPU seconds to trace a chain, and to turn its graph into a portable artifact."""

    def chain(x: hl.Array, y: hl.Array) -> hl.Array:
        for _ in range(length // 2):
            x = hl.sin(x) + y
        return x

    gc.collect()
    start = time.process_time()
    graph = hl.trace(chain, "f32[8]", "f32[8]")
    traced = time.process_time()
    prepared = prepare(graph)
    compile_graph(prepared)
    lowered = time.process_time()
    assert len(prepared.nodes) == length
    return traced - start, lowered - traced


def main() -> None:
    measure(100)
    print(f"CPU seconds, best of {RUNS}\n{'ops':>8} {'trace':>7} {'lower':>7} {'total':>7}")
    totals = []
    for length in LENGTHS:
        trace, lower = min((measure(length) for _ in range(RUNS)), key=sum)
        totals.append(trace + lower)
        print(f"{length:8} {trace:7.2f} {lower:7.2f} {totals[-1]:7.2f}")
    print(
        f"{LENGTHS[1] // LENGTHS[0]} times the ops take {totals[1] / totals[0]:.1f} times as long"
    )


if __name__ == "__main__":
    main()
