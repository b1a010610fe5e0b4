"""Which buckets a function's sizes need, and the padded program of each. It needs no device."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hostler.artifact.portable import plain_entry
from hostler.artifact.signature import Entry
from hostler.errors import ArgumentError
from hostler.ir import dims
from hostler.ir.graph import Graph
from hostler.runtime import program_cache
from hostler.runtime.capacities import Capacities, is_size
from hostler.specialize.core import Options

# More than this would take more memory mappings than a process has.
MAX_BUCKETS = 1024


class CannotPad(Exception):
    """These named sizes must be compiled exactly, for this reason."""

    def __init__(self, names: Sequence[str], reason: str) -> None:
        self.names, self.reason = names, reason


# (the capacity of each padded size, the value of each other) -> a prepared graph that first takes
# the true values of the padded sizes. It may raise `CannotPad`.
Padder = Callable[[Mapping[str, int], Mapping[str, int]], Graph]


class Bucket(NamedTuple):
    padded: tuple[tuple[str, int], ...]
    exact: tuple[tuple[str, int], ...]

    def holds(self, other: Bucket, sizes: Mapping[str, int]) -> bool:
        fits = all(sizes[name] <= capacity for name, capacity in self.padded)
        return fits and self.exact == other.exact

    @property
    def volume(self) -> int:
        return math.prod(capacity for _, capacity in self.padded)


class BucketPlan:
    def __init__(self, entry: Entry, pad: Padder, listed: Mapping[str, Sequence[int]]) -> None:
        assert entry.signature is not None
        self.signature, self.padded_graph = entry.signature, pad
        self._entry = entry
        self._capacities = Capacities(self.signature.input_types, listed)
        # Why each size that is not padded is not.
        self.exact: dict[str, str] = {}

    def closest(self, sizes: Mapping[str, int]) -> Bucket:
        exact, at_least = self.exact, self._capacities.at_least
        return Bucket(
            tuple((name, at_least(name, n)) for name, n in sizes.items() if name not in exact),
            tuple((name, n) for name, n in sizes.items() if name in exact),
        )

    def program(self, bucket: Bucket, options: Options) -> tuple[Entry, Options]:
        """What runs a bucket, once the call has made the checks. It may raise `CannotPad`."""
        if not bucket.padded:
            unchecked = dataclasses.replace(self.signature, checks=())
            return dataclasses.replace(self._entry, signature=unchecked), options

        def pad(*sizes: Mapping[str, int]) -> Entry:
            return plain_entry(self.padded_graph(*sizes), self.signature.weights)

        entry = program_cache.padded(self._entry, pad, dict(bucket.padded), dict(bucket.exact))
        return entry, dataclasses.replace(options, donated=tuple(i + 1 for i in options.donated))

    def keep_exact(self, refusal: CannotPad) -> None:
        self.exact = dict.fromkeys(refusal.names, refusal.reason) | self.exact

    def ends(self, ranges: Mapping[str, Any], hint: str) -> dict[str, tuple[int, int]]:
        """The lowest and the highest value of each size. One with no range takes its bounds.

        `hint` says how to give a range, with {} for the name.
        """
        for name, symbol in self._capacities.symbols.items():
            if name not in ranges and symbol.upper is None:
                raise ArgumentError(f"the size {name} has no upper bound", hint.format(name))
        return {name: self._ends(name, ranges) for name in self._capacities.symbols}

    def covering(self, ends: Mapping[str, tuple[int, int]]) -> list[dict[str, int]]:
        """The sizes of each bucket that these ranges need. The largest is last."""
        largest = {name: high for name, (_, high) in ends.items()}
        if self._may_hold(largest):
            self._learn_exact_sizes(largest)
        choices: list[Sequence[int]] = [
            range(low, high + 1)
            if name in self.exact
            else self._capacities.covering(name, low, high)
            for name, (low, high) in ends.items()
        ]
        if (count := math.prod(map(len, choices))) > MAX_BUCKETS:
            reasons = [f"{name} is exact: {why}" for name, why in self.exact.items()]
            message = f"these ranges need {count} executables, over {MAX_BUCKETS}"
            raise ArgumentError(message, *reasons)
        listed = (dict(zip(ends, sizes, strict=True)) for sizes in itertools.product(*choices))
        return list(filter(self._may_hold, listed))

    def _learn_exact_sizes(self, sizes: Mapping[str, int]) -> None:
        try:
            self.program(self.closest(sizes), Options())
        except CannotPad as refusal:
            self.keep_exact(refusal)
            self._learn_exact_sizes(sizes)

    def _ends(self, name: str, ranges: Mapping[str, Any]) -> tuple[int, int]:
        symbol = self._capacities.symbols[name]
        given = ranges.get(name, (symbol.lower, symbol.upper))
        match (given, given) if is_size(given) else given:
            case (low, high) if is_size(low) and is_size(high) and symbol.lower <= high >= low:
                if symbol.upper is None or high <= symbol.upper:
                    return max(int(low), symbol.lower), int(high)
        limits = f"from {symbol.lower}" + ("" if symbol.upper is None else f" to {symbol.upper}")
        raise ArgumentError(f"{name} is a size or (lowest, highest), {limits}, not {given!r}")

    def _may_hold(self, most: Mapping[str, int]) -> bool:
        """Whether any sizes up to these might meet the function's constraints."""
        sizes = {
            name: n if name in self.exact else dims.Dim.named(name, 0, n)
            for name, n in most.items()
        }
        gaps = (
            dims.substitute(large - small, sizes) for small, large, _ in self.signature.constraints
        )
        return all(dims.upper_bound(gap) >= 0 for gap in gaps)
