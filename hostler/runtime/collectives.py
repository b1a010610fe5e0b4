"""The communication in a compiled program, read off XLA's text."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass

from hostler.runtime import hlo

_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_KINDS = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "collective-permute",
    "collective-broadcast",
)


@dataclass(frozen=True)
class Collective:
    """One call runs `operation` `count` times, which leave `bytes` in all on each device.

    A loop counts as often as it runs if XLA knows that, and else once. So does each branch.
    """

    operation: str
    count: int
    bytes: int


def _bytes(types: str) -> int:
    return sum(
        math.prod(map(int, filter(None, shape.split(",")))) * max(int(bits or 8) // 8, 1)
        for _, bits, shape in _ARRAY.findall(types)
    )


def collectives_in(text: str) -> tuple[Collective, ...]:
    """Those that move the most come first."""
    counts, sizes = Counter[str](), Counter[str]()
    for instruction, runs in hlo.executed(text):
        # An asynchronous one has its result where it is done.
        if (kind := instruction.opcode.removesuffix("-done")) in _KINDS:
            counts[kind] += runs
            sizes[kind] += runs * _bytes(instruction.types)
    listed = [Collective(kind, counts[kind], sizes[kind]) for kind in _KINDS]
    return tuple(sorted((c for c in listed if c.count), key=lambda c: -c.bytes))
