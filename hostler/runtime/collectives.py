"""The communication in a compiled program, read off XLA's text."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?[\w.\-]+ = (.*?)\s([a-z][a-z\-]*)\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(
    r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.\-]+)"
)
_STEPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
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


def collectives_in(hlo: str) -> tuple[Collective, ...]:
    """Those that move the most come first."""
    lines: dict[str, list[str]] = {}
    entry = name = ""
    for line in hlo.splitlines():
        if opening := _COMPUTATION.match(line):
            name = opening[2]
            entry = name if opening[1] else entry
        else:
            lines.setdefault(name, []).append(line)

    @functools.cache
    def totals(computation: str) -> Counter[tuple[str, str]]:
        found: Counter[tuple[str, str]] = Counter()
        for line in lines.get(computation, ()):
            if not (instruction := _INSTRUCTION.match(line)):
                continue
            # An asynchronous one has its result where it is done.
            if (kind := instruction[2].removesuffix("-done")) in _KINDS:
                found.update({(kind, "count"): 1, (kind, "bytes"): _bytes(instruction[1])})
            elif instruction[2] not in ("async-done", "async-update"):
                steps = int(known[1]) if (known := _STEPS.search(line)) else 1
                for callee in re.findall(r"[\w.\-]+", " ".join(_CALLEES.findall(line))):
                    found.update({key: steps * n for key, n in totals(callee).items()})
        return found

    found = totals(entry)
    listed = [Collective(kind, found[kind, "count"], found[kind, "bytes"]) for kind in _KINDS]
    return tuple(sorted((c for c in listed if c.count), key=lambda c: -c.bytes))
